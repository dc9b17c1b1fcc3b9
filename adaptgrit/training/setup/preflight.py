"""`adaptgrit plan`, and the same forecast as `train` makes it before any weight is downloaded."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants as hub_constants

from adaptgrit.atomic import check_space
from adaptgrit.backends.devices import pick_device, pick_dtype
from adaptgrit.config.flags import with_values
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.loading import locate_data
from adaptgrit.distributed.world import World
from adaptgrit.model.checkpointing import MicrobatchPlan
from adaptgrit.model.defaults import adapt_to_base
from adaptgrit.model.grit import Task
from adaptgrit.planning.costs import ModelCosts
from adaptgrit.planning.forecast import Planner
from adaptgrit.planning.machine import imagined_machine, this_machine, tightest
from adaptgrit.planning.remedies import refuse_unless_it_fits
from adaptgrit.planning.report import disk_bytes, report_plan
from adaptgrit.planning.workload import assumed_workload, measured_workload
from adaptgrit.pretrained.base import open_base_of
from adaptgrit.progress import Track, untracked
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.training.setup.job import Job, prepare_job

logger = logging.getLogger(__name__)


def plan_run(config: TrainConfig, track: Track = untracked) -> dict[str, Any]:
    device, max_memory = pick_device(), config.memory.max_bytes
    config = with_values(config, dtype=pick_dtype(config.base.dtype, device))
    base = open_base_of(config)
    if config.data.train_data and base.has_tokenizer:
        job = prepare_job(config, locate_data(config), base, track)
        config, workload = job.config, measured_workload(job.schedule, job.data.train, job.data.held_out)
    else:
        reason = "The model has no tokenizer" if config.data.train_data else "There is no --train_data"
        logger.info("%s, so every sequence is taken to be as long as its limit.", reason)
        config = adapt_to_base(config, base)
        workload = assumed_workload(config)
    # Half precision is slow on a CPU, so with a size it stands for a question about a GPU.
    on_gpu = device.type == "cuda" or bool(max_memory and config.base.dtype != "fp32")
    costs = ModelCosts(base, config, on_gpu)
    num_processes = config.memory.num_processes or max(1, torch.cuda.device_count())
    if max_memory and device.type == "cpu":
        machine = imagined_machine("cuda" if on_gpu else "cpu", max_memory)
    else:
        machine = this_machine(device, max_memory, num_processes)
    planner = Planner(
        costs, config, workload, dataclasses.replace(machine, num_devices=num_processes)
    ).with_parallelism()
    return report_plan(planner, planner.forecast())


def plan_job(job: Job, world: World) -> Planner:
    costs = ModelCosts(job.base, job.config, pick_device().type == "cuda")
    workload = measured_workload(job.schedule, job.data.train, job.data.held_out)
    machine = tightest(this_machine(pick_device(), job.config.memory.max_bytes, world.local_size), world)
    return Planner(costs, job.config, workload, machine).with_parallelism()


def settle_fit(planner: Planner, stored: Checkpoint | None) -> dict[Task, MicrobatchPlan]:
    """A resumed run repeats its fit, and so its rounding, unless the memory flags or the free memory forbid it."""
    if (
        stored
        and stored.manifest.settings.memory == planner.config.memory
        and stored.state.num_processes == planner.machine.num_devices
        and stored.state.fit.keys() == planner.workload.loads.keys()
        and all(fit.lanes <= planner.fitter(task).most_lanes for task, fit in stored.state.fit.items())
    ):
        repeated = planner.forecast(stored.state.fit)
        if repeated.fits and repeated.fits_host:
            return repeated.fit
        logger.info("Less memory is free than when the run was saved, so it is fitted anew.")
    forecast = planner.forecast()
    refuse_unless_it_fits(planner, forecast)
    return forecast.fit


def check_disk(planner: Planner, folder: Path) -> None:
    needed = disk_bytes(planner)
    if planner.costs.base.files.revision:
        check_space(
            Path(hub_constants.HF_HUB_CACHE), needed["download"], "the base model", "set HF_HOME to another disk"
        )
    written = sum(path.stat().st_size for path in folder.glob("checkpoint-*/*"))
    run = needed["run"] - written + needed["merged"] * planner.config.run.merge_and_save
    check_space(folder, run, "the run", "keep fewer checkpoints with --save_total_limit")
