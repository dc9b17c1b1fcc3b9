"""NAME.origin.jsonl, beside a file of vectors: which model made them, and from which texts.

Its first line describes the model. Each further line is the hash of one text.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from adaptgrit.config.inference import Role
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.passages import Passage
from adaptgrit.errors import InputError, summarise
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.opening import OpenModel

_REMEDY = "Run `adaptgrit embed` again, or leave --vectors out, since `ask` keeps its own index"


def origin_path(vectors: Path) -> Path:
    return vectors.with_name(f"{vectors.name.removesuffix('.npy')}.origin.jsonl")


def text_fingerprint(text: Text) -> str:
    return xxhash.xxh3_128_hexdigest(f"{text.instruction}\0{text.text}".encode())


def origin_lines(engine: Engine, role: Role, fingerprints: Iterable[str]) -> Iterator[str]:
    header = {
        "model": engine.fingerprint,
        "weights": engine.weights_fingerprint,
        "checkpoint": engine.opened.checkpoint_digest,
        "settings": engine.opened.vector_settings(role),
    }
    yield json.dumps(header) + "\n"
    yield from (f'"{each}"\n' for each in fingerprints)


@dataclass(frozen=True)
class Origin:
    """The first line of the record of the vectors in the file `name`."""

    name: str
    weights: str
    checkpoint: str | None
    settings: dict[str, Any]

    def check_settings(self, opened: OpenModel) -> None:
        for name, value in opened.vector_settings("document").items():
            if (stored := self.settings.get(name)) != value:
                raise InputError(
                    f"--vectors {self.name} was made with the {name} {stored!r}, and this model has {value!r}.\n"
                    f"{_REMEDY}."
                )

    def check_weights(self, engine: Engine) -> None:
        """A run and its merge differ by rounding only, so each takes the other's vectors."""
        opened = engine.opened
        is_same_run = self.checkpoint and self.checkpoint == opened.checkpoint_digest
        is_untraced = opened.is_merge and not opened.checkpoint_digest
        if not (self.weights == engine.weights_fingerprint or is_same_run or is_untraced):
            raise InputError(f"--vectors {self.name} does not hold this model's vectors.\n{_REMEDY}.")


def read_origin(name: str, passages: Iterable[Passage]) -> Origin | None:
    """Return the record beside the vectors, if they have one, after checking it against every passage."""
    if not (path := origin_path(Path(name).expanduser())).is_file():
        return None
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline())
            pairs = zip(file, passages, strict=True)
            stale = [each.name for line, each in pairs if json.loads(line) != text_fingerprint(each.text)]
            origin = Origin(name, header["weights"], header["checkpoint"], dict(header["settings"]))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or from another corpus ({summarise(error)}).\n{_REMEDY}.") from None
    if stale:
        others = f", and so have {len(stale) - 1:,} more" if len(stale) > 1 else ""
        raise InputError(f"the corpus's {stale[0]} has changed since {name} was written{others}.\n{_REMEDY}.")
    return origin
