"""Progress is reported as logging is: any code calls `track`, and the command that is running decides how it shows."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

_Item = TypeVar("_Item")


class Reporter(Protocol):
    """Displays the progress of loops and of training steps."""

    def show_count(self, description: str, completed: int | None, total: int | None) -> None:
        """Show how many items of a loop are done. `completed` is None once the loop has ended."""

    def show_activity(self, description: str, is_running: bool) -> None:
        """Note that some work which has nothing to count has begun, or has ended."""

    def show_step(self, line: dict[str, Any], num_steps: int, evaluation_seconds: float) -> None:
        """Show a step's line of metrics. `evaluation_seconds` is the time that the evaluations to come should take."""


# Each thread has its own, so commands that run side by side keep their progress apart.
_reporter: ContextVar[Reporter | None] = ContextVar("reporter", default=None)


@contextmanager
def reporting_to(reporter: Reporter) -> Iterator[None]:
    """Send this thread's progress to `reporter` within the block."""
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)


def track(items: Iterable[_Item], description: str | None, total: int | None = None) -> Iterator[_Item]:
    """Yield the items and report how many are done, like tqdm. A loop without a `description` is not reported."""
    reporter = _reporter.get()
    if reporter is None or description is None:
        yield from items
        return
    total = total or operator.length_hint(items) or None
    reporter.show_count(description, 0, total)
    try:
        for completed, item in enumerate(items, 1):
            yield item
            reporter.show_count(description, completed, total)
    finally:
        reporter.show_count(description, None, total)


@contextmanager
def activity(description: str) -> Iterator[None]:
    """Name the work of a block or a function, for the user to read if it takes long."""
    reporter = _reporter.get()
    if reporter:
        reporter.show_activity(description, True)
    try:
        yield
    finally:
        if reporter:
            reporter.show_activity(description, False)


def report_step(line: dict[str, Any], num_steps: int, evaluation_seconds: float) -> None:
    """Report a finished training step. See `Reporter.show_step`."""
    reporter = _reporter.get()
    if reporter:
        reporter.show_step(line, num_steps, evaluation_seconds)
