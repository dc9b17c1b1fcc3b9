"""Checkpoints that are stored in MXFP4, FP8 or partly in 4 bits, against transformers' own dequantisers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

import adaptgrit
from tests.export.test_merge import layout_of, logits_distance, train
from tests.support import tiny
from tests.support.reference import cases, load_stock, start_run

KEPT_DENSE = "model.layers.1.self_attn.o_proj"


def rewrite(folder, quantise, settings):
    """Store each tensor as the tensors that `quantise` returns for it, if it returns any."""
    tensors = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        tensors |= quantise(key, tensor) or {key: tensor}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


def store_in_mxfp4(folder):
    def quantise(key, tensor):
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
            return {
                f"{key}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
                f"{key}_scales": torch.randint(120, 124, shape, dtype=torch.uint8),
            }
        return None

    rewrite(folder, quantise, {"quant_method": "mxfp4"})
    return Mxfp4Config(dequantize=True)


def store_in_fp8(folder, block_size):
    def quantise(key, tensor):
        is_text = tensor.ndim == 2 and ".layers." in key and "vision" not in key
        if is_text and key.endswith("proj.weight") and KEPT_DENSE not in key:
            grid = [size // 8 for size in tensor.shape] if block_size else []
            return {key: (100 * tensor).to(torch.float8_e4m3fn), f"{key}_scale_inv": 0.005 + 0.01 * torch.rand(grid)}
        return None

    rewrite(folder, quantise, {"quant_method": "fp8", "weight_block_size": block_size})
    return FineGrainedFP8Config(dequantize=True)


FORMATS = {
    "mxfp4": ("gpt-oss", store_in_mxfp4),
    "fp8-by-block": ("qwen3-moe", lambda folder: store_in_fp8(folder, [8, 8])),
    "fp8-by-tensor": ("ministral3", lambda folder: store_in_fp8(folder, None)),
}


@pytest.mark.parametrize("name", cases(FORMATS, keep=["mxfp4", "fp8-by-block"]))
def test_it_loads_as_transformers_dequantises_it_and_merges_dense(name, flags, cli, tmp_path):
    family, store = FORMATS[name]
    base = tiny.save_model(tmp_path / "base", family, intermediate_size=64)
    dense_layout, dequantising = layout_of(base), store(base)
    stock = load_stock(base, quantization_config=dequantising).float()
    assert logits_distance(start_run(**flags | {"model": base, "output_dir": tmp_path / "look"}), stock) < 1e-5

    status, _, errors = cli("train", **flags | {"model": base, "bits": 4, "init": "pissa"})
    assert status == 0
    assert "Its weights are dequantised, and quantised again, to NF4" in errors
    quantised = json.loads((flags["output_dir"] / "adaptgrit.json").read_text())["base"]["quantised"]
    assert quantised
    assert KEPT_DENSE not in quantised
    result = adaptgrit.merge(flags["output_dir"], tmp_path / "merged")
    assert result.verified
    assert layout_of(result.output_dir) == dense_layout
    assert "quantization_config" not in json.loads((result.output_dir / "config.json").read_text())


def test_layers_that_a_four_bit_checkpoint_stores_dense_stay_so(flags, tmp_path):
    dense = tiny.save_model(tmp_path / "dense", "llama", **tiny.in_whole_blocks("llama"))
    options = {"bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": [KEPT_DENSE, "lm_head"]}
    stock = load_stock(dense, quantization_config=BitsAndBytesConfig(load_in_4bit=True, **options), device_map="cpu")
    stock.save_pretrained(base := tmp_path / "base")
    tiny.build_tokenizer().save_pretrained(base)

    run = train(flags | {"model": base})
    assert torch.equal(run.adapters.layers[KEPT_DENSE].base_layer.weight, stock.get_submodule(KEPT_DENSE).weight)
    assert len(run.spec.quantised) == 13
    assert logits_distance(run, load_stock(adaptgrit.merge(run.folder, tmp_path / "merged").output_dir)) < 1e-5
