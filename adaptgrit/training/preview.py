"""`adaptgrit data` and `adaptgrit plan`: prepare a run as `train` would, and describe it without training."""

import dataclasses
import logging
import math
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from adaptgrit.config.commands import TimeConfig
from adaptgrit.config.flags import with_values
from adaptgrit.config.settings import TrainConfig, check_magnitudes
from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.loading import locate_data
from adaptgrit.dataset.report import (
    describe_source,
    dump_examples,
    find_contradictions,
    find_overlap,
    sample_rows,
    warn_of_unused_columns,
)
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.model.build import ModelSpec
from adaptgrit.model.defaults import adapt_to_base, explain_hybrid, pick_matmul
from adaptgrit.planning.costs import ModelCosts, ModelFlops
from adaptgrit.planning.duration import count_work, estimate_seconds, step_flops
from adaptgrit.planning.forecast import (
    Machine,
    Planner,
    assumed_workload,
    imagined_machine,
    measured_workload,
    this_machine,
)
from adaptgrit.planning.report import report_plan
from adaptgrit.system.cuda import Card, card_named
from adaptgrit.system.devices import BACKENDS, CPU, backend_of, pick_device, pick_dtype
from adaptgrit.training.defaults import chats_in, log_choices, with_retention_weight
from adaptgrit.training.parent import open_run_base, read_parent
from adaptgrit.training.prepare import prepare_run, stop_tokens_of, with_trained_stop_tokens
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.ownership import WriteOutput, claiming_file

logger = logging.getLogger(__name__)

_NUM_SAMPLES = 2


def preview_data(config: TrainConfig, dump: Path | None, overwrite: bool) -> dict[str, Any]:
    """Return the report that `adaptgrit data --json` prints. If `dump` is given, also write the examples to it."""
    with claiming_file(dump, "--dump", overwrite) if dump else nullcontext() as writing_dump:
        return _preview(config, writing_dump)


def _preview(config: TrainConfig, writing_dump: WriteOutput | None) -> dict[str, Any]:
    sources = locate_data(config)
    base = open_run_base(config)
    run = prepare_run(config, sources, base)
    if base.files.has_weights:
        run = with_trained_stop_tokens(run, StoredWeights(base, base.skeleton))
    stop_tokens = stop_tokens_of(run.data, run.parent)
    if stop_tokens and not base.files.has_weights:
        logger.info(
            "The weights are not downloaded, so `train` has yet to check that the base knows %s.", stop_tokens[0]
        )
    log_choices(run.requested, run.config, base, run.objectives, run.schedule)
    try:
        run.schedule.check()
    except InputError as error:
        logger.warning("`train` would refuse this: %s", error)
    if writing_dump:
        with writing_dump() as path:
            dump_examples(path, run.data)

    def describe(corpus: Corpus) -> list[dict[str, Any]]:
        described: list[dict[str, Any]] = [
            describe_source(part, config.reading) | {"samples": sample_rows(part, base.tokenizer, _NUM_SAMPLES)}
            for part in corpus.parts
        ]
        for source in described:
            warn_of_unused_columns(source["name"], source["columns"])
        return described

    return {
        "mode": run.config.objective.mode,
        "steps_per_epoch": run.schedule.steps_per_epoch,
        "num_steps": run.schedule.num_steps,
        "stop_tokens": stop_tokens,
        "sources": describe(run.data.train),
        "eval_sources": describe(run.data.held_out),
        "eval_overlap": find_overlap(run.data.train, run.data.held_out),
        "contradictions": find_contradictions(run.data.train),
    }


def plan_run(config: TrainConfig, wanted_device: str = "auto", timing: TimeConfig | None = None) -> dict[str, Any]:
    """Return what `adaptgrit plan --json` prints, apart from the timed trial. `wanted_device` is its --device."""
    timing = timing or TimeConfig()
    cards = [card_named(name) for name in timing.gpu]
    if cards and wanted_device == "cpu":
        raise InputError("--gpu and --device cpu rule each other out.\nKeep one of the two.")
    device, max_memory = CPU if wanted_device == "cpu" else pick_device(), config.memory.max_bytes
    kind = "cuda" if cards else _kind_to_forecast(wanted_device, device, config)
    is_elsewhere, schedule = bool(cards) or kind != device.type, None
    dtype = config.base.dtype.replace("auto", "bf16") if is_elsewhere else pick_dtype(config.base.dtype, device)
    base = open_run_base(config)
    config = with_values(config, dtype=dtype, matmul=pick_matmul(config, base, BACKENDS[kind].is_gpu))
    if config.data.train_data and base.has_tokenizer:
        run = prepare_run(config, locate_data(config), base)
        log_choices(run.requested, run.config, base, run.objectives, run.schedule)
        config, parent, schedule = run.config, run.parent, run.schedule
        workload = measured_workload(run.objectives, run.schedule, run.data.train, run.data.held_out)
    else:
        reason = "The model has no tokenizer" if config.data.train_data else "There is no --train_data"
        logger.info("%s, so every sequence is taken to be as long as its limit.", reason)
        config = adapt_to_base(config, base)
        keeps_template = base.has_tokenizer and chats_in(base) and not config.data.chat_template
        config = with_retention_weight(config, keeps_template)
        parent, workload = read_parent(config, base), assumed_workload(config)
    check_magnitudes(config)
    explain_hybrid(config, base)

    def plan_on(machine: Machine, dtype: str, card: Card | None = None) -> dict[str, Any]:
        settings = with_values(config, dtype=dtype)
        costs = ModelCosts(ModelSpec.of_run(settings, base, parent.adapters), BACKENDS[kind])
        planner = Planner(costs, settings, workload, machine).with_parallelism()
        forecast = planner.forecast()
        found = report_plan(planner, forecast) | dict.fromkeys(("num_steps", "total_tokens", "seconds", "cost"))
        if schedule:
            flops_of = partial(step_flops, ModelFlops.of(costs), costs.model, workload.objectives, config.draws_noise)
            work = count_work(schedule, flops_of)
            found |= {"num_steps": schedule.num_steps, "total_tokens": work.num_tokens}
            if card and forecast.fits and dtype != "fp32":
                least, most = estimate_seconds(planner, forecast.plans, work, card)
                found |= {"seconds": math.sqrt(least * most), "seconds_range": [least, most]}
        return found

    if not cards:
        num_processes = config.memory.num_processes or (torch.cuda.device_count() if backend_of(device).is_gpu else 1)
        if max_memory and not backend_of(device).is_gpu:
            machine = imagined_machine(kind, max_memory)
        else:
            machine = this_machine(device, max_memory, num_processes)
        return plan_on(dataclasses.replace(machine, num_devices=num_processes), dtype)
    plans, num_processes = [], config.memory.num_processes or 1
    for number, card in enumerate(cards):
        machine = imagined_machine(kind, min(card.usable_bytes, max_memory or card.usable_bytes))
        own_dtype = "fp16" if dtype == "bf16" and not card.has_bf16 else dtype
        plan = plan_on(dataclasses.replace(machine, num_devices=num_processes), own_dtype, card)
        if plan["seconds"] and timing.price_per_hour:
            plan["cost"] = timing.cost_of(plan["seconds"], num_processes, number)
            plan["cost_range"] = [timing.cost_of(each, num_processes, number) for each in plan["seconds_range"]]
        plans.append({"gpu": card.name, "is_estimate": True} | plan)
    return plans[0] | {"gpus": plans}


def trial_obstacle(plan: dict[str, Any], is_asked_for: bool) -> str | None:
    """Return why the job of this result of `plan_run` cannot be timed on this machine, or None if it can."""
    obstacles = {
        "there is no --train_data": not plan["num_steps"],
        "the forecast is for another device": plan["device"] != pick_device().type,
        "the job does not fit": not (plan["fits"] and plan["fits_host"]),
        "a trial runs in one process, so pass --num_processes 1": plan["num_processes"] > 1,
        "the weights are not downloaded, which --trial does": plan["disk_bytes"]["download"] and not is_asked_for,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _kind_to_forecast(wanted: str, device: torch.device, config: TrainConfig) -> str:
    """Resolve plan's --device. Without a GPU, a size and an explicit 16-bit dtype ask about a GPU of that size."""
    if wanted not in ("auto", *BACKENDS):
        raise InputError(f"--device cannot be {wanted!r}.\nChoose among auto, {', '.join(BACKENDS)}.")
    has_size = bool(config.memory.max_bytes)
    if wanted == "auto":
        return "cuda" if has_size and config.base.dtype in ("bf16", "fp16") else device.type
    if wanted != device.type and not has_size:
        raise InputError("--device cuda needs the size of a GPU, since this machine has none.\nGive --max_memory.")
    return wanted
