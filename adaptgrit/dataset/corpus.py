"""Tokenised sources, and the examples that a run takes from each."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import xxhash

from adaptgrit.dataset.readers.source import Source
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.store import TokenStore
from adaptgrit.dataset.tokens import Tokens

Kind = Literal["pairs", "conversations"]
SequenceKind = Literal["queries", "positives", "passages", "conversations"]


@dataclass(frozen=True)
class TokenizedDataset:
    """One tokenised source.

    `pairs` and `conversations` are index tables, with an entry for each example that --source_max_rows and any split
    leave. An entry says where its sequences are in `store`: `count` of them, from number `first`. A pair's are its
    query, its `num_positives` positives and then its negatives. A sequence's key is a hash of its tokens.
    """

    source: Source
    fingerprint: str
    store: TokenStore
    pairs: np.ndarray
    conversations: np.ndarray
    encoder: Encoder
    weight: float = 1.0
    from_cache: bool = False
    # How many examples --eval_fraction put on the other side of the split.
    num_split_off: int = 0

    @property
    def example_fingerprint(self) -> str:
        """A hash of the source's examples, as tokens. Unlike `fingerprint`, it changes with how the rows are read."""
        tables = (self.store.pairs["key"], self.store.pairs["num_positives"], self.store.conversations["key"])
        return xxhash.xxh3_128_hexdigest(b"".join(table.tobytes() for table in tables))

    def in_store(self, store: TokenStore, source: Source) -> "TokenizedDataset":
        """Return the examples of the same rows from another store, which holds the tokens of `source`."""
        pairs, conversations = (
            table[np.isin(table["row"], own["row"])]
            for table, own in ((store.pairs, self.pairs), (store.conversations, self.conversations))
        )
        return replace(self, source=source, store=store, pairs=pairs, conversations=conversations)

    @property
    def positive_texts(self) -> np.ndarray:
        """The `text_key` of each positive, in the order of the pairs."""
        return self.store.sequences["text"][self.sequence_numbers("positives")]

    def locate(self, example: Any) -> dict[str, Any]:
        """Return the file, line and row number, from 1, of an entry of `pairs` or `conversations`."""
        return {"file": self.source.name, "line": int(example["line"]), "row": int(example["row"]) + 1}

    def examples(self, kind: Kind) -> np.ndarray:
        return self.pairs if kind == "pairs" else self.conversations

    def sequence_numbers(self, kind: SequenceKind) -> np.ndarray:
        """Return the store's indices of all sequences of this kind, in the order of their examples."""
        if kind == "queries":
            return self.pairs["first"]
        if kind == "conversations":
            firsts, counts = self.conversations["first"], self.conversations["count"]
        else:
            firsts = self.pairs["first"] + 1
            counts = self.pairs["num_positives"] if kind == "positives" else self.pairs["count"] - 1
        return np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())

    def sequence_keys(self, kind: SequenceKind) -> np.ndarray:
        """Return the hashes (`Tokens.key`) of all sequences of this kind, in the order of their examples."""
        return self.store.sequences["key"][self.sequence_numbers(kind)]


@dataclass(frozen=True)
class Corpus:
    """All tokenised sources of the training data, or of the held-out data."""

    parts: tuple[TokenizedDataset, ...]
    # The sorted keys of passages that belong to the other side of a split, and so must not be negatives here.
    excluded_negatives: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    def count(self, kind: Kind) -> int:
        return sum(len(part.examples(kind)) for part in self.parts)

    @property
    def has_chats(self) -> bool:
        return any(part.store.summary.num_chats for part in self.parts)

    @property
    def fingerprints(self) -> list[str]:
        return [part.fingerprint for part in self.parts]

    def supervised_ids(self) -> set[int]:
        """Return the distinct tokens in a sample of the replies."""
        return {token for part in self.parts for token in part.store.supervised_ids(part.conversations)}

    def shared_instruction(self, role: str) -> str | None:
        """Return the instruction that all queries, or all passages, have; None if they differ."""
        found = self._instructions(role)
        return found.pop() if len(found) == 1 else None

    def decode(self, tokens: Tokens, role: str) -> str:
        """Return a "query" or a "passage" as the model reads it, less its instruction."""
        return self.parts[0].encoder.decode_text(tokens, self._instructions(role))

    def _instructions(self, role: str) -> set[str]:
        return {text for part in self.parts for text in part.store.summary.instructions.get(role, [])}

    def prompt_instruction(self, role: str, of_flag: str | None) -> str:
        """Return the trained model's instruction for a role: the one that all such texts share, or else the flag's."""
        return self.shared_instruction(role) or of_flag or ""

    def are_positives(self, query_key: int, passage_keys: np.ndarray) -> np.ndarray:
        """Return a mask of the passages that are known positives of the query.

        This is as fast for a query with a million known positives as for a query with one.
        """
        return is_among(passage_keys, self._positives_of(query_key))

    def find_positives(self, query_key: int, ordered_keys: np.ndarray) -> np.ndarray:
        """Return the indices of the query's known positives in an array of sorted, distinct passage keys."""
        positives = self._positives_of(query_key)
        # Look up the shorter array in the longer one.
        if len(ordered_keys) <= len(positives):
            return np.flatnonzero(is_among(ordered_keys, positives))
        return ordered_keys.searchsorted(distinct(positives[is_among(positives, ordered_keys)]))

    def _positives_of(self, query_key: int) -> np.ndarray:
        """Return the sorted keys of every passage that any row, of any source, gives as a positive of this query."""
        queries, positives = self._query_positive_keys
        key = np.uint64(query_key)
        return positives[queries.searchsorted(key, "left") : queries.searchsorted(key, "right")]

    @cached_property
    def _query_positive_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """Two aligned arrays with the keys of every (query, positive), sorted by query and then by positive."""
        queries = np.concatenate(
            [np.repeat(part.sequence_keys("queries"), part.pairs["num_positives"]) for part in self.parts]
        )
        positives = np.concatenate([part.sequence_keys("positives") for part in self.parts])
        order = np.lexsort((positives, queries))
        return queries[order], positives[order]


def distinct(keys: np.ndarray) -> np.ndarray:
    """Return the unique keys, sorted. `np.unique` takes several times the memory for millions of keys."""
    ordered = np.sort(keys)
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_first]


def is_among(keys: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Return a mask that says, for each key, whether the sorted array `ordered` holds it. Leaner than `np.isin`."""
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return ordered.take(ordered.searchsorted(keys), mode="clip") == keys
