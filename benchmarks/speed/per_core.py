"""Runs a peer as one process for each core, which on a CPU is faster than one process with a thread for each."""

import dataclasses
import math
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from adaptgrit.system.distributed import balance
from benchmarks.speed.peers import time_sentence_transformers, time_trl
from benchmarks.speed.work import Timing, Work


def time_one_process_a_core(work: Work, labelled: list[dict[str, list[int]]], **options: Any) -> Timing:
    """Each process trains on an equal share of the tokens, and all begin each step together.

    They exchange neither gradients nor negatives, so this is the most that the peer's DDP could reach. Its loss is
    another one, and is not reported.
    """
    sizes = [len(row["input_ids"]) for row in labelled] or [len(row["query"] + row["pos"][0]) for row in work.pairs]
    shares, context = balance(sizes, torch.get_num_threads()), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(shares), context) as pool:
        barrier, running = manager.Barrier(len(shares)), []
        for share in shares:
            if labelled:
                call = (time_trl, work, [labelled[index] for index in share])
            else:
                call = (time_sentence_transformers, dataclasses.replace(work, pairs=[work.pairs[n] for n in share]))
            running.append(pool.submit(_on_one_thread, barrier, *call, **options))
        timings = [future.result() for future in running]
    seconds = [max(step) for step in zip(*(timing.seconds for timing in timings), strict=True)]
    return Timing(
        seconds, math.nan, sum(each.peak_bytes for each in timings), sum(each.matmul_rate for each in timings)
    )


def _on_one_thread(barrier: Any, function: Callable[..., Timing], work: Work, *rest: Any, **options: Any) -> Timing:
    torch.set_num_threads(1)
    try:
        return function(dataclasses.replace(work, synchronise=barrier.wait), *rest, **options)
    except BaseException:
        barrier.abort()
        raise
