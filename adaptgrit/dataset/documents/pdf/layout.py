"""Writes out what a PDF's page says by position alone: raised digits, a table's columns, and a form's values."""

import re
from dataclasses import dataclass
from typing import Any

from adaptgrit.dataset.documents.pdf.page import Box, form_values, read_characters

# In heights of the type: a wider gap parts two cells, and a smaller and higher character is raised.
_CELL_GAP, _SMALLER, _RAISED = 1.1, 0.9, 0.2
_WIDEST_INDENT = 3
_LIST_MARKER = re.compile(r"\W|\(?\w{1,2}[.)]|\d+(\.\d+)+\.")
# A table goes on after this many lines of one cell, which are a row with blanks or a cell's further lines.
_MAX_SINGLE_CELLS = 3
# Cells that are stored column by column are told from columns of prose by their length, in characters.
_LONGEST_CELL, _MAX_ROWS = 24, 100


@dataclass
class _Cell:
    """Characters that follow each other on a line."""

    text: str
    box: Box


Line = list[_Cell]
Column = tuple[float, float]


def page_text(page: Any, form: Any) -> str:
    """Return the text in the order in which the file stores it, with each table in Markdown."""
    lines = _join_columns(_read_lines(page))
    for box, name, value in form_values(page, form):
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


def _read_lines(page: Any) -> list[Line]:
    lines: list[Line] = []
    # The last character that is neither raised nor lowered, and the spacing since the last one of any kind.
    base, spacing, script = None, "", ""
    for character, box in read_characters(page):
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
        if not any(row[column - 1] and row[column] for row in rows) and not (
            rows[0][column] or any(r[column - 1] for r in rows[1:])
        ):
            for row in rows:
                row[column - 1 : column + 1] = [row[column - 1] + row[column]]
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))
