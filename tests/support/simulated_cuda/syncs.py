"""Counts the calls at which the host would wait for the device."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

_NOT_CALLERS = (f"{Path(__file__).parent}/", f"{Path(torch.__file__).parent}/")
_counters = []


@contextmanager
def counting_syncs():
    """Yield a Counter of the block's host syncs, by (cause, "folder/file.py:function")."""
    _counters.append(counter := Counter())
    try:
        yield counter
    finally:
        _counters.pop()


def note_sync(cause):
    for counter in _counters:
        counter[cause, _caller()] += 1


def _caller():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_code.co_name}"
