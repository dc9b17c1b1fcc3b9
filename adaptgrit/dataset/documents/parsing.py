"""Turns a file into its title and sections. DOCX goes through HTML, and HTML through Markdown."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import yaml

from adaptgrit.dataset.sources.text import detect_encoding, open_text
from adaptgrit.errors import summarise

# The most text, or markup, that one file may hold. A PDF's and a DOCX's pictures do not count.
MAX_TEXT_BYTES = 64 * 2**20

_LOWER = "[a-z\u00df-\u00ff\u03b1-\u03c9\u0430-\u044f]"
_FRONT_MATTER = re.compile(
    r"---[ \t]*\n(?=(?:[ \t]*(?:#[^\n]*)?\n)*[\w-]+:)(.*?)\n(---|\.\.\.)[ \t]*(\n|\Z)", re.DOTALL
)
_EMBEDDED_PICTURE = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]+")
_MARKUP_TAG = re.compile(r"</?(a|b|br|code|em|i|img|small|span|strong)\b|<!--", re.IGNORECASE)
# Programs fill a PDF's title in with the name of the file that it was printed from.
_PLACEHOLDER_TITLE = re.compile(r"untitled.*|microsoft .* - .*|.*\.[a-z]{3,4}", re.IGNORECASE)


class UnreadableDocument(Exception):
    """A file that gives no passages. The message says why."""


@dataclass(frozen=True)
class Section:
    """The text under one heading, or on one page of a PDF. `headings` lead to it, outermost first."""

    headings: tuple[str, ...]
    text: str
    page: int | None = None


@dataclass(frozen=True)
class Document:
    """`title` is empty if the file states none."""

    title: str
    sections: list[Section]


def parse_document(path: Path, code_page: str | None) -> Document:
    """Parse a file by its suffix, and as plain text if that is unknown. Raise `UnreadableDocument` if it is damaged."""
    try:
        return PARSERS.get(path.suffix.lower(), _parse_text)(path, code_page)
    except UnreadableDocument:
        raise
    except Exception as error:
        # The libraries have no common class for the errors of a damaged file.
        raise UnreadableDocument(f"damaged or protected: {summarise(error)}") from None


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_TEXT_BYTES:
        raise UnreadableDocument(f"more than {MAX_TEXT_BYTES // 2**20} MiB of text")


def _read_text(path: Path, code_page: str | None) -> str:
    _check_size(path.stat().st_size)
    with open_text(path, detect_encoding(path, code_page)) as file:
        _check_size(len(text := file.read(MAX_TEXT_BYTES + 1)))
    if re.search("[\0\udc80-\udcff]", text):
        raise UnreadableDocument("damaged, or in a code page that --data_encoding must name")
    return re.sub(r"\r\n?", "\n", text)


def _parse_text(path: Path, code_page: str | None) -> Document:
    return Document("", [Section((), _read_text(path, code_page))])


def _parse_markdown(path: Path, code_page: str | None) -> Document:
    text, title = _EMBEDDED_PICTURE.sub("", _read_text(path, code_page)), ""
    if front := _FRONT_MATTER.match(text):
        with suppress(yaml.YAMLError):
            stated = yaml.load(front[1], yaml.BaseLoader).get("title")
            text, title = text[front.end() :], stated if isinstance(stated, str) else ""
    return _split_at_headings(text, title)


def _parse_html(path: Path, code_page: str | None) -> Document:
    from bs4.dammit import EncodingDetector

    with path.open("rb") as file:
        declared = EncodingDetector.find_declared_encoding(file.read(4096), is_html=True)
    # Browsers read these as Windows-1252.
    declared = "cp1252" if declared in ("iso-8859-1", "latin1", "us-ascii") else declared
    return _from_html(_read_text(path, code_page or declared))


def _parse_docx(path: Path, _: str | None) -> Document:
    import mammoth

    with ZipFile(path) as archive:
        _check_size(sum(entry.file_size for entry in archive.infolist() if entry.filename.endswith(".xml")))
    with path.open("rb") as file:
        styles = "p[style-name='Title'] => title:fresh"
        return _from_html(mammoth.convert_to_html(file, style_map=styles, convert_image=lambda _: []).value)


def _parse_pdf(path: Path, _: str | None) -> Document:
    import pypdfium2

    sections, size = [], 0
    with closing(pypdfium2.PdfDocument(path)) as pdf:
        for number, headings in enumerate(_headings_by_page(pdf)):
            with closing(pdf[number]) as page:
                text = page.get_textpage().get_text_bounded()
            _check_size(size := size + len(text))
            # PDFium marks a hyphen that ends a line. It breaks a word, or else is part of a code such as TX-400.
            text = re.sub(f"(?<={_LOWER})[\x02\ufffe](?={_LOWER})", "", text)
            text = re.sub("[\x02\ufffe]|(?<=\\w)-\r\n(?=\\w)", "-", text).replace("\r\n", "\n")
            # A line that ends no sentence goes on in the next.
            sections.append(Section(headings, re.sub(rf"(?<=[\w,]) ?\n(?={_LOWER})", " ", text), number + 1))
        title = pdf.get_metadata_value("Title").strip()
    return Document("" if _PLACEHOLDER_TITLE.fullmatch(title) else title, sections)


def _headings_by_page(pdf: Any) -> Iterator[tuple[str, ...]]:
    """Yield for each page the path of the first bookmark that points to it, or else of the last one before it."""
    starts: dict[int | None, list[tuple[str, ...]]] = {}
    path: tuple[str, ...] = ()
    for bookmark in pdf.get_toc():
        path = (*path[: bookmark.level], " ".join(bookmark.get_title().split()))
        if destination := bookmark.get_dest():
            starts.setdefault(destination.get_index(), []).append(path)
    last: tuple[str, ...] = ()
    for number in range(len(pdf)):
        paths = starts.get(number, [last])
        yield paths[0]
        last = paths[-1]


def _from_html(html: str) -> Document:
    from adaptgrit.dataset.documents.web_pages import html_to_markdown

    return _split_at_headings(*html_to_markdown(html))


def _split_at_headings(markdown: str, title: str) -> Document:
    """Return a section for each heading, with its Markdown as typed. A lone first-level heading can be the title."""
    from markdown_it import MarkdownIt

    parser, lines = MarkdownIt(), markdown.split("\n")
    # Only the headings' inline markup is parsed.
    tokens = MarkdownIt().disable("inline").parse(markdown)
    sections, start = [], 0
    path: dict[str, str] = {}
    tops = []
    for token, content in zip(tokens, tokens[1:], strict=False):  # noqa: RUF007
        if token.type == "heading_open" and not token.level and token.map:
            sections.append(Section(tuple(filter(None, path.values())), "\n".join(lines[start : token.map[0]])))
            parts = parser.parseInline(content.content)[0].children or []
            words = "".join(
                part.content or " " * part.type.endswith("break")
                for part in parts
                if not _MARKUP_TAG.match(part.content)
            )
            path = {tag: name for tag, name in path.items() if tag < token.tag} | {token.tag: " ".join(words.split())}
            tops += [path["h1"]] if token.tag == "h1" else []
            start = token.map[1]
    sections.append(Section(tuple(filter(None, path.values())), "\n".join(lines[start:])))
    title = " ".join(title.split()) or (tops[0] if len(tops) == 1 else "")
    return Document(title, [*map(partial(_with_bare_heading, title), sections, [*sections[1:], Section((), "")])])


def _with_bare_heading(title: str, section: Section, following: Section) -> Section:
    """Make a heading that has nothing under it, such as a warning in large type, the text of its section."""
    is_parent = following.headings[: len(section.headings)] == section.headings
    if section.text.strip() or is_parent or section.headings == (title,):
        return section
    return Section(section.headings, section.headings[-1])


PARSERS: dict[str, Callable[[Path, str | None], Document]] = {
    ".md": _parse_markdown,
    ".markdown": _parse_markdown,
    ".mdx": _parse_markdown,
    ".txt": _parse_text,
    ".rst": _parse_text,
    ".html": _parse_html,
    ".htm": _parse_html,
    ".pdf": _parse_pdf,
    ".docx": _parse_docx,
}
