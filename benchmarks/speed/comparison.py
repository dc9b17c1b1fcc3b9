"""Runs the sides in turn, and sets their figures beside each other."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.gpu.rows import report_exception
from benchmarks.harness import isolated
from benchmarks.speed.ours import Size, size_of, time_adaptgrit
from benchmarks.speed.work import Timing, Work, compute_dtype

Settings = dict[str, dict[str, Any]]
USUAL = "baseline, usual"
OURS = "adaptgrit"
OURS_HELD = "adaptgrit, limited to the baseline's memory"


@dataclass(frozen=True)
class Figures:
    side: str
    size: Size
    timing: Timing

    @property
    def seconds(self) -> float:
        return statistics.median(self.timing.seconds)

    def as_json(self) -> dict[str, Any]:
        rates = sorted(self.size.num_tokens / seconds for seconds in self.timing.seconds)
        return {
            "side": self.side,
            "tokens_per_second": self.size.num_tokens / self.seconds,
            "spread": [rates[0], rates[-1]],
            "share_of_matmul_rate": self.size.necessary_flops / self.seconds / self.timing.matmul_rate,
            **dataclasses.asdict(self.timing),
        }


@dataclass(frozen=True)
class Failure:
    """A side that raised an exception, or whose process died."""

    side: str
    error: str

    def as_json(self) -> dict[str, Any]:
        return {"side": self.side, "passed": False, "error": self.error}


def compare(
    work: Work,
    usual: dict[str, Any] | None,
    tuned: Settings,
    run: Callable[..., Any] = isolated,
    holds_memory: bool = True,
    per_core: bool = False,
) -> Iterator[Figures | Failure]:
    """Time one objective: adaptgrit first, then each peer. A side that fails does not stop the others.

    Args:
        work: The model and the rows.
        usual: The peer's usual settings, or None to leave them out. They are far behind, so they get one step.
        tuned: The peer's tuned settings, by name.
        run: Calls a side's function.
        holds_memory: Also time adaptgrit within the fastest tuned peer's peak, if it took more than that.
        per_core: Also time each tuned setting as one process for each core.
    """
    size = size_of(work)
    ours = time_side(OURS, size, partial(run, time_adaptgrit, work))
    yield ours
    if usual is not None:
        yield time_side(USUAL, size, partial(_time_peer, dataclasses.replace(work, num_steps=1), size, usual, run))
    timers = {}
    for name, options in tuned.items():
        timers[f"baseline, {name}"] = partial(_time_peer, work, size, options, run)
        if per_core:
            timers[f"baseline, {name}, a process a core"] = partial(_time_peer_per_core, work, size, options)
    peers = []
    for side, timer in timers.items():
        peer = time_side(side, size, timer)
        yield peer
        if isinstance(peer, Figures):
            peers.append(peer)
    if holds_memory and peers and isinstance(ours, Figures):
        limit = best_peer(peers).timing.peak_bytes
        if ours.timing.peak_bytes > limit:
            yield time_side(OURS_HELD, size, partial(run, time_adaptgrit, work, max_memory=f"{limit // 2**20}MiB"))


def time_side(side: str, size: Size, timer: Callable[[], Timing]) -> Figures | Failure:
    try:
        return Figures(side, size, timer())
    except Exception:
        return Failure(side, report_exception())


# The peers are imported when they are timed, so that one that cannot be imported costs only its own figures.
def _time_peer(work: Work, size: Size, options: dict[str, Any], run: Callable[..., Any]) -> Timing:
    from benchmarks.speed.peers import time_sentence_transformers, time_trl

    if work.chats:
        return run(time_trl, work, size.labelled, **options)
    return run(time_sentence_transformers, work, **options)


def _time_peer_per_core(work: Work, size: Size, options: dict[str, Any]) -> Timing:
    from benchmarks.speed.per_core import time_one_process_a_core

    return time_one_process_a_core(work, size.labelled, **options)


def best_peer(figures: list[Figures]) -> Figures:
    return min(peers_among(figures), key=lambda entry: entry.seconds)


def peers_among(figures: list[Figures]) -> list[Figures]:
    return [entry for entry in figures if entry.side.startswith("baseline")]


def one_after_another(side: str, parts: list[Figures], size: Size) -> Figures:
    """What a user of both peers would spend on the two objectives."""
    timings = [part.timing for part in parts]
    seconds = [sum(steps) for steps in zip(*(sorted(timing.seconds) for timing in timings), strict=False)]
    peak, rate = max(t.peak_bytes for t in timings), statistics.mean(t.matmul_rate for t in timings)
    return Figures(side, size, Timing(seconds, sum(timing.loss for timing in timings), peak, rate))


def loss_gap(figures: list[Figures]) -> float:
    losses = [entry.timing.loss for entry in figures if not math.isnan(entry.timing.loss)]
    return (max(losses) - min(losses)) / max(losses)


def max_loss_gap() -> float:
    """The largest `loss_gap` that rounding explains, in the dtype that the sides compute in."""
    if compute_dtype() == torch.float32:
        return 1e-3
    return 0.02
