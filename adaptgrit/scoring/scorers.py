"""The scorers of --match, built-in or the user's own, and the metrics of the rows that they have scored."""

import importlib.util
import json
import math
import numbers
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from adaptgrit.config.flags import PYTHON_FUNCTION
from adaptgrit.config.scoring import FUNCTION_METRIC, SCORER_MODULE, TASK_METRIC_TITLES, Match, is_code, metrics_of
from adaptgrit.dataset.answer_prompt import is_abstention, without_citations
from adaptgrit.dataset.examples import BadRow
from adaptgrit.objectives.evaluator import Score
from adaptgrit.scoring.answers import Reference, answer_tokens, exact_tokens, final_number, token_f1
from adaptgrit.utils.errors import InputError, summarise
from adaptgrit.utils.files import digest_of

_CODE_FENCE = re.compile(r"(?s)```(?:json)?(.*)```", re.IGNORECASE)


@dataclass(frozen=True)
class Scorer:
    """A value of --match. `function` is the user's own, and `identity` changes whenever the scores might."""

    match: Match
    identity: str
    function: Callable[[str, str], Any] | None = None

    @property
    def metrics(self) -> tuple[str, ...]:
        return metrics_of(self.match)

    def check(self, reference: Reference) -> None:
        """Raise `BadRow` if no reply could match this reference."""
        if reference.calls:
            return
        if self.match == "number" and final_number(reference.text) is None:
            raise BadRow("the reply holds no number", "Use --match exact")
        if self.match == "json" and _json_value(reference.text) is None:
            raise BadRow("the reply is not JSON", "Fix the row, or use --match exact")

    def score(self, reply: str, reference: Reference) -> dict[str, float]:
        """Return one row's metrics. Raise `BadRow` if the user's function fails on it."""
        if self.function:
            return {FUNCTION_METRIC: self._call(self.function, reply, reference.text)}
        if self.match == "answer":
            return score_answer(reply, reference.accepted or (reference.text,))
        if reference.calls:
            return {self.metrics[0]: reference.has_calls_of(reply)}
        normalise = _NORMALISERS[str(self.match)]
        return {self.metrics[0]: normalise(reply) == normalise(reference.text)}

    def _call(self, function: Callable[[str, str], Any], reply: str, reference: str) -> float:
        remedy = "Have it take the reply and the reference, and return a number, such as 0 for a reply it cannot read"
        try:
            value = function(reply, reference)
        except Exception as error:
            cause = f"the function of --match raised {type(error).__name__} ({summarise(error)})"
            raise BadRow(cause, remedy) from error
        if hasattr(value, "item") and np.ndim(value) == 0:
            value = value.item()
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise BadRow(f"the function of --match returned {value!r:.60}", remedy)
        return float(value)


def load_scorer(match: Match) -> Scorer:
    """Return the scorer that --match names. For FILE.py:FUNCTION, this runs the file."""
    if callable(match):
        return Scorer(match, _identity_of(match), match)
    if not is_code(match):
        return Scorer(match, match)
    if match == PYTHON_FUNCTION:
        raise InputError("the scorer was a function in Python, which is not stored.\nPass it again as `match`.")
    file, _, name = match.rpartition(":")
    path = Path(file).expanduser()
    spec = importlib.util.spec_from_file_location(SCORER_MODULE, path)
    if not (path.is_file() and spec and spec.loader):
        raise InputError(f"--match names {file}, which is not a file.\nGive the path of a Python file.")
    # A dataclass looks its own module up as it is defined.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # Compiled here, since cached bytecode can miss a quick edit.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} raised {type(error).__name__} ({summarise(error)}).\nFix the file.") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{file} has no function {name}.\nDefine {name}(reply, reference), which returns a number.")
    return Scorer(match, f"{digest_of(path)}:{name}", function)


def _identity_of(function: Callable[..., Any]) -> str:
    """Return a text that tells functions apart by their code and plain constants, and is the same in each process."""
    given: list[Any] = []
    if isinstance(function, partial):
        given += [*function.args, *function.keywords, *function.keywords.values()]
        function = function.func
    if code := getattr(function, "__code__", None):
        given += [code.co_code, *code.co_names, *code.co_consts]
    name = getattr(function, "__qualname__", type(function).__name__)
    return repr([name, *(each for each in given if isinstance(each, str | bytes | numbers.Real))])


def score_answer(reply: str, answers: Sequence[str]) -> dict[str, float]:
    """Return SQuAD's exact match and F1 against the best of the accepted answers. Citations do not count.

    An abstention scores 1 where the answer is one too, and otherwise 0.
    """
    if is_abstention(reply) or is_abstention(answers[0]):
        is_right = float(is_abstention(reply) and is_abstention(answers[0]))
        return {"answer_f1": is_right, "answer_em": is_right}
    said = answer_tokens(without_citations(reply))
    accepted = [answer_tokens(without_citations(answer)) for answer in answers]
    return {"answer_f1": max(token_f1(said, words) for words in accepted), "answer_em": float(said in accepted)}


def _json_value(text: str) -> list[Any] | None:
    """Return a list of the one JSON value that the text is, in a code fence or not, or None."""
    fenced = _CODE_FENCE.fullmatch(text.strip())

    def number(digits: str) -> tuple[Decimal]:
        # The tuple keeps 1 from being equal to true.
        return (Decimal(digits),)

    try:
        return [json.loads(fenced[1] if fenced else text, parse_int=number, parse_float=number)]
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _label_of(text: str) -> str:
    """Labels are the same whatever their letter case, and with spaces or underscores."""
    return " ".join(exact_tokens(text.replace("_", " ")))


_NORMALISERS: dict[str, Callable[[str], object]] = {
    "exact": exact_tokens,
    "strict": str.strip,
    "number": final_number,
    "json": _json_value,
    "label": _label_of,
}


@dataclass(frozen=True)
class MacroF1(Score):
    """The mean F1 of the references' labels. `sums` says which replies are right.

    `expected` and `predicted` number each row's labels from 1. A reply that is no label is 0: a miss, but no class.
    """

    expected: np.ndarray
    predicted: np.ndarray

    def on(self, examples: np.ndarray | slice) -> float:
        expected, size = self.expected[examples], self._num_bins
        hits = np.bincount(expected, self.sums[examples], size)
        support, claimed = np.bincount(expected, minlength=size), np.bincount(self.predicted[examples], minlength=size)
        return float(np.mean(2 * hits[support > 0] / (support + claimed)[support > 0]))

    @cached_property
    def _num_bins(self) -> int:
        """One for each label, and one for replies that are no label."""
        return int(self.expected.max()) + 1


def scores_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, Score]:
    """Return the metrics of scored rows, each of which has its "reply", its "reference" and its own metrics."""
    names = [name for name in TASK_METRIC_TITLES if rows and name in rows[0]]
    scores = {name: Score.mean_of(np.array([row[name] for row in rows], float)) for name in names}
    if "accuracy" in scores:
        expected, predicted = ([_label_of(row[key]) for row in rows] for key in ("reference", "reply"))
        number_of = {label: number for number, label in enumerate(dict.fromkeys(expected), 1)}
        numbered = (np.array([number_of.get(label, 0) for label in labels]) for labels in (expected, predicted))
        scores["macro_f1"] = MacroF1(scores["accuracy"].sums, scores["accuracy"].weights, *numbered)
    return scores


def count_confusions(rows: Sequence[Mapping[str, Any]]) -> list[tuple[str, str | None, int]]:
    """Return (right label, predicted label, count), the commonest first. None stands for a reply that is no label."""
    spelling = {_label_of(row["reference"]): row["reference"].strip() for row in rows}
    counts = Counter((spelling[_label_of(row["reference"])], spelling.get(_label_of(row["reply"]))) for row in rows)
    return [(expected, predicted, count) for (expected, predicted), count in counts.most_common()]
