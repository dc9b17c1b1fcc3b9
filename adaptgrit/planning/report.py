"""A forecast as plain data and in words, with the disk space and the arithmetic of the run."""

import math
from typing import Any

from adaptgrit.config.settings import NUM_TIMED_KEPT
from adaptgrit.model.checkpointing import MicrobatchPlan
from adaptgrit.model.grit import Task
from adaptgrit.planning.forecast import TRAINING_PHASES, Forecast, Planner
from adaptgrit.planning.remedies import find_remedies

_RECOMPUTING = {
    "none": "",
    "blocks": ", recomputing each block",
    "offload": ", recomputing each block in tiles",
}


def report_plan(planner: Planner, forecast: Forecast) -> dict[str, Any]:
    loads = planner.workload.loads
    return {
        "fits": forecast.fits,
        "peak_bytes": forecast.peak_bytes,
        "parts": forecast.phases[forecast.peak_phase].parts,
        "host_bytes": forecast.host_bytes,
        "fits_host": forecast.fits_host,
        "device": planner.machine.kind,
        "num_processes": planner.machine.num_devices,
        "parallel": "shard" if planner.shards else "replicate",
        "dtype": planner.config.base.dtype,
        "limit_bytes": planner.machine.memory,
        "host_limit_bytes": planner.machine.host_memory,
        "peak_phase": forecast.peak_phase,
        "phases": {
            name: {"peak_bytes": phase.peak_bytes, "parts": phase.parts, "host_bytes": phase.host_bytes}
            for name, phase in forecast.phases.items()
        },
        "passes": {
            TRAINING_PHASES[task]: vars(fit) | {"summary": describe_fit(planner, task, fit)}
            for task, fit in forecast.fit.items()
        },
        "disk_bytes": disk_bytes(planner),
        "step_tokens": sum(load.step_tokens for load in loads.values()),
        "step_flops": sum(_flops(planner, task, fit) for task, fit in forecast.fit.items()),
        "step_exchange_bytes": _exchange_bytes(planner, forecast.fit),
        "remedies": [] if forecast.fits and forecast.fits_host else find_remedies(planner),
    }


def describe_fit(planner: Planner, task: Task, fit: MicrobatchPlan) -> str:
    words = f"up to {fit.tokens // fit.lanes:,} tokens a pass{_RECOMPUTING[fit.recompute]}"
    if fit.lanes > 1:
        words += f", {fit.lanes} passes at a time"
    if fit.recompute == "offload" and planner.machine.is_gpu:
        words += " from inputs in host memory"
    if share := _replayed_share(planner, task, fit):
        words += f", replaying {math.floor(100 * share)}% of the batch"
    return words


def disk_bytes(planner: Planner) -> dict[str, int]:
    costs, options = planner.costs, planner.config.run
    factors = planner.costs.adapter_bytes * (2 if planner.config.adapter.init == "pissa" else 1)
    # Any scoring may be the best so far, which is saved.
    every = min(options.save_steps, options.eval_steps or options.save_steps)
    num_saves = math.ceil((planner.workload.num_steps or 1) / every)
    if options.save_each_epoch or options.eval_each_epoch:
        num_saves += planner.workload.num_epochs
    num_saves += NUM_TIMED_KEPT if options.save_minutes else 0
    # A new checkpoint, and a new adapter, are whole before an old one goes.
    num_checkpoints = min(num_saves, (options.save_total_limit or num_saves) + 1)
    model = costs.num_values * costs.stored_value_bytes
    return {
        "download": 0 if costs.base.files.has_weights else model,
        "run": num_checkpoints * (factors + planner.optimizer_bytes) + min(2, num_saves) * factors,
        "merged": model,
    }


def _replayed_share(planner: Planner, task: Task, fit: MicrobatchPlan) -> float:
    kept = max(fit.kept_tokens, planner.fitter(task).pass_tokens(fit))
    return max(0.0, 1 - kept / planner.fitter(task).load.step_tokens) if task == "embed" else 0.0


def _exchange_bytes(planner: Planner, fit: dict[Task, MicrobatchPlan]) -> dict[str, int]:
    """What each device receives in a step. A ring sums a tensor by sending it round twice, and gathers one in once."""
    workload, others = planner.workload, 1 - 1 / planner.machine.num_devices
    num_vectors = workload.num_queries + workload.num_passages if "embed" in fit else 0
    num_gathers = sum(
        math.ceil(planner.fitter(task).load.step_tokens / passes.tokens) * (2 + _replayed_share(planner, task, passes))
        for task, passes in fit.items()
    )
    sizes = {
        "gradients": 2 * planner.gradient_bytes,
        "vectors": 2 * 4 * num_vectors * planner.costs.width,
        "weights": num_gathers * planner.divided_bytes,
    }
    return {name: round(others * size) for name, size in sizes.items()}


def _flops(planner: Planner, task: Task, fit: MicrobatchPlan) -> int:
    """Matrix products only, as if every sequence were the longest. A frozen weight's backward costs one forward."""
    costs, load, config = planner.costs, planner.workload.loads[task], planner.costs.base.config.get_text_config()
    num_forwards = 1 + (fit.recompute != "none") + _replayed_share(planner, task, fit)
    frozen = 2 * sum(costs.block_values) * (num_forwards + 1)
    attention = 4 * len(costs.block_values) * config.hidden_size * load.longest / (2 if task == "score" else 1)
    head = 4 * config.hidden_size * config.vocab_size * (task == "score")
    return round(load.step_tokens * (frozen + head + (attention + 2 * costs.num_adapter_values) * (num_forwards + 2)))
