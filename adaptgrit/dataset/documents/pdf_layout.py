"""Writes out what a PDF's page says by position alone: raised digits, a table's columns, and a form's values."""

import ctypes
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pypdfium2.raw as pdfium

# In heights of the type: a wider gap parts two cells, and a smaller and higher character is raised.
_CELL_GAP, _SMALLER, _RAISED = 1.1, 0.9, 0.2
_LIST_MARKER = re.compile(r"\W|\(?\w{1,2}[.)]|\d+(\.\d+)+\.")
# A table goes on after this many lines of one cell, which are a row with blanks or a cell's further lines.
_MAX_SINGLE_CELLS = 3


class _Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    @property
    def height(self) -> float:
        return self.top - self.bottom

    def is_level_with(self, other: "_Box") -> bool:
        return min(self.top, other.top) - max(self.bottom, other.bottom) > 0.3 * min(self.height, other.height)


@dataclass
class _Cell:
    """Characters that follow each other on a line."""

    text: str
    box: _Box


Line = list[_Cell]
Column = tuple[float, float]


def page_text(page: Any, form: Any) -> str:
    """Return the text in the order in which the file stores it, with each table in Markdown."""
    lines = _read_lines(page)
    for box, name, value in _form_values(page, form):
        if line := next((line for line in lines if line[0].box.is_level_with(box)), None):
            label = max(
                (cell for cell in line if cell.box.left < box.left), key=lambda cell: cell.box.left, default=None
            )
            if label:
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


def _characters(page: Any) -> Iterator[tuple[str, _Box]]:
    """Yield each character on the page, with its box turned so that its line runs from left to right."""
    text_page, rect, (left, bottom, right, top) = page.get_textpage(), pdfium.FS_RECTF(), page.get_bbox()
    handle = text_page.raw
    for index in range(text_page.count_chars()):
        character = chr(pdfium.FPDFText_GetUnicode(handle, index) or 0xFFFD)
        pdfium.FPDFText_GetLooseCharBox(handle, index, rect)
        box = _Box(rect.left, rect.bottom, rect.right, rect.top)
        if character.isspace():
            yield character, box
        elif box.right >= left and box.left <= right and box.top >= bottom and box.bottom <= top:
            for _ in range(round(pdfium.FPDFText_GetCharAngle(handle, index) / (math.pi / 2)) % 4):
                box = _Box(-box.top, box.left, -box.bottom, box.right)
            yield character, box


def _read_lines(page: Any) -> list[Line]:
    lines: list[Line] = []
    # The last character that is neither raised nor lowered, and the spacing since the last one of any kind.
    base, spacing, script = None, "", ""
    for character, box in _characters(page):
        if character.isspace():
            spacing += character
            continue
        is_level = base is not None and base.is_level_with(box)
        if base is None or (not is_level and ("\n" in spacing or box.right < base.left - base.height)):
            lines.append([_Cell(character, box)])
            base, spacing, script = box, "", ""
            continue
        cell = lines[-1][-1]
        gap = max(box.left - cell.box.right, cell.box.left - box.right) / max(base.height, 0.01)
        mark = _script_mark(base, box, cell.text) if is_level and gap < 0.5 else ""
        if is_level and gap > _CELL_GAP and not (len(lines[-1]) == 1 and _LIST_MARKER.fullmatch(cell.text)):
            lines[-1].append(_Cell(character, box))
        else:
            # PDFium takes a change of height for a new line.
            has_space = (
                spacing.strip("\r\n")
                or (spacing and gap > 0.15)
                or (script == "^" and not mark and character.isdigit())
            )
            cell.text += (
                (" " if has_space and mark in ("", script) else "") + (mark if mark != script else "") + character
            )
            cell.box = cell.box._replace(left=min(cell.box.left, box.left), right=max(cell.box.right, box.right))
        base, spacing, script = base if mark else box, "", mark
    for cell in (cell for line in lines for cell in line):
        # PDFium gives a character outside the basic plane in two halves.
        cell.text = cell.text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return lines


def _script_mark(base: _Box, box: _Box, before: str) -> str:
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
        if not any(row[column - 1] and row[column] for row in rows) and not (
            rows[0][column] or any(r[column - 1] for r in rows[1:])
        ):
            for row in rows:
                row[column - 1 : column + 1] = [row[column - 1] + row[column]]
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _form_values(page: Any, form: Any) -> Iterator[tuple[_Box, str, str]]:
    """Yield the place, the name and the value of each field that is filled in, and of each note typed on the page."""
    for index in range(pdfium.FPDFPage_GetAnnotCount(page.raw)):
        annotation, rect = pdfium.FPDFPage_GetAnnot(page.raw, index), pdfium.FS_RECTF()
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
        pdfium.FPDFAnnot_GetRect(annotation, rect)
        pdfium.FPDFPage_CloseAnnot(annotation)
        if value.strip() and not is_hidden:
            yield _Box(rect.left, rect.bottom, rect.right, rect.top), name, " ".join(value.split())


def _read_string(function: Callable[..., int], *arguments: Any) -> str:
    """Call one of PDFium's functions that first give the size of a UTF-16 string, and then fill a buffer."""
    buffer = ctypes.create_string_buffer(function(*arguments, None, 0))
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(ctypes.c_ushort)), len(buffer))
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")
