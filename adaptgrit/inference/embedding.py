"""`adaptgrit embed`: streams texts through the model, and writes their vectors to a .npy file."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from adaptgrit.atomic import check_space
from adaptgrit.config.inference import EmbedConfig, LoadConfig, Role, TextReadingConfig
from adaptgrit.dataset.documents.library import Library
from adaptgrit.dataset.documents.opening import open_texts
from adaptgrit.dataset.documents.splitting import TokenLimit
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.passages import Passage, Passages
from adaptgrit.dataset.sources.source import combine_fingerprints
from adaptgrit.errors import InputError, RunError
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.inference.origin import origin_lines, origin_path, text_fingerprint
from adaptgrit.model.pooling import truncate_vectors
from adaptgrit.ownership import claiming_file
from adaptgrit.progress import Track

logger = logging.getLogger(__name__)


def embed_file(config: EmbedConfig, track: Track) -> Path:
    """Write a vector for each text of the input to --output, and return its path."""
    target = Path(config.output).expanduser()
    with ExitStack() as claims:
        writing = claims.enter_context(claiming_file(target, "--output", overwrite=True))
        opened, passages, are_documents = open_with_texts(
            config.model, config.load, config.input, config.role, config.texts, track
        )
        ids_target = ids_path(target)
        writing_origin = claims.enter_context(claiming_file(origin_path(target), "--output", overwrite=True))
        if are_documents:
            writing_ids = claims.enter_context(claiming_file(ids_target, "--output", overwrite=True))
        with writing() as staging:
            origin = _write_vectors(staging, opened, passages, config, track)
            with writing_origin() as origin_staging, origin_staging.open("w", encoding="utf-8") as file:
                file.writelines(origin)
            if are_documents:
                with writing_ids() as ids_staging, ids_staging.open("w", encoding="utf-8") as file:
                    file.writelines(id_lines(passages))
                logger.info("Each vector's id and text is in %s.", ids_target)
    if not are_documents and ids_target.is_file():
        # The ids of the vectors that were replaced go too, unless the file is the user's or the input.
        with suppress(InputError), claiming_file(ids_target, "--output", overwrite=True):
            if ids_target.resolve() != Path(config.input).expanduser().resolve():
                ids_target.unlink()
    return target


def ids_path(vectors: Path) -> Path:
    return vectors.with_name(f"{vectors.name.removesuffix('.npy')}.ids.jsonl")


def id_lines(passages: Iterable[Passage]) -> Iterator[str]:
    return (json.dumps({"id": each.name, "text": each.text.text}, ensure_ascii=False) + "\n" for each in passages)


def open_with_texts(
    model: str, flags: LoadConfig, entry: str, role: Role, config: TextReadingConfig, track: Track
) -> tuple[OpenModel, "CountedPassages", bool]:
    """Check the texts, and then open the model. Return both, and whether the texts are passages of documents.

    Documents are split so that the model embeds every passage whole.
    """
    texts = open_texts(entry, role, config, track)
    count = 0 if isinstance(texts, Library) else count_passages(texts, entry)
    opened = open_model(model, flags)
    opened.check_embeds()
    if not isinstance(texts, Library):
        return opened, CountedPassages(texts, count), False
    embedding, encoder = opened.spec.embedding, opened.encoder
    added = len(opened.encode_text(Text("a"), role).tokens)
    room = (embedding.query_max_len if role == "query" else embedding.passage_max_len) - added
    tokenizer = combine_fingerprints(encoder.backend.to_str(), embedding.split_special_tokens)
    limit = TokenLimit(max(room, 1), lambda text: len(encoder.tokenise(encoder.as_text(text))), tokenizer)
    passages = texts.split(track, limit)
    return opened, CountedPassages(passages, len(passages)), True


@dataclass(frozen=True)
class CountedPassages:
    """Passages that can be read more than once, and whose number is known."""

    passages: Iterable[Passage]
    count: int

    def __iter__(self) -> Iterator[Passage]:
        return iter(self.passages)


def _write_vectors(
    path: Path, opened: OpenModel, passages: CountedPassages, config: EmbedConfig, track: Track
) -> Iterator[str]:
    """Write the vectors, and return the lines of the record of their origin."""
    width = config.truncate_dim or opened.base.vector_width
    opened.base.check_vector_sizes([width], "--truncate_dim")
    check_space(path.parent, 4 * passages.count * width, "the output", "choose another disk")
    engine = Engine(opened, track)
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
