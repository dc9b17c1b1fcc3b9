"""Shows log messages and progress bars on standard error or in a notebook, with users' text escaped."""

import errno
import importlib.util
import io
import logging
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import IO, Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TaskID, TextColumn
from rich.table import Column
from rich.text import Text

from adaptgrit.utils.progress import reporting_to
from adaptgrit.utils.threads import SharedContext

_STEPS_AVERAGED = 20
_REDRAWS_PER_SECOND = 4
_SECONDS_BETWEEN_LINES = 60
LONGEST_SILENCE, _SECONDS_BETWEEN_LOOKS = 8.0, 0.5
_logger = logging.getLogger("adaptgrit")


class Display(logging.Handler):
    """Shows progress bars, and the package's log records from the thread that created it.

    Where bars cannot be drawn, as in a log file, it prints a line every `logging_steps` training steps, and a line a
    minute of any other loop. `quiet` shows nothing, `only_warnings` no progress, and `verbose` debug records too.
    """

    def __init__(
        self, logging_steps: int = 1, quiet: bool = False, only_warnings: bool = False, verbose: bool = False
    ) -> None:
        super().__init__(logging.DEBUG if verbose else logging.INFO)
        if only_warnings:
            self.setLevel(logging.WARNING)
        self._logging_steps = logging_steps
        self._console = Console(file=cast(IO[str], ProgressStream(sys.stderr)), quiet=quiet)
        can_draw = self._console.is_interactive
        if self._console.is_jupyter:
            can_draw = importlib.util.find_spec("ipywidgets") is not None
        self._draws_bars = can_draw and not (quiet or only_warnings)
        self._bars = self._new_bars()
        self._drawn_at = 0.0
        # When each loop without a bar began, and when it last printed a line.
        self._loop_times: dict[str, tuple[float, float]] = {}
        self._training_bar: TaskID | None = None
        self._counting_bars: dict[str, TaskID] = {}
        self._recent: deque[dict[str, Any]] = deque(maxlen=_STEPS_AVERAGED)
        # The user's callback, which is called with each training step's metrics.
        self.on_step: Callable[[dict[str, Any]], object] | None = None
        self._thread = threading.get_ident()
        # When the user last saw a sign of life.
        self._shown_at = time.monotonic()
        # The loops and activities under way, outermost first, and what to say of each if the silence is too long.
        self._activities = {"": "Setting up"}

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Show this thread's progress and log records within the block."""
        with _LOGGER_TAKEOVER, reporting_to(self):
            _logger.addHandler(self)
            try:
                yield
            finally:
                if self._bars.live.is_started:
                    self._bars.stop()
                _logger.removeHandler(self)

    @contextmanager
    def breaking_silence(self) -> Iterator[None]:
        """Within the block, say what is going on whenever no bar is drawn and nothing has been printed for a while."""
        done, start = threading.Event(), time.monotonic()

        def watch() -> None:
            while not done.wait(_SECONDS_BETWEEN_LOOKS):
                now = time.monotonic()
                if now - self._shown_at > LONGEST_SILENCE and not self._bars.live.is_started:
                    *_, innermost = self._activities.copy().values()
                    self._print(Text(f"{innermost} ({timedelta(seconds=round(now - start))} since the start)"))

        watcher = threading.Thread(target=watch, name="silence", daemon=True)
        if self.level < logging.WARNING:
            watcher.start()
        try:
            yield
        finally:
            done.set()

    def _print(self, text: Text) -> None:
        self._shown_at = time.monotonic()
        self._console.print(text, soft_wrap=True)

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread != self._thread:
            return
        label = ("warning: ", "yellow") if record.levelno >= logging.WARNING else ""
        self._print(Text.assemble(label, printable(record.getMessage(), keep_lines=True)))

    def show_count(self, description: str, completed: int | None, total: int | None) -> None:
        """Set the bar named `description` to `completed`, creating it if needed. A count of None removes the bar."""
        self.show_activity(description, completed is not None)
        if total and completed is not None:
            self._activities[description] += f": {completed:,} of {total:,}"
        if not self._draws_bars:
            self._print_count(description, completed, total)
            return
        if description not in self._counting_bars:
            self._counting_bars[description] = self._add_bar(description, total)
        if completed is None:
            self._remove_bar(self._counting_bars.pop(description))
        else:
            self._update_bar(self._counting_bars[description], completed=completed)

    def show_activity(self, description: str, is_running: bool) -> None:
        if is_running:
            self._activities[description] = printable(description)
        else:
            self._activities.pop(description, None)

    def show_step(self, line: dict[str, Any], num_steps: int, evaluation_seconds: float) -> None:
        """Show a training step's losses, with the speed and the time left averaged over recent steps."""
        if self.on_step:
            self.on_step(dict(line))
        if self.level >= logging.WARNING:
            return
        self._recent.append(line)
        # Whoever raises --logging_steps has asked for fewer lines.
        self._shown_at = time.monotonic()
        self._activities[""] = "Finishing" if line["step"] == num_steps else "Training"
        step, seconds = line["step"], sum(recent["seconds"] for recent in self._recent)
        losses = [f"{name} {loss:.3f}" for name, loss in line.items() if name.startswith("loss_") and loss is not None]
        speed = sum(recent["tokens"] for recent in self._recent) / seconds
        left = timedelta(seconds=round((num_steps - step) * seconds / len(self._recent) + evaluation_seconds))
        mfu = [f"MFU {line['mfu']:.0%}"] if line.get("mfu") else []
        figures = "  ".join([*losses, f"{speed:,.0f} tok/s", *mfu, f"{left} left"])
        if self._draws_bars:
            if self._training_bar is None:
                self._training_bar = self._add_bar("Training", num_steps)
            self._update_bar(self._training_bar, completed=step, figures=figures)
            if step == num_steps:
                self._remove_bar(self._training_bar)
        if step == num_steps or (not self._draws_bars and step % self._logging_steps == 0):
            self._print(Text(f"step {step}/{num_steps}  {figures}"))

    def _print_count(self, description: str, completed: int | None, total: int | None) -> None:
        now = time.monotonic()
        started, printed = self._loop_times.setdefault(description, (now, now))
        if completed is None:
            del self._loop_times[description]
        elif completed and now - printed >= _SECONDS_BETWEEN_LINES and self.level < logging.WARNING:
            self._loop_times[description] = started, now
            line = f"{description}: {completed:,}"
            if total:
                line += f" of {total:,}, {timedelta(seconds=round((now - started) * (total / completed - 1)))} left"
            self._print(Text(line))

    def _new_bars(self) -> Progress:
        return Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None, table_column=Column(ratio=1, min_width=4)),
            MofNCompleteColumn(),
            SpinnerColumn(),
            TextColumn("{task.fields[figures]}", markup=False),
            console=self._console,
            transient=True,
            expand=True,
            # A notebook's widget swallows whatever is printed while it is drawn, so no second thread may draw it.
            auto_refresh=not self._console.is_jupyter,
            refresh_per_second=_REDRAWS_PER_SECOND,
            redirect_stdout=False,
        )

    def _update_bar(self, bar: TaskID, **changes: Any) -> None:
        is_due = self._console.is_jupyter and time.monotonic() - self._drawn_at > 1 / _REDRAWS_PER_SECOND
        self._bars.update(bar, refresh=is_due, **changes)
        if is_due:
            self._drawn_at = time.monotonic()

    def _add_bar(self, description: str, total: int | None) -> TaskID:
        self._bars.start()
        return self._bars.add_task(description, total=total, figures="")

    def _remove_bar(self, bar: TaskID) -> None:
        self._bars.remove_task(bar)
        # Release the terminal whenever no bar is left, because downloads draw progress bars of their own.
        if not self._bars.tasks:
            self._bars.stop()
            # In a notebook, stopping closes the widget for good, and drawing on it again would wipe the cell's output.
            self._bars = self._new_bars()


class ProgressStream:
    """Wraps a stream of progress messages and ignores write errors, so that a lost message never stops a run."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            # A full disk may have room again later. A closed pipe or terminal never opens again.
            if error.errno in (errno.EPIPE, errno.EIO):
                discard_output(self._stream)
        return len(text)

    def flush(self) -> None:
        """Do nothing, since `write` already flushes."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def printable(text: str, keep_lines: bool = False) -> str:
    """Return `text` with control characters escaped, so that it cannot move the cursor or recolour the screen."""
    pattern = r"[\0-\t\x0b-\x1f\x7f-\x9f\ud800-\udfff]" if keep_lines else r"[\0-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(pattern, lambda match: ascii(match[0])[1:-1], text)


def printable_reply(text: str) -> str:
    """Return a model's reply with control characters escaped, keeping newlines and tabs since it may hold code."""
    return "\t".join(printable(piece, keep_lines=True) for piece in text.split("\t"))


def discard_output(stream: TextIO) -> None:
    """Redirect `stream`, with its buffered output, to the null device. Python's flush at exit would otherwise fail."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def _taking_over_logger() -> Iterator[None]:
    """Stop the package's logger from propagating, and default its level to DEBUG, until the context exits."""
    level, propagates = _logger.level, _logger.propagate
    _logger.setLevel(level or logging.DEBUG)
    # A notebook's root logger often has a handler, which would show each record again.
    _logger.propagate = False
    try:
        yield
    finally:
        _logger.setLevel(level)
        _logger.propagate = propagates


_LOGGER_TAKEOVER = SharedContext(_taking_over_logger)
