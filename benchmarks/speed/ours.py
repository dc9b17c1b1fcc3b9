"""adaptgrit's side, and the size of the work."""

import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from adaptgrit.config.files import resolve_train_config
from adaptgrit.dataset.loading import locate_data
from adaptgrit.dataset.samplers import ConversationBatch, RetrievalBatch, StepBatch
from adaptgrit.model.base.architecture import find_projections
from adaptgrit.model.base.pretrained import open_base
from adaptgrit.system.devices import backend_of, pick_device
from adaptgrit.training.optimizer import learning_rate
from adaptgrit.training.prepare import prepare_run
from adaptgrit.training.set_up import set_up_trainer
from adaptgrit.training.trainer import Trainer
from benchmarks.speed.work import (
    LEARNING_RATE,
    NUM_WARM_UP_ROWS,
    RANK,
    TEMPERATURE,
    Timing,
    Work,
    compute_dtype,
    matmul_rate,
    now,
)


@dataclass(frozen=True)
class Size:
    num_tokens: int
    # One forward and one backward pass of every matrix product, with nothing padded or computed twice.
    necessary_flops: float
    # The conversations as token ids and labels, so that TRL trains on the very same tokens.
    labelled: list[dict[str, list[int]]]


def flags_of(work: Work) -> dict[str, Any]:
    return {
        "model": work.model,
        "bits": work.bits,
        "train_data": [rows for rows in (work.pairs, work.chats) if rows],
        "batch_size": max(len(work.pairs), len(work.chats)),
        "lora_r": RANK,
        "learning_rate": LEARNING_RATE,
        "temperature": TEMPERATURE,
        # The peers have no sink token, spans or retention, and both sides must train on the same tokens.
        "spans_per_passage": 0,
        "attention_sink": "off",
        "retention_weight": 0,
        "max_steps": work.num_steps,
        "query_max_len": work.max_length,
        "passage_max_len": work.max_length,
        "generative_max_len": work.max_length,
    }


def size_of(work: Work) -> Size:
    config, base = resolve_train_config(None, flags_of(work) | {"output_dir": "."}), open_base(work.model)
    batch = prepare_run(config, locate_data(config), base).schedule.batch(1)
    projections, sizes = find_projections(base.build_skeleton(compute_dtype())), base.config
    per_token = sum(
        4 * p.in_features * p.out_features + 6 * RANK * (p.in_features + p.out_features) for p in projections
    )
    texts, chats = (batch.batches[name].sequences if name in batch.batches else [] for name in ("contrastive", "sft"))
    num_scores = sum(len(text) ** 2 for text in texts) + sum(len(chat) ** 2 / 2 for chat in chats)
    attention = 12 * sizes.num_hidden_layers * sizes.hidden_size * num_scores
    head = 4 * sizes.hidden_size * sizes.vocab_size * sum(int(chat.mask.sum()) for chat in chats)
    labelled = [
        {"input_ids": chat.ids.tolist(), "labels": (chat.ids * chat.mask - 100 * ~chat.mask).tolist()} for chat in chats
    ]
    return Size(batch.num_tokens, per_token * batch.num_tokens + attention + head, labelled)


@contextmanager
def training(flags: dict[str, Any]) -> Iterator[Trainer]:
    """Yield a trainer, with the device's allocator and attention kernels set up as `adaptgrit train` has them.

    Its run folder is temporary, unless `flags` name one.
    """
    device = pick_device()
    with tempfile.TemporaryDirectory() as folder, backend_of(device).training(device):
        yield set_up_trainer(resolve_train_config(None, {"output_dir": folder} | flags))


def time_adaptgrit(work: Work, **flags: Any) -> Timing:
    with training(flags_of(work) | flags) as trainer:
        return list(time_steps(trainer, work))[-1]


def time_steps(trainer: Trainer, work: Work) -> Iterator[Timing]:
    """Warm up on a few rows, and then yield after each step the timing of all steps so far."""
    module, schedule = trainer.module, trainer.schedule
    module.compute_gradients(_first_rows(schedule.batch(1)))
    seconds, losses, rates = [], [], [matmul_rate(module.model.config)]
    for step in range(1, work.num_steps + 1):
        start, rate = now(), learning_rate(trainer.config.optimizer, step, schedule.num_steps)
        losses.append(module.train_step(schedule.batch(step), rate).loss)
        seconds.append(now() - start)
        rates.append(matmul_rate(module.model.config))
        yield Timing(list(seconds), losses[0], module.peak_memory_bytes, statistics.mean(rates))


def _first_rows(whole: StepBatch) -> StepBatch:
    """Return a few rows of each objective, for warming up."""
    batches, few = dict(whole.batches), slice(NUM_WARM_UP_ROWS)
    if pairs := batches.get("contrastive"):
        batches["contrastive"] = RetrievalBatch(pairs.queries[few], pairs.passages[few], [0, 1], [])
    if chats := batches.get("sft"):
        batches["sft"] = ConversationBatch(chats.sequences[few], NUM_WARM_UP_ROWS)
    return StepBatch(whole.step, batches)
