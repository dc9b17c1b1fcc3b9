"""The values of --match, the metrics that each gives, and the choice of the metric that picks the best checkpoint."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from adaptgrit.config.flags import PYTHON_FUNCTION, flag
from adaptgrit.utils.errors import InputError, suggest

# The name of a built-in scorer, FILE.py:FUNCTION, or a function of the reply and the reference.
Match = str | Callable[[str, str], float]

# Each built-in scorer's metrics. The first is the one that picks the best checkpoint.
_METRICS = {
    **dict.fromkeys(("exact", "strict", "number", "json"), ("exact_match",)),
    "label": ("accuracy", "macro_f1"),
    "answer": ("answer_f1", "answer_em"),
}
FUNCTION_METRIC = "score"
# The name under which the file of FILE.py:FUNCTION is loaded.
SCORER_MODULE = "adaptgrit_scorer"
TASK_METRIC_TITLES = {
    "exact_match": "Exact match",
    "accuracy": "Accuracy",
    "macro_f1": "Macro F1",
    "answer_f1": "Answer F1",
    "answer_em": "Answer exact match",
    FUNCTION_METRIC: "Your scorer",
}


def _parse_match(value: Any) -> Match:
    if callable(value) or value == PYTHON_FUNCTION:
        return value
    text = str(value).strip()
    if text.lower() in _METRICS:
        return text.lower()
    if re.fullmatch(r".+\.py:\w+", text):
        return text
    hint = suggest(text.lower(), _METRICS)
    raise InputError(
        f"--match cannot be {value!r}.\nGive it one of {', '.join(_METRICS)}, or FILE.py:FUNCTION.{hint}", "match"
    )


match_flag = partial(
    flag,
    None,
    help=f"generate each held-out row's last reply, and score it: {', '.join(_METRICS)} or FILE.py:FUNCTION",
    metavar="SCORER",
    parse=_parse_match,
)


def is_code(match: Match | None) -> bool:
    """Whether this value of --match runs the user's own code."""
    return match is not None and (callable(match) or match not in _METRICS)


def metrics_of(match: Match | None) -> tuple[str, ...]:
    """Return the names of the metrics that this value of --match adds, the main one first."""
    if match is None:
        return ()
    return (FUNCTION_METRIC,) if is_code(match) else _METRICS[str(match)]


@dataclass(frozen=True)
class Criterion:
    """What picks the best checkpoint: one held-out metric or, for None, the sum of the objectives' own terms."""

    metric: str | None = None
    # -1 if lower values of the metric are better.
    sign: int = 1
