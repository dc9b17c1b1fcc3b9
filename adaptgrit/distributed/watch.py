"""A thread on each rank that keeps in touch with the others, whatever the main thread is waiting for."""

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

_SECONDS_BETWEEN_ROUNDS = 0.25
# A killed process closes its connections at once. This is for a node that falls silent.
_SILENCE = timedelta(minutes=5)
# A main thread that waits in NCCL never comes back to raise anything.
_SECONDS_TO_LEAVE = 10


class Watch:
    def __init__(self, own_stop_signal: Callable[[], int]) -> None:
        self.stop_signal = 0
        self._own_stop_signal = own_stop_signal
        self._group = dist.new_group(None, _SILENCE, "gloo")
        self._parent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._own_error: BaseException | None = None
        self._failure: Exception | None = None
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._keep_watch, daemon=True)

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        # All ranks raise Interrupted together, and each waits here for the one that saves.
        self._own_error = None if isinstance(error, Interrupted) else error
        self._leaving.set()
        self._thread.join()
        if self._failure and self._failure is not error:
            raise self._failure from error

    def _keep_watch(self) -> None:
        try:
            self._failure = self._await_end()
        except RuntimeError:
            # Only a dead rank's neighbours in the ring notice. Closing our own connections tells the next ones.
            dist.destroy_process_group(vars(self).pop("_group"))
            self._failure = RunError(
                "another process of the run was killed, or its node cannot be reached.\n"
                "Earlier checkpoints are intact: pass --resume."
            )
        if self._failure and not self._leaving.wait(_SECONDS_TO_LEAVE):
            print(f"error: {self._failure}", file=sys.stderr, flush=True)
            os._exit(2 if isinstance(self._failure, InputError) else 1)

    def _await_end(self) -> Exception | None:
        while True:
            has_left = self._leaving.wait(_SECONDS_BETWEEN_ROUNDS)
            if self._parent not in (None, os.getppid()):
                return RunError("the launcher was killed.\nEarlier checkpoints are intact: pass --resume.")
            news = torch.tensor([self._own_stop_signal(), has_left and self._own_error is not None, not has_left])
            dist.all_reduce(news, dist.ReduceOp.MAX, self._group)
            self.stop_signal, any_failed, any_working = news.tolist()
            if any_failed:
                return self._first_failure(self._own_error if has_left else None)
            if not any_working:
                return None

    def _first_failure(self, own: BaseException | None) -> Exception | None:
        """None on the rank that failed, which raises its own error with its traceback."""
        is_worded = isinstance(own, InputError | RunError)
        report = own and [
            isinstance(own, InputError),
            str(own) if is_worded else f"{type(own).__name__}: {summarise(own)}.",
        ]
        rank, (is_input, message) = next(pair for pair in enumerate(gather_json(report, self._group)) if pair[1])
        if rank == dist.get_rank():
            return None
        return InputError(message) if is_input else RunError(f"on rank {rank}: {message}")
