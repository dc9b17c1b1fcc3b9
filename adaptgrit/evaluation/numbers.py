"""Reads the final number of a reply, for `eval --match number`."""

from contextlib import suppress
from decimal import Decimal
from fractions import Fraction

import regex

from adaptgrit.retrieval.words import plain_spelling

_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"
# A power of one of these is a unit, and no part of the number.
_UNITS = r"[kcdmnμ]?m|[ксм]?м|s|ft|in|yd|mi|feet|inches|units?|(?:centi|kilo)?met(?:er|re)s"
# Each brings one way of writing a number into the form that `_NUMBER` reads. They apply in this order.
_REWRITES = [
    (regex.compile(pattern, regex.V1), replacement)
    for pattern, replacement in (
        (r"\{([,.])\}", r"\1"),
        (r"(?<=\d)(?:\\[,;: ]|~)(?=\d)", " "),
        (r"\\!|\\(?=[$%])|(?<=\d)_(?=\d{3})", ""),
        (r"(?<=-)(?:\\[,;: ])+|(?<=(?:[=({:]|\bis) *-) +", ""),
        (r"[负負](?=\d)", "-"),
        (r"(?<=-)\p{Sc} ?|\p{Sc}(?=-?\d)", ""),
        (r"\\[dt]frac", r"\\frac"),
        (r"(?<=\d)(?=\\frac)", " "),
        (r"\\frac\s*(?:\{\s*(-?[\d.,]+)\s*\}|(\d))\s*(?:\{\s*([\d.,]+)\s*\}|(\d))", r"\1\2/\3\4"),
        (r"(?:\^|(?<=\d)\*\*(?=\d))[{(]?\+?(-?\d+)[})]?", r"^\1"),
        (rf"(?<=\d.{{0,12}}(?<![\p{{L}}--\p{{Han}}])(?:{_UNITS})\}}?)\^-?\d(?!\d)", ""),
        (r"(?<=\d)\s*(?:[x*\u00d7\u00b7]|\\times|\\cdot)\s*10\^(-?\d{1,3})(?!\d)", r"e\1"),
        (r"(?:\\?sqrt|√)\s*[{(]?([\d.]+)[})]?", r"√\1"),
        (r"\\pm\s*|±\s*|\+/-\s*", "±"),
        (r"</?\w+>|<<|[-=>]>|(?<=^|\n)> ", " "),
        (r"(?:<=|≤|\\leq?(?![a-z]))\s*", "≤"),
        (r"(?:>=|≥|\\geq?(?![a-z]))\s*", "≥"),
        (r"(?<=[<>]) +", ""),
        (r"(?<=\d)\s*(?:\\pi\b|π)", "π"),
        (r"(?<=\d)\)?[ \t]*/[ \t]*\(?(?=-?\d)", "/"),
    )
]
_DIGITS = r"(?:\d{1,3}(?:[ ']\d{3})+(?![\d/])|\d+|(?<![\w.])(?=\.\d))(?:[.,]\d+)*(?:[eE][-+]?\d{1,3}(?!\w))?"
# A hyphen after a word or a number is no minus sign.
_SIGN = r"[<>≤≥]?(?:±|(?<![A-Za-z\d)])-)?"
# A number, a fraction with any whole part, or numbers that are joined, as in 3:30, 2^10, 2√3, 24/12/2020 or 3万5千.
_NUMBER = regex.compile(
    rf"{_SIGN}(?:\d{{1,3}} (?=\d+/\d))?√?{_DIGITS}(?:(?:[:^/]-?√?|√|[十百千万萬亿億]+){_DIGITS})*[π十百千万萬亿億]*"
)
# A fraction or a power of more than numbers, such as \frac{\pi}{4} or 3x^2, after which the text has no number.
_LAST_FORMULA = regex.compile(rf"(-?\\frac{_GROUP}{_GROUP}|(?<![\w.\\])-?[\d.]*(?:\\[a-z]+|[^\W\d])[/^]-?\d+)\D*$")
# Commas group thousands in 1,250.5 and in India's 1,25,000. Full stops do in 1.250,5 and 1.250.000.
_GROUPED_BY_COMMAS = regex.compile(r"[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d+)?")
_GROUPED_BY_STOPS = regex.compile(r"[1-9]\d{0,2}(\.\d{3})+(\.\d{3}|,\d+)")


def final_number(text: str) -> Fraction | str | None:
    """Return the text's final answer, or None if it has no number.

    A number after GSM8K's "####" marker is preferred, but only if it ends the line, because "####" also starts a
    Markdown heading. Otherwise the last number in the text is taken. What is more than one rational number, such as a
    time, a power, a date, a root or a bound, is returned as written.
    """
    text = plain_spelling(text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    marked = regex.findall(rf"(?m)####[ \t]*({_NUMBER.pattern})[ \t.]*$", text)[:1]
    symbolic = _LAST_FORMULA.search(text)
    if symbolic and not marked and regex.search(r"\d", symbolic[1]):
        return "".join(symbolic[1].split())
    found = marked or _NUMBER.findall(text)
    if not found:
        return None
    written = regex.sub(r"[ '](?=\d{3}(?![\d/]))", "", found[-1])
    *whole, rest = written.removeprefix("-").split(" ")
    numerator, _, denominator = rest.partition("/")
    with suppress(ArithmeticError, ValueError):
        value = _value_of(numerator) / _value_of(denominator or "1") + sum(map(int, whole))
        return -value if written.startswith("-") else value
    return written


def _value_of(digits: str) -> Fraction:
    """Read a decimal number. A comma that cannot be one between thousands is the decimal mark."""
    if _GROUPED_BY_COMMAS.fullmatch(digits):
        digits = digits.replace(",", "")
    elif _GROUPED_BY_STOPS.fullmatch(digits):
        digits = digits.replace(".", "")
    return Fraction(Decimal(digits.replace(",", ".")))
