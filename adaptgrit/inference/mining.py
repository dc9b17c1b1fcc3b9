"""`adaptgrit mine`: adds to each pair the nearest passages that are not known to match it, with a teacher's scores."""

import dataclasses
import itertools
import json
import logging
from bisect import bisect_left
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adaptgrit.config.commands import LoadConfig, MineConfig, TextReadingConfig
from adaptgrit.config.flags import InMemory, LoadedModel, from_keywords
from adaptgrit.dataset.examples import Pair, Text, gist, plain_name
from adaptgrit.dataset.layouts.fields import as_list, optional_text
from adaptgrit.dataset.readers.locate import locate_sources
from adaptgrit.dataset.reading import LocatedExample, Passage, read_options, read_sources
from adaptgrit.inference.external import ModelKind, build_search, model_kind, retriever_kind, score_pairs
from adaptgrit.inference.opening import open_model
from adaptgrit.model.base.hub import read_conventions
from adaptgrit.retrieval.search import nearest_allowed
from adaptgrit.system.host_memory import release_memory
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.ownership import WriteOutput, claiming_file

logger = logging.getLogger(__name__)

# The teacher scores this many candidates for each negative that is wanted, so that those it drops can be replaced.
_CANDIDATES_PER_NEGATIVE = 2
_MINED_COLUMNS = ("neg", "pos_scores", "neg_scores")

# Returns the passages that --corpus names, and whether they come from documents.
ReadCorpus = Callable[[str | InMemory, TextReadingConfig], tuple[Iterable[Passage], bool]]


def mine_negatives(config: MineConfig, read_corpus: ReadCorpus) -> Path:
    """Write the training pairs with mined hard negatives to --output, and return its path."""
    target = Path(config.output).expanduser()
    with claiming_file(target, "--output", config.overwrite) as writing:
        _mine(config, writing, read_corpus)
    return target


def _mine(config: MineConfig, writing: WriteOutput, read_corpus: ReadCorpus) -> None:
    rows, corpus = _read(config, read_corpus)
    pairs = [row.example for row in rows if isinstance(row.example, Pair)]
    kind = retriever_kind(config.model, config.load)
    teacher = _Teacher(config.teacher, config.load) if config.teacher else None
    count = config.num_negatives * (_CANDIDATES_PER_NEGATIVE if teacher else 1)
    pairs, found, num_above = _find_candidates(pairs, corpus, kind, count, config)
    if teacher:
        release_memory()
        mined = teacher.review(pairs, found, config)
    else:
        mined = [
            Pair(pair.query, pair.positives, (*pair.negatives, *new)) for pair, new in zip(pairs, found, strict=True)
        ]
    with writing() as staging, staging.open("w", encoding="utf-8") as file:
        for row in _output_rows(rows, mined):
            file.write(json.dumps(row, ensure_ascii=False, default=_as_json) + "\n")

    added = [len(after.negatives) - len(before.negatives) for before, after in zip(pairs, mined, strict=True)]
    counts = [f"{number:,}" for number in (sum(added), len(pairs), len(corpus))]
    logger.info("Added %s negatives to %s pairs, from %s passages.", *counts)
    num_short = sum(count < config.num_negatives for count in added)
    if num_short:
        logger.warning(
            "%s pairs got fewer than %d, within the range and the margin.", f"{num_short:,}", config.num_negatives
        )
    if teacher:
        logger.info("To learn from the teacher's scores, train with %s.", teacher.training_flags(config.num_negatives))
    elif num_above:
        logger.info(
            "%s of them outscore a positive, and may be unmarked matches; --margin or --teacher leaves those out.",
            f"{num_above:,}",
        )


def _read(config: MineConfig, read_corpus: ReadCorpus) -> tuple[list[LocatedExample], dict[str, Text]]:
    """Return the pairs and the grounded rows that have none, and the candidate passages keyed by `gist`.

    Passages that differ only in letter case, spacing or instruction count as one candidate.
    """
    options = read_options(config.reading)
    sources = [source for entry in config.train_data for source in locate_sources(entry, options, "train")]
    rows = read_sources(sources, "embedding", dataclasses.replace(config.reading, text_field=None), keeps_grounded=True)
    pairs = [row.example for row in rows if isinstance(row.example, Pair)]
    if not pairs:
        raise InputError('--train_data has no retrieval pairs.\nGive rows with "query" and "pos".')
    texts = [text for pair in pairs for text in pair.positives + pair.negatives]
    if config.search.corpus:
        passages, _ = read_corpus(config.search.corpus, config.search.texts(config.reading))
        # Corpus passages default to the positives' instruction, or its absence alone would give a negative away.
        default_instruction = texts[0].instruction
        texts += [Text(each.text.text, each.text.instruction or default_instruction) for each in passages]
    candidates: dict[str, Text] = {}
    for text in texts:
        candidates.setdefault(gist(text.text), text)
    return rows, candidates


def _find_candidates(
    pairs: list[Pair], corpus: dict[str, Text], kind: ModelKind, count: int, config: MineConfig
) -> tuple[list[Pair], list[list[Text]], int]:
    """Return the pairs without any given negative that is a known match, and up to `count` new candidates for each.

    The last value counts the candidates that outscore a positive.
    """
    texts, number_of = list(corpus.values()), {key: number for number, key in enumerate(corpus)}
    known = _KnownMatches(pairs, list(corpus))
    rows_by_query: dict[Text, list[int]] = {}
    for row, pair in enumerate(pairs):
        rows_by_query.setdefault(pair.query, []).append(row)
    queries, gists = list(rows_by_query), [gist(query.text) for query in rows_by_query]
    search = build_search(config.model, kind, config.load, queries, texts)

    def are_negatives(query: int, passages: np.ndarray) -> np.ndarray:
        return ~known.are_matches(gists[query], passages)

    cleaned, num_above = list(pairs), 0
    found: list[list[Text]] = [[] for _ in pairs]
    for query, nearest, scores in nearest_allowed(search, config.range_max, are_negatives):
        if kind == "bm25":
            # A passage that shares no word with the query is no hard negative.
            nearest, scores = nearest[scores > 0], scores[scores > 0]
        for row in rows_by_query[queries[query]]:
            pair = pairs[row]
            lowest = float(search.scores(query, [number_of[gist(text.text)] for text in pair.positives]).min())
            given = {number_of[gist(text.text)]: text for text in pair.negatives}
            kept = dict(itertools.compress(given.items(), are_negatives(query, np.fromiter(given, np.int64))))
            ranks = _choose_ranks(nearest, scores, lowest, kept, count, config)
            cleaned[row] = Pair(pair.query, pair.positives, tuple(kept.values()))
            found[row] = [texts[number] for number in nearest[ranks]]
            num_above += int((scores[ranks] > lowest).sum())
    return cleaned, found, num_above


def _choose_ranks(
    nearest: np.ndarray, scores: np.ndarray, lowest: float, kept: Container[int], count: int, config: MineConfig
) -> list[int]:
    """Return the ranks in `nearest` of the passages to add as negatives.

    They are the best ranks from --range_min on that score at least --margin below `lowest`, the score of the row's
    weakest positive. Passages in `kept`, which the row already has as negatives, are skipped.
    """
    first = config.range_min
    if config.margin is not None:
        # Clamp the threshold: no score is below -1, and a huge margin could overflow fp32.
        highest = np.float32(max(lowest - config.margin, -2))
        first = max(first, bisect_left(scores, True, key=lambda score: score <= highest))
    unused = (rank for rank in range(first, len(nearest)) if nearest[rank] not in kept)
    return list(itertools.islice(unused, min(count, len(nearest))))


class _KnownMatches:
    """Tests whether passages match a query, by comparing them with the query's text and with its positives.

    Two texts match if either one ends with all the words of the other. Suffixes count because a corpus may put a title
    before a text that a pair holds without it.

    Texts are sorted by their reversed spelling, so all those that end with a given text follow it in one contiguous
    span. Two texts then match exactly if their spans overlap, which one binary search decides however many positives a
    query has.
    """

    def __init__(self, pairs: Sequence[Pair], passage_gists: Sequence[str]) -> None:
        known: dict[str, set[str]] = {}
        for pair in pairs:
            query = gist(pair.query.text)
            known.setdefault(query, {query}).update(gist(text.text) for text in pair.positives)
        ordered = sorted(f"{text[::-1]} " for text in {*passage_gists, *known})

        def span(text: str) -> tuple[int, int]:
            # "!" is the character after the space, so it sorts just past every text that has this suffix.
            return bisect_left(ordered, f"{text[::-1]} "), bisect_left(ordered, f"{text[::-1]}!")

        self._passage_spans = np.array([span(text) for text in passage_gists])
        # For each query: the sorted starts of its spans, and the running maximum of their ends.
        self._known_spans = {
            query: np.maximum.accumulate(sorted(map(span, texts))).T.copy() for query, texts in known.items()
        }

    def are_matches(self, query_gist: str, passages: np.ndarray) -> np.ndarray:
        """Return a boolean array that says, for each passage index, whether it is known to match the query."""
        starts, ends = self._passage_spans[passages].T
        known_starts, reach = self._known_spans[query_gist]
        num_before = known_starts.searchsorted(ends)
        return (num_before > 0) & (reach[num_before - 1] > starts)


class _Teacher:
    """A model that scores the candidates. It is checked here, before any model loads."""

    def __init__(self, name: str | LoadedModel, flags: LoadConfig) -> None:
        # Of MODEL's flags, it takes those that are not about one model.
        shared = {key: getattr(flags, key) for key in ("dtype", "trust_remote_code", "micro_batch_tokens")}
        self.name, self.flags = name, from_keywords(LoadConfig, **shared)
        self.kind = model_kind(name, self.flags)
        if self.kind == "bm25":
            raise InputError(
                "BM25 cannot tell a false negative.\nGive --teacher a cross-encoder or an embedding model."
            )
        opened = open_model(name, self.flags) if self.kind == "decoder" else None
        if opened and not (opened.is_trained or read_conventions(opened.base.files.folder)):
            logger.warning(
                "%s has no sentence-transformers files, so it is taken for a plain language model, whose cosines make "
                "a poor teacher. Give a cross-encoder or an embedding model, unless it is one.",
                name,
            )

    def review(self, pairs: Sequence[Pair], candidates: Sequence[Sequence[Text]], config: MineConfig) -> list[Pair]:
        """Return the pairs with their scores, and with the first of their `candidates` that are no false negatives.

        A false negative is one that the teacher does not score below the row's weakest positive by --teacher_margin.
        The negatives that a row came with all stay.
        """
        wanted = dict.fromkeys(
            (pair.query, text)
            for pair, found in zip(pairs, candidates, strict=True)
            for text in (*pair.positives, *pair.negatives, *found)
        )
        scores = dict(zip(wanted, score_pairs(self.name, self.kind, self.flags, [*wanted]).tolist(), strict=True))
        reviewed, num_dropped = [], 0
        for pair, found in zip(pairs, candidates, strict=True):
            limit = min(scores[pair.query, text] for text in pair.positives) - config.teacher_margin
            added: list[Text] = []
            for text in found:
                if len(added) == config.num_negatives:
                    break
                if scores[pair.query, text] < limit:
                    added.append(text)
                else:
                    num_dropped += 1
            negatives = (*pair.negatives, *added)
            row_scores = tuple(scores[pair.query, text] for text in pair.positives + negatives)
            reviewed.append(Pair(pair.query, pair.positives, negatives, row_scores))
        logger.info("The teacher dropped %s likely false negatives.", f"{num_dropped:,}")
        return reviewed

    def training_flags(self, num_negatives: int) -> str:
        """Return the flags with which `train` learns from this teacher's scores."""
        flags = f"--distill_weight 1 --train_group_size {num_negatives + 1}"
        return flags if self.kind == "cross-encoder" else f"{flags} --teacher_temperature 0.05"


def _output_rows(rows: list[LocatedExample], mined: list[Pair]) -> Iterator[dict[str, Any]]:
    """Yield the mined pairs. A grounded row keeps its own columns, so that it still trains its answer."""
    pairs = (pair.to_json() for pair in mined)
    for row in rows:
        pair = next(pairs) if isinstance(row.example, Pair) else {}
        if row.columns is None:
            yield pair
        else:
            kept = {key: value for key, value in row.columns.items() if plain_name(key) not in _MINED_COLUMNS}
            yield kept | {key: pair[key] for key in _MINED_COLUMNS if key in pair}


def _as_json(value: Any) -> Any:
    """Convert what Parquet or Python rows may hold and JSON does not, such as arrays and dates."""
    items = as_list(value)
    return optional_text(value, "a value") if items is None else items
