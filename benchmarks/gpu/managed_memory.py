"""Keeps the GPU suite from oversubscribing managed memory, which can hang a card rather than fail a process."""

import functools
import math
from typing import Any

import bitsandbytes as bnb
import torch


def forbid_oversubscription() -> None:
    """From now on in this process, a paged buffer that exceeds the card's free memory raises instead."""
    get_paged = bnb.functional.get_paged

    @functools.wraps(get_paged)
    def get_paged_if_it_fits(*shape: int, dtype: torch.dtype = torch.float32, **options: Any) -> torch.Tensor:
        wanted, free = math.prod(shape) * dtype.itemsize, torch.cuda.mem_get_info()[0]
        if wanted > free:
            raise RuntimeError(f"{wanted:,} bytes of managed memory would oversubscribe a card with {free:,} free")
        return get_paged(*shape, dtype=dtype, **options)

    bnb.functional.get_paged = get_paged_if_it_fits
