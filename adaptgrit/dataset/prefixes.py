"""Finds the prefixes that sequences share, such as a system prompt, and packs them so that each is computed once.

Under causal attention a token's state depends only on the tokens before it, so it is the same in every sequence that
opens alike. Sorted by their tokens, such sequences are neighbours, and each takes its prefix from the one before it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from adaptgrit.dataset.tokens import PackedBatch, Tokens, pack
from adaptgrit.kernels.shared_attention import SharedPrefixes

# Attention costs more where a prefix is shared. One pays for that if it has this many tokens, and is this part of its
# sequence.
_MIN_PREFIX_TOKENS = 16
_MIN_PREFIX_SHARE = 1 / 4
# Micro-batches that follow the prefixes are less full than others, so a batch has to save this part of its tokens.
_MIN_SAVING = 0.1
_PROMPTS_SAMPLED = 1000


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Count the leading token ids that two sequences have in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def prefix_order(sequences: Sequence[Tokens], indices: Sequence[int] | None = None) -> list[int]:
    """Sort the indices of sequences so that those with a common prefix are neighbours."""
    return sorted(range(len(sequences)) if indices is None else indices, key=lambda i: sequences[i].ids.tobytes())


def shared_lengths(sequences: Sequence[Tokens]) -> list[int]:
    """Return how many leading tokens each sequence takes from the one before it. It always computes its last."""
    lengths = [0] if sequences else []
    for before, tokens in itertools.pairwise(sequences):
        length = common_length(before.ids, tokens.ids[:-1])
        pays = length >= max(_MIN_PREFIX_TOKENS, _MIN_PREFIX_SHARE * len(tokens))
        lengths.append(length if pays else 0)
    return lengths


def prefixes_worth_sharing(sequences: Sequence[Tokens]) -> list[int]:
    """Return the lengths of the prefixes that a batch need not compute again, or none if they save too little."""
    lengths = shared_lengths([sequences[index] for index in prefix_order(sequences)])
    if sum(lengths) < _MIN_SAVING * sum(map(len, sequences)):
        return []
    return [length for length in lengths if length]


def sizes_with_sharing(sequences: Sequence[Tokens]) -> list[int]:
    """Return the tokens that each sequence adds to a micro-batch, when it follows the one before it.

    A shared token counts again if it is supervised, since the loss has logits for it in each sequence.
    """
    return [
        len(tokens) - shared + int(tokens.mask[:shared].sum())
        for tokens, shared in zip(sequences, shared_lengths(sequences), strict=True)
    ]


def split_by_prefix(sequences: Sequence[Tokens], budget: int, most_sequences: int) -> list[list[int]]:
    """As `split_by_budget`, where a shared prefix counts once in a micro-batch. The indices are in prefix order."""
    order = prefix_order(sequences)
    microbatches: list[list[int]] = []
    room = 0
    for index, size in zip(order, sizes_with_sharing([sequences[index] for index in order]), strict=True):
        if size <= room and len(microbatches[-1]) != most_sequences:
            microbatches[-1].append(index)
            room -= size
        else:
            microbatches.append([index])
            room = budget - len(sequences[index])
    return microbatches


def pack_sharing(sequences: Sequence[Tokens], device: torch.device, shared: Sequence[int] = ()) -> PackedBatch:
    """As `pack`, where each sequence takes its prefix from the one before it.

    Args:
        sequences: The sequences, in prefix order.
        device: Where the batch goes.
        shared: The length of each one's prefix. By default these are the `shared_lengths`.
    """
    batch, shared = pack(sequences, device), shared or shared_lengths(sequences)
    if not any(shared):
        return batch
    return replace(batch, shared=SharedPrefixes.of(batch.lengths, shared, device))


def common_prefix(prompts: Sequence[Sequence[int]]) -> list[int]:
    """Return the tokens that all the prompts open with, or none if they are too few to be worth sharing."""
    # A prompt's last token is always run, since it gives the reply's first logits.
    openings = [list(ids[:-1]) for ids in prompts]
    first, last = min(openings), max(openings)
    length = common_length(np.array(first), np.array(last))
    return first[:length] if length >= _MIN_PREFIX_TOKENS and len(prompts) > 1 else []


def most_shared_prefix(prompts: Sequence[Sequence[int]]) -> list[int]:
    """Return the `common_prefix` of all the prompts, or that of half of them if it saves more tokens."""
    sample = sorted(map(list, prompts[:: 1 + len(prompts) // _PROMPTS_SAMPLED]))
    best: list[int] = []
    most_saved = 0
    for num_others in (len(sample) - 1, len(sample) // 2):
        for first, last in zip(sample, sample[num_others:], strict=False):
            prefix = common_prefix([first, last])
            if len(prefix) * num_others > most_saved:
                best, most_saved = prefix, len(prefix) * num_others
    return best
