"""How lower layers report a long loop without drawing it."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

Item = TypeVar("Item")


class Track(Protocol):
    def __call__(self, items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]: ...


def untracked(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    return items
