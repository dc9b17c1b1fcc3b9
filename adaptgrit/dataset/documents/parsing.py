"""Turns a file into its title and sections, by the parser for its suffix."""

import codecs
import re
from collections.abc import Callable
from pathlib import Path

from adaptgrit.dataset.documents.document import MAX_TEXT_BYTES, Document, Section, UnreadableDocument, check_size
from adaptgrit.dataset.sources.text import has_undecoded_bytes, open_text
from adaptgrit.errors import summarise

_PYTHON_NAMES = {"windows-31j": "cp932", "windows-874": "cp874", "iso-8859-8-i": "iso8859-8"}
# Pages that declare one of these encodings are written in its extension, and browsers read them so.
_AS_BROWSERS_READ = {
    **dict.fromkeys(("iso8859-1", "ascii"), "cp1252"),
    **dict.fromkeys(("gb2312", "gbk"), "gb18030"),
    **{"shift_jis": "cp932", "euc_kr": "cp949", "big5": "cp950", "iso8859-9": "cp1254", "tis-620": "cp874"},
}


class UndecodedDocument(UnreadableDocument):
    """A text file whose encoding is not known."""


def parse_document(path: Path, encoding: str | None) -> Document:
    """Parse a file by its suffix, and as plain text if that is unknown. Raise `UnreadableDocument` if it is damaged."""
    try:
        return PARSERS.get(path.suffix.lower(), _parse_text)(path, encoding)
    except UnreadableDocument:
        raise
    except Exception as error:
        # The libraries have no common class for the errors of a damaged file.
        raise UnreadableDocument(f"damaged or protected: {summarise(error)}") from None


def _read_text(path: Path, encoding: str | None) -> str:
    check_size(path.stat().st_size)
    with open_text(path, encoding) as file:
        text = file.read(MAX_TEXT_BYTES + 1)
    check_size(len(text))
    if "\0" in text or has_undecoded_bytes(text):
        raise UndecodedDocument("damaged, or in an encoding that --data_encoding must name")
    return re.sub(r"\r\n?", "\n", text)


def _parse_text(path: Path, encoding: str | None) -> Document:
    return Document("", [Section((), _read_text(path, encoding))])


# The parsers' libraries are an extra, so each is imported where it is needed.


def _parse_markdown(path: Path, encoding: str | None) -> Document:
    from adaptgrit.dataset.documents.markdown import parse_markdown

    return parse_markdown(_read_text(path, encoding))


def _parse_html(path: Path, encoding: str | None) -> Document:
    from bs4.dammit import EncodingDetector

    from adaptgrit.dataset.documents.web_pages import parse_html

    with path.open("rb") as file:
        head = re.sub(rb"(?s)<!--.*?(-->|\Z)", b"", file.read(2**16)).partition(b"<body")[0]
    label = EncodingDetector.find_declared_encoding(head, is_html=True, search_entire_document=True) or "utf-8"
    try:
        declared = codecs.lookup(_PYTHON_NAMES.get(label, label.removeprefix("x-"))).name
    except LookupError:
        declared = "utf-8"
    declared = _AS_BROWSERS_READ.get(declared, declared)
    # Editors declare UTF-8 or Latin-1 whatever a page is in, so the user's word counts for more than those.
    is_overruled = "utf" in declared or (encoding and declared == "cp1252")
    return parse_html(_read_text(path, encoding if is_overruled else declared))


def _parse_docx(path: Path, _: str | None) -> Document:
    from adaptgrit.dataset.documents.word.reading import parse_docx

    return parse_docx(path)


def _parse_pdf(path: Path, _: str | None) -> Document:
    from adaptgrit.dataset.documents.pdf.reading import parse_pdf

    return parse_pdf(path)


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
