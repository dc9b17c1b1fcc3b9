"""A watchdog thread on each rank that exchanges status with the others, even while the main thread is blocked."""

import os
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from types import TracebackType

import torch
import torch.distributed as dist

from adaptgrit.distributed.exchange import gather_json
from adaptgrit.errors import InputError, Interrupted, RunError, summarise

_HEARTBEAT_SECONDS = 0.25
# Detects a node that stops responding. A killed process needs no timeout, since its connections close at once.
_HEARTBEAT_TIMEOUT = timedelta(minutes=5)
# How long the main thread gets to raise a failure before the process is ended. One blocked in NCCL never would.
_GRACE_SECONDS = 10


class Watch:
    """A context manager that runs the watchdog, which spreads stop signals and failures to every rank."""

    def __init__(self, local_stop_signal: Callable[[], int]) -> None:
        self.stop_signal = 0
        self._local_stop_signal = local_stop_signal
        self._group = dist.new_group(None, _HEARTBEAT_TIMEOUT, "gloo")
        self._parent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._local_error: BaseException | None = None
        self._failure: Exception | None = None
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._keep_watch, daemon=True)

    def raise_failure(self) -> None:
        """Raise the failure that the watchdog has detected, if any."""
        if self._failure:
            raise self._failure

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        # Interrupted is not a failure: all ranks raise it together, and each waits here for the rank that saves.
        self._local_error = None if isinstance(error, Interrupted) else error
        self._leaving.set()
        self._thread.join()
        if self._failure and self._failure is not error:
            raise self._failure from error

    def _keep_watch(self) -> None:
        """Run the watchdog thread: record a failure, and end the process if the main thread does not react in time."""
        try:
            self._failure = self._await_end()
        except RuntimeError:
            # Only a dead rank's neighbours in the ring get an error. Closing our connections passes it on.
            dist.destroy_process_group(vars(self).pop("_group"))
            self._failure = RunError(
                "another process of the run was killed, or its node cannot be reached.\n"
                "Earlier checkpoints are intact: pass --resume."
            )
        if self._failure and not self._leaving.wait(_GRACE_SECONDS):
            print(f"error: {self._failure}", file=sys.stderr, flush=True)
            os._exit(2 if isinstance(self._failure, InputError) else 1)

    def _await_end(self) -> Exception | None:
        """Exchange status until all ranks have finished or one has failed. Return the error to raise here, or None."""
        while True:
            has_left = self._leaving.wait(_HEARTBEAT_SECONDS)
            if self._parent not in (None, os.getppid()):
                return RunError("the launcher was killed.\nEarlier checkpoints are intact: pass --resume.")
            status = torch.tensor([self._local_stop_signal(), has_left and self._local_error is not None, not has_left])
            dist.all_reduce(status, dist.ReduceOp.MAX, self._group)
            self.stop_signal, any_failed, any_working = status.tolist()
            if any_failed:
                return self._first_failure(self._local_error if has_left else None)
            if not any_working:
                return None

    def _first_failure(self, error: BaseException | None) -> Exception | None:
        """Gather every rank's error, and return the lowest failed rank's as an exception to raise here.

        Return None on that rank itself, which raises its original error with the traceback.
        """
        is_user_facing = isinstance(error, InputError | RunError)
        report = None
        if error is not None:
            text = str(error) if is_user_facing else f"{type(error).__name__}: {summarise(error)}."
            report = [isinstance(error, InputError), text]
        rank, (is_input, message) = next(pair for pair in enumerate(gather_json(report, self._group)) if pair[1])
        if rank == dist.get_rank():
            return None
        return InputError(message) if is_input else RunError(f"on rank {rank}: {message}")
