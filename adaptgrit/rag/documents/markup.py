"""Reads HTML and Markdown as Markdown sections that keep what a reader would see, without any navigation."""

import copy
import itertools
import re
import textwrap
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml
from bs4 import BeautifulSoup, PageElement, Tag
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markdownify import MarkdownConverter
from soupsieve import SelectorSyntaxError

from adaptgrit.rag.documents import notation
from adaptgrit.rag.documents.document import Document, document_of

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
_Style = dict[str, str]

_HEADINGS = ["h1", "h2", "h3", "h4", "h5", "h6"]
# Headings are set between NULs, which no page has, so that no text can be taken for one.
_HEADING = re.compile(r"\0(\d)([^\0]*)\0")
_MAX_SPAN = 100
# The converter recurses, and each tag that an old page leaves open is one more level.
_MAX_DEPTH = 100
# The converter does not know that these begin a line.
_OTHER_BLOCKS = ["address", "aside", "center", "details", "summary", "header", "footer", "fieldset", "legend", "form"]
_INLINE = ("font", "span", "b", "i", "u", "em", "strong", "a", "small", "big", "nobr", "tt")

_FRONT_MATTER = re.compile(
    r"---[ \t]*\n(?=(?:[ \t]*(?:#[^\n]*)?\n)*[\w-]+:)(.*?)\n(---|\.\.\.)[ \t]*(\n|\Z)", re.DOTALL
)
_EMBEDDED_PICTURE = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]+")
_MARKUP_TAG = re.compile(r"</?(a|b|br|code|em|i|img|small|span|strong)\b", re.IGNORECASE)
_MARKUP = re.compile(
    # Inline code and escaped characters stay as they are.
    r"(?P<kept>``[^\n]+?``|`[^`\n]+`|\\[<~])"
    # Only a comment that begins its line goes on past its paragraph.
    r"|^ {0,3}<!--.*?(-->|\Z)|<!--((?!\n\s*\n|<!--).)*?-->|\{/\*[^}]*\*/\}|^\[[^]\n]*\]: *(#|<>)( [^\n]*)?$"
    r"|(?<!~)~~[^~\s][^~\n]*(?<=\S)~~(?!~)"
    r"|<(?P<closes>/)?(?P<tag>[a-z]\w*)(?P<attributes>\s[^<>]*)?>",
    re.DOTALL | re.MULTILINE | re.IGNORECASE,
)
_BLANK_LINE = re.compile(r"\n[ \t]*\n")
# Past its limit, the parser takes all the rest for one block, and finds no more headings.
_MAX_NESTING = 200


def parse_html(html: str) -> Document:
    # Beautiful Soup warns of a page that looks like XML or like an address.
    with warnings.catch_warnings(action="ignore"):
        soup = BeautifulSoup(html, "lxml")
    title = next((each.get_text() for each in soup.find_all("title") if not each.find_parent("svg")), "")
    for script in soup.select("script[type^='math/tex']"):
        script.replace_with(f" {script.get_text()} ")
    _apply_styles(soup)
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
        is_shown = element.get("value") and element.get("type") not in ("hidden", "password")
        return f"{element['value']} " if is_shown else ""

    def convert_li(self, element: Tag, text: str, parent_tags: Any) -> str:
        marker = f"{element.get('data-marker', '-')} "
        return marker + textwrap.indent(text.strip(), " " * len(marker)).lstrip() + "\n" if text.strip() else "\n"


def _apply_styles(soup: BeautifulSoup) -> None:
    """Remove what the page hides or strikes out, but for a panel that a button or a tab opens, as in an FAQ."""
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


def _hides(style: _Style) -> bool:
    return style.get("display") == "none" or style.get("visibility") in ("hidden", "collapse")


def _strikes(style: _Style) -> bool:
    return "line-through" in style.get("text-decoration", "")


def _cascade(soup: BeautifulSoup, elements: list[Tag]) -> dict[int, _Style]:
    """Return each element's style by its id(), since tags compare by their content."""
    declarations = [
        ((bool(important), specificity), matched, name, value.strip())
        for matched, specificity, found in _rules(soup, elements)
        for name, value, important in found
    ]
    styles: dict[int, _Style] = {}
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
        waiting = deque(cell.extract() for cell in row.find_all(["td", "th"], recursive=False))
        column = 0
        while waiting or column in spanning:
            if column in spanning:
                cell, num_rows = spanning.pop(column)
            else:
                cell = waiting.popleft()
                num_rows = _span(cell, "rowspan")
            if num_rows > 1:
                spanning[column] = copy.copy(cell), num_rows - 1
            row.append(cell)
            column += _span(cell, "colspan")


def _span(cell: Tag, attribute: str) -> int:
    return max(1, min(_integer(cell, attribute, 1), _MAX_SPAN))


def parse_markdown(text: str) -> Document:
    text, title = _EMBEDDED_PICTURE.sub("", text), ""
    if front := _FRONT_MATTER.match(text):
        with suppress(yaml.YAMLError):
            stated = yaml.load(front[1], yaml.BaseLoader).get("title")
            text, title = text[front.end() :], stated if isinstance(stated, str) else ""
    if any(not found["kept"] for found in _MARKUP.finditer(text)):
        text = _without_unseen(text)
    lines, tokens = text.split("\n"), _blocks_of(text)
    headings = [
        (token.map, int(token.tag[1]), _words_of(content.content))
        for token, content in itertools.pairwise(tokens)
        if token.type == "heading_open" and not token.level and token.map
    ]
    starts = [span[0] for span, *_ in headings] + [len(lines)]
    headed = [
        (level, words, "\n".join(lines[span[1] : end]))
        for (span, level, words), end in zip(headings, starts[1:], strict=True)
    ]
    return document_of(title, "\n".join(lines[: starts[0]]), headed)


def _blocks_of(text: str) -> list[Token]:
    return MarkdownIt(options_update={"maxNesting": _MAX_NESTING}).disable("inline").parse(text)


def _without_unseen(text: str) -> str:
    """Remove comments and struck text from all but the blocks of code."""
    lines, pieces, start = text.split("\n"), [], 0
    code = [token.map for token in _blocks_of(text) if token.type in ("fence", "code_block") and token.map]
    for first, end in [*code, (len(lines), len(lines))]:
        if start < first:
            pieces.append(_seen_in("\n".join(lines[start:first])))
        pieces += lines[first:end]
        start = end
    return "\n".join(pieces)


def _seen_in(prose: str) -> str:
    """A tag that is never closed, or only in a later paragraph, is one that the text speaks of."""
    unseen: list[tuple[int, int]] = []
    open_tags: dict[str, list[re.Match[str]]] = {}
    for found in _MARKUP.finditer(prose):
        if not found["tag"]:
            unseen += [] if found["kept"] else [found.span()]
        elif not found["closes"]:
            open_tags.setdefault(found["tag"].lower(), []).append(found)
        elif opened := open_tags.get(found["tag"].lower()):
            opening = opened.pop()
            start = opening.start()
            begins_line = not f"\n{prose[max(0, start - 8) : start]}".rpartition("\n")[2].strip()
            if _is_unseen_tag(opening["tag"], opening["attributes"] or "") and (
                begins_line or not _BLANK_LINE.search(prose, start, found.start())
            ):
                unseen.append((start, found.end()))
    pieces, position = [], 0
    for start, end in sorted(unseen):
        pieces.append(prose[position:start])
        position = max(position, end)
    return "".join([*pieces, prose[position:]])


def _is_unseen_tag(name: str, attributes: str) -> bool:
    """Judge an element by its opening tag alone, for the HTML within Markdown."""
    style = {name: value.strip() for name, value, _ in _DECLARATION.findall(attributes.lower())}
    bare_names = re.sub(r"""=\s*("[^"]*"|'[^']*')""", " ", attributes.lower()).split()
    return name.lower() in _UNSEEN_TAGS or "hidden" in bare_names or _hides(style) or _strikes(style)


def _words_of(heading: str) -> str:
    """Return a heading without its markup. A name such as __init__ keeps its underscores, and 2*3*4 its stars."""
    heading = re.sub(r"(?<=\d)\*(?=\d)", r"\\*", heading) if "`" not in heading else heading
    parts = MarkdownIt().parseInline(heading)[0].children or []
    return "".join(
        part.markup if part.markup == "__" else part.content or " " * part.type.endswith("break")
        for part in parts
        if not (part.type == "html_inline" and _MARKUP_TAG.match(part.content))
    )
