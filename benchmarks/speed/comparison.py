"""Runs the sides in turn, and sets their figures beside each other."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.harness import isolated
from benchmarks.speed.ours import Size, size_of, time_adaptgrit
from benchmarks.speed.peers import time_sentence_transformers, time_trl
from benchmarks.speed.per_core import time_one_process_a_core
from benchmarks.speed.work import Timing, Work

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


def compare(
    work: Work,
    usual: dict[str, Any] | None,
    tuned: Settings,
    run: Callable[..., Any] = isolated,
    holds_memory: bool = True,
    per_core: bool = False,
) -> Iterator[Figures]:
    """One objective. The peer's usual settings are slow and far behind, so they get one step."""
    size = size_of(work)

    def time_peer(work: Work, options: dict[str, Any]) -> Timing:
        if work.chats:
            return run(time_trl, work, size.labelled, **options)
        return run(time_sentence_transformers, work, **options)

    if usual is not None:
        yield Figures(USUAL, size, time_peer(dataclasses.replace(work, num_steps=1), usual))
    peers = []
    for name, options in tuned.items():
        peers.append(Figures(f"baseline, {name}", size, time_peer(work, options)))
        yield peers[-1]
        if per_core:
            timing = time_one_process_a_core(work, size.labelled, **options)
            peers.append(Figures(f"baseline, {name}, a process a core", size, timing))
            yield peers[-1]
    yield (ours := Figures(OURS, size, run(time_adaptgrit, work)))
    limit = min(peers, key=lambda peer: peer.seconds).timing.peak_bytes
    if holds_memory and ours.timing.peak_bytes > limit:
        yield Figures(OURS_HELD, size, run(time_adaptgrit, work, max_memory=f"{limit // 2**20}MiB"))


def best_peer(figures: list[Figures]) -> Figures:
    return min((entry for entry in figures if entry.side.startswith("baseline")), key=lambda entry: entry.seconds)


def one_after_another(side: str, parts: list[Figures], size: Size) -> Figures:
    """What a user of both peers would spend on the two objectives."""
    timings = [part.timing for part in parts]
    seconds = [sum(steps) for steps in zip(*(sorted(timing.seconds) for timing in timings), strict=False)]
    peak, rate = max(t.peak_bytes for t in timings), statistics.mean(t.matmul_rate for t in timings)
    return Figures(side, size, Timing(seconds, sum(timing.loss for timing in timings), peak, rate))


def loss_gap(figures: list[Figures]) -> float:
    losses = [entry.timing.loss for entry in figures if not math.isnan(entry.timing.loss)]
    return (max(losses) - min(losses)) / max(losses)
