"""`adaptgrit ask`: one model retrieves passages, and then answers from them."""

import itertools
import logging
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from adaptgrit.config.inference import AskConfig
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.keys import distinct
from adaptgrit.dataset.passages import Passages, open_passages
from adaptgrit.dataset.sources.source import system_refusal
from adaptgrit.errors import InputError, summarise
from adaptgrit.inference.embedding import count_passages
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.model import prompt_tokens
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.model.pooling import truncate_vectors
from adaptgrit.progress import Track
from adaptgrit.retrieval.search import PASSAGES_PER_CHUNK

logger = logging.getLogger(__name__)

# A source may have this many tokens in the prompt, even if the model embeds fewer of them.
_SOURCE_TOKENS = 512
# The maximum number of sources for a model that states no context length.
_MAX_SOURCES = 10_000
# A vector's cosine with a recomputed copy of itself stays above this, even after rounding to bf16.
_MIN_SELF_COSINE = 0.995


def ask_corpus(config: AskConfig, track: Track) -> dict[str, Any]:
    """Retrieve the passages nearest to the prompt, and answer from them. Return the "answer" and its "sources"."""
    passages = open_passages(config.corpus, "document", config.texts)
    count, opened = count_passages(passages, config.corpus), open_model(config.model, config.load)
    opened.check_embeds()
    stored = _open_vectors(config.vectors, count, opened.base.vector_width) if config.vectors else None
    keys = np.fromiter((_passage_key(passage.text.text) for passage in passages), np.uint64, count)
    num_sources = min(config.num_sources, int(np.count_nonzero(distinct(keys))))
    tokens_per_source = _tokens_per_source(opened, config, num_sources)
    engine = Engine(opened, track)

    query = truncate_vectors(
        engine.embed_all([Text(config.prompt)], "query"), None if stored is None else stored.shape[1]
    )
    if stored is None:
        chunks = engine.embed((passage.text for passage in track(passages, "Embedding", count)), "document")
    else:
        chunks = _checked_chunks(stored, passages, engine, config)
    scores = np.concatenate([(query @ chunk.T)[0].numpy() for chunk in chunks])
    ranks = {number: rank for rank, number in enumerate(_best_distinct(scores, keys, num_sources))}
    found = sorted(
        ((number, passage) for number, passage in enumerate(passages) if number in ranks),
        key=lambda item: ranks[item[0]],
    )

    prompt = opened.answer_prompt.fill(
        config.prompt, [_truncate(opened, passage.text.text, tokens_per_source) for _, passage in found]
    )
    (answer,) = engine.generate([prompt_tokens(opened, prompt, config.sampling)], config.sampling)
    sources = [
        {"id": passage.name, "score": float(scores[number]), "text": passage.text.text} for number, passage in found
    ]
    return {"answer": answer.strip(), "sources": sources}


def _passage_key(text: str) -> int:
    """Return a hash that identifies duplicate passages, or 0 for a blank passage."""
    return xxhash.xxh3_64_intdigest(text.encode()) if text.strip() else 0


def _best_distinct(scores: np.ndarray, keys: np.ndarray, count: int) -> list[int]:
    """Return the indices of the `count` best passages, best first, skipping blank ones and duplicates."""
    order = np.argsort(-scores, kind="stable")
    order = order[keys[order] != 0]
    return order[np.sort(np.unique(keys[order], return_index=True)[1])[:count]].tolist()


def _tokens_per_source(opened: OpenModel, config: AskConfig, num_sources: int) -> int:
    """Return the token limit of each source, within its share of the context left by the question and the reply.

    Raise `InputError` if there are so many sources that their numbering alone would fill the context.
    """

    def num_fixed_tokens(count: int) -> int:
        return len(prompt_tokens(opened, opened.answer_prompt.fill(config.prompt, [""] * count), config.sampling))

    def overflows(count: int) -> bool:
        try:
            num_fixed_tokens(count)
        except InputError:
            return True
        return False

    # Raise any error in the question itself here, so that it is not blamed on --num_sources.
    num_fixed_tokens(1)
    counts = range(1, min(num_sources, opened.base.max_positions or _MAX_SOURCES) + 1)
    if num_sources not in counts or overflows(num_sources):
        raise InputError(
            f"--num_sources is {config.num_sources:,}, and the model's context has room for no more than "
            f"{bisect_left(counts, True, key=overflows):,}, even if they are empty.\nGive fewer."
        )
    room = (opened.base.max_positions or 2**62) - num_fixed_tokens(num_sources)
    share = (room - min(config.sampling.max_new_tokens, room // 2)) // num_sources
    if not share:
        logger.warning("The context has no room for any text of the sources. Lower --num_sources, or shorten --prompt.")
    return min(max(_SOURCE_TOKENS, opened.spec.embedding.passage_max_len), share)


def _truncate(opened: OpenModel, text: str, num_tokens: int) -> str:
    """Return the text of the first `num_tokens` tokens."""
    offsets = opened.encoder.backend.encode(opened.encoder.excerpt(text, num_tokens), add_special_tokens=False).offsets
    return text if len(offsets) <= num_tokens else text[: offsets[num_tokens][0]]


def _open_vectors(name: str, count: int, width: int) -> np.ndarray:
    """Return the --vectors file as a memory map, after checking its dtype and shape against the corpus and model."""
    remedy = "Write it with `adaptgrit embed`, from this corpus and this model"
    try:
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


def _checked_chunks(
    stored: np.ndarray, passages: Passages, engine: Engine, config: AskConfig
) -> Iterator[torch.Tensor]:
    """Yield the stored vectors in fp32 chunks, after checking a few of them by embedding their passages again.

    Without the check, another model's vectors would give plausible but meaningless results.
    """
    stride = max(1, (len(stored) - 1) // 2)
    fresh = engine.embed_all((passage.text for passage in itertools.islice(passages, 0, None, stride)), "document")
    cosines = (truncate_vectors(fresh, stored.shape[1]) * torch.tensor(stored[::stride], dtype=torch.float32)).sum(1)
    if not cosines.min() >= _MIN_SELF_COSINE:
        raise InputError(
            f"--vectors {config.vectors} does not hold this model's vectors for {config.corpus}.\n"
            "Write it again with `adaptgrit embed`, with the same model and length limit."
        )
    for first in range(0, len(stored), PASSAGES_PER_CHUNK):
        yield torch.tensor(stored[first : first + PASSAGES_PER_CHUNK], dtype=torch.float32)
