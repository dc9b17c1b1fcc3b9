"""Decides whether a generated reply gives a reference's answer, for `eval --match`."""

import json
import re
import string
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\w))?"
# A number with a sign, which may be a fraction with a whole part, or numbers joined as in 3:30, 2^10 or 24/12/2020.
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?(?:\d{{1,3}} (?=\d+/\d))?{_DECIMAL}(?:[:^/]-?{_DECIMAL})*")
_WRITTEN_FRACTION = re.compile(r"\\[dt]?frac\s*(\{[-\d.,\s]+\}|\d)\s*(\{[\d.,\s]+\}|\d)|[¼-¾⅐-⅞]")
_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"
# A fraction of more than numbers, such as \frac{\pi}{4} or 3x/4, after which the text has no number.
_LAST_SYMBOLIC_FRACTION = re.compile(rf"(-?\\frac{_GROUP}{_GROUP}|(?<![\w.\\])-?[\d.]*(?:\\[a-z]+|[^\W\d])/\d+)\D*$")


@dataclass(frozen=True)
class Reference:
    """The text of the right reply, without its reasoning. A reply that calls tools also has each name and arguments."""

    text: str
    calls: tuple[tuple[str, Any], ...] = ()

    def is_matched_by(self, reply: str, match: str) -> bool:
        """Compare calls by their names and their JSON, or word by word if the template writes them otherwise."""
        if not self.calls:
            normalise = final_number if match == "number" else plain_words
            return normalise(reply) == normalise(self.text)
        objects = _json_objects(self.text)
        if len(objects) == len(self.calls) and all(
            arguments in (found, *found.values()) for found, (_, arguments) in zip(objects, self.calls, strict=True)
        ):
            has_names = all(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", reply) for name, _ in self.calls)
            return has_names and _json_objects(reply) == objects
        # Text may come before the calls, but no other call.
        words, expected = reply.split(), self.text.split()
        return words[-len(expected) :] == expected and words.count(expected[0]) == expected.count(expected[0])


def without_reasoning(reply: str, closings: Sequence[str]) -> str:
    """Return what follows the reasoning, which ends in one of `closings`. Unfinished reasoning has no answer."""
    for closing in closings:
        reply = reply.rpartition(closing)[2]
    return "" if reply.lstrip().startswith("<think>") else reply


def final_number(text: str) -> Fraction | str | None:
    """Return the text's final answer, or None if it has no number.

    A number after GSM8K's "####" marker is preferred, but only if it ends the line, because "####" also starts a
    Markdown heading. Otherwise the last number in the text is taken. A time, a power, a date or a fraction with symbols
    is returned as written.
    """
    text = _WRITTEN_FRACTION.sub(_spell_fraction, text.replace("\u2212", "-").replace("\u2044", "/"))
    text = re.sub(r"(?<=\d)\)?[ \t]*/[ \t]*\(?(?=-?\d)", "/", text)
    marked = re.findall(rf"(?m)####[ \t]*({_NUMBER.pattern})[ \t.]*$", text)[:1]
    symbolic = _LAST_SYMBOLIC_FRACTION.search(re.sub(r"\\[dt]frac", r"\\frac", text))
    if symbolic and not marked and re.search(r"\d", symbolic[1]):
        return "".join(symbolic[1].split())
    if not (found := marked or _NUMBER.findall(text)):
        return None
    written = re.sub("[$,]", "", found[-1])
    *whole, rest = written.removeprefix("-").split(" ")
    with suppress(ArithmeticError, ValueError):
        numerator, _, denominator = rest.partition("/")
        value = Fraction(Decimal(numerator)) / Fraction(Decimal(denominator or 1)) + sum(map(int, whole))
        return -value if written.startswith("-") else value
    return written


def plain_words(text: str) -> list[str]:
    """Return the text's words, case-folded and without the punctuation around them.

    Minus signs and punctuation inside a word are kept, as in -1.5.
    """
    marks = string.punctuation.replace("-", "")
    return list(filter(None, (word.strip(marks) for word in text.casefold().split())))


def _spell_fraction(match: re.Match[str]) -> str:
    """Write LaTeX's or Unicode's fraction with a slash, and apart from a whole number before it."""
    parts = match.groups() if match[1] else unicodedata.normalize("NFKC", match[0]).split("\u2044")
    spelled = "/".join(part.strip("{ }") for part in parts)
    return f" {spelled}" if match.string[: match.start()][-1:].isdigit() else spelled


def _json_objects(text: str) -> list[Any]:
    """Return the JSON objects in a text. A call's "id" is left out, since the model makes it up."""
    objects, decoder, start = [], json.JSONDecoder(), 0
    while (start := text.find("{", start)) >= 0:
        try:
            found, start = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            start += 1
            continue
        objects.append({key: item for key, item in found.items() if key != "id" or "arguments" not in found})
    return objects
