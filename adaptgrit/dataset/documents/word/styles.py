"""Works out what a Word file leaves to its styles and list definitions: a paragraph's properties, and its number."""

import re
from collections.abc import Iterator
from typing import Any

from adaptgrit.dataset.documents.notation import numeral

W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}
_MAX_STYLE_DEPTH = 32

# An element of lxml.
Element = Any


def value_at(element: Element | None, path: str, attribute: str = "val") -> str | None:
    """Return an attribute of the element at a path such as "pPr/pStyle": None if that is absent, "" if it is bare."""
    found = None if element is None else element.find("/".join(W + name for name in path.split("/")))
    return None if found is None else found.get(W + attribute, "")


class Styles:
    def __init__(self, root: Element) -> None:
        self._by_id = {style.get(f"{W}styleId"): style for style in root.iter(f"{W}style")}

    def of_paragraph(self, paragraph: Element, path: str) -> str | None:
        """Return a property of the paragraph, or else of its style."""
        holders = paragraph, *self._chain(value_at(paragraph, "pPr/pStyle"))
        return next((value for each in holders if (value := value_at(each, path)) is not None), None)

    def of_run(self, run: Element, name: str, attribute: str = "val") -> str | None:
        """Return a property of the run, or else of its style, or else of its paragraph's."""
        paragraph_style = value_at(next(run.iterancestors(f"{W}p"), None), "pPr/pStyle")
        holders = run, *self._chain(value_at(run, "rPr/rStyle")), *self._chain(paragraph_style)
        return next(
            (value for each in holders if (value := value_at(each, f"rPr/{name}", attribute)) is not None), None
        )

    def heading_level(self, paragraph: Element) -> int | None:
        """A heading is a paragraph that Word's outline lists, whatever its style is called."""
        level = self.of_paragraph(paragraph, "pPr/outlineLvl") or ""
        return min(int(level) + 1, 6) if re.fullmatch("[0-8]", level) else None

    def _chain(self, name: str | None) -> Iterator[Element]:
        for _ in range(_MAX_STYLE_DEPTH):
            if name is None or name not in self._by_id:
                return
            yield self._by_id[name]
            name = value_at(self._by_id[name], "basedOn")


class Numbering:
    """Counts the items of each list. It must be shown the paragraphs in their order."""

    def __init__(self, root: Element, styles: Styles) -> None:
        self._styles = styles
        self._lists = {each.get(f"{W}numId"): each for each in root.iter(f"{W}num")}
        self._definitions = {each.get(f"{W}abstractNumId"): each for each in root.iter(f"{W}abstractNum")}
        # Lists that share a definition go on counting from each other, unless one says where it starts.
        self._counts: dict[Element, dict[int, int]] = {}
        self._started: set[tuple[Element, int]] = set()

    def label(self, paragraph: Element) -> str:
        """Return what Word shows before the paragraph, such as "2.1" or "(b)", with "-" for any bullet."""
        listing = self._lists.get(self._styles.of_paragraph(paragraph, "pPr/numPr/numId"))
        definition = self._definitions.get(value_at(listing, "abstractNumId"))
        if listing is None or definition is None:
            return ""
        if link := value_at(definition, "numStyleLink"):
            definition = next((d for d in self._definitions.values() if value_at(d, "styleLink") == link), definition)
        levels = {int(each.get(f"{W}ilvl")): each for root in (definition, listing) for each in root.iter(f"{W}lvl")}
        depth = int(self._styles.of_paragraph(paragraph, "pPr/numPr/ilvl") or 0)
        counts = self._counts.setdefault(definition, {})
        for deeper in [each for each in counts if each > depth]:
            del counts[deeper]

        def start_of(level: int) -> int:
            return int(value_at(levels.get(level), "start") or 1)

        counts[depth] = counts[depth] + 1 if depth in counts else start_of(depth)
        restart = value_at(listing.find(f"{W}lvlOverride[@{W}ilvl='{depth}']"), "startOverride")
        if restart and (listing, depth) not in self._started:
            self._started.add((listing, depth))
            counts[depth] = int(restart)
        if value_at(levels.get(depth), "numFmt") == "bullet":
            return "-"

        def written(placeholder: re.Match[str]) -> str:
            level = int(placeholder[1]) - 1
            kind = value_at(levels.get(level), "numFmt") or ""
            return "" if kind == "none" else numeral(counts.get(level, start_of(level)), _NUMERALS.get(kind, "1"))

        return re.sub(r"%([1-9])", written, value_at(levels.get(depth), "lvlText") or "")
