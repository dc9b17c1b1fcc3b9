"""`adaptgrit mine`: for each query, the nearest passages that are not known to match it."""

import dataclasses
import json
import logging
from collections import defaultdict
from pathlib import Path

from adaptgrit.config.inference import MineConfig, TextsConfig
from adaptgrit.dataset.examples import Pair, Text
from adaptgrit.dataset.passages import open_passages
from adaptgrit.dataset.reading import read_options, read_sources
from adaptgrit.dataset.sources.locate import locate_sources
from adaptgrit.errors import InputError
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.opening import open_model
from adaptgrit.inference.search import Ranking
from adaptgrit.ownership import WriteOutput, claiming_file
from adaptgrit.progress import Track

logger = logging.getLogger(__name__)

_ROWS_PER_CHUNK = 8192


def mine_negatives(config: MineConfig, track: Track) -> Path:
    target = Path(config.output).expanduser()
    with claiming_file(target, "--output", config.overwrite) as writing:
        _mine(config, writing, track)
    return target


def _mine(config: MineConfig, writing: WriteOutput, track: Track) -> None:
    pairs, candidates = _read(config)
    known: dict[str, set[str]] = defaultdict(set)
    for pair in pairs:
        known[_gist(pair.query)] |= {_gist(text) for text in (pair.query, *pair.positives)}
    queries, texts = {pair.query: None for pair in pairs}, list(candidates.values())
    query_row, row_of = ({key: row for row, key in enumerate(keys)} for keys in (queries, candidates))

    engine = Engine(open_model(config.model, config.load), track)
    query_vectors = engine.embed_all(track(queries, "Embedding queries", len(queries)), "query")
    vectors = engine.embed_all(track(texts, "Embedding passages", len(texts)), "document")
    ranking = Ranking(len(queries), len(texts), config.range_max + 2 * max(map(len, known.values())))
    on_device, gists = query_vectors.to(engine.device), list(candidates)
    for chunk in vectors.split(_ROWS_PER_CHUNK):
        ranking.add_passages(on_device, chunk)
    nearest, scores = ranking.passages, ranking.scores

    num_added = num_short = num_above = 0
    with writing() as staging, staging.open("w", encoding="utf-8") as file:
        for pair in pairs:
            row, matches = query_row[pair.query], known[_gist(pair.query)]
            lowest = (vectors[[row_of[_gist(text)] for text in pair.positives]] @ query_vectors[row]).min().item()
            kept = {_gist(text): text for text in pair.negatives if not _is_among(_gist(text), matches)}
            ranked = [
                (n, score)
                for n, score in zip(nearest[row], scores[row], strict=True)
                if not _is_among(gists[n], matches)
            ]
            added = [
                (n, score)
                for n, score in ranked[config.range_min : config.range_max]
                if gists[n] not in kept and (config.margin is None or score <= lowest - config.margin)
            ][: config.num_negatives]
            mined = Pair(pair.query, pair.positives, (*kept.values(), *(texts[n] for n, _ in added)))
            file.write(json.dumps(mined.to_json(), ensure_ascii=False) + "\n")
            num_added, num_short = num_added + len(added), num_short + (len(added) < config.num_negatives)
            num_above += sum(score > lowest for _, score in added)
    logger.info(
        "Added %s negatives to %s pairs, from %s passages.", *(f"{n:,}" for n in (num_added, len(pairs), len(texts)))
    )
    if num_short:
        logger.warning(
            "%s pairs got fewer than %d, within the range and the margin.", f"{num_short:,}", config.num_negatives
        )
    if num_above:
        logger.info(
            "%s of them outscore a positive, and may be unmarked matches; --margin leaves those out.", f"{num_above:,}"
        )


def _read(config: MineConfig) -> tuple[list[Pair], dict[str, Text]]:
    """The pairs, and every distinct passage by its gist."""
    sources = [source for entry in config.train_data for source in locate_sources(entry, read_options(config.reading))]
    of_pairs = dataclasses.replace(config.reading, text_field=None)
    pairs = [row.example for row in read_sources(sources, "embedding", of_pairs) if isinstance(row.example, Pair)]
    if not pairs:
        raise InputError('--train_data has no retrieval pairs.\nGive rows with "query" and "pos".')
    texts = [text for pair in pairs for text in pair.positives + pair.negatives]
    if config.corpus:
        passages = open_passages(
            config.corpus, "document", TextsConfig(config.reading.text_field, config.reading.data_encoding)
        )
        # Without the positives' instruction, a negative could be told by that alone.
        found, usual = (passage.text for passage in passages), texts[0].instruction
        texts += [Text(text.text, text.instruction or usual) for text in found if text.text.strip()]
    candidates: dict[str, Text] = {}
    for text in texts:
        candidates.setdefault(_gist(text), text)
    return pairs, candidates


def _is_among(gist: str, matches: set[str]) -> bool:
    """A corpus may put a title before the text that a pair has alone."""
    return gist in matches or any(gist.endswith(f" {match}") or match.endswith(f" {gist}") for match in matches)


def _gist(text: Text) -> str:
    """A positive is still one in other letter case or spacing, or under another instruction."""
    return " ".join(text.text.casefold().split())
