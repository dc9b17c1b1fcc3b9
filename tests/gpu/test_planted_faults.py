"""Faults that a CPU would let through, planted in the product's own source. The simulated card must catch each."""

import inspect
import textwrap

import pytest
import torch

from adaptgrit.kernels import activations, attention
from adaptgrit.kernels.lora_linear import LoraGroup
from adaptgrit.system import devices
from adaptgrit.utils.errors import InputError
from tests.gpu.fast_paths import expected_fast_paths
from tests.support.reference import start_run

pytestmark = pytest.mark.simulated_gpu


@pytest.fixture
def plant(monkeypatch):
    """A function that replaces a piece of another function's source, for every caller, until the test ends."""

    def replace(function, old, new):
        source, names = textwrap.dedent(inspect.getsource(function)), {}
        assert source.count(old) == 1, f"{function.__name__} has changed, so the fault needs a new place"
        exec(source.replace(old, new), function.__globals__, names)
        monkeypatch.setattr(function, "__code__", inspect.unwrap(names[function.__name__]).__code__)

    return replace


@pytest.fixture
def attention_fault(flags, half, caplog):
    """A function that starts a run, whose self-test must refuse the attention kernel. It returns the warnings."""

    def start():
        assert start_run(**flags).model.fast_paths.get("attention") != expected_fast_paths("llama", half)["attention"]
        return caplog.text

    return start


@pytest.fixture
def kernel(half):
    """The attention kernel that this card runs."""
    return attention.flash if half == "bf16" else attention.memory_efficient


@pytest.mark.smoke("t4")
def test_a_device_mix_up_in_attention_is_caught(plant, kernel, attention_fault):
    plant(kernel, "sees.boundaries", "sees.boundaries.cpu()")
    assert "Expected all tensors to be on the same device" in attention_fault()


@pytest.mark.smoke("l4")
def test_a_dtype_mix_up_in_attention_is_caught(plant, kernel, attention_fault):
    plant(kernel, "sees.boundaries", "sees.boundaries.long()")
    assert "cu_seqlens must have dtype int32" in attention_fault()


@pytest.mark.smoke("l4")
def test_a_wrong_signature_in_attention_is_caught(plant, kernel, attention_fault):
    plant(kernel, "scale=scale", "softmax_scale=scale")
    assert ("softmax_scale" if kernel is attention.flash else "_efficient_attention_forward") in attention_fault()


def test_a_device_mix_up_in_a_backward_pass_is_caught(plant):
    """No self-test runs this code, so the error itself comes through."""
    plant(activations._TiledBackward.backward, "tile.detach()", "tile.detach().cpu()")
    weight = torch.ones(8, device="cuda")
    output = activations.run_tiled(torch.ones(4, 8, device="cuda"), activations.Tiling(lambda tile, _: tile * weight))
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        output.sum().backward()


def test_a_dtype_mix_up_in_a_matmul_is_caught(plant, flags, caplog):
    """The simulation widens 16-bit matmuls to fp32, which must not hide an operand that was fp32 already."""
    plant(LoraGroup.backward_adapters, "self._factors(u.dtype)", "self._factors(torch.float32)")
    assert "adapters" not in start_run(**flags).model.fast_paths
    assert "expected the same dtype" in caplog.text


def test_ampere_features_on_a_t4_are_caught(plant, half, flags, caplog):
    if half == "bf16":
        pytest.skip("the card has them")
    plant(attention.kernels_for, "(8, 0)", "(7, 5)")
    assert start_run(**flags).model.fast_paths["attention"] == "memory-efficient attention"
    assert "FlashAttention only supports Ampere" in caplog.text
    plant(devices.half_dtype, "capability < (8, 0)", "not torch.cuda.is_bf16_supported()")
    with pytest.raises(InputError, match="sm75 has no arithmetic"):
        start_run(**flags)
