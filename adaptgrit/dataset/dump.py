"""Writes the examples that a run would train on, in input order and in the standard layouts."""

import json
from pathlib import Path

import numpy as np

from adaptgrit.atomic import check_creatable, writing_file
from adaptgrit.dataset.examples import Pair
from adaptgrit.dataset.loading import Data
from adaptgrit.dataset.store import Summary
from adaptgrit.errors import InputError


def check_dump_target(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} already exists.\nRemove it, or give --dump another name.")
    check_creatable(path, "--dump")


def dump_examples(path: Path, data: Data) -> None:
    """Texts are whole, although their tokens may be cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing_file(path) as staging, staging.open("w", encoding="utf-8") as file:
        for part in data.train.parts:
            kept = {is_pair: np.zeros(part.store.summary.num_rows, bool) for is_pair in (True, False)}
            kept[True][part.pairs["row"]] = kept[False][part.conversations["row"]] = True
            for number, row in enumerate(part.source.rows()):
                if kept[True][number] or kept[False][number]:
                    for example in data.preparer.read_examples(row, Summary()):
                        if kept[isinstance(example, Pair)][number]:
                            file.write(json.dumps(example.to_json(), ensure_ascii=False) + "\n")
