"""Writes the examples that a run would train on, in input order and in the standard layouts."""

import itertools
import json
from pathlib import Path

import numpy as np

from adaptgrit.dataset.corpus import Part
from adaptgrit.dataset.examples import Pair
from adaptgrit.dataset.keys import is_among
from adaptgrit.dataset.layouts.survey import hinted_rows
from adaptgrit.dataset.loading import Data
from adaptgrit.dataset.summary import Summary


def dump_examples(path: Path, data: Data) -> None:
    """Write the training examples to `path` as JSONL.

    Texts are written whole, even where their tokens are truncated.
    """
    with path.open("w", encoding="utf-8") as file:
        for part in data.train.parts:
            has_pair = np.zeros(part.store.summary.num_rows, bool)
            has_conversation = np.zeros(part.store.summary.num_rows, bool)
            has_pair[part.pairs["row"]] = True
            has_conversation[part.conversations["row"]] = True
            entries = iter(part.pairs)
            for number, row in enumerate(hinted_rows(part.source, data.preparer.layouts)):
                if not has_pair[number] and not has_conversation[number]:
                    continue
                for example in data.preparer.layouts.read_examples(row, Summary()):
                    is_kept = has_pair[number] if isinstance(example, Pair) else has_conversation[number]
                    if not is_kept:
                        continue
                    if isinstance(example, Pair):
                        example = _without_excluded(example, part, next(entries), data.train.excluded_negatives)
                    file.write(json.dumps(example.to_json(), ensure_ascii=False) + "\n")


def _without_excluded(pair: Pair, part: Part, entry: np.void, excluded_negatives: np.ndarray) -> Pair:
    """Return the pair without the negatives whose keys are in `excluded_negatives`."""
    keys = part.store.sequences["key"][entry["first"] + 1 + entry["num_positives"] : entry["first"] + entry["count"]]
    is_kept = (~is_among(keys, excluded_negatives)).tolist()
    scores = itertools.compress(pair.scores, [True] * len(pair.positives) + is_kept)
    return Pair(pair.query, pair.positives, tuple(itertools.compress(pair.negatives, is_kept)), tuple(scores))
