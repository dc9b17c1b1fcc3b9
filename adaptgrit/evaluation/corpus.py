"""Puts questions to a whole corpus: finds which of its passages each question's positives are."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from adaptgrit.dataset.examples import Pair, Text
from adaptgrit.dataset.passages import Passage
from adaptgrit.evaluation.answers import answer_tokens
from adaptgrit.evaluation.collections import Collection, JudgedRow
from adaptgrit.retrieval.words import split_words

logger = logging.getLogger(__name__)

_WORDS_PER_SHINGLE = 5
_SHARED_SHINGLES = 0.6


def find_in_corpus(texts: Sequence[str], passages: Sequence[Passage]) -> dict[str, list[int]]:
    """Return for each text the indices of the passages that it is.

    Those are the ones with the same words and signs, with or without their headings. Failing that, the corpus may be
    split otherwise, so they are the ones that share most of the shorter text's runs of five words, if together they
    have most of the text.
    """
    found: dict[str, list[int]] = {text: [] for text in texts}
    by_words: dict[int, list[str]] = {}
    for text in found:
        by_words.setdefault(hash((*answer_tokens(text),)), []).append(text)
    for number, passage in enumerate(passages):
        for key in {hash((*answer_tokens(passage.text.text[start:]),)) for start in {0, passage.body_start}}:
            for text in by_words.get(key, ()):
                found[text].append(number)
    shingles = {text: _shingles(text) for text, numbers in found.items() if not numbers}
    owners: dict[int, list[str]] = {}
    for text, own in shingles.items():
        for shingle in own:
            owners.setdefault(shingle, []).append(text)
    covered: dict[str, set[int]] = {text: set() for text in shingles}
    for number, passage in enumerate(passages if owners else ()):
        own = _shingles(passage.text.text[passage.body_start :])
        for text, count in Counter(text for shingle in own for text in owners.get(shingle, ())).items():
            if count >= _SHARED_SHINGLES * min(len(own), len(shingles[text])):
                found[text].append(number)
                covered[text] |= own & shingles[text]
    # A sentence that two documents share does not make one stand for the other.
    return found | {text: [] for text in shingles if len(covered[text]) < _SHARED_SHINGLES * len(shingles[text])}


def collection_of_corpus(
    rows: Sequence[tuple[dict[str, Any], Pair]], passages: Sequence[Passage], found: dict[str, list[int]]
) -> Collection:
    """Return a collection that ranks the whole corpus for each query that has a positive in it."""
    judged: dict[Text, dict[int, float]] = {}
    for _, pair in rows:
        judged.setdefault(pair.query, {}).update({number: 1 for text in pair.positives for number in found[text.text]})
    kept = {query: grades for query, grades in judged.items() if grades}
    if num_absent := len(judged) - len(kept):
        logger.info("Queries whose passage is not in the corpus, and that are not ranked: %s.", f"{num_absent:,}")
    texts = [passage.text for passage in passages]
    number_of = {query: number for number, query in enumerate(kept)}
    located = [
        JudgedRow(where, number_of[pair.query], own)
        for where, pair in rows
        if (own := {number for text in pair.positives for number in found[text.text]})
    ]
    return Collection(
        list(kept), list(kept.values()), texts, [text.text for text in texts], rows=located, corpus=passages
    )


def _shingles(text: str) -> set[int]:
    words = split_words(text)
    return {hash((*words[start : start + _WORDS_PER_SHINGLE],)) for start in range(len(words) - _WORDS_PER_SHINGLE + 1)}
