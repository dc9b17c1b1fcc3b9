"""Checks and measures the CUDA path, on random weights and synthetic rows. It downloads nothing.

It begins with a first verdict, which takes under nine minutes. No part runs for more than 7.5 minutes at a time, and a
second call goes on where the first stopped. The exit status is 0 if all has passed, 1 if something has failed, and 3 if
nothing has but parts are left.
"""

import argparse
import contextlib
import importlib.util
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
from benchmarks.gpu.parts import (
    LEAST_SECONDS,
    PART_SECONDS,
    PARTS,
    STOP_SECONDS,
    TESTS,
    VERDICT,
    VERDICT_SECONDS,
    WITH_PEERS,
)
from benchmarks.gpu.record import FAILED, PASSED, UNFINISHED, Record, source_digest
from benchmarks.gpu.rows import Row, has_failure
from benchmarks.gpu.summary import summarise
from benchmarks.gpu.worker import DESCRIBE, STACK_SIGNAL
from benchmarks.gpu_pack import ROOT

RESULTS = ROOT / "benchmarks" / "results" / "gpu"
# Toy and simulated runs go here, so that RESULTS holds only what a real card has measured.
REHEARSALS = ROOT / "build" / "gpu-check"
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
    # Where the workers share their bytecode, if the machine's libraries came without any.
    bytecode: Path | None = None

    def run(self, part: str, done: list[str], seconds: float, show: Callable[[list[Row]], None]) -> int | None:
        """Run a worker, and `show` its rows whenever they grow. Return its exit status, or None if time ran out.

        A worker that is out of time is ended within STOP_SECONDS, and a last row says where it was.
        """
        deadline, status, rows = monotonic() + seconds, None, []
        with tempfile.TemporaryDirectory() as name:
            task_file, rows_file, stack_file = (Path(name) / file for file in ("task.json", "rows.jsonl", "stack.txt"))
            task = {"part": part, "rows_file": str(rows_file), "stack_file": str(stack_file), "done": done}
            task |= {"models": str(self.models), "traces": str(self.traces), "test_processes": self.test_processes}
            task_file.write_text(json.dumps(task | {"toy": self.toy, "simulated": self.simulated}))
            rows_file.touch()
            stack_file.touch()
            worker = subprocess.Popen([*WORKER, task_file], cwd=ROOT, env=self._environment(), process_group=0)
            try:
                while status is None and monotonic() < deadline:
                    status = _wait(worker, 0.5)
                    *lines, _ = rows_file.read_bytes().split(b"\n")
                    if len(lines) > len(rows):
                        rows = [json.loads(line) for line in lines]
                        show(rows)
                if status is None:
                    worker.send_signal(STACK_SIGNAL)
                    _wait(worker, 0.5)
                    stack = stack_file.read_text(errors="replace")
                    if stack:
                        show([*rows, {"stopped_in": stack}])
            finally:
                # Its own children too, which would otherwise keep the card's memory.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)
                # A process that hangs in the driver may not die at all.
                _wait(worker, STOP_SECONDS - 2)
        return status

    def _environment(self) -> dict[str, str]:
        paths = [self.site, ROOT, os.environ.get("PYTHONPATH")]
        variables = {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
        variables |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        if self.toy:
            # A toy model gains nothing from threads, which spin while another program has their core.
            variables["OMP_NUM_THREADS"] = "1"
        if self.bytecode:
            variables |= {"PYTHONPYCACHEPREFIX": str(self.bytecode), "PYTHONDONTWRITEBYTECODE": ""}
        return os.environ | variables


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None


def has_bytecode(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.cached and Path(spec.cached).exists())


def run_part(name: str, record: Record, launcher: Launcher, seconds: float) -> None:
    """Run a part for at most `seconds`. Each row is on disk at once, so a part that is cut off leaves its figures."""
    kept, new, start = record.tests_done(name), [], monotonic()
    earlier_seconds = record.seconds(name) if kept else 0

    def save(status: str) -> None:
        record.update(name, status, earlier_seconds + monotonic() - start, kept + new)

    def show(rows: list[Row]) -> None:
        new[:] = rows
        save(UNFINISHED)

    print(f"\n== {name}, for at most {seconds:.0f} s", flush=True)
    status = launcher.run(name, [row["test"] for row in kept], seconds, show)
    if status is None and (seconds < PART_SECONDS or any("test" in row for row in new)):
        save(UNFINISHED)
        return
    if status != 0:
        error = f"it did not end within {PART_SECONDS} seconds" if status is None else f"it ended with status {status}"
        new.append({"passed": False, "error": error})
    elif all("skipped" in row for row in kept + new):
        new.append({"passed": False, "error": "it checked nothing"})
    save(FAILED if has_failure(kept + new) else PASSED)


def run_if_it_fits(name: str, record: Record, launcher: Launcher, deadline: float, reserved: float = 0) -> bool:
    """Run a part if it has time to finish by `deadline`, and return whether it ran.

    Beyond the time that it needs, it gets none of the seconds that are `reserved` for later parts.
    """
    left, needed = deadline - monotonic() - STOP_SECONDS, record.seconds_needed(name)
    if left < needed:
        return False
    run_part(name, record, launcher, min(max(left - reserved, needed), PART_SECONDS))
    return True


def run_due_parts(names: list[str], record: Record, launcher: Launcher, deadline: float) -> None:
    for name in names:
        while record.is_due(name):
            if not run_if_it_fits(name, record, launcher, deadline):
                break


def run_verdict(names: list[str], record: Record, launcher: Launcher, deadline: float) -> None:
    """Give each part its budget and what the earlier ones left. Then go back to any part that was cut off."""
    due = [name for name in names if record.is_due(name)]
    for number, name in enumerate(due):
        reserved = sum(VERDICT[later] + STOP_SECONDS for later in due[number + 1 :])
        run_if_it_fits(name, record, launcher, deadline, reserved)
    run_due_parts(names, record, launcher, deadline)


def _parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"only these, of {', '.join(PARTS)}")
    parser.add_argument("--verdict", action="store_true", help=f"only the first verdict: {', '.join(VERDICT)}")
    parser.add_argument("--minutes", type=float, default=math.inf, help="end this call within this time")
    parser.add_argument("--again", action="store_true", help="discard these parts' earlier results")
    parser.add_argument("--output_dir", type=Path, help="for the JSON; by default benchmarks/results/gpu")
    parser.add_argument("--pack", type=Path, help="take the packages that `make gpu-pack` put in this folder")
    parser.add_argument("--models", type=Path, default=ROOT / "build" / "models", help="random models take 40 GB here")
    parser.add_argument("--test_processes", type=int, default=1, help="run so many tests at a time on the card")
    parser.add_argument("--toy", action="store_true", help="measure at a tiny size, which a CPU can do too")
    parser.add_argument("--simulated", choices=["t4", "l4"], help="rehearse on a simulated card; implies --toy")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is no part; choose among {', '.join(PARTS)}")
    if arguments.verdict and (arguments.parts or arguments.minutes != math.inf):
        parser.error("--verdict has its own parts and its own time, so name no part and leave --minutes out")
    if not arguments.minutes * 60 > LEAST_SECONDS:
        parser.error(f"--minutes must be more than {LEAST_SECONDS / 60:g}, or no part could start")
    arguments.toy = arguments.toy or bool(arguments.simulated)
    return arguments


def _set_up(arguments: argparse.Namespace, scratch: Path, deadline: float) -> tuple[Launcher, Row]:
    """Install any pack. Return the launcher, and the machine's description."""
    site = bytecode = None
    if arguments.pack:
        site = scratch / "site"
        gpu_pack.install(arguments.pack, site, deadline - monotonic())
    if not has_bytecode("torch"):
        # Its folder may be read-only. Each worker would then compile the libraries again, which triples its imports.
        bytecode = scratch / "bytecode"
    models, traces = arguments.models.resolve(), (arguments.output_dir or REHEARSALS).resolve()
    launcher = Launcher(models, arguments.toy, arguments.simulated, site, traces, arguments.test_processes, bytecode)
    described: list[Row] = []
    status = launcher.run(DESCRIBE, [], deadline - monotonic(), described.extend)
    if status is None:
        stack = "".join(row.get("stopped_in", "") for row in described)
        raise SystemExit(f"{stack}torch did not describe this machine in time.")
    if status != 0:
        raise SystemExit("torch could not describe this machine. Its own message, if any, stands above.")
    return launcher, described[0]


def main(words: list[str] | None = None) -> int:
    arguments, start = _parse(words), monotonic()
    seconds = VERDICT_SECONDS if arguments.verdict else 60 * arguments.minutes
    with tempfile.TemporaryDirectory() as scratch:
        launcher, machine = _set_up(arguments, Path(scratch), start + min(seconds - STOP_SECONDS, PART_SECONDS))
        if not (machine["card"] or arguments.toy):
            print("Skipped: there is no CUDA device.")
            return 0

        usual = REHEARSALS if arguments.toy else RESULTS
        record = Record.open(machine, arguments.toy, source_digest(ROOT), arguments.output_dir or usual, usual)
        possible = [name for name in PARTS if machine["card"] or name not in TESTS]
        if arguments.simulated:
            possible = [name for name in possible if name not in WITH_PEERS]
        first = [name for name in possible if name in VERDICT]
        names = first if arguments.verdict else arguments.parts or possible
        if arguments.again:
            record.parts = {name: part for name, part in record.parts.items() if name not in names}
        if not arguments.parts and seconds >= VERDICT_SECONDS and any(map(record.is_due, first)):
            run_verdict(first, record, launcher, start + VERDICT_SECONDS)
            if not arguments.verdict:
                summarise(first, record, arguments.toy)
        run_due_parts(names, record, launcher, start + seconds)
        print(f"\nThis call took {monotonic() - start:.0f} s.")
        return summarise(names, record, arguments.toy)


if __name__ == "__main__":
    # The worker has a process group of its own, so this process must unwind to end it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
