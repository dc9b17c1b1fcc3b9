"""Asks PDFium what stands where on a page: the characters that are not struck out, and a form's values."""

import ctypes
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pypdfium2.raw as pdfium

# A thicker path, in points, is no line through text.
_THICKEST_LINE = 2.5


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


def read_characters(page: Any) -> list[tuple[str, Box]]:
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
    text_page, rect, (left, bottom, right, top) = page.get_textpage(), pdfium.FS_RECTF(), page.get_bbox()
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


def form_values(page: Any, form: Any) -> Iterator[tuple[Box, str, str]]:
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
