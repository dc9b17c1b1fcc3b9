"""Turns SQuAD's nested articles and paragraphs into a row for each question."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from adaptgrit.dataset.rows import Row

# The lists that lead from a whole file down to a question.
_LEVELS = ("data", "paragraphs", "qas")


def unnest_questions(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield each question with the other keys of its paragraph and article, and any other row as it is."""
    for row in rows:
        if (depth := _find_depth(row.value)) is None:
            yield row
        else:
            for number, question in enumerate(_questions(row.value, depth), 1):
                yield Row(f"{row.place}, question {number}", question)


def _find_depth(value: Any) -> int | None:
    """Return the index in `_LEVELS` of the list that the value holds, if that leads down to questions."""
    if not isinstance(value, Mapping):
        return None
    for depth, key in enumerate(_LEVELS):
        if isinstance(items := value.get(key), list) and _leads_on(value, items, depth):
            return depth
    return None


def _leads_on(value: Mapping[str, Any], items: list[Any], depth: int) -> bool:
    if _LEVELS[depth] == "qas":
        return "context" in value and all(isinstance(item, Mapping) and "question" in item for item in items[:1])
    return bool(items) and _holds(items[0], depth + 1)


def _holds(value: Any, depth: int) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get(_LEVELS[depth]), list)


def _questions(value: Any, depth: int) -> Iterator[Any]:
    """Yield the questions at or below `value`. A malformed part is yielded itself, to be reported as a bad row."""
    if depth == len(_LEVELS) or not _holds(value, depth):
        yield value
        return
    shared = {key: item for key, item in value.items() if key != _LEVELS[depth]}
    for inner in value[_LEVELS[depth]]:
        for question in _questions(inner, depth + 1):
            yield shared | dict(question) if isinstance(question, Mapping) else question
