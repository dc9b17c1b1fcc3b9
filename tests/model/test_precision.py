"""The fp32 reference of a 16-bit model, against stock transformers in fp32 on the same rounded weights."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from adaptgrit.dataset.tokens import Tokens, pack
from adaptgrit.model import precision
from tests.support import tiny
from tests.support.reference import cases, distance, load_stock, start_run

IDS = list(range(5, 25))
FAMILIES = ["llama", "gpt2", "bloom", "neox", "phi3", "qwen3-moe", "gpt-oss", "qwen3.5", "granite4", "lfm2"]


@pytest.mark.parametrize("family", cases(FAMILIES, keep=["gpt2", "qwen3-moe"]))
@torch.no_grad()
def test_it_is_the_stock_model_in_fp32_and_leaves_the_fast_paths_on(family, flags, tmp_path):
    base = tiny.save_model(tmp_path / "base", family, dtype=torch.bfloat16)
    model = start_run(**flags | {"model": base}, dtype="bf16", attention_sink="off").model
    batch, expected = pack([Tokens.masked_from(IDS, 0)], "cpu"), load_stock(base)(torch.tensor([IDS])).logits[0]
    paths, before = model.fast_paths, model.stock_logits(batch)
    with model.in_fp32():
        assert distance(model.stock_logits(batch), expected) < 1e-5
    assert distance(before.float(), expected) > 1e-3
    assert (model.fast_paths, model.stock_logits(batch).equal(before)) == (paths, True)


@pytest.mark.parametrize("bits", [4, 16])
@torch.no_grad()
def test_no_weight_is_widened_whole(bits, flags, monkeypatch):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.dtype == torch.float32 and not func.is_view:
                sizes.append(result.numel())
            return result

    model = start_run(**flags, dtype="bf16", bits=bits).model
    monkeypatch.setattr(precision, "_ELEMENTS_WIDENED_AT_ONCE", 256)
    with model.in_fp32(), Watch():
        model.stock_logits(pack([Tokens.masked_from([5], 0)], "cpu"))
    assert max(sizes) == tiny.VOCAB_SIZE < model.config.hidden_size**2
