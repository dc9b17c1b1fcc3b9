import pytest
import torch
from bitsandbytes.functional import dequantize_blockwise

from adaptgrit.model.base.quantization import build_layer, quantise


def decoded_by_hand(weight):
    """Two codes a byte, the high half first, and a scale for every 64 values of the flattened matrix."""
    state, packed = weight.state, weight.codes.flatten().long()
    values = state.code[torch.stack([packed // 16, packed % 16], dim=1).flatten()]
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset
    return (values * scales.repeat_interleave(64)[: len(values)]).view(weight.shape)


@pytest.mark.parametrize("shape", [(8, 128), (48, 32), (32, 48), (5, 96), (5, 66)], ids=str)
def test_a_layer_of_any_width_computes_with_what_its_codes_say(shape):
    weight = quantise(torch.randn(shape), torch.float32)
    expected, x = decoded_by_hand(weight), torch.randn(2, 3, shape[1], requires_grad=True)
    torch.testing.assert_close(weight.dequantise(), expected)
    y = build_layer(weight)(x)
    torch.testing.assert_close(y, x @ expected.T)
    torch.testing.assert_close(torch.autograd.grad(y, x, y)[0], y @ expected)
