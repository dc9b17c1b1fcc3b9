"""`adaptgrit ask`: one model retrieves passages, and then answers from them."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from adaptgrit.config.inference import AskConfig
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.passages import Passages, open_passages
from adaptgrit.errors import InputError, summarise
from adaptgrit.inference.embedding import count_passages
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.model import prompt_tokens
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.inference.search import Ranking
from adaptgrit.losses.contrastive import truncated
from adaptgrit.progress import Track

_ROWS_PER_CHUNK = 8192
# A model that embeds only the opening of a passage may still read on in it.
_SOURCE_TOKENS = 512
# Repeats of a passage are shown once, so more are fetched than are needed.
_SPARE_SOURCES = 32
# Rounding to bf16 leaves more than this of a vector's cosine with itself.
_SAME_VECTOR = 0.995


def ask_corpus(config: AskConfig, track: Track) -> dict[str, Any]:
    passages = open_passages(config.corpus, "document", config.texts)
    count, opened = count_passages(passages, config.corpus), open_model(config.model, config.load)
    stored = _open_vectors(config.vectors, count, opened.base.vector_width) if config.vectors else None
    num_fixed = len(prompt_tokens(opened, _with_sources(config.prompt, [""] * config.num_sources), config.sampling))
    engine = Engine(opened, track)

    query = truncated(engine.embed_all([Text(config.prompt)], "query"), None if stored is None else stored.shape[1])
    if stored is None:
        chunks = engine.embed((passage.text for passage in track(passages, "Embedding", count)), "document")
    else:
        chunks = _checked_chunks(stored, passages, engine, config)
    ranking = Ranking(1, count, _SPARE_SOURCES * config.num_sources)
    for chunk in chunks:
        ranking.add_passages(query, chunk)
    scores = dict(zip(ranking.passages[0].tolist(), ranking.scores[0].tolist(), strict=True))
    found: dict[str, dict[str, Any]] = {
        passage.text.text: {"id": passage.name, "score": scores[number], "text": passage.text.text}
        for number, passage in enumerate(passages)
        if number in scores and passage.text.text.strip()
    }
    texts = sorted(found, key=lambda text: -found[text]["score"])[: config.num_sources]

    room = (opened.base.max_positions or 2**62) - num_fixed
    room -= min(config.sampling.max_new_tokens, room // 2)
    each = min(max(_SOURCE_TOKENS, opened.settings.batch.passage_max_len), room // max(1, len(texts)))
    prompt = _with_sources(config.prompt, [_cut(opened, text, each) for text in texts])
    (answer,) = engine.generate([prompt_tokens(opened, prompt, config.sampling)], config.sampling)
    return {"answer": answer.strip(), "sources": [found[text] for text in texts]}


def _with_sources(question: str, texts: list[str]) -> str:
    sources = "".join(f"[{number}] {text}\n\n" for number, text in enumerate(texts, 1))
    return f"Answer the question from these passages.\n\n{sources}Question: {question}"


def _cut(opened: OpenModel, text: str, num_tokens: int) -> str:
    offsets = opened.encoder.backend.encode(opened.encoder.opening(text, num_tokens), add_special_tokens=False).offsets
    return text if len(offsets) <= num_tokens else text[: offsets[num_tokens][0]]


def _open_vectors(name: str, count: int, width: int) -> np.ndarray:
    remedy = "Write it with `adaptgrit embed`, from this corpus and this model."
    try:
        vectors = np.lib.format.open_memmap(Path(name).expanduser(), "r")
    except (OSError, ValueError) as error:
        raise InputError(f"--vectors {name} cannot be read: {summarise(error)}.\n{remedy}") from None
    if vectors.ndim != 2 or vectors.dtype.kind != "f" or len(vectors) != count or not 0 < vectors.shape[1] <= width:
        raise InputError(
            f"--vectors {name} holds {vectors.dtype} {list(vectors.shape)}, and there are {count:,} passages of "
            f"{width} values.\n{remedy}"
        )
    return vectors


def _checked_chunks(
    stored: np.ndarray, passages: Passages, engine: Engine, config: AskConfig
) -> Iterator[torch.Tensor]:
    """Another model's vectors would give plausible nonsense, so a few are computed again."""
    stride = max(1, (len(stored) - 1) // 2)
    again = engine.embed_all((passage.text for passage in itertools.islice(passages, 0, None, stride)), "document")
    cosines = (truncated(again, stored.shape[1]) * torch.tensor(stored[::stride], dtype=torch.float32)).sum(1)
    if not cosines.min() >= _SAME_VECTOR:
        raise InputError(
            f"--vectors {config.vectors} does not hold this model's vectors for {config.corpus}.\n"
            "Write it again with `adaptgrit embed`, with the same model and length limit."
        )
    for first in range(0, len(stored), _ROWS_PER_CHUNK):
        yield torch.tensor(stored[first : first + _ROWS_PER_CHUNK], dtype=torch.float32)
