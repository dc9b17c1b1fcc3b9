"""Writes a formula of Word's as a line of text."""

import itertools
from collections.abc import Iterable

from adaptgrit.dataset.documents import notation
from adaptgrit.dataset.documents.word.styles import Element, W

M = "{http://schemas.openxmlformats.org/officeDocument/2006/math}"


def formula_text(element: Element | None) -> str:
    if element is None or element.tag in (f"{W}del", f"{M}phant") or str(element.tag).endswith("Pr"):
        return ""

    def part(name: str) -> str:
        return formula_text(element.find(M + name))

    def sign(name: str, default: str) -> str:
        found = element.find(f"{element.tag}Pr/{M}{name}")
        return default if found is None else found.get(f"{M}val", "")

    match str(element.tag).rpartition("}")[2]:
        case "t":
            return element.text or ""
        case "f":
            return notation.fraction(part("num"), part("den"), sign("type", "bar") != "noBar")
        case "sSup" | "sSub" | "sSubSup":
            return notation.scripted(notation.grouped(part("e")), part("sub"), part("sup"))
        case "sPre":
            return f"{notation.scripted('', part('sub'), part('sup'))} {part('e')}"
        case "limLow" | "limUpp":
            return notation.scripted(part("e"), part("lim"))
        case "rad":
            return notation.root(part("e"), part("deg"))
        case "nary":
            return f"{notation.scripted(sign('chr', '∫'), part('sub'), part('sup'))} {part('e')}"
        case "func":
            return f"{part('fName')} {notation.grouped(part('e'))}"
        case "acc" | "bar":
            return part("e") + sign("chr", "\u0302" if element.tag == f"{M}acc" else "\u0304")
        case "d" | "mr" | "eqArr":
            terms = sign("sepChr", ", ").join(map(formula_text, element.findall(f"{M}e")))
            return sign("begChr", "(") + terms + sign("endChr", ")")
    # Word may cut one number into several runs.
    runs = itertools.groupby(element, lambda child: child.tag == f"{M}r")
    return notation.in_a_row([text for is_run, children in runs for text in _texts_of(children, is_run)])


def _texts_of(children: Iterable[Element], are_runs: bool) -> list[str]:
    texts = [*map(formula_text, children)]
    return ["".join(texts)] if are_runs else texts
