"""Splits a held-out set off the training data, for --eval_fraction.

Examples that share a query, a positive, a prompt or a row form a group, and a group is never divided.
"""

import dataclasses

import numpy as np

from adaptgrit.dataset.corpus import Corpus, Kind, Part
from adaptgrit.dataset.keys import distinct, is_among
from adaptgrit.errors import InputError

_KINDS: tuple[Kind, ...] = ("pairs", "conversations")
# Fixed rather than --seed, so that runs with different seeds are evaluated on the same rows.
_SEED = 0


def hold_out(corpus: Corpus, fraction: float) -> tuple[Corpus, Corpus]:
    """Split the corpus and return (training, held-out). A passage of one side is no hard negative on the other."""
    if not corpus.count("pairs") + corpus.count("conversations"):
        return corpus, Corpus(())
    sizes = [len(part.examples(kind)) for part in corpus.parts for kind in _KINDS]
    kinds = np.repeat(np.arange(len(sizes)) % 2, sizes)
    chosen = np.split(_choose_held_out(_find_groups(corpus, sum(sizes)), kinds, fraction), np.cumsum(sizes)[:-1])
    train: list[Part] = []
    held_out: list[Part] = []
    for part, pairs, conversations in zip(corpus.parts, chosen[::2], chosen[1::2], strict=True):
        train.append(_subset(part, ~pairs, ~conversations))
        held_out.append(_subset(part, pairs, conversations))
    held_positives = distinct(np.concatenate([part.sequence_keys("positives") for part in held_out]))
    trained = distinct(np.concatenate([part.sequence_keys("passages") for part in train]))
    return Corpus(tuple(train), held_positives), Corpus(tuple(held_out), trained[~is_among(trained, held_positives)])


def _subset(part: Part, pairs: np.ndarray, conversations: np.ndarray) -> Part:
    """Return the part with only the examples that the two boolean masks select."""
    return dataclasses.replace(
        part,
        pairs=part.pairs[pairs],
        conversations=part.conversations[conversations],
        num_split_off=int((~pairs).sum() + (~conversations).sum()),
    )


def _find_groups(corpus: Corpus, num_examples: int) -> np.ndarray:
    """Return each example's group id: the lowest example index in its connected component."""
    links: list[tuple[np.ndarray, np.ndarray]] = []
    first = first_row = 0
    for part in corpus.parts:
        numbers = first + np.arange(len(part.pairs) + len(part.conversations))
        pairs = numbers[: len(part.pairs)]
        rows = first_row + np.concatenate([part.pairs["row"], part.conversations["row"]])
        links += [
            (pairs, part.sequence_keys("queries")),
            (np.repeat(pairs, part.pairs["num_positives"]), part.sequence_keys("positives")),
            (numbers, np.concatenate([part.pairs["question"], part.conversations["question"]])),
            (numbers, rows.astype(np.uint64)),
        ]
        first, first_row = first + len(numbers), first_row + part.store.summary.num_rows
    examples, keys = map(np.concatenate, zip(*links, strict=True))
    order = keys.argsort()
    is_shared = keys[order[1:]] == keys[order[:-1]]
    left, right = examples[order[1:]][is_shared], examples[order[:-1]][is_shared]
    groups = np.arange(num_examples)
    while (groups[left] != groups[right]).any():
        np.minimum.at(groups, np.maximum(groups[left], groups[right]), np.minimum(groups[left], groups[right]))
        while (groups != groups[groups]).any():
            groups = groups[groups]
    return groups


def _choose_held_out(groups: np.ndarray, kinds: np.ndarray, fraction: float) -> np.ndarray:
    """Return a mask of the examples to hold out: random whole groups, up to `fraction` of each kind."""
    counts = np.zeros((len(groups), len(_KINDS)), np.int64)
    np.add.at(counts, (groups, kinds), 1)
    totals, is_chosen = counts.sum(0), np.zeros(len(groups), bool)
    remaining = np.minimum(np.ceil(np.round(fraction * totals, 6)), np.maximum(totals - 1, 0))
    order = np.random.RandomState(_SEED).permutation(distinct(groups))
    for group in order:
        if (counts[group] <= remaining).all():
            is_chosen[group], remaining = True, remaining - counts[group]
            if not remaining.any():
                break
    for kind, total, num_chosen in zip(_KINDS, totals, counts[is_chosen].sum(0), strict=True):
        if total and not num_chosen:
            raise InputError(
                f"--eval_fraction {fraction:g} can hold out none of the {total:,} {kind} without sharing a text with "
                "the rest.\nRaise it, add rows, or give --eval_data instead."
            )
    return is_chosen[groups]
