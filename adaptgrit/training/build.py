"""Loads the model of a checked run, and puts its `Trainer` together."""

import dataclasses
import logging

from adaptgrit.config.files import CONFIG_FILE, dump_config
from adaptgrit.config.settings import TrainConfig
from adaptgrit.model.adapters.lora import Factors
from adaptgrit.model.adapters.pissa import AdapterInit, PissaSplitter
from adaptgrit.model.build import AdaptedModel, BaseWeightLoader, build_model
from adaptgrit.model.grit import GritModel
from adaptgrit.model.reference_outputs import ProbeRecord, record_untrained
from adaptgrit.model.sink.fitting import add_fixed_changes
from adaptgrit.planning.costs import ModelCosts, ModelFlops
from adaptgrit.planning.forecast import Machine, Planner, Plans, remeasured, tightest
from adaptgrit.reporting.page import write_report
from adaptgrit.runs.checkpoint import Checkpoint, TrainState
from adaptgrit.runs.folder import check_same_base
from adaptgrit.runs.history import read_scores, rewind
from adaptgrit.runs.manifest import Manifest
from adaptgrit.runs.merged_folders import record_use_as_base
from adaptgrit.system.devices import backend_of
from adaptgrit.system.distributed import World
from adaptgrit.system.host_memory import trim_allocators
from adaptgrit.training.checks import CheckedRun, check_run
from adaptgrit.training.differences import compare_with_original
from adaptgrit.training.memory import MemoryManager, log_forecast
from adaptgrit.training.optimizer import FlatAdamW
from adaptgrit.training.preflight import choose_plans
from adaptgrit.training.resuming import HeldOutReview, forget_scores, restore, review_held_out
from adaptgrit.training.retention import build_chat_check, cache_retention_targets, predict_with_base
from adaptgrit.training.samples import ReportSampler
from adaptgrit.training.sink import keep_sink
from adaptgrit.training.step import GradientBalancer, LossScaler, TrainModule
from adaptgrit.training.trackers import MetricsLog
from adaptgrit.training.trainer import Saver, Trainer
from adaptgrit.training.validation import Validator
from adaptgrit.utils.files import writing_file
from adaptgrit.utils.progress import Track, untracked

logger = logging.getLogger(__name__)


def set_up_trainer(
    config: TrainConfig, world: World | None = None, track: Track = untracked, restart_plans: Plans | None = None
) -> Trainer:
    """Check a run, and then load it. Without a `world`, it runs in this process alone."""
    world = world or World()
    return build_trainer(check_run(config, world, track, restart_plans), world, track)


def build_trainer(run: CheckedRun, world: World, track: Track) -> Trainer:
    """Return a trainer that is ready for its next step. The run folder is written after every check has passed."""
    reserved_before = backend_of(run.device).reserved_bytes(run.device)
    _limit_memory(run, run.planner.machine, reserved_before)
    of_base = predict_with_base(run)
    built, principal = _load_model(run, world, track)
    run = run.with_job(keep_sink(run.job, built, run.weights.has_head, run.attn_is_auto, world, track))
    module = _build_module(run, built, world, reserved_before)
    job, config, folder, stored = run.job, run.job.config, run.folder, run.checkpoint
    changes = built.adapters.fixed_changes
    manifest = dataclasses.replace(run.manifest, base_fingerprint=run.weights.fingerprint, sink_layers=sorted(changes))
    if not stored:
        compare_with_original(manifest)
    probes = stored.probes if stored else _probe_untrained(module.model, run)
    log, sampler = (
        MetricsLog(folder, config, world.is_main),
        ReportSampler(job.base, job.data, job.stop_tokens),
    )
    # The model is still the one that the run started from, even if it is resumed.
    cached_chats = cache_retention_targets(module, job.schedule.num_steps, track)
    chat_check = build_chat_check(run, module, of_base)
    cached_chats |= chat_check.references if chat_check else {}
    validator = Validator(module, job.data.held_out, chat_check, sampler, folder, log, track)
    review = HeldOutReview(manifest.held_out_fingerprints)
    if run.resumed_from and stored:
        check_same_base(stored.manifest, job.base, manifest.base_fingerprint)
        review = review_held_out(validator, manifest, module.model, probes, world)
        restore(module, stored, run.resumed_from)
    manifest = dataclasses.replace(manifest, held_out_fingerprints=review.fingerprints)
    logger.info(
        "Training %s steps (%s per epoch) on %s in %s, at a peak rate of %g.",
        f"{job.schedule.num_steps:,}",
        f"{job.schedule.steps_per_epoch:,}",
        run.device.type,
        config.base.dtype,
        config.optimizer.learning_rate,
    )
    world.sync_or_abort()
    if world.is_main:
        _write_run_folder(run, manifest, forgets_scores=review.has_changed)
        record_use_as_base(job.base.files.folder, folder)
    validator.scores = dict(world.gather(list(read_scores(folder).items()) if world.is_main else None)[0])
    if review.untrained and 0 not in validator.scores:
        validator.record(0, review.untrained)

    def report() -> None:
        write_report(folder, manifest, job.data, job.schedule.num_steps, module.memory.forecast_bytes)

    state = stored.state if stored else TrainState(0, module.memory.plans, module.scaler.scale, world.size)
    factors, added_rows = module.adapters.factors, module.adapters.added_rows
    live = Checkpoint(
        manifest, state, factors, principal, probes, added_rows, changes, job.data.known_rows, cached_chats
    )
    saver = Saver(folder, config.run, module, live, job.base.tokenizer, report)
    flops, peak = ModelFlops.of(run.planner.costs), backend_of(run.device).peak_flops(run.device, run.spec.dtype)
    peak = peak and peak * world.size
    return Trainer(module, job.schedule, validator, saver, log, config.optimizer, config.run, flops, peak, state.step)


def _build_module(run: CheckedRun, built: AdaptedModel, world: World, reserved_before: int) -> TrainModule:
    """Return the module at step 0. `reserved_before` is what the allocator held before the model loaded."""
    config, planner, backend = run.job.config, run.planner, backend_of(run.device)
    if backend.is_gpu:
        # The probes have made cuBLAS, cuSOLVER and Triton take their memory. Paged state is not allocated yet.
        machine = tightest(remeasured(planner.machine, run.device, reserved_before), world)
        planner = dataclasses.replace(planner, machine=machine)
        _limit_memory(run, machine, reserved_before)
    adapters, objectives = built.adapters, run.job.objectives
    optimizer = FlatAdamW(adapters.parameters, config.optimizer, run.optimizer_name, adapters.loraplus_parameters)
    balancer = GradientBalancer(optimizer.gradients, [name for name, each in objectives.items() if each.is_balanced])
    return TrainModule(
        model=built.model,
        adapters=adapters,
        objectives=objectives,
        optimizer=optimizer,
        balancer=balancer,
        scaler=LossScaler(run.spec.dtype),
        memory=_manage_memory(run, planner, built.model, world),
        world=world,
        noise_seed=config.optimizer.seed if config.draws_noise else None,
        allows_tf32=config.base.tf32,
    )


def _limit_memory(run: CheckedRun, machine: Machine, reserved_before: int) -> None:
    """Hold torch's allocator to the machine's limit, less what lies outside it: the runtime and any paged state."""
    paged_bytes = run.planner.optimizer_bytes if run.optimizer_name.startswith("paged") else 0
    num_bytes = machine.memory - machine.runtime_bytes - paged_bytes + reserved_before
    backend_of(run.device).limit_memory(run.device, num_bytes)


def _load_model(run: CheckedRun, world: World, track: Track) -> tuple[AdaptedModel, dict[str, Factors]]:
    """Return the model with its initial adapters, which are those of --init_from if given, and PiSSA's factors."""
    spec, weights, adapter, seed = run.spec, run.weights, run.job.config.adapter, run.job.config.optimizer.seed
    spec.log_adapters(adapter.title)
    init = AdapterInit(seed, is_gaussian=adapter.init == "gaussian")
    if earlier := run.checkpoint or run.warm_start:
        init.principal = earlier.principal
    elif adapter.init == "pissa":
        init.splitter = PissaSplitter(spec.freezer, adapter.pissa_iters, seed)
    loader = BaseWeightLoader(spec, weights, init, run.device)
    init.precompute_pissa_across_ranks(spec.adapters, spec.quantised, loader.lm, weights, run.device, world, track)
    built = build_model(spec, loader, world if run.planner.shards else None, track)
    if init.splitter and init.splitter.error_saved is not None:
        logger.info(
            "PiSSA saves %.1f%% of plain NF4's quantisation error (Frobenius norm, --pissa_iters %d).",
            100 * init.splitter.error_saved,
            adapter.pissa_iters,
        )
    world.require_same(weights.fingerprint, "the base's weights", "Give every node the same model")
    if earlier and earlier.sink:
        add_fixed_changes(built.model, built.adapters, earlier.sink.changes, are_stored=True)
    if start := run.warm_start:
        if start.manifest:
            check_same_base(start.manifest, spec.base, weights.fingerprint)
        built.adapters.load(start.factors, start.added_rows)
    return built, init.principal


def _manage_memory(run: CheckedRun, planner: Planner, model: GritModel, world: World) -> MemoryManager:
    """Plan again if the loaded model's fast paths, or the free memory, differ from what the forecast assumed."""
    plans, has_assumed_paths = run.plans, all(world.gather(planner.costs.holds_for(model.fast_paths)))
    if not has_assumed_paths:
        everyone = world.gather(model.fast_paths)
        common = {part: name for part, name in model.fast_paths.items() if all(p.get(part) == name for p in everyone)}
        planner = dataclasses.replace(planner, costs=ModelCosts(run.spec, planner.machine.backend, common))
    if not run.is_restart and not (has_assumed_paths and planner.forecast(plans).fits):
        plans = choose_plans(planner, run.checkpoint)
    log_forecast(planner, plans)
    memory = MemoryManager(planner, plans, model, world)
    trim_allocators()
    memory.try_largest_microbatches()
    return memory


def _probe_untrained(model: GritModel, run: CheckedRun) -> ProbeRecord:
    texts, prompted = run.job.probe_tokens, run.job.prompted_probe_tokens
    return record_untrained(model, texts, prompted, logits=run.weights.has_head, embeddings=run.spec.embeds)


def _write_run_folder(run: CheckedRun, manifest: Manifest, forgets_scores: bool) -> None:
    run.folder.mkdir(parents=True, exist_ok=True)
    if forgets_scores:
        # Set the old scores aside before the manifest records the new held-out rows, in case of a kill between.
        forget_scores(run.folder)
    manifest.write(run.folder)
    with writing_file(run.folder / CONFIG_FILE) as path:
        path.write_text(dump_config(run.job.config), encoding="utf-8")
    rewind(run.folder, run.checkpoint.state.step if run.checkpoint else None)
