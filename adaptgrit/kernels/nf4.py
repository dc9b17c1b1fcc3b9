"""Finds NF4's codes, which are bitsandbytes' own, bit for bit.

On a CPU it would search the 16 values for each weight, which takes most of the time of loading. A table does that here.
"""

from functools import cache

import bitsandbytes as bnb
import torch

BLOCK_SIZE = 64
# So many blocks' temporaries stay in a core's cache.
_BLOCKS_PER_CHUNK = 2048
# The range from -1 to 1 is cut into cells of this many to a unit. No cell comes near two boundaries between codes.
_CELLS_PER_UNIT = 32


def encode(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the codes of fp32 `blocks` [num_blocks, 64], two to a byte, and each block's largest magnitude."""
    if not blocks.is_cpu:
        return torch.ops.bitsandbytes.quantize_4bit(blocks, BLOCK_SIZE, "nf4", torch.uint8)
    first_codes, boundaries = _cells()
    packed, maxima = blocks.new_empty(len(blocks), BLOCK_SIZE // 2, dtype=torch.uint8), blocks.new_empty(len(blocks))
    for values, result, largest in zip(*(x.split(_BLOCKS_PER_CHUNK) for x in (blocks, packed, maxima)), strict=True):
        torch.amax(values.abs(), 1, out=largest)
        scaled = (values * (1.0 / largest.clamp(min=1e-38))[:, None]).flatten()
        cells = (scaled * _CELLS_PER_UNIT).add_(_CELLS_PER_UNIT).int().clamp_(0, 2 * _CELLS_PER_UNIT)
        is_above = boundaries.index_select(0, cells).lt_(scaled)
        codes = first_codes.index_select(0, cells).add_(is_above).view(len(values), -1, 2)
        result.copy_(torch.add(codes[..., 1], codes[..., 0], alpha=16))
    return packed.view(-1, 1), maxima


@cache
def _cells() -> tuple[torch.Tensor, torch.Tensor]:
    """Return, for each cell, the code just below its start, and the boundary above which the next code applies."""
    values = bnb.functional.get_4bit_type("nf4", device="cpu")
    boundaries = torch.cat([(values[:-1] + values[1:]) / 2, torch.tensor([torch.inf])])
    # A quarter of a cell allows for the rounding of a value's cell.
    starts = (torch.arange(2 * _CELLS_PER_UNIT + 1) - 0.25) / _CELLS_PER_UNIT - 1
    first_codes = torch.bucketize(starts, boundaries)
    return first_codes.float(), boundaries[first_codes]
