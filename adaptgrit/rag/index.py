"""Searches a corpus by vectors, keywords or both. What is costly to compute is kept in the cache."""

import itertools
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import xxhash

from adaptgrit.dataset.cache import CacheTable, private_folder, record_sources
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.readers.source import combine_fingerprints
from adaptgrit.dataset.reading import Passage
from adaptgrit.inference.engine import Engine
from adaptgrit.model.grit import truncate_vectors
from adaptgrit.retrieval.bm25 import Bm25Index
from adaptgrit.retrieval.search import FUSION_DEPTH, Ranking, fuse
from adaptgrit.utils.files import writing_folder
from adaptgrit.utils.progress import track

logger = logging.getLogger(__name__)

# Vectors are saved after this many passages, so an interrupted command loses little.
_PASSAGES_PER_WRITE = 512
# A smaller corpus is indexed for BM25 as quickly as its index would load.
_FEWEST_PASSAGES_TO_CACHE_BM25 = 2000
# Raise this with any change to `search_terms`.
_TERMS_VERSION = 2


@dataclass(frozen=True)
class Hit:
    """A passage that was found for a question, and the cosine of their vectors."""

    passage: Passage
    cosine: float
    # How many of its characters a prompt has room for, if not all.
    length: int | None = None

    @property
    def text(self) -> str:
        return self.passage.text.text[: self.length]


class SearchCorpus:
    """The passages that can be found: all but blank ones and repeats. They are read again whenever they are needed."""

    def __init__(self, name: str, passages: Iterable[Passage]) -> None:
        self.name, self.passages = name, passages
        self.paths: set[Path] = set()
        keys = np.fromiter(map(self._note, passages), np.uint64)
        self.is_searched = np.zeros(len(keys), bool)
        self.is_searched[np.unique(keys, return_index=True)[1]] = True
        self.is_searched &= keys != 0
        self._size = int(self.is_searched.sum())
        self.fingerprint = xxhash.xxh3_128_hexdigest(keys.tobytes())

    def _note(self, passage: Passage) -> int:
        """Note the passage's file. Return a hash that identifies repeated passages, or 0 for a blank one."""
        if passage.path:
            self.paths.add(passage.path)
        return xxhash.xxh3_64_intdigest(passage.text.text.encode()) if passage.text.text.strip() else 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Passage]:
        return itertools.compress(self.passages, self.is_searched)

    @cached_property
    def keywords(self) -> Bm25Index:
        """The BM25 index. The cache keeps the newest one for each corpus name."""
        texts = (passage.text.text for passage in self)
        if len(self) < _FEWEST_PASSAGES_TO_CACHE_BM25:
            return Bm25Index.build(texts)
        entry = private_folder("index") / f"bm25-{combine_fingerprints(self.name, _TERMS_VERSION)}"
        try:
            index = Bm25Index.load(entry / self.fingerprint)
        except (OSError, ValueError, EOFError, KeyError):
            index = Bm25Index.build(texts)
            shutil.rmtree(entry, ignore_errors=True)
            # `CacheTable` warns of a cache that cannot be written.
            with suppress(OSError), writing_folder(entry / self.fingerprint, is_private=True) as staging:
                index.save(staging)
        record_sources(entry, self.paths)
        return index


def search(
    engine: Engine,
    corpus: SearchCorpus,
    questions: Sequence[Text],
    retrieval: str,
    count: int,
    vectors: Iterable[torch.Tensor] | None = None,
) -> list[list[Hit]]:
    """Return up to `count` sources for each question, best first.

    Args:
        retrieval: "dense", "bm25" or "hybrid". Whichever ranks them, each source comes with its cosine.
        vectors: The corpus's vectors in chunks. By default, they come from the cache or are computed.
    """
    queries, depth = engine.embed_all(questions, "query"), max(count, FUSION_DEPTH)
    dense, keywords = (Ranking(len(questions), len(corpus), depth) for _ in range(2))
    if retrieval != "dense":
        corpus.keywords.fill(keywords, (question.keywords for question in questions))
    if retrieval == "bm25":
        # A passage that shares no word with the question has not been found.
        best = [row[scores > 0][:count] for row, scores in zip(keywords.passages, keywords.scores, strict=True)]
    else:
        if vectors is None:
            vectors = cached_vectors(engine, track(corpus, "Indexing"))
        for chunk in vectors:
            queries = truncate_vectors(queries, chunk.shape[1])
            dense.add_passages(queries, chunk)
        best = list((dense.passages if retrieval == "dense" else fuse(dense, keywords))[:, :count])
    wanted = {int(number) for row in best for number in row}
    found = {number: passage for number, passage in enumerate(corpus) if number in wanted}
    known = [dict(zip(*row, strict=True)) for row in zip(dense.passages, dense.scores, strict=True)]
    sources = []
    for query, numbers, cosines in zip(queries, best, known, strict=True):
        # What only keywords have found has no cosine yet.
        others = [number for number in numbers if retrieval == "bm25" or number not in cosines]
        if others:
            embedded = torch.cat([*cached_vectors(engine, (found[number] for number in others), is_whole=False)])
            cosines |= zip(others, (truncate_vectors(embedded, len(query)) @ query).tolist(), strict=True)
        sources.append([Hit(found[number], float(cosines[number])) for number in numbers])
    return sources


def cached_vectors(engine: Engine, passages: Iterable[Passage], is_whole: bool = True) -> Iterator[torch.Tensor]:
    """Yield the passages' vectors in chunks. Only those that this model has not embedded before are embedded.

    If they are a whole corpus, the cache then forgets the passages that its files no longer have.
    """
    remaining, num_new, num_texts = iter(passages), 0, 0
    with closing(CacheTable(engine.cache_key)) as cache:
        while chunk := list(itertools.islice(remaining, _PASSAGES_PER_WRITE)):
            keys = [text_fingerprint(passage.text) for passage in chunk]
            sources = {key: passage.path for key, passage in zip(keys, chunk, strict=True)}
            stored = cache.get(sources)
            new = {key: passage.text for key, passage in zip(keys, chunk, strict=True) if key not in stored}
            if new:
                # A count of `passages` stands still while a chunk is embedded, which takes minutes on a CPU.
                rows = engine.embed_all(track(new.values(), "Embedding new passages"), "document").numpy()
                fresh = {key: row.tobytes() for key, row in zip(new, rows, strict=True)}
                cache.put(fresh, sources)
                stored |= fresh
            num_new, num_texts = num_new + len(new), num_texts + len(chunk)
            joined = bytearray().join(stored[key] for key in keys)
            yield torch.frombuffer(joined, dtype=torch.float32).view(len(keys), -1)
        if is_whole:
            cache.forget_edited()
            logger.info("Passages embedded: %s. Already in the index: %s.", f"{num_new:,}", f"{num_texts - num_new:,}")


def text_fingerprint(text: Text) -> str:
    """Return a hash of all that a text's vector depends on, besides the model."""
    return xxhash.xxh3_128_hexdigest(f"{text.instruction}\0{text.text}".encode())
