"""A corpus to search, with its vectors and its keyword index. What is costly to compute is kept in the cache."""

import itertools
import logging
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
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
from adaptgrit.rag.token_states import TokenStates, text_hash
from adaptgrit.retrieval.bm25 import Bm25Index
from adaptgrit.utils.files import writing_folder
from adaptgrit.utils.progress import track

logger = logging.getLogger(__name__)

# Vectors are saved after this many passages, so an interrupted command loses little.
_PASSAGES_PER_WRITE = 512
# A smaller corpus is indexed for BM25 as quickly as its index would load.
_FEWEST_PASSAGES_TO_CACHE_BM25 = 2000
# Raise this with any change to `search_terms`.
_TERMS_VERSION = 2


class SearchCorpus:
    """The passages that can be found: all but blank ones and repeats. They are read again whenever they are needed."""

    def __init__(self, name: str, passages: Iterable[Passage]) -> None:
        self.name, self.passages = name, passages
        self.paths: set[Path] = set()
        self._num_characters = 0
        keys = self._hashes = np.fromiter(map(self._note, passages), np.uint64)
        self.is_searched = np.zeros(len(keys), bool)
        self.is_searched[np.unique(keys, return_index=True)[1]] = True
        self.is_searched &= keys != 0
        self._size = int(self.is_searched.sum())
        self.mean_characters = self._num_characters / max(1, len(keys))
        self.fingerprint = xxhash.xxh3_128_hexdigest(keys.tobytes())

    def _note(self, passage: Passage) -> int:
        """Note the passage's file. Return a hash that identifies repeated passages, or 0 for a blank one."""
        self._num_characters += len(passage.text.text)
        if passage.path:
            self.paths.add(passage.path)
        return text_hash(passage.text) if passage.text.text.strip() else 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Passage]:
        return itertools.compress(self.passages, self.is_searched)

    def forget_stale_states(self, engine: Engine) -> None:
        """Delete the model's token states of the passages that have been edited out of the corpus's files."""
        TokenStates(engine).forget_absent(self.paths, self._hashes)

    def select(self, indices: Collection[int]) -> dict[int, Passage]:
        """Return the passages at these indices, in one pass."""
        return {index: passage for index, passage in enumerate(self) if index in indices}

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


def cached_vectors(
    engine: Engine, passages: Iterable[Passage], is_whole: bool = True, keeps_states: bool = False
) -> Iterator[torch.Tensor]:
    """Yield the passages' vectors in chunks. Only those that this model has not embedded before are embedded.

    If they are a whole corpus, the cache then forgets the passages that its files no longer have. With
    `keeps_states`, the token states of the new passages are kept too, for reranking.
    """
    remaining, num_new, num_texts = iter(passages), 0, 0
    with closing(CacheTable(engine.cache_key)) as cache:
        while chunk := list(itertools.islice(remaining, _PASSAGES_PER_WRITE)):
            keys = [text_fingerprint(passage.text) for passage in chunk]
            sources = {key: passage.path for key, passage in zip(keys, chunk, strict=True)}
            stored = cache.get(sources)
            new = {key: passage for key, passage in zip(keys, chunk, strict=True) if key not in stored}
            if new:
                # A count of `passages` stands still while a chunk is embedded, which takes minutes on a CPU.
                tracked = track(new.values(), "Embedding new passages")
                if keeps_states:
                    rows = torch.cat([*TokenStates(engine).embed(tracked)])
                else:
                    rows = engine.embed_all((passage.text for passage in tracked), "document")
                fresh = {key: row.numpy().tobytes() for key, row in zip(new, rows, strict=True)}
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
