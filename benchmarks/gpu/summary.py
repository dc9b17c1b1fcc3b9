"""Prints what a record holds: how each part stands, the first verdict's figures, and the verdict itself."""

from collections.abc import Iterator

from benchmarks.gpu.parts import CORRECTNESS, VERDICT
from benchmarks.gpu.record import FAILED, NOT_RUN, PASSED, Record
from benchmarks.gpu.rows import Row, has_failure

_NUM_KERNELS_SHOWN = 8
_NUM_ERRORS_SHOWN = 3
_LINE_CHARACTERS = 200


def summarise(names: list[str], record: Record, is_rehearsal: bool) -> int:
    """Print the summary of these parts, and return the exit status."""
    print(f"\n{record.machine['card'] or 'CPU'}, torch {record.machine['torch']}: {record.path}")
    if is_rehearsal:
        print("This is a rehearsal at toy size. Its figures say nothing about a GPU's speed.")
    for name in names:
        print(f"  {name:12} {_standing(name, record)}")
        for line in _details(name, record.rows(name)):
            print(f"      {line[:_LINE_CHARACTERS]}")
    if all(record.status(name) == PASSED for name in CORRECTNESS):
        print("Every check of correctness has passed.")
    failed = [name for name in names if has_failure(record.rows(name))]
    left = [name for name in names if record.status(name) not in (PASSED, FAILED)]
    if left:
        needs = ", ".join(f"{name} ({record.seconds_needed(name):.0f} s)" for name in left)
        print(f"Parts are left, and each starts only with this much time: {needs}. Call again to go on.")
    if failed:
        print(f"Verdict: FAILED ({', '.join(failed)}).", flush=True)
        return 1
    if left:
        print("Verdict: incomplete. Nothing has failed so far.", flush=True)
        return 3
    if any(record.is_stale(name) for name in names):
        print("Verdict: passed, but not all on this code. --again checks this code.", flush=True)
    else:
        print("Verdict: passed.", flush=True)
    return 0


def _standing(name: str, record: Record) -> str:
    status = record.status(name)
    if status == NOT_RUN:
        return status
    notes = [status]
    if has_failure(record.rows(name)) and status != FAILED:
        notes.append("with failures")
    if record.is_stale(name):
        notes.append("on other code")
    elif any("source" in row for row in record.rows(name)):
        notes.append("partly on other code")
    return f"{', '.join(notes)} ({record.seconds(name):.0f} s)"


def _details(name: str, rows: list[Row]) -> Iterator[str]:
    """A part may have stopped after any row, so each line is given only if its figures are there."""
    latest = {key: value for row in rows for key, value in row.items()}
    if "test" in latest:
        outcomes = [row.get("passed") for row in rows if "test" in row]
        yield f"{outcomes.count(True)} tests passed, {outcomes.count(False)} failed, {outcomes.count(None)} skipped"
    if name in VERDICT:
        yield from _what_ran(latest)
        yield from _correctness(latest)
        yield from _speed(latest)
        yield from _profile(latest, rows)
    for row in [row for row in rows if "error" in row][:_NUM_ERRORS_SHOWN]:
        yield f"{row.get('test') or row.get('side') or 'error'}: {_cause(row['error'])}"
    if "stopped_in" in latest:
        yield 'out of time; "stopped_in" in the file has the stack of each thread'


def _what_ran(row: Row) -> Iterator[str]:
    if "blocks" in row:
        sizes = f"{row['blocks']} blocks, width {row['width']:,}, vocabulary {row['vocabulary']:,}"
        yield f"{row['model']}: {sizes}, {row['bits']} bits, {row['dtype']}; weights {row.get('weights', 'random')}"
    if "conversations" in row:
        step = f"{row['conversations']} conversations, {row['tokens']:,} tokens"
        yield f"a step: SFT on {step}, LoRA of rank {row['lora_r']}, {row['optim']}"


def _correctness(row: Row) -> Iterator[str]:
    if row.get("missing"):
        yield f"fast paths that are off: {', '.join(row['missing'])}"
    if "errors" in row:
        errors = row["errors"]
        worst = max(errors, key=errors.get)
        yield (
            f"gradient's distance from fp32's: {errors['all']:.1e} with all fast paths, {errors['plain']:.1e} with "
            f"none, at most {errors[worst]:.1e} ({worst})"
        )
    if "losses" in row:
        yield f"PiSSA's loss by step: {', '.join(f'{loss:.3f}' for loss in row['losses'])}"
    if "resumed" in row:
        yield f"resumed: Adam's first moment is {row['resumed']:.1e} from the uninterrupted run's"
    if "merge" in row:
        for kind, deviation in row["deviation"].items():
            change = row["training_change"][kind]
            yield f"merge {row['merge']}: {kind} are {deviation:.1e} off, where training moved them {change:.1e}"


def _speed(row: Row) -> Iterator[str]:
    if "tokens_per_second" in row:
        steps = ", ".join(f"{seconds:.2f}" for seconds in row["seconds"])
        yield f"{row['tokens_per_second']:,.0f} tokens a second, the median of steps that took {steps} s"
        share = f"{row['share_of_matmul_rate']:.0%} of a plain matmul's {row['matmul_rate'] / 1e12:.3g} TFLOP/s"
        yield f"{share}; peak memory {row['peak_bytes'] / 2**30:.2f} GiB"
        yield f"fast paths: {', '.join(row['fast_paths'].values())}"


def _profile(latest: Row, rows: list[Row]) -> Iterator[str]:
    if "busy_seconds" not in latest:
        return
    worker = "the GPU's kernels" if latest["on_gpu"] else "the host's operators"
    yield f"{latest['step_seconds']:.2f} s under the profiler, of which {worker} took {latest['busy_seconds']:.2f} s"
    for row in [row for row in rows if "kernel" in row][:_NUM_KERNELS_SHOWN]:
        yield f"{1e3 * row['seconds']:8.1f} ms {row['calls']:6} calls  {row['kernel'][:90]}"


def _cause(error: str) -> str:
    """Return the line that names the exception, in pytest's report or in a traceback."""
    lines = error.strip().splitlines() or [""]
    marked = [line[1:].strip() for line in lines if line.startswith("E ")]
    if marked:
        return marked[0]
    # The message follows the last frame, and may go on for several lines.
    last_frame = max((number for number, line in enumerate(lines) if line.startswith("  ")), default=-1)
    return " ".join(lines[last_frame + 1 :]) or lines[-1]
