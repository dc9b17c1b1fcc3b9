"""Converts HTML to Markdown that keeps what a reader would see, without the page's navigation."""

import copy
import re
import textwrap
import warnings
from typing import Any

from bs4 import BeautifulSoup, PageElement, Tag
from markdownify import MarkdownConverter

from adaptgrit.dataset.documents import notation
from adaptgrit.dataset.documents.document import Document, document_of
from adaptgrit.dataset.documents.visibility import apply_styles

_HEADINGS = ["h1", "h2", "h3", "h4", "h5", "h6"]
# Headings are set between NULs, which no page has, so that no text can be taken for one.
_HEADING = re.compile(r"\0(\d)([^\0]*)\0")
_MAX_SPAN = 100
# The converter recurses, and each tag that an old page leaves open is one more level.
_MAX_DEPTH = 100
# The converter does not know that these begin a line.
_OTHER_BLOCKS = ["address", "aside", "center", "details", "summary", "header", "footer", "fieldset", "legend", "form"]
_INLINE = ("font", "span", "b", "i", "u", "em", "strong", "a", "small", "big", "nobr", "tt")


class _Converter(MarkdownConverter):
    """Marks what would otherwise run together, as 10 and a raised 6 would into 106."""

    def convert_hN(self, n: int, element: Tag, text: str, parent_tags: Any) -> str:
        if "_inline" in parent_tags:
            return text
        words = text.replace("`", "") if element.find(["code", "kbd", "samp"]) else text
        return f"\n\n\0{n}{words}\0\n\n"

    def convert_sup(self, element: Tag, text: str, parent_tags: Any) -> str:
        after = element.next_sibling
        if after and after in ("/", "\u2044") and getattr(after.next_sibling, "name", None) == "sub":
            return " " * _ends_in_digit(element.previous_sibling) + text
        return notation.scripted("", above=text) + " " * (text[-1:].isspace() or _starts_with_digit(after))

    def convert_sub(self, element: Tag, text: str, parent_tags: Any) -> str:
        return notation.scripted("", below=text) if _ends_in_digit(element.previous_sibling) else text

    def convert_img(self, element: Tag, text: str, parent_tags: Any) -> str:
        return str(element.get("alt") or "")

    def convert_button(self, element: Tag, text: str, parent_tags: Any) -> str:
        return f"{text} " if isinstance(element.next_sibling, Tag) else text

    def convert_span(self, element: Tag, text: str, parent_tags: Any) -> str:
        """Spans of different classes that touch are set apart by a style sheet, as a label and its value are."""
        after = element.next_sibling
        if "_noformat" in parent_tags or not (isinstance(after, Tag) and after.name == "span" and text[-1:].isalnum()):
            return text
        classes = element.get("class"), after.get("class")
        return f"{text} " if all(classes) and classes[0] != classes[1] and after.get_text()[:1].isalnum() else text

    def convert_select(self, element: Tag, text: str, parent_tags: Any) -> str:
        return ", ".join(each.get_text().strip() for each in element.select("[selected]") or element.select("option"))

    def convert_input(self, element: Tag, text: str, parent_tags: Any) -> str:
        if element.get("type") in ("checkbox", "radio"):
            return "☑ " if element.has_attr("checked") else "☐ "
        return (
            f"{element['value']} " if element.get("value") and element.get("type") not in ("hidden", "password") else ""
        )

    def convert_li(self, element: Tag, text: str, parent_tags: Any) -> str:
        marker = f"{element.get('data-marker', '-')} "
        return marker + textwrap.indent(text.strip(), " " * len(marker)).lstrip() + "\n" if text.strip() else "\n"


def parse_html(html: str) -> Document:
    # Beautiful Soup warns of a page that looks like XML or like an address.
    with warnings.catch_warnings(action="ignore"):
        soup = BeautifulSoup(html, "lxml")
    title = next((each.get_text() for each in soup.find_all("title") if not each.find_parent("svg")), "")
    for script in soup.select("script[type^='math/tex']"):
        script.replace_with(f" {script.get_text()} ")
    apply_styles(soup)
    for drawing in soup.find_all("svg"):
        drawing.replace_with("".join(f" {label.get_text(' ')} " for label in drawing.find_all("text")))
    for block in soup.find_all(_OTHER_BLOCKS):
        block.name = "div"
    _flatten_deep_tags(soup)
    for formula in soup.find_all("math"):
        before, after = _ends_in_digit(formula.previous_sibling), _starts_with_digit(formula.next_sibling)
        formula.replace_with(" " * before + _formula_text(formula) + " " * after)
    for listing in soup.find_all("ol"):
        _number_items(listing)
    for heading in soup.find_all(_HEADINGS):
        _free_heading(heading)
    for table in soup.find_all("table"):
        _repeat_merged_cells(table)
    converter = _Converter(
        table_infer_header=True, strip=["a", "b", "strong", "i", "em"], escape_asterisks=False, escape_underscores=False
    )
    mains = soup.find_all("main")
    opening, *parts = _HEADING.split(converter.convert_soup(mains[0] if len(mains) == 1 else soup))
    return document_of(title, opening, [*zip(map(int, parts[::3]), parts[1::3], parts[2::3], strict=True)])


def _ends_in_digit(neighbour: PageElement | None) -> bool:
    return neighbour is not None and neighbour.get_text()[-1:].isdigit()


def _starts_with_digit(neighbour: PageElement | None) -> bool:
    return neighbour is not None and neighbour.get_text()[:1].isdigit()


def _free_heading(heading: Tag) -> None:
    """Take apart the lists and layout tables around a heading. One that fills a cell of a row is only that cell."""
    cell = heading.find_parent(["td", "th"])
    has_neighbour = cell and (cell.find_next_sibling() or cell.find_previous_sibling())
    if cell and (cell.name == "th" or (has_neighbour and cell.get_text().strip() == heading.get_text().strip())):
        return
    if (item := heading.find_parent("li")) and item.has_attr("data-marker"):
        heading.insert(0, f"{item['data-marker']} ")
    for parent in heading.find_parents(["li", "ul", "ol", "blockquote", "dl", "dd", "dt", "td", "tr", "table"]):
        parent.name = "div"


def _flatten_deep_tags(soup: BeautifulSoup) -> None:
    """Unwrap the deep tags that are left open around others. A line break stands in for one that is a block."""
    depths = {id(soup): 0}
    for element in soup.find_all(True):
        depth = depths[id(element)] = depths[id(element.parent)] + 1
        if depth > _MAX_DEPTH and element.name in (*_INLINE, "div", "p", "blockquote", "section"):
            if element.name not in _INLINE:
                element.insert_before(soup.new_tag("br"))
                element.insert_after(soup.new_tag("br"))
            element.unwrap()


def _formula_text(element: Tag) -> str:
    """Return MathML as a line of text."""
    parts = [_formula_text(child) for child in element.find_all(True, recursive=False)]
    if not parts:
        return re.sub("[\u2061-\u2064]", " ", element.get_text().strip())
    match element.name, parts:
        case "mfrac", [numerator, denominator]:
            return notation.fraction(numerator, denominator, element.get("linethickness") not in ("0", "0px", "0pt"))
        case (("msup" | "mover"), [base, above]):
            return notation.scripted(notation.grouped(base), above=above)
        case (("msub" | "munder" | "msubsup" | "munderover"), [base, *scripts]):
            return notation.scripted(base, *scripts[:2])
        case "mroot", [term, degree]:
            return notation.root(term, degree)
        case "msqrt", _:
            return notation.root(notation.in_a_row(parts))
        case (("mfenced" | "mtr"), _):
            return f"{element.get('open', '(')}{', '.join(parts)}{element.get('close', ')')}"
    return "" if element.name == "mphantom" else notation.in_a_row(parts)


def _number_items(listing: Tag) -> None:
    items = listing.find_all("li", recursive=False)
    step = -1 if listing.has_attr("reversed") else 1
    number = _integer(listing, "start", len(items) if step < 0 else 1)
    for item in items:
        number = _integer(item, "value", number)
        item["data-marker"] = f"{notation.numeral(number, str(item.get('type') or listing.get('type') or '1'))}."
        number += step


def _integer(element: Tag, attribute: str, default: int) -> int:
    found = re.fullmatch(r"\s*(-?\d{1,9})\s*", str(element.get(attribute, "")))
    return int(found[1]) if found else default


def _repeat_merged_cells(table: Tag) -> None:
    """Copy each cell that spans rows into all of them. Markdown has no such cells, and its columns would shift."""
    spanning: dict[int, tuple[Tag, int]] = {}
    for row in (row for row in table.find_all("tr") if row.find_parent("table") is table):
        waiting, column = [cell.extract() for cell in row.find_all(["td", "th"], recursive=False)][::-1], 0
        while waiting or column in spanning:
            cell, num_rows = (
                spanning.pop(column) if column in spanning else (waiting[-1], _span(waiting.pop(), "rowspan"))
            )
            if num_rows > 1:
                spanning[column] = copy.copy(cell), num_rows - 1
            row.append(cell)
            column += _span(cell, "colspan")


def _span(cell: Tag, attribute: str) -> int:
    return max(1, min(_integer(cell, attribute, 1), _MAX_SPAN))
