"""Hashes of the texts that a model has been trained on, which keep a later run from holding them out."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.keys import distinct, is_among
from adaptgrit.errors import InputError, summarise


def _no_keys() -> np.ndarray:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class KnownRows:
    """The sorted `text_key` of each query, prompt and positive. They depend on neither tokenizer nor length limit.

    `trained` covers a run and all its ancestors. `held_out` has what the run's own --eval_fraction kept from it.
    """

    trained: np.ndarray = field(default_factory=_no_keys)
    held_out: np.ndarray = field(default_factory=_no_keys)

    def after(self, train: Corpus, held_out: Corpus) -> "KnownRows":
        """Return the record of a run that goes on from this one, with this split."""
        return KnownRows(_union([self.trained, *_keys_of(train)]), _union(_keys_of(held_out)))

    def count_trained(self, keys: Iterable[int]) -> int:
        return int(is_among(np.fromiter(keys, np.uint64), self.trained).sum())

    def write(self, path: Path) -> None:
        path.write_bytes(save({"trained": self.trained, "held_out": self.held_out}))

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return None if there is no such file."""
        if not path.is_file():
            return None
        try:
            arrays = load(path.read_bytes())
            return cls(arrays["trained"], arrays["held_out"])
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{path} is damaged ({summarise(error)}).\nCopy it again, or remove it.") from None


def _keys_of(corpus: Corpus) -> list[np.ndarray]:
    return [
        keys
        for part in corpus.parts
        for keys in (part.pairs["question"], part.conversations["question"], part.positive_texts)
    ]


def _union(keys: list[np.ndarray]) -> np.ndarray:
    return distinct(np.concatenate([_no_keys(), *keys]))
