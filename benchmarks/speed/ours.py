"""adaptgrit's side, and the size of the work."""

import statistics
import tempfile
from dataclasses import dataclass
from typing import Any

from adaptgrit.backends.devices import peak_memory_bytes
from adaptgrit.config.files import resolve_train_config
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.batching.schedule import RetrievalBatch, StepPlan
from adaptgrit.dataset.loading import locate_data
from adaptgrit.pretrained.architecture import find_projections
from adaptgrit.pretrained.base import open_base
from adaptgrit.progress import untracked
from adaptgrit.training.module import compute_gradients, train_step
from adaptgrit.training.setup.build import set_up_run
from adaptgrit.training.setup.job import prepare_job
from benchmarks.speed.work import LEARNING_RATE, NUM_WARM_UP_ROWS, RANK, Timing, Work, compute_dtype, matmul_rate, now


@dataclass(frozen=True)
class Size:
    num_tokens: int
    # One forward and one backward pass of every matrix product, with nothing padded or computed twice.
    necessary_flops: float
    # The conversations as token ids and labels, so that TRL trains on the very same tokens.
    labelled: list[dict[str, list[int]]]


def settings_of(work: Work, output_dir: str, **flags: Any) -> TrainConfig:
    flags |= {
        "model": work.model,
        "bits": work.bits,
        "train_data": [rows for rows in (work.pairs, work.chats) if rows],
        "batch_size": max(len(work.pairs), len(work.chats)),
        "lora_r": RANK,
        "learning_rate": LEARNING_RATE,
        "max_steps": work.num_steps,
        "output_dir": output_dir,
    }
    lengths = dict.fromkeys(("query_max_len", "passage_max_len", "generative_max_len"), work.max_length)
    return resolve_train_config(None, flags | lengths)


def size_of(work: Work) -> Size:
    config, base = settings_of(work, "."), open_base(work.model)
    plan = prepare_job(config, locate_data(config), base, untracked).schedule.plan(1)
    projections, sizes = find_projections(base.build_skeleton(compute_dtype())), base.config
    per_token = sum(
        4 * p.in_features * p.out_features + 6 * RANK * (p.in_features + p.out_features) for p in projections
    )
    texts = plan.retrieval.queries + plan.retrieval.passages if plan.retrieval else []
    num_scores = sum(len(text) ** 2 for text in texts) + sum(len(chat) ** 2 / 2 for chat in plan.conversations)
    attention = 12 * sizes.num_hidden_layers * sizes.hidden_size * num_scores
    head = 4 * sizes.hidden_size * sizes.vocab_size * sum(int(chat.mask.sum()) for chat in plan.conversations)
    labelled = [
        {"input_ids": chat.ids.tolist(), "labels": (chat.ids * chat.mask - 100 * ~chat.mask).tolist()}
        for chat in plan.conversations
    ]
    return Size(plan.num_tokens, per_token * plan.num_tokens + attention + head, labelled)


def time_adaptgrit(work: Work, **flags: Any) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        run = set_up_run(settings_of(work, folder, **flags))
    whole, few = run.job.schedule.plan(1), slice(NUM_WARM_UP_ROWS)
    pairs = whole.retrieval and RetrievalBatch(whole.retrieval.queries[few], whole.retrieval.passages[few], [0, 1], [])
    compute_gradients(run, StepPlan(1, pairs, whole.conversations[few]))
    seconds, losses, rates = [], [], [matmul_rate(run.model.config)]
    for step in range(1, work.num_steps + 1):
        start = now()
        losses.append(train_step(run, run.job.schedule.plan(step)).loss)
        seconds.append(now() - start)
        rates.append(matmul_rate(run.model.config))
    return Timing(
        seconds, losses[0], peak_memory_bytes(run.model.device) + run.optimizer.paged_bytes, statistics.mean(rates)
    )
