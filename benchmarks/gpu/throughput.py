"""How long PiSSA takes to start, and QLoRA's speed beside the peers'."""

import importlib.util
from functools import partial
from typing import Any

import torch

from adaptgrit.kernels import liger
from benchmarks.gpu.scale import Rows, Scale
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
from benchmarks.speed.ours import Size, size_of, training
from benchmarks.speed.work import Timing, Work, now
from benchmarks.synthetic import chat_rows, pair_rows

_LEAST_SPEED_UP = 1.5
_LEAST_SHARE = 0.55


def pissa_start(scale: Scale) -> Rows:
    flags = scale.unified(4) | {"model": scale.model(), "bits": 4}
    for options in ({"init": "lora"}, {"init": "pissa"}, {"init": "pissa", "pissa_iters": 5}):
        yield options | {"seconds_to_first_step": scale.run(_time_start, flags | options)}


def sft(scale: Scale) -> Rows:
    packed = {"packing": True, "per_device_train_batch_size": 1, "gradient_checkpointing": False}
    tuned = {"packed": packed}
    if torch.cuda.is_available() and liger.is_installed():
        tuned["packed, with Liger"] = packed | {"use_liger_kernel": True}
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
