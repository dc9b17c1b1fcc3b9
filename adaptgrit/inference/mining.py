"""`adaptgrit mine`: adds hard negatives to each pair, the nearest passages that are not known to match its query."""

import dataclasses
import itertools
import json
import logging
from bisect import bisect_left
from collections.abc import Container
from pathlib import Path

import numpy as np

from adaptgrit.backends.allocator import release_memory
from adaptgrit.config.inference import MineConfig, TextReadingConfig
from adaptgrit.dataset.examples import Pair, Text
from adaptgrit.dataset.passages import open_passages
from adaptgrit.dataset.reading import read_options, read_sources
from adaptgrit.dataset.sources.locate import locate_sources
from adaptgrit.dataset.spacing import gist
from adaptgrit.errors import InputError
from adaptgrit.inference.external import ModelKind, retriever_kind
from adaptgrit.inference.matching import KnownMatches
from adaptgrit.inference.scoring import build_search
from adaptgrit.inference.teaching import CANDIDATES_PER_NEGATIVE, Teacher
from adaptgrit.ownership import WriteOutput, claiming_file
from adaptgrit.progress import Track
from adaptgrit.retrieval.search import nearest_allowed

logger = logging.getLogger(__name__)


def mine_negatives(config: MineConfig, track: Track) -> Path:
    """Write the training pairs with mined hard negatives to --output, and return its path."""
    target = Path(config.output).expanduser()
    with claiming_file(target, "--output", config.overwrite) as writing:
        _mine(config, writing, track)
    return target


def _mine(config: MineConfig, writing: WriteOutput, track: Track) -> None:
    pairs, corpus = _read(config)
    kind = retriever_kind(config.model, config.load)
    teacher = Teacher.open(config.teacher, config.load) if config.teacher else None
    count = config.num_negatives * (CANDIDATES_PER_NEGATIVE if teacher else 1)
    pairs, found, num_above = _find_candidates(pairs, corpus, kind, count, config, track)
    if teacher:
        release_memory()
        mined = teacher.review(pairs, found, config, track)
    else:
        mined = [
            Pair(pair.query, pair.positives, (*pair.negatives, *new)) for pair, new in zip(pairs, found, strict=True)
        ]
    with writing() as staging, staging.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(pair.to_json(), ensure_ascii=False) + "\n" for pair in mined)

    added = [len(after.negatives) - len(before.negatives) for before, after in zip(pairs, mined, strict=True)]
    logger.info(
        "Added %s negatives to %s pairs, from %s passages.", *(f"{n:,}" for n in (sum(added), len(pairs), len(corpus)))
    )
    if num_short := sum(count < config.num_negatives for count in added):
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


def _find_candidates(
    pairs: list[Pair], corpus: dict[str, Text], kind: ModelKind, count: int, config: MineConfig, track: Track
) -> tuple[list[Pair], list[list[Text]], int]:
    """Return the pairs without any given negative that is a known match, and up to `count` new candidates for each.

    The last value counts the candidates that outscore a positive.
    """
    texts, number_of = list(corpus.values()), {key: number for number, key in enumerate(corpus)}
    known = KnownMatches(pairs, list(corpus))
    rows_by_query: dict[Text, list[int]] = {}
    for row, pair in enumerate(pairs):
        rows_by_query.setdefault(pair.query, []).append(row)
    queries, gists = list(rows_by_query), [gist(query.text) for query in rows_by_query]
    search = build_search(config.model, kind, config.load, queries, texts, track)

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


def _read(config: MineConfig) -> tuple[list[Pair], dict[str, Text]]:
    """Return the pairs, and the candidate passages keyed by `gist`.

    Passages that differ only in letter case, spacing or instruction count as one candidate.
    """
    sources = [source for entry in config.train_data for source in locate_sources(entry, read_options(config.reading))]
    pair_reading = dataclasses.replace(config.reading, text_field=None)
    pairs = [row.example for row in read_sources(sources, "embedding", pair_reading) if isinstance(row.example, Pair)]
    if not pairs:
        raise InputError('--train_data has no retrieval pairs.\nGive rows with "query" and "pos".')
    texts = [text for pair in pairs for text in pair.positives + pair.negatives]
    if config.corpus:
        passages = open_passages(
            config.corpus, "document", TextReadingConfig(config.reading.text_field, config.reading.data_encoding)
        )
        # Corpus passages default to the positives' instruction, or its absence alone would give a negative away.
        found, default_instruction = (passage.text for passage in passages), texts[0].instruction
        texts += [Text(text.text, text.instruction or default_instruction) for text in found if text.text.strip()]
    candidates: dict[str, Text] = {}
    for text in texts:
        candidates.setdefault(gist(text.text), text)
    return pairs, candidates
