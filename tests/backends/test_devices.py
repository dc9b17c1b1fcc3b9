import pytest
import torch

from adaptgrit import InputError
from adaptgrit.backends.devices import CPU, pick_dtype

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
