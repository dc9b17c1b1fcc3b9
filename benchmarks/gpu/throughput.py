"""QLoRA's speed, alone and beside the peers', and how long PiSSA takes to start."""

import dataclasses
import importlib.util
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from adaptgrit.kernels import liger
from adaptgrit.system.devices import DTYPE_NAMES
from adaptgrit.training.trainer import Trainer
from benchmarks.gpu.rows import Row
from benchmarks.gpu.scale import Rows, Scale, describe_model
from benchmarks.speed.comparison import (
    OURS,
    Figures,
    Settings,
    best_peer,
    compare,
    loss_gap,
    max_loss_gap,
    peers_among,
    time_side,
)
from benchmarks.speed.ours import Size, flags_of, size_of, time_steps, training
from benchmarks.speed.work import PACKED_FLASH, RANK, Timing, Work, now
from benchmarks.synthetic import chat_rows, pair_rows, repeated_block_model

_LEAST_SPEED_UP = 1.5
_LEAST_SHARE = 0.55
# The default --batch_size.
_MAX_CHATS_ALONE = 32
# It takes no managed memory, so a card that fails at paging still gives its speed.
_UNPAGED = "adamw_torch"


def our_speed(scale: Scale) -> Rows:
    """Yield what is timed, and then the figures so far after each step, so that a slow card leaves one too."""
    work = work_alone(scale)
    size = size_of(work)
    with training_alone(work) as trainer:
        yield describe_step(scale, work, trainer)
        for timing in time_steps(trainer, work):
            yield Figures(OURS, size, timing).as_json() | {"passed": math.isfinite(timing.loss)}


def work_alone(scale: Scale) -> Work:
    """SFT at full depth, width and vocabulary, on a model that is quick to write."""
    model = repeated_block_model(scale.models[0], scale.folder)
    chats = chat_rows(min(scale.num_rows, _MAX_CHATS_ALONE), scale.median_tokens)
    return Work(str(model), 4, scale.max_length, num_steps=3, chats=chats)


@contextmanager
def training_alone(work: Work) -> Iterator[Trainer]:
    with training(flags_of(work) | {"optim": _UNPAGED}) as trainer:
        yield trainer


def describe_step(scale: Scale, work: Work, trainer: Trainer) -> Row:
    model = trainer.module.model
    return describe_model(scale.models[0], model.config) | {
        "weights": "random, each block a copy of the first",
        "bits": work.bits,
        "dtype": DTYPE_NAMES[model.dtype],
        "lora_r": RANK,
        "optim": _UNPAGED,
        "conversations": len(work.chats),
        "tokens": trainer.schedule.batch(1).num_tokens,
        "plan": dataclasses.asdict(trainer.module.memory.plans["sft"]),
        "fast_paths": model.fast_paths,
    }


def pissa_start(scale: Scale) -> Rows:
    flags = scale.unified(4) | {"model": scale.model(), "bits": 4}
    for options in ({"init": "lora"}, {"init": "pissa"}, {"init": "pissa", "pissa_iters": 5}):
        yield options | {"seconds_to_first_step": scale.run(_time_start, flags | options)}


def sft(scale: Scale) -> Rows:
    packed = {"packing": True, "per_device_train_batch_size": 1, "gradient_checkpointing": False}
    tuned = {"packed": packed}
    if torch.cuda.is_available() and liger.is_installed():
        flat = {"padding_free": True, "per_device_train_batch_size": 2, "attention": PACKED_FLASH}
        tuned["packed, with Liger and flash attention"] = packed | flat | {"use_liger_kernel": True}
    rows = {"chats": chat_rows(scale.num_rows, scale.median_tokens)}
    yield from _side_by_side(scale, rows, {}, tuned)
    if importlib.util.find_spec("unsloth"):
        work = _work_of(scale, rows)
        size = size_of(work)
        yield time_side("Unsloth", size, partial(_time_unsloth, scale, work, size, packed)).as_json()


def contrastive(scale: Scale) -> Rows:
    tuned = {"cached": {"mini_batch_num_tokens": 2 * scale.max_length}}
    rows = {"pairs": pair_rows(scale.num_rows, scale.median_tokens)}
    yield from _side_by_side(scale, rows, {"gradient_checkpointing": True}, tuned)


def _time_start(flags: dict[str, Any]) -> float:
    start = now()
    with training(flags):
        return now() - start


def _work_of(scale: Scale, rows: dict[str, Any]) -> Work:
    return Work(scale.model(), 4, scale.max_length, num_steps=3, **rows)


def _time_unsloth(scale: Scale, work: Work, size: Size, options: dict[str, Any]) -> Timing:
    from benchmarks.speed.peers import time_unsloth

    return scale.run(time_unsloth, work, size.labelled, **options)


def _side_by_side(scale: Scale, rows: dict[str, Any], usual: dict[str, Any], tuned: Settings) -> Rows:
    figures = []
    for entry in compare(_work_of(scale, rows), usual, tuned, scale.run, holds_memory=False):
        yield entry.as_json()
        if isinstance(entry, Figures):
            figures.append(entry)
    sides = {entry.side: entry for entry in figures}
    if OURS not in sides or not peers_among(figures):
        return
    yield {"loss_gap": loss_gap(figures), "passed": loss_gap(figures) < max_loss_gap()}
    peer, ours = best_peer(figures), sides[OURS]
    speed_up, share = peer.seconds / ours.seconds, ours.as_json()["share_of_matmul_rate"]
    row = {"speed_up": speed_up, "over": peer.side, "share_of_matmul_rate": share}
    if torch.cuda.is_available():
        row["passed"] = speed_up >= _LEAST_SPEED_UP and share >= _LEAST_SHARE
    yield row
