"""The entry point of a process that `launcher` starts. Rank 0 reports progress, and any rank reports its failure."""

import json
import logging
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

from adaptgrit.config.flags import from_keywords
from adaptgrit.config.settings import TrainConfig
from adaptgrit.system.environment import is_main_process
from adaptgrit.system.torchrun import die_with_parent
from adaptgrit.utils.errors import InputError, Interrupted, RunError, summarise
from adaptgrit.utils.progress import reporting_to

_SECONDS_BETWEEN_COUNTS = 0.25


class EventWriter(logging.Handler):
    """A reporter and log handler that appends events to a JSONL file, for the launching process to display."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._file = path.open("ab", buffering=0)
        self._counted_at = 0.0

    def write(self, **event: Any) -> None:
        self._file.write(json.dumps(event, default=os.fspath).encode() + b"\n")

    def emit(self, record: logging.LogRecord) -> None:
        self._report(log=[record.levelno, record.getMessage()])

    def show_step(self, line: dict[str, Any], num_steps: int, evaluation_seconds: float) -> None:
        self._report(step=[line, num_steps, evaluation_seconds])

    def show_count(self, description: str, completed: int | None, total: int | None) -> None:
        now = time.monotonic()
        if not completed or now - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            self._counted_at = now
            self._report(count=[description, completed, total])

    def show_activity(self, description: str, is_running: bool) -> None:
        self._report(activity=[description, is_running])

    def _report(self, **event: Any) -> None:
        """Write an event on rank 0 only."""
        if is_main_process():
            self.write(**event)


def main(folder: Path) -> None:
    """Train with the flags stored in `folder`, and write the outcome to its events file."""
    # Until training starts there is nothing to save, so let Ctrl-C end the process without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    die_with_parent()
    from adaptgrit.reporting.page import write_report
    from adaptgrit.training.launch import EVENTS_FILE, FLAGS_FILE, GRID_FILE, train_in_this_process

    events, logger = EventWriter(folder / EVENTS_FILE), logging.getLogger("adaptgrit")
    logger.addHandler(events)
    logger.setLevel(logging.DEBUG)
    try:
        config = from_keywords(TrainConfig, **json.loads((folder / FLAGS_FILE).read_bytes()))
        with reporting_to(events):
            result = train_in_this_process(config, write_report, json.loads((folder / GRID_FILE).read_bytes()))
        if is_main_process():
            events.write(result=vars(result))
    except Interrupted as stop:
        events.write(interrupted=stop.signal_number)
    except (InputError, RunError) as error:
        events.write(**{"input_error" if isinstance(error, InputError) else "run_error": str(error)})
        # Exit at once: a normal exit would wait for collectives that can never complete.
        os._exit(1)
    except Exception as error:
        events.write(run_error=f"on rank {os.environ['RANK']}: {type(error).__name__}: {summarise(error)}.")
        raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
