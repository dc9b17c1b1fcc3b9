"""Runs one part for `benchmarks.gpu_check`, and appends each row to a file as soon as it is known.

Its process is its own, so that a crash or a CUDA error ends one part only, and all memory is free for the next.
"""

import faulthandler
import json
import os
import pkgutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.gpu.parts import MEASUREMENTS, TESTS, VERDICT
from benchmarks.gpu.rows import ERROR_CHARACTERS, Row, report_exception

# Not a part: it gives one row, about the card and the libraries.
DESCRIBE = "describe"
# Makes a worker write where each of its threads is, even if one hangs in a CUDA call.
STACK_SIGNAL = signal.SIGUSR1
_DONE_VARIABLE = "ADAPTGRIT_TESTS_DONE"


class _TestRecorder:
    """A pytest plugin that notes a row for each test."""

    def __init__(self, note: Callable[[Row], None]) -> None:
        self._note = note
        self._running: dict[str, Row] = {}

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._note({"passed": False, "error": report.longreprtext[-ERROR_CHARACTERS:]})

    def pytest_runtest_logreport(self, report: Any) -> None:
        row = self._running.setdefault(report.nodeid, {"test": report.nodeid, "seconds": 0})
        row["seconds"] = round(row["seconds"] + report.duration, 2)
        if report.failed:
            row |= {"passed": False, "error": report.longreprtext[-ERROR_CHARACTERS:]}
        elif report.skipped:
            row["skipped"] = getattr(report, "wasxfail", None) or report.longrepr[-1]
        elif report.when == "call":
            row["passed"] = True
        # xdist reports a test whose process crashed once, in none of the usual phases.
        if report.when not in ("setup", "call"):
            self._note(self._running.pop(report.nodeid))


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """Leave out the tests that are done. This module is a plugin by name, so that xdist's processes load it too."""
    done = set(json.loads(os.environ[_DONE_VARIABLE]))
    items[:] = [item for item in items if item.nodeid not in done]


def run_tests(arguments: list[str], done: list[str], note: Callable[[Row], None], num_processes: int = 1) -> None:
    import pytest

    # Of the plugins that the machine has, the tests need at most xdist.
    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", _DONE_VARIABLE: json.dumps(done)}
    options = ["-q", "--tb=short", "-p", "benchmarks.gpu.worker"]
    options += ["-p", "xdist.plugin", "-n", str(num_processes)] if num_processes > 1 else []
    status = pytest.main([*options, *arguments], plugins=[_TestRecorder(note)])
    is_complete = status == pytest.ExitCode.NO_TESTS_COLLECTED and bool(done)
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and not is_complete:
        note({"passed": False, "error": f"pytest ended with {status!r}"})


def measure(name: str, scale: Any, note: Callable[[Row], None]) -> None:
    try:
        for row in pkgutil.resolve_name(f"benchmarks.gpu.{MEASUREMENTS[name]}")(scale):
            print(name, json.dumps(row), flush=True)
            note(row)
    except Exception:
        note({"passed": False, "error": report_exception()})


def describe_machine() -> Row:
    import torch

    from adaptgrit.reporting.environment import describe_environment

    return {"card": torch.cuda.get_device_name() if torch.cuda.is_available() else None} | describe_environment()


def main(
    part: str,
    rows_file: str,
    stack_file: str,
    models: str,
    toy: bool,
    simulated: str | None,
    done: list[str],
    traces: str,
    test_processes: int,
) -> None:
    def note(row: Row) -> None:
        with Path(rows_file).open("a") as file:
            file.write(json.dumps(row) + "\n")

    faulthandler.register(STACK_SIGNAL, os.open(stack_file, os.O_WRONLY))
    if part in TESTS:
        os.environ["ADAPTGRIT_TEST_GPU"] = simulated or "1"
        run_tests(TESTS[part], done, note, test_processes)
        return
    if simulated:
        pkgutil.resolve_name("tests.support.simulated_cuda:install")(simulated)
    if part == DESCRIBE:
        note(describe_machine())
        return
    from benchmarks.gpu.managed_memory import forbid_oversubscription
    from benchmarks.gpu.scale import FULL, TOY, Scale, run_here

    forbid_oversubscription()
    sizes = TOY if toy else FULL
    if part in VERDICT:
        # A further process would spend seconds of the budget on its imports.
        sizes = sizes | {"run": run_here}
    measure(part, Scale(Path(models), **sizes, traces=Path(traces)), note)


if __name__ == "__main__":
    main(**json.loads(Path(sys.argv[1]).read_bytes()))
