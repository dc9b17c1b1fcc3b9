"""Sends a run's metrics to metrics.jsonl and to its trackers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from adaptgrit.config.settings import TrainConfig
from adaptgrit.reporting.trackers import Trackers
from adaptgrit.runs.metrics import append_metrics


class MetricsLog:
    """Every rank has one, and only that of the main rank writes."""

    def __init__(self, folder: Path, config: TrainConfig, is_main: bool) -> None:
        self._folder, self._config, self._is_main, self._trackers = folder, config, is_main, Trackers()

    @contextmanager
    def tracking(self, resumed_step: int) -> Iterator[None]:
        """Also send the lines that are recorded within the block to the trackers of --report_to."""
        try:
            if self._is_main:
                self._trackers.start(self._folder, self._config, resumed_step)
            yield
        finally:
            self._trackers.close()

    def record(self, line: dict[str, Any]) -> None:
        if self._is_main:
            append_metrics(self._folder, line)
            self._trackers.log(line)
