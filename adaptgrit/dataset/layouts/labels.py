"""Reads the labels and scores that say whether a pair's texts match. They mean the same in every layout."""

import dataclasses
import math
from contextlib import suppress
from itertools import compress
from typing import Any

from adaptgrit.dataset.examples import BadRow, DroppedRow, Pair, Text
from adaptgrit.dataset.layouts.context import ignoring
from adaptgrit.dataset.layouts.fields import Fields, as_list, is_blank, parse_if_string, quoted
from adaptgrit.dataset.rows import plain_name

# A label says yes or no, unless its column holds other numbers too. A score is always graded: 1 may be 1 out of 5.
LABELS = (
    *("label", "labels", "gold_label", "relevance", "relevant", "is_relevant", "match", "is_match", "is_positive"),
    *("is_duplicate", "is_paraphrase", "is_similar", "is_selected", "is_supporting", "has_answer", "hasanswer"),
)
SCORES = (
    *("score", "scores", "rating", "grade", "sim", "similarity"),
    *("similarity_score", "relatedness_score", "relevance_score", "match_score"),
)
_MATCHES = ("true", "yes", "match", "relevant", "positive", "entailment", "duplicate", "paraphrase", "similar")
_WORDS = {
    **dict.fromkeys(_MATCHES, True),
    **{f"{negation}_{word}": False for negation in ("no", "not", "non") for word in _MATCHES},
    **dict.fromkeys(("false", "no", "mismatch", "irrelevant", "negative", "dissimilar", "unrelated"), False),
    **dict.fromkeys(("contradiction", "neutral"), False),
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
    """Return the pair with the passages that its row marks as non-matches among the negatives.

    Raise `NonMatch` if no positive is left, and `BadRow` for graded scores without --score_threshold.
    """
    verdicts = _read_verdicts(fields, LABELS, len(pair.positives))
    reason = "labelled 0, so no positive"
    # Beside a label, a score is a remark, unless a threshold is given.
    if verdicts is None or fields.context.score_threshold is not None:
        by_score = _read_verdicts(fields, SCORES, len(pair.positives))
        if by_score is not None:
            reason = "below --score_threshold, so no positive"
            verdicts = by_score if verdicts is None else [*map(min, verdicts, by_score)]
    if verdicts is None or all(verdicts):
        return pair
    negatives = (
        *(text for text, matches in zip(pair.positives, verdicts, strict=True) if not matches),
        *pair.negatives,
    )
    if not any(verdicts):
        raise NonMatch(reason, pair.query, negatives)
    positives, evidence = tuple(compress(pair.positives, verdicts)), tuple(compress(pair.evidence, verdicts))
    return dataclasses.replace(pair, positives=positives, negatives=negatives, evidence=evidence)


def _read_verdicts(fields: Fields, columns: tuple[str, ...], count: int) -> list[bool] | None:
    """Return whether each of `count` passages matches, by the first of these columns that says, or else None."""
    for column in filter(fields.is_unread, columns):
        values = values_of(fields, column)
        # A list of another length is a teacher's scores of the positives and the negatives.
        if len(values) not in (1, count):
            continue
        verdicts = [_judge(value, fields, column) for value in values]
        if None not in verdicts:
            fields.use("label" if column in LABELS else "score", column)
            return [bool(verdict) for verdict in verdicts] * (count // len(values))
    return None


def _judge(value: Any, fields: Fields, column: str) -> bool | None:
    """Return whether one label or score means a match, or None for a label that is the name of a class."""
    name, number, threshold = fields.name_of(column), as_number(value), fields.context.score_threshold
    if number is None:
        if (verdict := as_verdict(value)) is None and column in SCORES:
            raise BadRow(
                f"{quoted(name)} is {quoted(value)}, which does not say whether the texts match",
                f"Make it a number, or pass {ignoring(name)} if every pair matches",
            )
        return verdict
    low, high = fields.context.hints.graded.get(column, (number, number))
    if column in LABELS and column not in fields.context.hints.graded and number in BINARY:
        return number > 0
    if threshold is None:
        span = f" on a scale that runs from {low:g} to {high:g} here" if low < high else ""
        raise BadRow(
            f"{quoted(name)} is {number:g}{span}, which does not say whether the texts match",
            f"If higher is closer, give the least value of a match, as in --score_threshold "
            f"{low + _SUGGESTED_SHARE * (high - low):g}; or pass {ignoring(name)} if every pair matches",
        )
    return number >= threshold
