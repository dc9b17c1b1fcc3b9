"""Reads the labels and scores that say whether a pair's texts match. They mean the same in every layout."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

from adaptgrit.dataset.examples import BadRow, DroppedRow, Pair, Text
from adaptgrit.dataset.layouts.context import ignoring
from adaptgrit.dataset.layouts.fields import Fields, as_list, is_blank, parse_if_string, quoted
from adaptgrit.dataset.rows import plain_name

# A label says yes or no, unless its column holds other numbers too. A score is always graded: 1 may be 1 out of 5.
LABELS = (
    *(
        "label",
        "labels",
        "gold_label",
        "binary_label",
        "relevance_label",
        "esci_label",
        "relevance",
        "relevant",
        "is_relevant",
        "match",
        "is_match",
        "is_positive",
    ),
    *("is_duplicate", "is_paraphrase", "is_similar", "is_selected", "is_supporting", "has_answer", "hasanswer"),
)
SCORES = (
    *("score", "scores", "rating", "sim", "similarity"),
    *("similarity_score", "relatedness_score", "relevance_score", "match_score"),
)
_MATCHES = "true yes y match matched relevant related positive pos correct entailment duplicate paraphrase similar"
_MISMATCHES = (
    "false no n mismatch unmatched irrelevant unrelated negative neg hard_negative incorrect wrong dissimilar "
    "contradiction neutral refutes not_enough_info"
)
_WORDS = {
    **dict.fromkeys(_MATCHES.split(), True),
    **{f"{negation}_{word}": False for negation in ("no", "not", "non") for word in _MATCHES.split()},
    **dict.fromkeys(_MISMATCHES.split(), False),
    # SNLI's mark for a pair on which the annotators did not agree.
    plain_name("-"): False,
}
BINARY = {-1.0, 0.0, 1.0}
# The threshold that an error gives as an example lies this far up the scale.
_SUGGESTED_SHARE = 0.75


class NonMatch(DroppedRow):
    """Raised for a pair whose passages do not match its query. They can still be the query's negatives."""

    def __init__(self, reason: str, query: Text, passages: tuple[Text, ...]) -> None:
        super().__init__(reason)
        self.query, self.passages = query, passages


def as_number(value: Any) -> float | None:
    """Return a finite number, which may have a decimal comma, or None for anything else."""
    with suppress(ValueError):
        if math.isfinite(number := float(str(value).replace(",", "."))):
            return number
    return None


def as_verdict(value: Any) -> bool | None:
    """Return whether a label says that the texts match, or None if it says neither yes nor no."""
    return (
        number > 0
        if (number := as_number(value)) in BINARY and number is not None
        else _WORDS.get(plain_name(str(value)))
    )


def values_of(fields: Fields, column: str) -> list[Any]:
    """Return a column's one label or score, or its list of them."""
    value = parse_if_string(fields[column])
    return [] if is_blank(value) else [value] if (items := as_list(value)) is None else items


def apply_labels(pair: Pair, fields: Fields) -> Pair:
    """Return the pair with the passages that its row's labels and scores call non-matches among the negatives.

    Raise `NonMatch` if no positive is left, and `BadRow` for graded scores without --score_threshold.
    """
    return keep_matches(pair, read_row_verdicts(fields, len(pair.positives)) or [], fields)


def keep_matches(pair: Pair, verdicts: Sequence[bool | None], fields: Fields) -> Pair:
    """Move the positives whose verdict is False to the negatives. Raise `NonMatch` if that is all of them."""
    if False not in verdicts:
        return pair
    kept = [verdict is not False for verdict in verdicts]
    negatives = (*(text for text, is_kept in zip(pair.positives, kept, strict=True) if not is_kept), *pair.negatives)
    if not any(kept):
        is_scored = "score" in fields.context.uses.values()
        reason = "below --score_threshold" if is_scored else "labelled 0"
        raise NonMatch(f"{reason}, so no positive", pair.query, negatives)
    positives, evidence = tuple(compress(pair.positives, kept)), tuple(compress(pair.evidence, kept))
    return dataclasses.replace(pair, positives=positives, negatives=negatives, evidence=evidence)


def read_row_verdicts(fields: Fields, count: int, lists_only: bool = False) -> list[bool] | None:
    """Return whether each of `count` passages matches by the row's label and score, or None if it has neither."""
    sizes = {count} if lists_only else {1, count}
    by_label = _read_verdicts(fields, LABELS, count, sizes)
    # Beside a label, a score is a remark, unless a threshold is given.
    if by_label and fields.context.score_threshold is None:
        return by_label
    by_score = _read_verdicts(fields, SCORES, count, sizes)
    return [*map(min, by_label, by_score)] if by_label and by_score else by_label or by_score


def read_passage_verdicts(passages: Sequence[Fields]) -> list[bool | None]:
    """Return what each passage's own label says, if it has one. Its "score" is usually a retriever's, and no label."""
    columns = [next(filter(passage.is_unread, LABELS), None) for passage in passages]
    values = [as_number(passage[column]) for passage, column in zip(passages, columns, strict=True) if column]
    numbers = [value for value in values if value is not None]
    span = None if BINARY.issuperset(numbers) else (min(numbers), max(numbers))
    verdicts = []
    for passage, column in zip(passages, columns, strict=True):
        verdicts.append(verdict := _judge(passage[column], passage, column, span) if column else None)
        if column and verdict is not None:
            passage.use("label", column)
    return verdicts


def _read_verdicts(fields: Fields, columns: tuple[str, ...], count: int, sizes: set[int]) -> list[bool] | None:
    """Return whether each of `count` passages matches, by the first of these columns that says, or else None."""
    for column in filter(fields.is_unread, columns):
        values = values_of(fields, column)
        # A list of another length is a teacher's scores of the positives and the negatives.
        if len(values) not in sizes:
            continue
        verdicts = [_judge(value, fields, column, fields.context.hints.graded.get(column)) for value in values]
        if None not in verdicts:
            fields.use("label" if column in LABELS else "score", column)
            return [bool(verdict) for verdict in verdicts] * (count // len(values))
    return None


def _judge(value: Any, fields: Fields, column: str, span: tuple[float, float] | None) -> bool | None:
    """Return whether one label or score means a match, or None for a label that is the name of a class.

    `span` is the lowest and the highest value of a column that is graded.
    """
    name, number, threshold = fields.name_of(column), as_number(value), fields.context.score_threshold
    if number is None:
        if (verdict := as_verdict(value)) is None and column in SCORES:
            raise BadRow(
                f"{quoted(name)} is {quoted(value)}, which does not say whether the texts match",
                f"Make it a number, or pass {ignoring(name)} if every pair matches",
            )
        return verdict
    low, high = span or (number, number)
    if column in LABELS and not span and number in BINARY:
        return number > 0
    if threshold is None and column == "label" and high == 2 and fields.keys() >= {"premise", "hypothesis"}:
        fields.context.notes.append("with NLI's labels, where 0 is entailment and so the match")
        return number == 0
    if threshold is None:
        scale = f" on a scale that runs from {low:g} to {high:g} here" if low < high else ""
        raise BadRow(
            f"{quoted(name)} is {number:g}{scale}, which does not say whether the texts match",
            f"If higher is closer, give the least value of a match, as in --score_threshold "
            f"{low + _SUGGESTED_SHARE * (high - low):g}; or pass {ignoring(name)} if every pair matches",
        )
    return number >= threshold
