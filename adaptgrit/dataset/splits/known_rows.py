"""Hashes of the texts that a model has been trained on, which keep a later run from holding them out."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load, save

from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.keys import distinct, is_among
from adaptgrit.dataset.spacing import text_key
from adaptgrit.errors import InputError, summarise


def _no_keys() -> np.ndarray:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class KnownRows:
    """The sorted `text_key` of each query, prompt and positive. They depend on neither tokenizer nor length limit.

    `trained` covers a run and all its ancestors. `held_out` has what --eval_fraction has kept from all of them.
    """

    trained: np.ndarray = field(default_factory=_no_keys)
    held_out: np.ndarray = field(default_factory=_no_keys)
    # False if an ancestor kept no record, and so may have been trained on more.
    is_complete: bool = True

    def after(self, train: Corpus, held_out: Corpus) -> "KnownRows":
        """Return the record of a run that goes on from this one, with this split."""
        trained, kept = _union([self.trained, *_keys_of(train)]), _union([self.held_out, *_keys_of(held_out)])
        return KnownRows(trained, kept[~is_among(kept, trained)], self.is_complete)

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.trained.tobytes() + self.held_out.tobytes())

    def has_trained_on(self, texts: Iterable[str]) -> bool:
        return bool(is_among(np.fromiter(map(text_key, texts), np.uint64), self.trained).any())

    def write(self, path: Path) -> None:
        arrays = {"trained": self.trained, "held_out": self.held_out, "is_complete": np.array([self.is_complete])}
        path.write_bytes(save(arrays))

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return None if there is no such file."""
        if not path.is_file():
            return None
        try:
            arrays = load(path.read_bytes())
            return cls(arrays["trained"], arrays["held_out"], bool(arrays["is_complete"].all()))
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
