"""Keeps packed sequences apart in a hybrid model's convolutions, linear attention and state-space layers.

Their plain PyTorch code takes no sequence boundaries, so it gets the sequences as rows of a batch. The rows are padded
on the right, which a causal layer never sees.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from adaptgrit.model.attention import Packing
from adaptgrit.model.overrides import Forward

# A recurrent layer works in chunks, of this many tokens unless it says. A shorter sequence costs it a whole one.
_RECURRENT_CHUNK = 64
_CONVOLUTION_CHUNK = 8


def chunk_size_of(mixers: Iterable[nn.Module]) -> int:
    """Return the multiple to which these layers may pad each sequence, which is 1 if there are none."""
    usual = {mixer: _RECURRENT_CHUNK if hasattr(mixer, "A_log") else _CONVOLUTION_CHUNK for mixer in mixers}
    return max((getattr(mixer, "chunk_size", size) for mixer, size in usual.items()), default=1)


def run_sequences_apart(
    mixer: nn.Module, forward: Forward, *args: Any, packing: Packing | None = None, **options: Any
) -> torch.Tensor:
    """Call a layer's stock `forward` once for each run of sequences that have the same number of chunks."""
    if packing is None:
        return forward(*args, **options)
    packing.mixers_seen.add(mixer)
    hidden, size = args[0] if args else options.pop("hidden_states"), chunk_size_of([mixer])
    sequences, outputs = hidden.squeeze(0).split(packing.sees.lengths), []
    for _, run in itertools.groupby(sequences, key=lambda sequence: -(-len(sequence) // size)):
        rows = list(run)
        padded = forward(pad_sequence(rows, batch_first=True), *args[1:], **options)
        outputs += [output[: len(row)] for output, row in zip(padded.unbind(), rows, strict=True)]
    return torch.cat(outputs).unsqueeze(0)
