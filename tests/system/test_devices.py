import pytest
import torch

from adaptgrit import InputError
from adaptgrit.system.cuda import find_card
from adaptgrit.system.devices import CPU, pick_dtype

GPU = torch.device("cuda", 0)


def test_the_type_follows_compute_capability(monkeypatch):
    assert pick_dtype("auto", CPU) == "fp32"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert pick_dtype("auto", GPU) == "bf16"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    assert pick_dtype("auto", GPU) == "fp16"
    with pytest.raises(InputError, match="Tesla T4 has no bf16"):
        pick_dtype("bf16", GPU)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("Tesla T4", 65),
        ("NVIDIA L4", 121),
        ("NVIDIA L40", None),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_only_a_whole_known_card_has_a_peak_rate(name, teraflops):
    card = find_card(name)
    assert (card and card.flops / 1e12) == teraflops
