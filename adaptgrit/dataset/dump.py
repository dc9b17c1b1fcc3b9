"""Writes the examples that a run would train on, in input order and in the standard layouts."""

import itertools
import json
from pathlib import Path

import numpy as np

from adaptgrit.dataset.corpus import Part
from adaptgrit.dataset.examples import Pair
from adaptgrit.dataset.keys import is_among
from adaptgrit.dataset.loading import Data
from adaptgrit.dataset.tokenization.store import Summary


def dump_examples(path: Path, data: Data) -> None:
    """Texts are whole, although their tokens may be cut."""
    with path.open("w", encoding="utf-8") as file:
        for part in data.train.parts:
            kept = {is_pair: np.zeros(part.store.summary.num_rows, bool) for is_pair in (True, False)}
            kept[True][part.pairs["row"]] = kept[False][part.conversations["row"]] = True
            entries = iter(part.pairs)
            for number, row in enumerate(part.source.rows()):
                if kept[True][number] or kept[False][number]:
                    for example in data.preparer.layouts.read_examples(row, Summary()):
                        if kept[isinstance(example, Pair)][number]:
                            if isinstance(example, Pair):
                                example = _without_barred(example, part, next(entries), data.train.barred)
                            file.write(json.dumps(example.to_json(), ensure_ascii=False) + "\n")


def _without_barred(pair: Pair, part: Part, entry: np.void, barred: np.ndarray) -> Pair:
    keys = part.store.sequences["key"][entry["first"] + 1 + entry["num_positives"] : entry["first"] + entry["count"]]
    return Pair(pair.query, pair.positives, tuple(itertools.compress(pair.negatives, ~is_among(keys, barred))))
