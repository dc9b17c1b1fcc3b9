"""Removes from a web page what its reader is not shown, or is shown as struck out."""

import re
from collections.abc import Iterator
from contextlib import suppress

from bs4 import BeautifulSoup, Tag
from soupsieve import SelectorSyntaxError

_NOT_CONTENT = (
    "title, script, style, noscript, template, svg, nav, [role=navigation], body > footer, [role=contentinfo], "
    "a.headerlink, button[class*=copy], del, s, strike, rt, rp, rtc, dialog:not([open]), datalist, "
    # A formula that is drawn for the eye has a twin in MathML.
    "annotation, annotation-xml, .katex-html, mjx-math"
)
_HIDES = re.compile(r"(?<![-\w])(display\s*:\s*none|visibility\s*:\s*(hidden|collapse))", re.IGNORECASE)
_SHOWS = re.compile(r"(?<![-\w])(display\s*:\s*(?!\s|none)|visibility\s*:\s*visible)", re.IGNORECASE)
_STRIKES = re.compile(r"text-decoration(-line)?\s*:[^;]*line-through", re.IGNORECASE)
_CONTROLS = ("aria-controls", "data-target", "data-bs-target", "href")


def remove_unseen(soup: BeautifulSoup) -> None:
    """A hidden panel that a button or a tab opens, as in a list of questions and answers, is there to be read."""
    elements = soup.find_all(True)
    # Tags compare by their content, so they are told apart by identity.
    hidden = {id(each): each for each in elements if each.get("hidden", "until-found") != "until-found"}
    struck = []
    for matched, declarations in _styles(soup, elements):
        if _STRIKES.search(declarations):
            struck += matched
        for element in matched:
            if _HIDES.search(declarations):
                hidden[id(element)] = element
            elif _SHOWS.search(declarations) and not element.has_attr("hidden"):
                hidden.pop(id(element), None)
    opened = {name.lstrip("#") for each in elements for key in _CONTROLS for name in str(each.get(key, "")).split()}
    gone = [each for each in hidden.values() if each.name not in ("html", "body") and not _is_panel(each, opened)]
    for element in (*gone, *struck, *soup.select(_NOT_CONTENT)):
        element.extract()


def _styles(soup: BeautifulSoup, elements: list[Tag]) -> Iterator[tuple[list[Tag], str]]:
    """Yield the elements and the declarations of each rule that bears on what is seen, the elements' own last."""
    names = {f".{name}" for each in elements for name in each.get_attribute_list("class")}
    names |= {f"#{each['id']}" for each in elements if each.has_attr("id")}
    sheets = " ".join(each.get_text() for each in soup.find_all("style") if each.get("media") != "print")
    depth = 0
    for rule in re.sub(r"(?s)/\*.*?\*/|<!--|-->", "", sheets).split("}"):
        *openers, declarations = rule.split("{")
        # A rule within @media holds only on some screens. It may show an element, but not hide one.
        depth = max(0, depth + len(openers) - 1)
        tests = (_SHOWS,) if depth else (_HIDES, _SHOWS, _STRIKES)
        if openers and any(test.search(declarations) for test in tests):
            for selector in openers[-1].rpartition(";")[2].split(","):
                # Most of a sheet is for other pages, and searching this one for each rule would be slow.
                if ":" not in selector and names.issuperset(re.findall(r"[.#][\w-]+", selector)):
                    with suppress(SelectorSyntaxError, NotImplementedError):
                        yield soup.select(selector), "display: block" if depth else declarations
    yield from (([each], str(each["style"])) for each in elements if each.has_attr("style"))


def _is_panel(element: Tag, opened: set[str]) -> bool:
    before = element.find_previous_sibling()
    follows_button = before and (
        before.name == "button" or (re.fullmatch("h[1-6]|dt", before.name) and before.find("button"))
    )
    return bool(follows_button) or element.get("role") == "tabpanel" or (element.get("id") or None) in opened
