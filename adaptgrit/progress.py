"""How lower layers report a long loop without drawing it."""

from collections.abc import Iterable
from typing import Any, Protocol, TypeVar

Item = TypeVar("Item")


class Track(Protocol):
    def __call__(self, items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]: ...


class Reporter(Protocol):
    def track(self, items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]: ...

    def show_count(self, description: str, completed: int | None, total: int | None) -> None:
        """For a loop in another process. A `completed` of None ends it."""

    def show_step(self, line: dict[str, Any], num_steps: int) -> None: ...


def untracked(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    return items
