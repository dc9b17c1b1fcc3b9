"""Finds training rows that ask the same and want different things."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from adaptgrit.dataset.corpus import Corpus, Kind, Part
from adaptgrit.dataset.keys import distinct, is_among

_NUM_NAMED = 10

_Entry = tuple[Part, Any]


def find_contradictions(corpus: Corpus) -> list[dict[str, Any]]:
    """Return for each kind of contradiction its `count`, and the two `rows` of each of the first few."""
    found: dict[str, list[tuple[_Entry, _Entry]]] = {}
    for entries in _same_questions(corpus, "pairs"):
        if conflict := _compare_pairs(entries):
            found.setdefault(conflict[0], []).append(conflict[1:])
    for entries in _same_questions(corpus, "conversations"):
        if rivals := _compare_replies(entries):
            found.setdefault("the same prompt has different replies", []).append(rivals)
    return [
        {
            "kind": kind,
            "count": len(cases),
            "rows": [[part.locate(entry) for part, entry in case] for case in cases[:_NUM_NAMED]],
        }
        for kind, cases in found.items()
    ]


def _same_questions(corpus: Corpus, kind: Kind) -> Iterator[list[_Entry]]:
    """Yield the examples of each question that has more than one."""
    if not corpus.parts:
        return
    questions = np.sort(np.concatenate([part.examples(kind)["question"] for part in corpus.parts]))
    repeated = distinct(questions[1:][questions[1:] == questions[:-1]])
    by_question: dict[int, list[_Entry]] = {}
    for part in corpus.parts:
        examples = part.examples(kind)
        for entry in examples[is_among(examples["question"], repeated)]:
            by_question.setdefault(int(entry["question"]), []).append((part, entry))
    yield from by_question.values()


def _compare_pairs(entries: list[_Entry]) -> tuple[str, _Entry, _Entry] | None:
    positives: dict[int, _Entry] = {}
    negatives: dict[int, _Entry] = {}
    rival = None
    for own in entries:
        part, entry = own
        passages = part.store.sequences["text"][entry["first"] + 1 : entry["first"] + entry["count"]].tolist()
        matches = passages[: entry["num_positives"]]
        if positives and positives.keys().isdisjoint(matches):
            rival = rival or own
        for key in matches:
            positives.setdefault(key, own)
        for key in passages[len(matches) :]:
            negatives.setdefault(key, own)
    if shared := positives.keys() & negatives.keys():
        return (
            "a passage is both a positive and a negative of one query",
            positives[min(shared)],
            negatives[min(shared)],
        )
    return (
        ("the same query has different positives, which is right if both match", entries[0], rival) if rival else None
    )


def _compare_replies(entries: list[_Entry]) -> tuple[_Entry, _Entry] | None:
    """Return two conversations that differ in their replies. Their system messages and tools must be equal."""
    by_opening: dict[bytes, _Entry] = {}
    for part, entry in entries:
        tokens = part.store.read(entry["first"])
        first = by_opening.setdefault(tokens.ids[: tokens.mask.argmax()].tobytes(), (part, entry))
        if first[1]["key"] != entry["key"]:
            return first, (part, entry)
    return None
