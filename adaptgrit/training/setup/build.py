"""From settings to a run that is ready for its next step. Nothing is written until every check has passed."""

import dataclasses
import logging
from pathlib import Path

import torch
from transformers import PreTrainedModel

from adaptgrit.atomic import writing_file
from adaptgrit.backends.allocator import hold_to, reserved_bytes, trim_allocators
from adaptgrit.backends.devices import DTYPES, compute_capability, pick_device
from adaptgrit.backends.lanes import settle_threads
from adaptgrit.config.files import CONFIG_FILE, dump_config
from adaptgrit.config.flags import flatten, with_values
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.loading import locate_data
from adaptgrit.dataset.report import describe_briefly
from adaptgrit.distributed.world import World
from adaptgrit.errors import InputError
from adaptgrit.export.target import check_replaceable
from adaptgrit.model.build import assemble_model
from adaptgrit.model.checkpointing import MicrobatchPlan
from adaptgrit.model.grit import GritModel, Task
from adaptgrit.model.outputs import ProbeRecord, compute_outputs
from adaptgrit.planning.costs import ModelCosts
from adaptgrit.planning.forecast import Planner
from adaptgrit.planning.machine import remeasured, tightest
from adaptgrit.pretrained.architecture import Projection, peft_targets, select_targets
from adaptgrit.pretrained.base import open_base_of
from adaptgrit.pretrained.stored_weights import StoredWeights
from adaptgrit.progress import Track, untracked
from adaptgrit.runs.checkpoint import Checkpoint, TrainState
from adaptgrit.runs.folder import MERGED_FOLDER, check_same_base, check_same_run
from adaptgrit.runs.history import newest_whole, rewind
from adaptgrit.runs.manifest import Manifest
from adaptgrit.runs.metrics import read_scores
from adaptgrit.training.memory import MemoryManager, announce
from adaptgrit.training.optimizer import FlatAdamW, resolve_optimizer
from adaptgrit.training.run import INITIAL_FP16_SCALE, Run
from adaptgrit.training.setup.job import Job, prepare_job, with_trained_terminators
from adaptgrit.training.setup.preflight import check_disk, plan_job, settle_fit
from adaptgrit.training.setup.resuming import HeldOutReview, forget_scores, pick_run_dtype, restore, review_held_out
from adaptgrit.training.setup.warm_start import read_warm_start
from adaptgrit.training.validation import record_scoring

logger = logging.getLogger(__name__)

# Paths may differ between nodes. What they hold is compared instead.
_NAMED_BY_NODE = {"model", "train_data", "eval_data", "chat_template", "init_from", "output_dir"}


def set_up_run(
    config: TrainConfig,
    track: Track = untracked,
    world: World | None = None,
    restart_fit: dict[Task, MicrobatchPlan] | None = None,
) -> Run:
    """With `restart_fit`, the run has run out of memory, and starts again from its newest checkpoint with that fit."""
    world, folder = world or World(), Path(config.run.output_dir).expanduser()
    source, stored = ((config.run.resume or restart_fit) and newest_whole(folder)) or (None, None)
    world.require_same(source and source.name, "their newest checkpoint", "Put --output_dir where all nodes see it")
    run = _build_run(config, folder, stored, restart_fit, world, track)
    held_out = HeldOutReview()
    if source and stored:
        check_same_base(stored.manifest, run.job.base.files.name, run.manifest.base_fingerprint)
        held_out = review_held_out(run, track)
        restore(run, stored, source)
    logger.info(
        "Training %s steps (%s per epoch) on %s in %s, at a peak rate of %g.",
        *(f"{count:,}" for count in (run.job.schedule.num_steps, run.job.schedule.steps_per_epoch)),
        run.model.device.type,
        run.config.base.dtype,
        run.config.optimizer.learning_rate,
    )
    world.sync_or_abort()
    if world.is_main:
        folder.mkdir(parents=True, exist_ok=True)
        if held_out.has_changed:
            # Before the manifest names the new rows, so that a kill leaves no old score under their name.
            forget_scores(folder)
        run.manifest.write(folder)
        with writing_file(folder / CONFIG_FILE) as path:
            path.write_text(dump_config(run.config), encoding="utf-8")
        rewind(folder, run.state.step if stored else None)
    run.scores = dict(world.gather(list(read_scores(folder).items()) if world.is_main else None)[0])
    if held_out.untrained and 0 not in run.scores:
        record_scoring(run, 0, held_out.untrained)
    return run


def _build_run(
    config: TrainConfig,
    folder: Path,
    stored: Checkpoint | None,
    restart_fit: dict[Task, MicrobatchPlan] | None,
    world: World,
    track: Track,
) -> Run:
    device = pick_device()
    settle_threads()
    config = with_values(config, dtype=pick_run_dtype(config, folder, device))
    with world.one_per_node_first():
        sources = locate_data(config)
        base = open_base_of(config)
        if config.run.merge_and_save and world.is_main:
            check_replaceable(folder / MERGED_FOLDER, base, overwrite=True)
        skeleton = base.build_skeleton(DTYPES[config.base.dtype])
        targets = select_targets(skeleton, config.adapter.target_modules, config.adapter.lora_r)
        job = prepare_job(config, sources, base, track)
    job.schedule.check_negatives()
    if config.adapter.add_tokens:
        logger.info(
            "The run gets no adapter folder, since no PEFT adapter fits the untouched base once it has new tokens."
        )
    start = None if stored else read_warm_start(config.adapter, targets)
    describe_briefly(job.data, job.config, uses_default_template=not base.tokenizer.chat_template)

    planner, optim = plan_job(job, world), resolve_optimizer(config.optimizer.optim, device)
    fit = restart_fit or settle_fit(planner, stored)
    with world.one_per_node_first():
        if not world.local_rank:
            check_disk(planner, folder)
        weights = StoredWeights(base, skeleton)
        job = with_trained_terminators(job, weights, track)
    config, manifest = job.config, _describe_run(job, skeleton, weights, targets)
    _check_ranks_agree(job, planner.shards, world)
    if stored:
        check_same_run(stored.manifest, manifest)
        if stored.state.step > job.schedule.num_steps:
            raise InputError(f"{folder} is already at step {stored.state.step}.\nAsk for at least as many steps.")

    # Paged state lies outside torch's allocator.
    paged_bytes = planner.optimizer_bytes * optim.startswith("paged")
    held_before = reserved_bytes(device)
    hold_to(planner.machine.memory - planner.machine.runtime_bytes - paged_bytes + held_before, device)
    principal = earlier.principal if (earlier := stored or start) else None
    adapted = assemble_model(base, skeleton, weights, targets, config, device, world, planner.shards, principal, track)
    manifest = dataclasses.replace(manifest, base_fingerprint=weights.fingerprint)
    world.require_same(weights.fingerprint, "the base's weights", "Give every node the same model")
    if start:
        if start.manifest:
            check_same_base(start.manifest, base.files.name, weights.fingerprint)
        adapted.adapters.load(start.factors, start.added_rows)
    if device.type == "cuda":
        # The probes have made cuBLAS, cuSOLVER and Triton take their memory. Paged state is not allocated yet.
        machine = tightest(remeasured(planner.machine, device, held_before), world)
        planner = dataclasses.replace(planner, machine=machine)
        hold_to(machine.memory - machine.runtime_bytes - paged_bytes + held_before, device)
    optimizer = FlatAdamW(adapted.adapters.parameters, config.optimizer, optim, adapted.adapters.loraplus_parameters)
    language_gradients = torch.zeros_like(optimizer.gradients) if config.objective.balances else None
    memory = _keep_memory(planner, fit, adapted.model, stored, restart_fit, world)
    state = TrainState(0, memory.fit, INITIAL_FP16_SCALE if config.base.dtype == "fp16" else 1.0, world.size)
    model, adapters = adapted.model, adapted.adapters
    probes = stored.probes if stored else _probe_untrained(model, job, manifest)
    return Run(
        job,
        folder,
        manifest,
        model,
        adapters,
        adapted.principal,
        optimizer,
        memory,
        state,
        world,
        language_gradients,
        probes,
    )


def _probe_untrained(model: GritModel, job: Job, manifest: Manifest) -> ProbeRecord:
    texts, prompted = job.probes, job.prompted_probes
    outputs = compute_outputs(model, texts, manifest.has_head, job.config.objective.embeds, prompted)
    return ProbeRecord(texts, outputs, outputs, prompted)


def _keep_memory(
    planner: Planner,
    fit: dict[Task, MicrobatchPlan],
    model: GritModel,
    stored: Checkpoint | None,
    restart_fit: dict[Task, MicrobatchPlan] | None,
    world: World,
) -> MemoryManager:
    """The first fit assumed some fast paths and some free memory, which only the loaded model could confirm."""
    has_assumed_paths = all(world.gather(planner.costs.holds_for(model.fast_paths)))
    if not has_assumed_paths:
        costs = ModelCosts(planner.costs.base, planner.config, planner.machine.is_gpu, _common_paths(model, world))
        planner = dataclasses.replace(planner, costs=costs)
    if not restart_fit and not (has_assumed_paths and planner.forecast(fit).fits):
        fit = settle_fit(planner, stored)
    announce(planner, fit)
    memory = MemoryManager(planner, fit, model, world)
    trim_allocators()
    memory.try_worst_passes()
    return memory


def _describe_run(job: Job, skeleton: PreTrainedModel, weights: StoredWeights, targets: list[Projection]) -> Manifest:
    """The base's fingerprint is known only once it is loaded."""
    return Manifest(
        settings=job.config,
        base_fingerprint="",
        data_fingerprints=[part.fingerprint for part in job.data.train.parts],
        has_head=weights.has_head,
        targets=[target.name for target in targets],
        peft_targets=peft_targets(skeleton, targets),
        transposed=targets[0].transposed,
        prompts=job.prompts,
        chat_template=job.template,
        eos_token=job.base.tokenizer.eos_token,
        stop_tokens=job.stop_tokens,
        adapted_embedding=next((target.name for target in targets if target.kind == "embedding"), None),
        held_out_fingerprints=sorted(part.fingerprint for part in job.data.held_out.parts),
    )


def _check_ranks_agree(job: Job, shards: bool, world: World) -> None:
    contents = {
        "the rows of --train_data": [part.fingerprint for part in job.data.train.parts],
        "the rows of --eval_data": [part.fingerprint for part in job.data.held_out.parts],
        "the chat template": job.template,
    }
    for what, content in contents.items():
        world.require_same(content, what, "Give every node the same files")
    flags = {name: value for name, value in flatten(job.config).items() if name not in _NAMED_BY_NODE}
    world.require_same(flags, "their flags", "Give every node the same command, and --dtype if their GPUs differ")
    if shards:
        # Other GPUs would probe other kernels, and so gather blocks a different number of times.
        world.require_same(compute_capability(pick_device()), "their kind of GPU", "Shard over GPUs of one kind")


def _common_paths(model: GritModel, world: World) -> dict[str, str]:
    everyone = world.gather(model.fast_paths)
    return {part: name for part, name in model.fast_paths.items() if all(p.get(part) == name for p in everyone)}
