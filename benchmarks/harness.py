"""What the benchmarks share: a process for each measurement, and their tables."""

import json
import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from adaptgrit.utils.errors import InputError
from adaptgrit.utils.files import locking, writing_file

Result = TypeVar("Result")


def isolated(function: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    """A new process has a peak of its own, and an allocator that nothing has tuned."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def read_rows(path: Path, count: int | None = None) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()[:count]]


def print_header(*titles: str) -> None:
    print_row(titles)
    print("|---" * len(titles) + "|", flush=True)


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def judge(targets: dict[str, bool]) -> None:
    """Ends the process, with status 1 if a target is missed."""
    print("", *(f"{target}: {'met' if met else 'MISSED'}" for target, met in targets.items()), sep="\n")
    raise SystemExit(0 if all(targets.values()) else 1)


def kept_result(path: Path, measure: Callable[[], Any] | None) -> Any:
    """Return the JSON at `path`, after measuring and writing it if need be, so that a study goes on where it stopped.

    Returns None if another process is measuring it, or if it is missing and there is no `measure`.
    """
    if measure and not path.exists():
        with ExitStack() as stack:
            try:
                stack.enter_context(locking(path.with_suffix(".lock"), "taken"))
            except InputError:
                return None
            if not path.exists():
                result = json.dumps(measure())
                with writing_file(path) as staging:
                    staging.write_text(result)
    return json.loads(path.read_bytes()) if path.exists() else None
