"""Removes from a web page what its reader is not shown, or is shown as struck out, and marks what it raises."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bs4 import BeautifulSoup, Tag
from soupsieve import SelectorSyntaxError

_UNSEEN_TAGS = ("script", "style", "noscript", "template", "del", "s", "strike", "rt", "rp", "rtc")
_NOT_CONTENT = (
    f"{', '.join(_UNSEEN_TAGS)}, title, nav, [role=navigation], body > footer, [role=contentinfo], "
    "a.headerlink, button[class*=copy], dialog:not([open]), datalist, "
    # A formula that is drawn for the eye has a twin in MathML.
    "annotation, annotation-xml, .katex-html, mjx-math"
)
_DECLARATION = re.compile(
    r"(?<![-\w])(display|visibility|text-decoration|vertical-align)(?:-line)?\s*:\s*([^;!\"']*)(!\s*important)?"
)
_CONTROLS = ("aria-controls", "data-target", "data-bs-target", "href")
_TOGGLE = re.compile(r"aria-expanded|onclick|accordion|collaps|toggle|faq|question")

# The values of the properties that bear on what is read.
Style = dict[str, str]


def is_unseen_tag(name: str, attributes: str) -> bool:
    """Judge an element by its opening tag alone, for the HTML within Markdown."""
    style = {name: value.strip() for name, value, _ in _DECLARATION.findall(attributes.lower())}
    bare_names = re.sub(r"""=\s*("[^"]*"|'[^']*')""", " ", attributes.lower()).split()
    return name.lower() in _UNSEEN_TAGS or "hidden" in bare_names or _hides(style) or _strikes(style)


def apply_styles(soup: BeautifulSoup) -> None:
    """A hidden panel that a button or a tab opens, as in a list of questions and answers, is there to be read."""
    elements = soup.find_all(True)
    styles = _cascade(soup, elements)
    opened = {name.lstrip("#") for each in elements for key in _CONTROLS for name in str(each.get(key, "")).split()}
    gone = []
    for element in elements:
        style = styles.get(id(element), {})
        is_hidden = _hides(style) or element.get("hidden", "until-found") != "until-found"
        if _strikes(style) or (is_hidden and element.name not in ("html", "body") and not _is_panel(element, opened)):
            gone.append(element)
        elif element.name == "span":
            element.name = {"super": "sup", "sub": "sub"}.get(style.get("vertical-align", ""), "span")
    for element in (*gone, *soup.select(_NOT_CONTENT)):
        element.extract()


def _hides(style: Style) -> bool:
    return style.get("display") == "none" or style.get("visibility") in ("hidden", "collapse")


def _strikes(style: Style) -> bool:
    return "line-through" in style.get("text-decoration", "")


def _cascade(soup: BeautifulSoup, elements: list[Tag]) -> dict[int, Style]:
    """Return each element's style by its id(), since tags compare by their content."""
    declarations = [
        ((bool(important), specificity), matched, name, value.strip())
        for matched, specificity, found in _rules(soup, elements)
        for name, value, important in found
    ]
    styles: dict[int, Style] = {}
    for _, matched, name, value in sorted(declarations, key=lambda each: each[0]):
        for element in matched:
            styles.setdefault(id(element), {})[name] = value
    return styles


def _rules(soup: BeautifulSoup, elements: list[Tag]) -> Iterator[tuple[list[Tag], tuple[int, ...], list[Any]]]:
    """Yield the elements, the specificity and the declarations of each rule that bears on what is read."""
    names = {f".{name}" for each in elements for name in each.get_attribute_list("class")}
    names |= {f"#{each['id']}" for each in elements if each.has_attr("id")}
    sheets = " ".join(each.get_text() for each in soup.find_all("style") if each.get("media") != "print")
    conditions: list[str] = []
    for rule in re.sub(r"(?s)/\*.*?\*/|<!--|-->", "", sheets).split("}"):
        *openers, text = rule.split("{")
        conditions = [*conditions, *openers[:-1]] if openers else conditions[:-1]
        found = _DECLARATION.findall(text.lower())
        if any("@layer" not in each for each in conditions):
            # A rule within @media holds only on some screens. It may show an element, but not hide one.
            is_for_paper = any(re.search(r"@media\s+(only\s+)?print\s*$", each) for each in conditions)
            found = [each for each in found if each[0] == "display" and "none" not in each[1] and not is_for_paper]
        for selector in openers[-1].rpartition(";")[2].split(",") if openers and found else ():
            # Most of a sheet is for other pages, and searching this one for each rule would be slow.
            if ":" not in selector and names.issuperset(re.findall(r"[.#][\w-]+", selector)):
                counts = (len(re.findall(part, selector)) for part in ("#", r"[.\[]", r"(?<![^\s>+~])[a-zA-Z]"))
                with suppress(SelectorSyntaxError, NotImplementedError):
                    yield soup.select(selector), (0, *counts), found
    for element in elements:
        if element.has_attr("style"):
            yield [element], (1,), _DECLARATION.findall(str(element["style"]).lower())


def _is_panel(element: Tag, opened: set[str]) -> bool:
    before = element.find_previous_sibling()
    follows_toggle = before and (
        (before.name == "button" and _TOGGLE.search(str(before.attrs).lower()))
        or (re.fullmatch("h[1-6]|dt", before.name) and before.find("button"))
    )
    return bool(follows_toggle) or element.get("role") == "tabpanel" or (element.get("id") or None) in opened
