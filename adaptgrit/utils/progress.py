"""Protocols that let lower layers report progress without depending on how it is displayed."""

from collections.abc import Iterable
from typing import Any, Protocol, TypeVar

Item = TypeVar("Item")


class Track(Protocol):
    """A function that wraps an iterable to report progress as it is consumed, like tqdm."""

    def __call__(self, items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]: ...


class Reporter(Protocol):
    """Displays the progress of loops and of training steps."""

    def track(self, items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]: ...

    def show_count(self, description: str, completed: int | None, total: int | None) -> None:
        """Show the progress of a loop that runs in another process. `completed=None` marks its end."""

    def show_step(self, line: dict[str, Any], num_steps: int, evaluation_seconds: float) -> None:
        """Show a step's line of metrics. `evaluation_seconds` is the time that the evaluations to come should take."""


def untracked(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """Return `items` unchanged: the `Track` that reports nothing."""
    return items
