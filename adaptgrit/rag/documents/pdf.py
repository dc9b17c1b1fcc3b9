"""Reads a PDF's pages through PDFium, with its bookmarks as headings, and what a page says by position alone."""

import ctypes
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pypdf
import pypdfium2
import pypdfium2.raw as pdfium
import regex

from adaptgrit.rag.documents.document import Document, Section, check_size

# A thicker path, in points, is no line through text.
_THICKEST_LINE = 2.5

# In heights of the type: a wider gap parts two cells, and a smaller and higher character is raised.
_CELL_GAP, _SMALLER, _RAISED = 1.1, 0.9, 0.2
_WIDEST_INDENT = 3
_LIST_MARKER = re.compile(r"\W|\(?\w{1,2}[.)]|\d+(\.\d+)+\.")
# A table goes on after this many lines of one cell, which are a row with blanks or a cell's further lines.
_MAX_SINGLE_CELLS = 3
# Cells that are stored column by column are told from columns of prose by their length, in characters.
_LONGEST_CELL, _MAX_ROWS = 24, 100

# Programs fill a PDF's title in with the name of the file that it was printed from.
_PLACEHOLDER_TITLE = re.compile(r"untitled.*|microsoft .* - .*|.*\.[a-z]{3,4}", re.IGNORECASE)
_ARABIC = regex.compile(r"\p{Arabic}")
# What a font gives for a glyph whose character it does not record.
_UNKNOWN = regex.compile(r"[\p{Private_Use}\ufffd]")
_SYMBOL_BULLETS = str.maketrans("\uf0b7\uf0a7", "••")


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    @property
    def height(self) -> float:
        return self.top - self.bottom

    def is_level_with(self, other: "Box") -> bool:
        return min(self.top, other.top) - max(self.bottom, other.bottom) > 0.3 * min(self.height, other.height)


@dataclass
class _Cell:
    """Characters that follow each other on a line."""

    text: str
    box: Box


Line = list[_Cell]
Column = tuple[float, float]


def parse_pdf(path: Path) -> Document:
    sections, size, num_unknown = [], 0, 0
    # pypdf remarks on every irregularity that it reads past.
    logging.getLogger("pypdf").setLevel(logging.ERROR)
    reader = cache(lambda: pypdf.PdfReader(path))
    with closing(pypdfium2.PdfDocument(path)) as pdf:
        pdf.init_forms()
        for number, headings in enumerate(_headings_by_page(pdf)):
            with closing(pdf[number]) as page:
                text = _page_text(page, pdf.formenv).translate(_SYMBOL_BULLETS)
            if 2 * len(_ARABIC.findall(text)) > len(regex.findall(r"\p{L}", text)):
                # PDFium turns the letters of Arabic ligatures round. pypdf needs another package for encrypted files.
                with suppress(pypdf.errors.DependencyError):
                    text = reader().pages[number].extract_text()
            size += len(text)
            check_size(size)
            num_unknown += len(_UNKNOWN.findall(text))
            sections.append(Section(headings, _join_lines(text), number + 1))
        title = pdf.get_metadata_value("Title").strip()
    losses = [f"{num_unknown:,} characters that its fonts do not identify"] if num_unknown else []
    return Document("" if _PLACEHOLDER_TITLE.fullmatch(title) else title, sections, tuple(losses))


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


def _join_lines(text: str) -> str:
    # PDFium marks a hyphen that ends a line. It breaks a word, or else is part of a code such as TX-400.
    text = regex.sub(r"(?<=\p{Ll})[\x02\ufffe]\n?(?=\p{Ll})", "", text)
    text = regex.sub(r"[\x02\ufffe]\n?|(?<=\w)-\n(?=\w)", "-", text)
    # A line that ends no sentence goes on in the next.
    return regex.sub(r"(?<=[\w,]) ?\n(?=\p{Ll})", " ", text)


def _page_text(page: Any, form: Any) -> str:
    """Return the text in the order in which the file stores it, with each table in Markdown."""
    lines = _join_columns(_read_lines(page))
    for box, name, value in _form_values(page, form):
        if line := next((line for line in lines if line[0].box.is_level_with(box)), None):
            if cells_before := [cell for cell in line if cell.box.left < box.left]:
                label = max(cells_before, key=lambda cell: cell.box.left)
                label.text = f"{label.text.rstrip()} {value}"
            else:
                line[0].text = f"{value} {line[0].text}"
        else:
            lines.append([_Cell(f"{name}: {value}", box)])
    texts, first = [], 0
    while first < len(lines):
        end, columns = _find_table(lines, first)
        texts.append(_table_text(lines[first:end], columns) if columns else " ".join(c.text for c in lines[first]))
        first = end
    return "\n".join(texts)


def _read_lines(page: Any) -> list[Line]:
    lines: list[Line] = []
    # The last character that is neither raised nor lowered, and the spacing since the last one of any kind.
    base, spacing, script = None, "", ""
    for character, box in _read_characters(page):
        if character.isspace():
            spacing += character
            continue
        is_level = base is not None and base.is_level_with(box)
        is_apart = base is not None and max(base.left - box.right, box.left - base.right) > base.height
        if base is None or (not is_level and ("\n" in spacing or is_apart or abs(box.top - base.top) > base.height)):
            lines.append([_Cell(character, box)])
            base, spacing, script = box, "", ""
            continue
        cell = lines[-1][-1]
        gap = max(box.left - cell.box.right, cell.box.left - box.right) / max(base.height, 0.01)
        mark = _script_mark(base, box, cell.text) if is_level and gap < 0.5 else ""
        is_marker = len(lines[-1]) == 1 and _LIST_MARKER.fullmatch(cell.text)
        if is_level and gap > (_WIDEST_INDENT if is_marker else _CELL_GAP):
            lines[-1].append(_Cell(character, box))
        else:
            # PDFium takes a change of height for a new line.
            has_space = spacing.strip("\r\n") or (spacing and gap > 0.15)
            follows_exponent = script == "^" and not mark and character.isdigit()
            if mark and mark != script:
                cell.text += mark
            elif has_space or follows_exponent:
                cell.text += " "
            cell.text += character
            cell.box = cell.box._replace(left=min(cell.box.left, box.left), right=max(cell.box.right, box.right))
        if not mark:
            base = box
        spacing, script = "", mark
    for cell in (cell for line in lines for cell in line):
        # PDFium gives a character outside the basic plane in two halves.
        cell.text = cell.text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return lines


def _join_columns(lines: list[Line]) -> list[Line]:
    """Put each short line at the end of an earlier one at its height, if only short ones lie between them."""
    joined: list[Line] = []
    rows: list[Line] = []
    for line in lines:
        if any(len(cell.text) > _LONGEST_CELL for cell in line):
            rows = []
            joined.append(line)
            continue
        box = line[0].box
        if row := next((row for row in rows if row[-1].box.is_level_with(box) and row[-1].box.right < box.left), None):
            row += line
        else:
            # A line above the last row is the first of a cell that wraps, and its others must follow it.
            rows = [line] if rows and box.top > rows[-1][0].box.top else [*rows[-_MAX_ROWS:], line]
            joined.append(line)
    return joined


def _script_mark(base: Box, box: Box, before: str) -> str:
    """Return "^" for a raised character, and "_" for a lowered one that would run into a number."""
    if box.height > _SMALLER * base.height:
        return ""
    rise = (box.top + box.bottom - base.top - base.bottom) / 2 / base.height
    if rise > _RAISED / 2:
        return "^"
    return "_" if rise < -_RAISED and re.search(r"(?<![^\W\d])\d+(_\d+)?$", before[-20:]) else ""


def _find_table(lines: list[Line], first: int) -> tuple[int, list[Column]]:
    """Return the end of the table that starts at this line, and its columns. Without one, that is (first + 1, [])."""
    columns, end = _columns_of([], lines[first]), first + 1
    for number in range(first + 1, len(lines)):
        wider = _columns_of(columns, lines[number])
        # A line of prose would join two columns.
        if len(columns) < 2 or len(wider) < len(columns) or number - end > _MAX_SINGLE_CELLS:
            break
        if len(lines[number]) > 1:
            columns, end = wider, number + 1
    return (end, columns) if end > first + 1 else (first + 1, [])


def _columns_of(columns: list[Column], line: Line) -> list[Column]:
    """Return the spans that the columns and the line's cells cover between them."""
    merged: list[Column] = []
    for left, right in sorted([*columns, *((cell.box.left, cell.box.right) for cell in line)]):
        if merged and left <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(right, merged[-1][1])
        else:
            merged.append((left, right))
    return merged


def _table_text(lines: list[Line], columns: list[Column]) -> str:
    rows = [[""] * len(columns) for _ in lines]
    for row, line in zip(rows, lines, strict=True):
        for cell in line:
            distances = [max(left - cell.box.right, cell.box.left - right) for left, right in columns]
            column = distances.index(min(distances))
            row[column] = f"{row[column]} {cell.text}".strip()
    # Numbers that are set to the right of a heading that is set to the left look like a column without a heading.
    for column in range(len(columns) - 1, 0, -1):
        if not rows[0][column] and not any(row[column - 1] for row in rows[1:]):
            for row in rows:
                row[column - 1 : column + 1] = [row[column - 1] + row[column]]
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _read_characters(page: Any) -> list[tuple[str, Box]]:
    """Return each character that is not struck out, with its box turned so that its line runs from left to right."""
    characters, lines = list(_characters(page)), list(_level_lines(page))
    if not (characters and lines):
        return characters
    left, bottom, right, top = np.array([box for _, box in characters]).T
    middle, height, is_struck = (left + right) / 2, top - bottom, np.zeros(len(characters), bool)
    for start, end, level in lines:
        crossed = (start < middle) & (middle < end) & (abs(level - bottom - 0.47 * height) < 0.17 * height)
        # A line that goes on past the text belongs to a table or a drawing.
        if crossed.any() and max(left[crossed].min() - start, end - right[crossed].max()) < height[crossed].max() / 2:
            is_struck |= crossed
    return [(" " if struck else text, box) for (text, box), struck in zip(characters, is_struck, strict=True)]


def _level_lines(page: Any) -> Iterator[tuple[float, float, float]]:
    """Yield the start, the end and the height of each thin path, and of each line that a reviewer drew through text."""
    for path in page.get_objects([pdfium.FPDF_PAGEOBJ_PATH], max_depth=1):
        if (box := Box(*path.get_bounds())).height < _THICKEST_LINE < box.right - box.left:
            yield box.left, box.right, (box.top + box.bottom) / 2
    for annotation in _annotations(page):
        if pdfium.FPDFAnnot_GetSubtype(annotation) == pdfium.FPDF_ANNOT_STRIKEOUT:
            for index in range(pdfium.FPDFAnnot_CountAttachmentPoints(annotation)):
                pdfium.FPDFAnnot_GetAttachmentPoints(annotation, index, corners := pdfium.FS_QUADPOINTSF())
                yield corners.x1, corners.x2, (corners.y1 + corners.y3) / 2


def _annotations(page: Any) -> Iterator[Any]:
    for index in range(pdfium.FPDFPage_GetAnnotCount(page.raw)):
        yield (annotation := pdfium.FPDFPage_GetAnnot(page.raw, index))
        pdfium.FPDFPage_CloseAnnot(annotation)


def _characters(page: Any) -> Iterator[tuple[str, Box]]:
    text_page, rect = page.get_textpage(), pdfium.FS_RECTF()
    left, bottom, right, top = page.get_bbox()
    handle = text_page.raw
    for index in range(text_page.count_chars()):
        character = chr(pdfium.FPDFText_GetUnicode(handle, index) or 0xFFFD)
        pdfium.FPDFText_GetLooseCharBox(handle, index, rect)
        box = Box(rect.left, rect.bottom, rect.right, rect.top)
        if character.isspace():
            yield character, box
        elif box.right >= left and box.left <= right and box.top >= bottom and box.bottom <= top:
            for _ in range(round(pdfium.FPDFText_GetCharAngle(handle, index) / (math.pi / 2)) % 4):
                box = Box(-box.top, box.left, -box.bottom, box.right)
            yield character, box


def _form_values(page: Any, form: Any) -> Iterator[tuple[Box, str, str]]:
    """Yield the place, the name and the value of each field that is filled in, and of each note typed on the page."""
    for annotation in _annotations(page):
        kind, name, value = pdfium.FPDFAnnot_GetSubtype(annotation), "Note", ""
        if kind == pdfium.FPDF_ANNOT_FREETEXT:
            value = _read_string(pdfium.FPDFAnnot_GetStringValue, annotation, b"Contents")
        elif kind == pdfium.FPDF_ANNOT_WIDGET and form:
            name = _read_string(pdfium.FPDFAnnot_GetFormFieldName, form, annotation)
            value = _read_string(pdfium.FPDFAnnot_GetFormFieldValue, form, annotation)
            choices = pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON
            if pdfium.FPDFAnnot_GetFormFieldType(form, annotation) in choices:
                value = "☑" if pdfium.FPDFAnnot_IsChecked(form, annotation) else "☐"
        is_hidden = pdfium.FPDFAnnot_GetFlags(annotation) & (
            pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
        )
        pdfium.FPDFAnnot_GetRect(annotation, rect := pdfium.FS_RECTF())
        if value.strip() and not is_hidden:
            yield Box(rect.left, rect.bottom, rect.right, rect.top), name, " ".join(value.split())


def _read_string(function: Callable[..., int], *arguments: Any) -> str:
    """Call one of PDFium's functions that first give the size of a UTF-16 string, and then fill a buffer."""
    buffer = ctypes.create_string_buffer(function(*arguments, None, 0))
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(ctypes.c_ushort)), len(buffer))
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")
