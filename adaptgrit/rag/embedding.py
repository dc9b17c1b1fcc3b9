"""`adaptgrit embed`: writes the vectors of texts or documents to a .npy file, which `ask --vectors` reads back.

Beside NAME.npy goes NAME.origin.jsonl, whose first line describes the model, and each further line is the hash of one
text. For documents, NAME.ids.jsonl has each passage's id and text.
"""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from adaptgrit.config.commands import EmbedConfig, LoadConfig, Role, TextReadingConfig
from adaptgrit.config.flags import InMemory, LoadedModel
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.readers.source import combine_fingerprints, system_refusal
from adaptgrit.dataset.reading import Passage, Passages
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.model.grit import truncate_vectors
from adaptgrit.rag.documents.document import TokenLimit
from adaptgrit.rag.documents.library import Library, open_texts
from adaptgrit.rag.index import SearchCorpus, text_fingerprint
from adaptgrit.retrieval.search import PASSAGES_PER_CHUNK
from adaptgrit.utils.errors import InputError, RunError, summarise
from adaptgrit.utils.files import check_space
from adaptgrit.utils.ownership import WriteOutput, claiming_file
from adaptgrit.utils.progress import track

logger = logging.getLogger(__name__)

_REMEDY = "Run `adaptgrit embed` again, or leave --vectors out, since `ask` keeps its own index"
# A unit vector is usually within this distance of a recomputed copy of itself, even after rounding to bf16.
_NEAR_ENOUGH = 0.1
# Some models amplify rounding past that. Both vectors may have been rounded, and within the modules too.
_ROUNDING_MARGIN = 4


@dataclass(frozen=True)
class _CountedPassages:
    """Passages that can be read more than once, and whose number is known."""

    passages: Iterable[Passage]
    count: int

    def __iter__(self) -> Iterator[Passage]:
        return iter(self.passages)


def embed_file(config: EmbedConfig) -> Path:
    """Write a vector for each text of the input to --output, and return its path."""
    target = Path(config.output).expanduser()
    origin_path, ids_path = _beside(target, "origin"), _beside(target, "ids")
    with ExitStack() as claims:
        writing = claims.enter_context(claiming_file(target, "--output", overwrite=True))
        opened, passages, are_documents = open_with_texts(
            config.model, config.load, config.input, config.role, config.texts
        )
        writing_origin = claims.enter_context(claiming_file(origin_path, "--output", overwrite=True))
        if are_documents:
            writing_ids = claims.enter_context(claiming_file(ids_path, "--output", overwrite=True))
        with writing() as staging:
            origin = _write_vectors(staging, opened, passages, config)
            with writing_origin() as origin_staging, origin_staging.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(entry) + "\n" for entry in origin)
            if are_documents:
                write_jsonl(writing_ids, ({"id": each.name, "text": each.text.text} for each in passages))
                logger.info("Each vector's id and text is in %s.", ids_path)
    if not are_documents and ids_path.is_file():
        # The ids of the vectors that were replaced go too, unless the file is the user's or the input.
        with suppress(InputError), claiming_file(ids_path, "--output", overwrite=True):
            if isinstance(config.input, InMemory) or ids_path.resolve() != Path(config.input).expanduser().resolve():
                ids_path.unlink()
    return target


def open_with_texts(
    model: str | LoadedModel, flags: LoadConfig, entry: str | InMemory, role: Role, config: TextReadingConfig
) -> tuple[OpenModel, _CountedPassages, bool]:
    """Check the texts, and then open the model. Return both, and whether the texts are passages of documents.

    Documents are split so that the model embeds every passage whole.
    """
    texts = open_texts(entry, role, config)
    count = 0 if isinstance(texts, Library) else _count_passages(texts, str(entry))
    opened = open_model(model, flags)
    opened.check_embeds()
    if not isinstance(texts, Library):
        return opened, _CountedPassages(texts, count), False
    embedding, encoder = opened.spec.embedding, opened.encoder
    max_length = embedding.query_max_len if role == "query" else embedding.passage_max_len
    # The instruction and the special tokens count towards the limit too.
    room = max_length - len(opened.encode_text(Text("a"), role).tokens)
    tokenizer = combine_fingerprints(encoder.backend.to_str(), embedding.split_special_tokens)
    limit = TokenLimit(max(room, 1), lambda text: len(encoder.tokenise(encoder.as_text(text))), tokenizer)
    passages = texts.split(limit)
    return opened, _CountedPassages(passages, len(passages)), True


def write_jsonl(writing: WriteOutput, rows: Iterable[dict[str, Any]]) -> None:
    """Write the rows to an output file that `claiming_file` has claimed."""
    with writing() as staging, staging.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _write_vectors(path: Path, opened: OpenModel, passages: _CountedPassages, config: EmbedConfig) -> list[Any]:
    """Write the vectors, and return the entries of their origin file."""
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
    model = {
        "model": engine.fingerprint,
        "weights": engine.weights_fingerprint,
        "checkpoint": opened.checkpoint_digest,
        "settings": opened.vector_settings(config.role),
    }
    return [model, *fingerprints]


def _count_passages(passages: Passages, name: str) -> int:
    """Return the number of passages. Warn about blank ones, and raise `InputError` if all are blank.

    Every row is read, so a bad row is reported before the model loads.
    """
    num_texts = num_blank = 0
    first_blank = ""
    for passage in passages:
        num_texts += 1
        if not passage.text.text.strip():
            num_blank += 1
            first_blank = first_blank or passage.name
    if num_blank == num_texts:
        raise InputError(f"{name} has no text.\nGive a file with a text on each line, or in each row.")
    if num_blank:
        logger.warning("%s has blank texts (%d, from %s), which keep their places.", name, num_blank, first_blank)
    return num_texts


def _beside(vectors: Path, kind: str) -> Path:
    return vectors.with_name(f"{vectors.name.removesuffix('.npy')}.{kind}.jsonl")


class StoredVectors:
    """The --vectors of `ask`, which are checked: another model's or corpus's would give plausible, wrong results.

    All that can be checked without the model's weights is checked at once, and the rest by `chunks`.
    """

    def __init__(self, name: str | InMemory, corpus: SearchCorpus, opened: OpenModel, are_documents: bool) -> None:
        self._name, self._corpus = name, corpus
        self._vectors = _open_vectors(name, len(corpus.is_searched), opened.base.vector_width)
        self._origin = None
        if not isinstance(name, InMemory):
            if are_documents:
                _check_same_texts(name, corpus.passages)
            self._origin = _read_origin(name, corpus.passages, opened)

    def chunks(self, engine: Engine) -> Iterator[torch.Tensor]:
        """Return the searched passages' vectors in fp32 chunks."""
        if self._origin:
            # A run and its merge differ by rounding only, so each takes the other's vectors.
            checkpoint = engine.opened.checkpoint_digest
            may_be_same_run = checkpoint == self._origin["checkpoint"] if checkpoint else engine.opened.is_merge
            if self._origin["weights"] != engine.weights_fingerprint and not may_be_same_run:
                raise InputError(f"--vectors {self._name} does not hold this model's vectors.\n{_REMEDY}.")
        return self._read_chunks(engine)

    def _read_chunks(self, engine: Engine) -> Iterator[torch.Tensor]:
        """Yield the chunks, after checking a few vectors by embedding their passages again."""
        stored, corpus = self._vectors, self._corpus
        stride = max(1, (len(stored) - 1) // 2)
        texts = [passage.text for passage in itertools.islice(corpus.passages, 0, None, stride)]
        fresh = truncate_vectors(engine.embed_all(texts, "document"), stored.shape[1])
        distance = float((fresh - torch.tensor(stored[::stride], dtype=torch.float32)).norm(dim=1).max())
        if not (distance <= _NEAR_ENOUGH or distance <= _ROUNDING_MARGIN * engine.measure_rounding(texts, "document")):
            raise InputError(
                f"--vectors {self._name} does not hold this model's vectors for {corpus.name}.\n"
                "Write it again with `adaptgrit embed`, with the same model and length limit."
            )
        for first in range(0, len(stored), PASSAGES_PER_CHUNK):
            rows = slice(first, first + PASSAGES_PER_CHUNK)
            if corpus.is_searched[rows].any():
                yield torch.tensor(stored[rows][corpus.is_searched[rows]], dtype=torch.float32)


def _open_vectors(name: str | InMemory, count: int, width: int) -> np.ndarray:
    """Return the --vectors file as a memory map, after checking its dtype and shape against the corpus and model."""
    remedy = "Write it with `adaptgrit embed`, from this corpus and this model"
    try:
        if isinstance(name, InMemory):
            vectors = np.asarray(name.value)
        else:
            vectors = np.lib.format.open_memmap(Path(name).expanduser(), "r")
    except OSError as error:
        raise system_refusal(f"--vectors {name} cannot be read", error, remedy) from None
    except ValueError as error:
        raise InputError(f"--vectors {name} cannot be read: {summarise(error)}.\n{remedy}.") from None
    if vectors.ndim != 2 or vectors.dtype.kind != "f" or len(vectors) != count or not 0 < vectors.shape[1] <= width:
        raise InputError(
            f"--vectors {name} holds {vectors.dtype} {list(vectors.shape)}, and there are {count:,} passages of "
            f"{width} values.\n{remedy}."
        )
    return vectors


def _check_same_texts(name: str, passages: Iterable[Passage]) -> None:
    """Refuse the vectors of documents unless `embed` recorded these very passages beside them."""
    path = _beside(Path(name), "ids")
    with suppress(OSError, ValueError, KeyError, TypeError), path.expanduser().open("rb") as file:
        if all(json.loads(line)["text"] == each.text.text for line, each in zip(file, passages, strict=True)):
            return
    raise InputError(
        f"{path} is missing, or lists other passages than the documents have now.\n"
        "Leave --vectors out, since `ask` keeps its own index, or run `adaptgrit embed` again."
    )


def _read_origin(name: str, passages: Iterable[Passage], opened: OpenModel) -> dict[str, Any] | None:
    """Check any origin file against every passage and the model's settings. Return which weights it names."""
    path = _beside(Path(name).expanduser(), "origin")
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline())
            pairs = zip(file, passages, strict=True)
            stale = [each.name for line, each in pairs if json.loads(line) != text_fingerprint(each.text)]
        origin, settings = {key: header[key] for key in ("weights", "checkpoint")}, dict(header["settings"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or from another corpus ({summarise(error)}).\n{_REMEDY}.") from None
    if stale:
        others = f", and so have {len(stale) - 1:,} more" if len(stale) > 1 else ""
        raise InputError(f"the corpus's {stale[0]} has changed since {name} was written{others}.\n{_REMEDY}.")
    for setting, value in opened.vector_settings("document").items():
        if settings.get(setting) != value:
            raise InputError(
                f"--vectors {name} was made with the {setting} {settings.get(setting)!r}, "
                f"and this model has {value!r}.\n{_REMEDY}."
            )
    return origin
