"""Reads a PDF's pages, with its bookmarks as their headings."""

import logging
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

import pypdf
import pypdfium2
import regex

from adaptgrit.dataset.documents.document import Document, Section, check_size
from adaptgrit.dataset.documents.pdf.layout import page_text

# Programs fill a PDF's title in with the name of the file that it was printed from.
_PLACEHOLDER_TITLE = re.compile(r"untitled.*|microsoft .* - .*|.*\.[a-z]{3,4}", re.IGNORECASE)
_ARABIC = regex.compile(r"\p{Arabic}")
# What a font gives for a glyph whose character it does not record.
_UNKNOWN = regex.compile(r"[\p{Private_Use}\ufffd]")
_SYMBOL_BULLETS = str.maketrans("\uf0b7\uf0a7", "••")


def parse_pdf(path: Path) -> Document:
    sections, size, num_unknown = [], 0, 0
    # pypdf remarks on every irregularity that it reads past.
    logging.getLogger("pypdf").setLevel(logging.ERROR)
    reader = cache(lambda: pypdf.PdfReader(path))
    with closing(pypdfium2.PdfDocument(path)) as pdf:
        pdf.init_forms()
        for number, headings in enumerate(_headings_by_page(pdf)):
            with closing(pdf[number]) as page:
                text = page_text(page, pdf.formenv).translate(_SYMBOL_BULLETS)
            if 2 * len(_ARABIC.findall(text)) > len(regex.findall(r"\p{L}", text)):
                # PDFium turns the letters of Arabic ligatures round. pypdf needs another package for encrypted files.
                with suppress(pypdf.errors.DependencyError):
                    text = reader().pages[number].extract_text()
            check_size(size := size + len(text))
            num_unknown += len(_UNKNOWN.findall(text))
            sections.append(Section(headings, _join_lines(text), number + 1))
        title = pdf.get_metadata_value("Title").strip()
    losses = [f"{num_unknown:,} characters that its fonts do not identify"] if num_unknown else []
    return Document("" if _PLACEHOLDER_TITLE.fullmatch(title) else title, sections, tuple(losses))


def _join_lines(text: str) -> str:
    # PDFium marks a hyphen that ends a line. It breaks a word, or else is part of a code such as TX-400.
    text = regex.sub(r"(?<=\p{Ll})[\x02\ufffe]\n?(?=\p{Ll})", "", text)
    text = regex.sub(r"[\x02\ufffe]\n?|(?<=\w)-\n(?=\w)", "-", text)
    # A line that ends no sentence goes on in the next.
    return regex.sub(r"(?<=[\w,]) ?\n(?=\p{Ll})", " ", text)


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
