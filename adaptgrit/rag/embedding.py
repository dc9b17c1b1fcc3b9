"""`adaptgrit embed`: writes the vectors of texts or documents to a .npy file, and beside it where they came from.

Its first line describes the model. Each further line is the hash of one text.
"""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from adaptgrit.config.commands import EmbedConfig, LoadConfig, Role, TextReadingConfig
from adaptgrit.config.flags import InMemory, LoadedModel
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.readers.source import combine_fingerprints
from adaptgrit.dataset.reading import Passage, Passages
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.model.grit import truncate_vectors
from adaptgrit.rag.documents.document import TokenLimit
from adaptgrit.rag.documents.library import Library, open_texts
from adaptgrit.utils.errors import InputError, RunError, summarise
from adaptgrit.utils.files import check_space
from adaptgrit.utils.ownership import claiming_file
from adaptgrit.utils.progress import track

logger = logging.getLogger(__name__)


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


def embed_file(config: EmbedConfig) -> Path:
    """Write a vector for each text of the input to --output, and return its path."""
    target = Path(config.output).expanduser()
    with ExitStack() as claims:
        writing = claims.enter_context(claiming_file(target, "--output", overwrite=True))
        opened, passages, are_documents = open_with_texts(
            config.model, config.load, config.input, config.role, config.texts
        )
        ids_target = ids_path(target)
        writing_origin = claims.enter_context(claiming_file(origin_path(target), "--output", overwrite=True))
        if are_documents:
            writing_ids = claims.enter_context(claiming_file(ids_target, "--output", overwrite=True))
        with writing() as staging:
            origin = _write_vectors(staging, opened, passages, config)
            with writing_origin() as origin_staging, origin_staging.open("w", encoding="utf-8") as file:
                file.writelines(origin)
            if are_documents:
                with writing_ids() as ids_staging, ids_staging.open("w", encoding="utf-8") as file:
                    file.writelines(id_lines(passages))
                logger.info("Each vector's id and text is in %s.", ids_target)
    if not are_documents and ids_target.is_file():
        # The ids of the vectors that were replaced go too, unless the file is the user's or the input.
        with suppress(InputError), claiming_file(ids_target, "--output", overwrite=True):
            if ids_target.resolve() != Path(str(config.input)).expanduser().resolve():
                ids_target.unlink()
    return target


def ids_path(vectors: Path) -> Path:
    return vectors.with_name(f"{vectors.name.removesuffix('.npy')}.ids.jsonl")


def id_lines(passages: Iterable[Passage]) -> Iterator[str]:
    return (json.dumps({"id": each.name, "text": each.text.text}, ensure_ascii=False) + "\n" for each in passages)


def open_with_texts(
    model: str | LoadedModel, flags: LoadConfig, entry: str | InMemory, role: Role, config: TextReadingConfig
) -> tuple[OpenModel, "CountedPassages", bool]:
    """Check the texts, and then open the model. Return both, and whether the texts are passages of documents.

    Documents are split so that the model embeds every passage whole.
    """
    texts = open_texts(entry, role, config)
    count = 0 if isinstance(texts, Library) else count_passages(texts, str(entry))
    opened = open_model(model, flags)
    opened.check_embeds()
    if not isinstance(texts, Library):
        return opened, CountedPassages(texts, count), False
    embedding, encoder = opened.spec.embedding, opened.encoder
    added = len(opened.encode_text(Text("a"), role).tokens)
    room = (embedding.query_max_len if role == "query" else embedding.passage_max_len) - added
    tokenizer = combine_fingerprints(encoder.backend.to_str(), embedding.split_special_tokens)
    limit = TokenLimit(max(room, 1), lambda text: len(encoder.tokenise(encoder.as_text(text))), tokenizer)
    passages = texts.split(limit)
    return opened, CountedPassages(passages, len(passages)), True


@dataclass(frozen=True)
class CountedPassages:
    """Passages that can be read more than once, and whose number is known."""

    passages: Iterable[Passage]
    count: int

    def __iter__(self) -> Iterator[Passage]:
        return iter(self.passages)


def _write_vectors(path: Path, opened: OpenModel, passages: CountedPassages, config: EmbedConfig) -> Iterator[str]:
    """Write the vectors, and return the lines of the record of their origin."""
    width = config.truncate_dim or opened.base.vector_width
    opened.base.check_vector_sizes([width], "--truncate_dim")
    check_space(path.parent, 4 * passages.count * width, "the output", "choose another disk")
    engine = Engine(opened)
    fingerprints = []

    def texts() -> Iterator[Text]:
        for passage in track(passages, "Embedding", passages.count):
            fingerprints.append(text_fingerprint(passage.text))
            yield passage.text

    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (passages.count, width)}
        np.lib.format.write_array_header_1_0(file, header)
        for vectors in engine.embed(texts(), config.role):
            file.write(truncate_vectors(vectors, config.truncate_dim).numpy().tobytes())
    if len(fingerprints) != passages.count:
        raise RunError(f"{config.input} changed while it was read, so nothing was written.\nRun it again.")
    logger.info("Embedded %s texts, as %d values each.", f"{passages.count:,}", width)
    return origin_lines(engine, config.role, fingerprints)


def count_passages(passages: Passages, name: str) -> int:
    """Return the number of passages. Warn about blank ones, and raise `InputError` if all are blank.

    Every row is read, so a bad row is reported before the model loads.
    """
    num_texts = num_blank = 0
    first_blank = ""
    for passage in passages:
        num_texts += 1
        if not passage.text.text.strip():
            num_blank, first_blank = num_blank + 1, first_blank or passage.name
    if num_blank == num_texts:
        raise InputError(f"{name} has no text.\nGive a file with a text on each line, or in each row.")
    if num_blank:
        logger.warning("%s has blank texts (%d, from %s), which keep their places.", name, num_blank, first_blank)
    return num_texts
