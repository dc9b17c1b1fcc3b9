"""Writes formulas and the numbers of list items as plain text, in the same way for HTML and Word."""

import re
from collections.abc import Sequence

_ROMAN = dict(
    zip((1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1), "m cm d cd c xc l xl x ix v iv i".split(), strict=True)  # noqa: SIM905
)


def grouped(term: str) -> str:
    """Put brackets around a term of more than one number or name."""
    term = term.strip()
    return term if re.fullmatch(r"[-+\u2212]?([\d.,]+|[^\W\d]+|\S)|\([^()]*\)|", term) else f"({term})"


def _factor(term: str) -> str:
    """Under a bar or a root, several letters are a product, and need brackets too."""
    return f"({term.strip()})" if re.fullmatch(r"\s*[^\W\d]{2,}\s*", term) else grouped(term)


def fraction(numerator: str, denominator: str, has_bar: bool = True) -> str:
    return f"{grouped(numerator)}/{_factor(denominator)}" if has_bar else f"({numerator} choose {denominator})"


def scripted(base: str, below: str = "", above: str = "") -> str:
    return base + "".join(mark + grouped(term) for mark, term in (("_", below), ("^", above)) if term.strip())


def root(term: str, degree: str = "") -> str:
    return f"{_factor(term)}^(1/{_factor(degree)})" if degree.strip() else f"√{_factor(term)}"


def in_a_row(terms: Sequence[str]) -> str:
    """Join the terms of a formula. A space keeps two numbers apart, as in 1 1/2."""
    text = ""
    for term in terms:
        follows_number = text[-1:].isdigit() and term[:1].isdigit()
        follows_script = term[:1].isalnum() and re.search(r"[/^_√][\w.]+$", text[-40:])
        text += f" {term}" if follows_number or follows_script else term
    return text


def numeral(number: int, kind: str) -> str:
    """Write a list's number in letters ("a", "A"), in Roman numerals ("i", "I"), or else in digits."""
    if kind.lower() not in ("a", "i") or not 0 < number < 4000:
        return str(number)
    text = ""
    if kind.lower() == "a":
        while number:
            number, place = divmod(number - 1, 26)
            text = chr(ord("a") + place) + text
    for value, letters in _ROMAN.items():
        count, number = divmod(number, value)
        text += count * letters
    return text.upper() if kind.isupper() else text
