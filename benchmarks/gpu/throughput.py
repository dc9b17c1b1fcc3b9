"""How long PiSSA takes to start, and QLoRA's speed beside the peers'."""

import importlib.util
from typing import Any

import torch

from adaptgrit.kernels import liger
from benchmarks.gpu.scale import Rows, Scale
from benchmarks.speed.comparison import OURS, Figures, Settings, best_peer, compare, loss_gap
from benchmarks.speed.ours import size_of, training
from benchmarks.speed.peers import time_unsloth
from benchmarks.speed.work import Work, now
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
        size = size_of(work := _work_of(scale, rows))
        yield Figures("Unsloth", size, scale.run(time_unsloth, work, size.labelled, **packed)).as_json()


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


def _side_by_side(scale: Scale, rows: dict[str, Any], usual: dict[str, Any], tuned: Settings) -> Rows:
    figures, on_gpu = [], torch.cuda.is_available()
    for entry in compare(_work_of(scale, rows), usual, tuned, scale.run, holds_memory=False):
        figures.append(entry)
        yield entry.as_json()
    yield {"loss_gap": loss_gap(figures), "passed": loss_gap(figures) < (0.02 if on_gpu else 1e-3)}
    ours = next(entry for entry in figures if entry.side == OURS)
    speed_up, share = best_peer(figures).seconds / ours.seconds, ours.as_json()["share_of_matmul_rate"]
    verdict = {"passed": speed_up >= _LEAST_SPEED_UP and share >= _LEAST_SHARE} if on_gpu else {}
    yield {"speed_up": speed_up, "share_of_matmul_rate": share} | verdict
