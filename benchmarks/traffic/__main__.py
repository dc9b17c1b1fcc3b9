"""Counts a QLoRA step's launches, memory traffic, FLOPs and host syncs, and estimates its speed from a roofline.

It needs no GPU, and times nothing.
"""

import argparse
import dataclasses
from collections.abc import Callable
from functools import partial

from adaptgrit.system.cuda import find_card
from benchmarks.harness import print_header, print_row
from benchmarks.synthetic import SHAPES, config_of
from benchmarks.traffic.compiling import TARGETS, compile_step
from benchmarks.traffic.counter import Counts
from benchmarks.traffic.ours import count_adaptgrit
from benchmarks.traffic.peers import count_trl
from benchmarks.traffic.work import Work

_CARDS = {"T4": "Tesla T4", "L4": "NVIDIA L4", "4090": "NVIDIA GeForce RTX 4090", "H100": "NVIDIA H100 80GB HBM3"}
_SIDES: dict[str, Callable[[Work], Counts]] = {
    "TRL with PEFT": partial(count_trl, with_liger=False),
    "TRL with PEFT and Liger": partial(count_trl, with_liger=True),
    "adaptgrit": count_adaptgrit,
    "adaptgrit, checkpointing": partial(count_adaptgrit, checkpointing="blocks"),
    "adaptgrit, offloading, tiles of 4,096": partial(count_adaptgrit, checkpointing="offload", tile_tokens=4096),
    "adaptgrit, offloading, tiles of 1,024": partial(count_adaptgrit, checkpointing="offload", tile_tokens=1024),
    "adaptgrit, offloading in the least memory": partial(count_adaptgrit, checkpointing="offload"),
}
# Assumed: the shares of a card's published peaks that real kernels reach, and the time of the smallest launch.
_MATMUL_EFFICIENCY, _MEMORY_EFFICIENCY, _LAUNCH_SECONDS = 0.65, 0.85, 5e-6


def roofline_seconds(counts: Counts, device_name: str) -> float:
    """Each launch takes as long as its arithmetic or its traffic, whichever is slower."""
    card = find_card(device_name)
    assert card
    rate, bandwidth = _MATMUL_EFFICIENCY * card.flops, _MEMORY_EFFICIENCY * card.bandwidth
    return sum(max(each.flops / rate, each.num_bytes / bandwidth, _LAUNCH_SECONDS) for each in counts.launches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default=Work.model)
    parser.add_argument(
        "--compile", action="store_true", help="instead, compile the Triton kernels for sm_75, 89 and 90"
    )
    arguments = parser.parse_args()
    work = Work(arguments.model, config_of(arguments.model).num_hidden_layers)
    if arguments.compile:
        print_header("Target", "Kernel", "Shared memory, bytes")
        for capability in TARGETS:
            for name, shared in compile_step(dataclasses.replace(work, num_blocks=2), capability).items():
                print_row([f"sm_{capability}", name, shared])
        return
    estimates = (f"{card}, estimated tokens a second" for card in _CARDS)
    print_header("Path", "Launches", "Traffic, GB", "With matmuls and attention", "TFLOP", "Syncs", *estimates)
    for name, count in _SIDES.items():
        counts = count(work)
        sizes = (f"{size:,.0f}" for size in (counts.overhead_bytes / 1e9, counts.num_bytes / 1e9, counts.flops / 1e12))
        speeds = (f"{round(work.num_tokens / roofline_seconds(counts, card), -1):,.0f}" for card in _CARDS.values())
        print_row([name, f"{len(counts.launches):,}", *sizes, len(counts.syncs), *speeds])


if __name__ == "__main__":
    main()
