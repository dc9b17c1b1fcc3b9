"""`adaptgrit plan`, and the same forecast as `train` makes it before any weight is downloaded."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants as hub_constants

from adaptgrit.config.flags import with_values
from adaptgrit.config.settings import TrainConfig, check_magnitudes
from adaptgrit.dataset.loading import locate_data
from adaptgrit.model.build import ModelSpec
from adaptgrit.model.defaults import adapt_to_base, explain_hybrid
from adaptgrit.planning.costs import ModelCosts
from adaptgrit.planning.forecast import (
    Planner,
    Plans,
    Workload,
    assumed_workload,
    imagined_machine,
    measured_workload,
    this_machine,
    tightest,
)
from adaptgrit.planning.report import disk_bytes, refuse_unless_it_fits, report_plan
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.system.devices import BACKENDS, CPU, backend_of, pick_device, pick_dtype
from adaptgrit.system.distributed import World
from adaptgrit.training.base import open_base_of
from adaptgrit.training.defaults import chats_in, with_retention_weight
from adaptgrit.training.job import Job, prepare_job
from adaptgrit.training.warm_start import read_warm_start
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.files import check_space
from adaptgrit.utils.progress import Track, untracked

logger = logging.getLogger(__name__)


def plan_run(config: TrainConfig, wanted_device: str = "auto", track: Track = untracked) -> dict[str, Any]:
    """Return what `adaptgrit plan --json` prints. `wanted_device` is its --device."""
    device, max_memory = CPU if wanted_device == "cpu" else pick_device(), config.memory.max_bytes
    kind = _kind_to_forecast(wanted_device, device, config)
    if kind != device.type and config.base.dtype == "auto":
        config = with_values(config, dtype="bf16")
    config = with_values(config, dtype=pick_dtype(config.base.dtype, device))
    base = open_base_of(config)
    if config.data.train_data and base.has_tokenizer:
        job = prepare_job(config, locate_data(config), base, track)
        job.log_choices()
        config, workload = job.config, _workload_of(job)
    else:
        reason = "The model has no tokenizer" if config.data.train_data else "There is no --train_data"
        logger.info("%s, so every sequence is taken to be as long as its limit.", reason)
        config = adapt_to_base(config, base)
        keeps_template = base.has_tokenizer and chats_in(base) and not config.data.chat_template
        config = with_retention_weight(config, keeps_template)
        workload = assumed_workload(config)
    check_magnitudes(config)
    explain_hybrid(config, base)
    warm_start = read_warm_start(config.adapter, base)
    costs = ModelCosts(ModelSpec.of_run(config, base, warm_start.specs if warm_start else None), BACKENDS[kind])
    num_processes = config.memory.num_processes or (torch.cuda.device_count() if backend_of(device).is_gpu else 1)
    if max_memory and not backend_of(device).is_gpu:
        machine = imagined_machine(kind, max_memory)
    else:
        machine = this_machine(device, max_memory, num_processes)
    planner = Planner(costs, config, workload, dataclasses.replace(machine, num_devices=num_processes))
    planner = planner.with_parallelism()
    return report_plan(planner, planner.forecast())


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


def plan_job(job: Job, spec: ModelSpec, world: World) -> Planner:
    """Return the planner of a run on the devices that its ranks have."""
    check_magnitudes(job.config)
    costs, workload = ModelCosts(spec, backend_of(pick_device())), _workload_of(job)
    machine = tightest(this_machine(pick_device(), job.config.memory.max_bytes, world.local_size), world)
    return Planner(costs, job.config, workload, machine).with_parallelism()


def choose_plans(planner: Planner, stored: Checkpoint | None) -> Plans:
    """Return the fastest plans that fit, or raise `InputError`.

    A resumed run repeats its plans, and so its rounding, unless the memory flags or the free memory forbid it.
    """
    if (
        stored
        and stored.manifest.settings.memory == planner.config.memory
        and stored.state.num_processes == planner.machine.num_devices
        and (plans := stored.state.plans).keys() == planner.workload.loads.keys()
        and all(plan.concurrency <= planner.for_objective(name).max_concurrency for name, plan in plans.items())
    ):
        repeated = planner.forecast(plans)
        if repeated.fits and repeated.fits_host:
            return plans
        logger.info("Less memory is free than when the run was saved, so it is fitted anew.")
    forecast = planner.forecast()
    refuse_unless_it_fits(planner, forecast)
    return forecast.plans


def _workload_of(job: Job) -> Workload:
    return measured_workload(job.objectives, job.schedule, job.data.train, job.data.held_out)


def check_disk(planner: Planner, folder: Path) -> None:
    """Refuse a run whose download or checkpoints the disk could not hold."""
    needed = disk_bytes(planner)
    if planner.costs.base.files.revision:
        check_space(
            Path(hub_constants.HF_HUB_CACHE), needed["download"], "the base model", "set HF_HOME to another disk"
        )
    written = sum(path.stat().st_size for path in folder.glob("checkpoint-*/*"))
    run = needed["run"] - written + (needed["merged"] if planner.config.run.merge_and_save else 0)
    check_space(folder, run, "the run", "keep fewer checkpoints with --save_total_limit")
