"""Checks and measures the CUDA path, on random weights and synthetic rows. It downloads nothing.

The most valuable parts run first, and none for more than 7.5 minutes at a time. A second call goes on where the first
stopped. The exit status is 0 if all has passed, 1 if something has failed, and 3 if nothing has but parts are left.
"""

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

# The standard library alone is imported here, since the pack is not installed yet.
from benchmarks import gpu_pack
from benchmarks.gpu.parts import FIRST_VERDICT, PARTS, TESTS
from benchmarks.gpu.record import FAILED, PASSED, UNFINISHED, Record, source_digest
from benchmarks.gpu.rows import Row, has_failure
from benchmarks.gpu.worker import DESCRIBE
from benchmarks.gpu_pack import ROOT

RESULTS = ROOT / "benchmarks" / "results" / "gpu"
# Toy and simulated runs go here, so that RESULTS holds only what a real card has measured.
REHEARSALS = ROOT / "build" / "gpu-check"
PART_SECONDS = 450
# With less left, a part would hardly get past its imports, and a measurement that is cut off has to start again.
LEAST_SECONDS = 60
WORKER = [sys.executable, "-m", "benchmarks.gpu.worker"]


@dataclass(frozen=True)
class Launcher:
    models: Path
    toy: bool
    simulated: str | None
    # Where the pack is installed, if one is used.
    site: Path | None
    traces: Path = REHEARSALS
    test_processes: int = 1

    def run(self, part: str, done: list[str], seconds: float, show: Callable[[list[Row]], None]) -> int | None:
        """Run a worker, and `show` its rows whenever they grow. Return its exit status, or None if time ran out."""
        paths = [self.site, ROOT, os.environ.get("PYTHONPATH")]
        variables = {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
        variables |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        deadline, status, num_shown = monotonic() + seconds, None, 0
        with tempfile.TemporaryDirectory() as name:
            task_file, rows_file = Path(name) / "task.json", Path(name) / "rows.jsonl"
            task = {"part": part, "rows_file": str(rows_file), "models": str(self.models), "done": done}
            task |= {"traces": str(self.traces), "test_processes": self.test_processes}
            task_file.write_text(json.dumps(task | {"toy": self.toy, "simulated": self.simulated}))
            rows_file.touch()
            worker = subprocess.Popen([*WORKER, task_file], cwd=ROOT, env=os.environ | variables, process_group=0)
            try:
                while status is None and monotonic() < deadline:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        status = worker.wait(0.5)
                    *lines, _ = rows_file.read_bytes().split(b"\n")
                    if len(lines) > num_shown:
                        show([json.loads(line) for line in lines])
                        num_shown = len(lines)
            finally:
                # Its own children too, which would otherwise keep the card's memory.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)
                worker.wait()
        return status


def run_part(name: str, record: Record, launcher: Launcher, seconds: float) -> None:
    """Run a part for at most `seconds`. Each row is on disk at once, so a part that is cut off leaves its figures."""
    kept, new, start = record.tests_done(name), [], monotonic()
    earlier_seconds = record.parts[name]["seconds"] if kept else 0

    def save(status: str) -> None:
        record.update(name, status, earlier_seconds + monotonic() - start, kept + new)

    def show(rows: list[Row]) -> None:
        new[:] = rows
        save(UNFINISHED)

    status = launcher.run(name, [row["test"] for row in kept], seconds, show)
    if status is None and (seconds < PART_SECONDS or (name in TESTS and new)):
        save(UNFINISHED)
        return
    if status != 0:
        error = f"it did not end within {PART_SECONDS} seconds" if status is None else f"it ended with status {status}"
        new.append({"passed": False, "error": error})
    elif all("skipped" in row for row in kept + new):
        new.append({"passed": False, "error": "it checked nothing"})
    save(FAILED if has_failure(kept + new) else PASSED)


def run_due_parts(names: list[str], record: Record, launcher: Launcher, deadline: float) -> None:
    for name in names:
        while record.is_due(name):
            if (left := deadline - monotonic()) < LEAST_SECONDS:
                return
            print(f"\n== {name}", flush=True)
            run_part(name, record, launcher, min(left, PART_SECONDS))


def summarise(names: list[str], record: Record) -> int:
    """Print how each part stands, and return the exit status."""
    print(f"\n{record.path}")
    failed = [name for name in names if has_failure(record.rows(name))]
    for name in names:
        notes = [record.status(name)]
        if name in failed and record.status(name) != FAILED:
            notes.append("with failures")
        if record.is_stale(name):
            notes.append("on other code")
        elif any("source" in row for row in record.rows(name)):
            notes.append("partly on other code")
        print(f"  {name:12} {', '.join(notes)}")
    if failed:
        print(f"Failed: {', '.join(failed)}.")
        return 1
    if all(record.status(name) == PASSED for name in FIRST_VERDICT):
        print("Every check of correctness has passed.")
    if any(record.status(name) != PASSED for name in names):
        print("Parts are left: run the same command again.")
        return 3
    return 0


def _parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"only these, of {', '.join(PARTS)}")
    parser.add_argument("--minutes", type=float, default=math.inf, help="end this call within this time")
    parser.add_argument("--again", action="store_true", help="discard these parts' earlier results")
    parser.add_argument("--output_dir", type=Path, help="for the JSON; by default benchmarks/results/gpu")
    parser.add_argument("--pack", type=Path, help="take the packages that `make gpu-pack` put in this folder")
    parser.add_argument("--models", type=Path, default=ROOT / "build" / "models", help="random models take 35 GB here")
    parser.add_argument("--test_processes", type=int, default=1, help="run so many tests at a time on the card")
    parser.add_argument("--toy", action="store_true", help="measure at a tiny size, which a CPU can do too")
    parser.add_argument("--simulated", choices=["t4", "l4"], help="rehearse on a simulated card; implies --toy")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is no part; choose among {', '.join(PARTS)}")
    if not arguments.minutes * 60 > LEAST_SECONDS:
        parser.error(f"--minutes must be more than {LEAST_SECONDS / 60:g}, or no part could start")
    arguments.toy = arguments.toy or bool(arguments.simulated)
    return arguments


def main(words: list[str] | None = None) -> int:
    arguments = _parse(words)
    deadline = monotonic() + 60 * arguments.minutes
    with tempfile.TemporaryDirectory() as site:
        if arguments.pack:
            gpu_pack.install(arguments.pack, Path(site))
        traces = (arguments.output_dir or REHEARSALS).resolve()
        models, packages = arguments.models.resolve(), arguments.pack and Path(site)
        launcher = Launcher(models, arguments.toy, arguments.simulated, packages, traces, arguments.test_processes)
        described: list[Row] = []
        if launcher.run(DESCRIBE, [], PART_SECONDS, described.extend) != 0:
            raise SystemExit("torch could not describe this machine. Its own message, if any, stands above.")
        machine = described[0]
        if not (machine["card"] or arguments.toy):
            print("Skipped: there is no CUDA device.")
            return 0

        usual = REHEARSALS if arguments.toy else RESULTS
        record = Record.open(machine, arguments.toy, source_digest(ROOT), arguments.output_dir or usual, usual)
        names = arguments.parts or [name for name in PARTS if machine["card"] or name not in TESTS]
        if arguments.again:
            record.parts = {name: part for name, part in record.parts.items() if name not in names}
        run_due_parts(names, record, launcher, deadline)
    return summarise(names, record)


if __name__ == "__main__":
    # The worker has a process group of its own, so this process must unwind to end it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
