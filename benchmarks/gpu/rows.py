"""A result is a row of figures. A row that judges has the key "passed", and one that failed may have an "error"."""

import traceback
from typing import Any

Row = dict[str, Any]
ERROR_CHARACTERS = 4000


def has_failure(rows: list[Row]) -> bool:
    return not all(row.get("passed", True) for row in rows)


def report_exception() -> str:
    """Print the exception that is being handled, and return the end of its traceback."""
    traceback.print_exc()
    return traceback.format_exc()[-ERROR_CHARACTERS:]
