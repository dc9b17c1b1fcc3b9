"""Converts HTML to Markdown that keeps what a reader would see, without the page's navigation."""

import copy
import warnings
from typing import Any

from bs4 import BeautifulSoup, Tag
from markdownify import MarkdownConverter

_NOT_CONTENT = (
    "title, script, style, noscript, template, svg, nav, [role=navigation], body > footer, [role=contentinfo], "
    "a.headerlink, button[class*=copy]"
)
_HEADINGS = ["h1", "h2", "h3", "h4", "h5", "h6"]
_MAX_SPAN = 100


class _Converter(MarkdownConverter):
    """Marks what would otherwise run together, as 10 and a raised 6 would into 106."""

    def convert_sup(self, element: Tag, text: str, parent_tags: Any) -> str:
        return f"^{text}" if text.strip() else text

    def convert_img(self, element: Tag, text: str, parent_tags: Any) -> str:
        return str(element.get("alt") or "")

    def convert_button(self, element: Tag, text: str, parent_tags: Any) -> str:
        return f"{text} " if isinstance(element.next_sibling, Tag) else text


def html_to_markdown(html: str) -> tuple[str, str]:
    """Return the page's content as Markdown, and its title."""
    # Beautiful Soup warns of a page that looks like XML or like an address.
    with warnings.catch_warnings(action="ignore"):
        soup = BeautifulSoup(html, "lxml")
    title = soup.title.get_text() if soup.title else ""
    for element in soup.select(_NOT_CONTENT):
        element.extract()
    for heading in soup.find_all(_HEADINGS):
        # Within a list or a layout table, a heading would not be one in Markdown.
        if not (heading.parent and heading.parent.name == "th"):
            for parent in heading.find_parents(["li", "ul", "ol", "blockquote", "dl", "dd", "dt", "td", "tr", "table"]):
                parent.name = "div"
    for table in soup.find_all("table"):
        _repeat_merged_cells(table)
    converter = _Converter(
        heading_style="atx",
        bullets="-",
        table_infer_header=True,
        strip=["a", "b", "strong", "i", "em"],
        escape_asterisks=False,
        escape_underscores=False,
    )
    return converter.convert_soup(soup.find("main") or soup), title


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
    value = str(cell.get(attribute, "")).strip()[:9]
    return max(1, min(int(value), _MAX_SPAN)) if value.isdecimal() else 1
