"""Sets a run up in one pass: settings, base, data, memory plan, weights, model, optimizer, trainer."""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from adaptgrit.config.files import CONFIG_FILE, dump_config
from adaptgrit.config.flags import flatten, with_values
from adaptgrit.config.scoring import metrics_of
from adaptgrit.config.settings import EmbeddingSpec, OptimizerName, TrainConfig, check_magnitudes
from adaptgrit.dataset.loading import Data, locate_data
from adaptgrit.dataset.report import describe_briefly
from adaptgrit.model.adapters.lora import LoraWeights, resolve_adapters
from adaptgrit.model.adapters.pissa import AdapterInit, PissaSplitter
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.model.build import AdaptedModel, BaseWeightLoader, ModelSpec, build_model, check_adapters_can_train
from adaptgrit.model.defaults import explain_hybrid, pick_matmul
from adaptgrit.model.sink.fitting import add_fixed_changes
from adaptgrit.model.sink.search import SinkSearch
from adaptgrit.objectives.base import Objective
from adaptgrit.objectives.retention import CachedChats, Retention
from adaptgrit.objectives.sft import Sft
from adaptgrit.planning.costs import ModelFlops
from adaptgrit.planning.forecast import Planner, Plans, Workload, measured_workload
from adaptgrit.runs.checkpoint import Checkpoint, TrainState
from adaptgrit.runs.folder import MERGED_FOLDER, check_same_base
from adaptgrit.runs.history import rewind
from adaptgrit.runs.manifest import Manifest
from adaptgrit.runs.merged_folders import check_replaceable, record_use_as_base
from adaptgrit.runs.peft_adapter import check_added_tokens_decode
from adaptgrit.scoring.scorers import Scorer, load_scorer
from adaptgrit.system.devices import backend_of, compute_capability, pick_device
from adaptgrit.system.distributed import World
from adaptgrit.system.host_memory import trim_allocators
from adaptgrit.training.calibration import calibrate_run
from adaptgrit.training.chat_check import build_chat_check, predict_with_base
from adaptgrit.training.defaults import log_choices, schedule_objectives
from adaptgrit.training.description import describe_run, peft_obstacle, record_starting_outputs
from adaptgrit.training.differences import compare_with_original, compare_with_parent
from adaptgrit.training.memory import (
    MemoryManager,
    check_disk,
    choose_plans,
    limit_memory,
    log_forecast,
    planner_for,
    planner_for_loaded_model,
)
from adaptgrit.training.optimizer import FlatAdamW, default_learning_rate, resolve_optimizer
from adaptgrit.training.parent import ParentRun, open_run_base
from adaptgrit.training.prepare import (
    PreparedRun,
    prepare_run,
    retokenize,
    stop_tokens_of,
    warn_of_untrained_tokens,
    with_trained_stop_tokens,
)
from adaptgrit.training.resume import (
    HeldOutReview,
    check_same_examples,
    check_same_run,
    find_checkpoint_to_resume,
    forget_scores,
    pick_run_dtype,
    restore,
    review_held_out,
)
from adaptgrit.training.samples import ReportSampler
from adaptgrit.training.step import GradientBalancer, LossScaler, TrainModule
from adaptgrit.training.task_score import TaskEvaluator
from adaptgrit.training.trackers import MetricsLog
from adaptgrit.training.trainer import Saver, Trainer
from adaptgrit.training.validation import Validator
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.files import writing_file

logger = logging.getLogger(__name__)

# Writes report.html from the run folder, the manifest, the data, the number of steps and the forecast peak in bytes.
WriteReport = Callable[[Path, Manifest, Data, int, int], None]

# Paths may differ between nodes. What they hold is compared instead.
_NAMED_BY_NODE = {
    "model",
    "train_data",
    "eval_data",
    "retention_data",
    "chat_template",
    "init_from",
    "output_dir",
    "repeat_of",
    "match",
}


@dataclasses.dataclass(frozen=True)
class LoadedRun:
    """A run whose model is loaded, with the adapters that it started from. Nothing has been written yet."""

    run: PreparedRun
    spec: ModelSpec
    weights: StoredWeights
    module: TrainModule
    flops: ModelFlops
    scorer: Scorer | None
    pissa_init: dict[str, LoraWeights]
    # The untouched base's predictions on the chats of the check, if the run starts from another model.
    base_predictions: CachedChats | None
    sink_failure: str | None
    # The checkpoint that the run goes on from, if any, and its folder.
    resumed: Checkpoint | None
    resumed_from: Path | None

    @property
    def stop_tokens(self) -> list[str]:
        return stop_tokens_of(self.run.data, self.run.parent)


def set_up_trainer(config: TrainConfig, world: World | None = None) -> Trainer:
    """Return a trainer that is ready for its next step, and that writes no report."""
    return build_trainer(load_run(config, world))


def load_run(
    config: TrainConfig,
    world: World | None = None,
    restart_plans: Plans | None = None,
    check_data: Callable[[PreparedRun, Scorer | None], None] | None = None,
) -> LoadedRun:
    """Check the settings and the data, plan the memory, and load the model with its optimizer.

    `config` stays as the user gave it, but for its dtype and matmuls. `run.config` gains each default as it is settled.

    Args:
        config: The run's settings.
        world: The processes of the run. By default it runs in this one alone.
        restart_plans: Smaller memory plans, for a run that ran out of memory and restarts from its newest checkpoint.
        check_data: Is called once the data is tokenised, so that it can refuse the run before the model loads.
    """
    # 1. Settings.
    world, folder, device = world or World(), Path(config.run.output_dir).expanduser(), pick_device()
    resumed_from, resumed = find_checkpoint_to_resume(folder, config.run.resume or bool(restart_plans), world)
    dtype = pick_run_dtype(config, folder, device)
    scorer = load_scorer(config.run.match) if config.run.match else None

    # 2. The base's config and tokenizer, and 3. the data. One process on each node fills the caches for the others.
    with world.one_per_node_first():
        sources = locate_data(config, resumed.manifest.data_fingerprints if resumed else ())
        base = open_run_base(config, resumed)
        config = with_values(config, dtype=dtype, matmul=pick_matmul(config, base, backend_of(device).is_gpu))
        _check_before_tokenising(config, base, folder, is_resumed=bool(resumed), is_main=world.is_main)
        run = prepare_run(config, sources, base, resumed)
    run.schedule.check()
    explain_hybrid(run.config, base)
    spec = model_spec(run.config, base, run.parent, run.data.encoder.sink_token)
    describe_briefly(run.data, run.config, uses_default_template=not base.tokenizer.chat_template)
    _check_scoring(run, scorer)
    if check_data:
        check_data(run, scorer)

    # 4. The memory plan.
    check_magnitudes(run.config)
    planner = planner_for(run.config, spec, _workload(run), world)
    if scorer and planner.shards:
        raise InputError(
            "--match generates replies, which a sharded base cannot do.\n"
            "Pass --parallel replicate if the base fits one device, or score the checkpoints with `adaptgrit eval`."
        )
    optimizer_name = resolve_optimizer(config.optimizer.optim, device)
    plans = restart_plans or choose_plans(planner, resumed)

    # 5. The base's weights, which are downloaded only for a run that fits.
    with world.one_per_node_first():
        if not world.local_rank:
            check_disk(planner, folder)
        weights = StoredWeights(base, base.skeleton)
        run = _settle_defaults_from_weights(run, weights)
    if run.objectives.keys() != planner.workload.objectives.keys():
        # The weights have shown that the base cannot chat, so retention is gone.
        planner = dataclasses.replace(planner, config=run.config, workload=_workload(run))
        plans = {name: plans[name] for name in planner.workload.loads}
    _check_before_loading(run, spec, weights, resumed, planner.shards, world)

    # 6. The model, with the adapters that it starts from.
    is_paged, reserved_before = optimizer_name.startswith("paged"), backend_of(device).reserved_bytes(device)
    limit_memory(planner, is_paged, reserved_before)
    # The check of chat compares with the unquantised base, which runs first, a block at a time.
    base_predictions = None if resumed else predict_with_base(planner, plans, weights, run.data.encoder)
    with backend_of(device).loading(has_room=2 * planner.forecast(plans).peak_bytes <= planner.machine.memory):
        built, pissa_init = load_model(run.config, spec, weights, run.parent, world, planner.shards)
    sink_failure = resumed.manifest.sink_failure if resumed else None
    if run.config.objective.attention_sink != "off" and not built.adapters.fixed_changes:
        run, sink_failure = _keep_sink(run, built, weights.has_head, config.objective.attn == "auto", world)

    # 7. The optimizer and the step. The plans stand, unless the loaded model or the free memory is not as forecast.
    assumed_costs, planner = planner.costs, planner_for_loaded_model(planner, built.model, reserved_before, world)
    limit_memory(planner, is_paged, reserved_before)
    if not restart_plans and not (planner.costs is assumed_costs and planner.forecast(plans).fits):
        plans = choose_plans(planner, resumed)
    module = _build_train_module(run.config, built, run.objectives, optimizer_name, planner, plans, world)

    retention = run.objectives.get(Retention.name)
    if isinstance(retention, Retention):
        retention.cache_targets(module.predict, run.schedule.num_steps)
    flops = ModelFlops.of(assumed_costs)
    return LoadedRun(
        run, spec, weights, module, flops, scorer, pissa_init, base_predictions, sink_failure, resumed, resumed_from
    )


def build_trainer(loaded: LoadedRun, write_report: WriteReport | None = None, is_kept: bool = True) -> Trainer:
    """Restore any checkpoint, and write the run folder once every check has passed. Each save writes a report.

    Unless the run `is_kept`, a merge that it has as its base is not protected from being replaced.
    """
    run, spec, weights, module, resumed = loaded.run, loaded.spec, loaded.weights, loaded.module, loaded.resumed
    base, adapters, world = run.base, module.adapters, module.world
    folder = Path(run.config.run.output_dir).expanduser()

    # What the trainer compares with later is recorded first, while the model is still the starting one.
    not_inherited = ["learning_rate"] if run.requested.optimizer.learning_rate is None else []
    manifest = dataclasses.replace(
        describe_run(run.config, spec, weights, run.data, run.parent),
        not_inherited=resumed.manifest.not_inherited if resumed else not_inherited,
        base_fingerprint=weights.fingerprint,
        sink_layers=sorted(adapters.fixed_changes),
        sink_failure=loaded.sink_failure,
    )
    if not resumed:
        compare_with_original(manifest)
    reference_outputs = (
        resumed.reference_outputs if resumed else record_starting_outputs(module.model, manifest, base, run.data)
    )
    cached_chats = {}
    retention = run.objectives.get(Retention.name)
    if isinstance(retention, Retention):
        cached_chats[Retention.name] = retention.chats
    sampler, log = ReportSampler(base, run.data, manifest.stop_tokens), MetricsLog(folder, run.config, world.is_main)
    chat_check = None
    if weights.has_head:
        chat_check = build_chat_check(run.config, module, sampler, loaded.base_predictions, resumed)
    if chat_check:
        cached_chats |= chat_check.references
    task = TaskEvaluator.of(loaded.scorer, run.data.held_out, run.data, base, run.config.run) if loaded.scorer else None
    calibrate = partial(calibrate_run, run.data, EmbeddingSpec.of(run.config).search_settings(manifest.prompts))
    validator = Validator(module, run.data.held_out, task, run.config.run, chat_check, sampler, folder, log, calibrate)

    if task:
        fingerprints = [*(manifest.held_out_fingerprints or ()), task.fingerprint]
        manifest = dataclasses.replace(manifest, held_out_fingerprints=fingerprints)
    review = HeldOutReview(manifest.held_out_fingerprints)
    if resumed and loaded.resumed_from:
        review = review_held_out(validator, manifest, reference_outputs.texts)
        restore(module, resumed, loaded.resumed_from)
    manifest = dataclasses.replace(manifest, held_out_fingerprints=review.fingerprints)
    logger.info(
        "Training %s steps (%s per epoch) on %s in %s, at a peak rate of %g.",
        f"{run.schedule.num_steps:,}",
        f"{run.schedule.steps_per_epoch:,}",
        module.model.device.type,
        run.config.base.dtype,
        run.config.optimizer.learning_rate,
    )
    world.sync_or_abort()
    if world.is_main:
        _write_run_folder(folder, manifest, resumed, forgets_scores=review.has_changed)
        if is_kept:
            record_use_as_base(base.files.folder, folder)
    validator.load_scores(review.untrained)

    live = Checkpoint(
        manifest=manifest,
        state=resumed.state if resumed else TrainState(0, module.memory.plans, module.scaler.scale, world.size),
        factors=adapters.factors,
        pissa_init=loaded.pissa_init,
        reference_outputs=reference_outputs,
        added_rows=adapters.added_rows,
        sink_changes=adapters.fixed_changes,
        known_rows=run.data.known_rows,
        cached_chats=cached_chats,
    )
    report = write_report and partial(write_report, folder, manifest, run.data, run.schedule.num_steps)
    saver = Saver(folder, run.config.run, module, live, base.tokenizer, report)
    return Trainer(run.config, module, run.schedule, validator, saver, log, loaded.flops, live.state.step)


def _check_before_tokenising(
    config: TrainConfig, base: BaseModel, folder: Path, is_resumed: bool, is_main: bool
) -> None:
    """Tokenising can take long, so the quick checks come first."""
    if config.run.merge_and_save and is_main:
        check_replaceable(folder / MERGED_FOLDER, base, overwrite=True)
    if not config.adapter.init_from:
        # This is called for its errors alone.
        resolve_adapters(base, config.adapter)
        if not is_resumed:
            check_added_tokens_decode(base)


def _check_scoring(run: PreparedRun, scorer: Scorer | None) -> None:
    """Refuse a --match or a --metric_for_best_model that the held-out rows cannot serve."""
    held_out, options = run.data.held_out, run.config.run
    scored = [each for each in run.objectives.values() if each.held_out_size(held_out)]
    metrics = [*metrics_of(options.match), *(metric for each in scored for metric in each.metric_titles)]
    if scorer:
        if not any(each.name == Sft.name for each in scored):
            raise InputError("--match needs conversations, both to train on and held out.\nAdd some, or leave it out.")
        TaskEvaluator.of(scorer, held_out, run.data, run.base, options)
    if options.criterion.metric not in (None, *metrics):
        raise InputError(
            f"--metric_for_best_model {options.metric_for_best_model} is not a metric of this run.\n"
            f"Give one of {', '.join(metrics)}, or leave it out. --match adds the task's own."
        )


def model_spec(config: TrainConfig, base: BaseModel, parent: ParentRun, sink_token: str | None) -> ModelSpec:
    """Describe the model to train. Adapters that came through --init_from keep their own ranks and scales."""
    if parent.adapters and parent.factors:
        check_adapters_can_train(parent.adapters, config)
    spec = ModelSpec.of_run(config, base, parent.adapters, sink_token)
    return dataclasses.replace(spec, embeds=spec.embeds or parent.lineage.inherits_embedding)


def _workload(run: PreparedRun) -> Workload:
    return measured_workload(run.objectives, run.schedule, run.data.train, run.data.held_out)


def _settle_defaults_from_weights(run: PreparedRun, weights: StoredWeights) -> PreparedRun:
    """Settle what depends on the base's weights: the stop tokens, retention without an LM head, and the rate."""
    run = with_trained_stop_tokens(run, weights)
    config, name = run.config, run.base.files.name
    if not weights.has_head and config.objective.generates:
        raise InputError(
            f"{name} is stored without a language-model head, so it cannot learn to answer.\n"
            "Pass --mode embedding, or start from a model that has one."
        )
    if not weights.has_head and Retention.name in run.objectives:
        if run.requested.retention.retention_weight or run.requested.retention.retention_data:
            raise InputError(
                f"{name} is stored without a language-model head, so it has no chat to retain.\n"
                "Leave --retention_weight and --retention_data out."
            )
        requested = with_values(run.requested, retention_weight=0.0)
        config = with_values(config, **vars(requested.retention))
        objectives, schedule = schedule_objectives(config, run.data.train)
        run = dataclasses.replace(run, requested=requested, objectives=objectives, schedule=schedule)
    if config.optimizer.learning_rate is None:
        width, rms = run.base.config.get_text_config().hidden_size, weights.typical_rms(run.base.skeleton)
        config = with_values(config, learning_rate=default_learning_rate(config, width, rms, run.schedule.num_steps))
    return dataclasses.replace(run, config=config)


def _check_before_loading(
    run: PreparedRun, spec: ModelSpec, weights: StoredWeights, resumed: Checkpoint | None, shards: bool, world: World
) -> None:
    """Say what was chosen, and compare the run with the other ranks' and with what it resumes or continues."""
    log_choices(run.requested, run.config, run.base, run.objectives, run.schedule)
    manifest = describe_run(run.config, spec, weights, run.data, run.parent)
    if not any(adapter.kind == "head" for adapter in spec.adapters.values()):
        warn_of_untrained_tokens(run.base, weights, run.data.train, manifest.stop_tokens)
    if not manifest.has_peft_adapter:
        logger.info("The run gets no adapter folder, since PEFT cannot add new tokens %s.", peft_obstacle(spec))
    _check_ranks_agree(manifest, run.data, shards, world)
    if not resumed:
        compare_with_parent(run.parent, manifest, run.data)
        return
    check_same_run(resumed.manifest, manifest)
    check_same_examples(resumed.manifest, run.config, run.data.train)
    if resumed.state.step > run.schedule.num_steps:
        folder = Path(run.config.run.output_dir).expanduser()
        raise InputError(f"{folder} is already at step {resumed.state.step}.\nAsk for at least as many steps.")


def _check_ranks_agree(manifest: Manifest, data: Data, shards: bool, world: World) -> None:
    contents = {
        "the rows of --train_data": data.train.fingerprints,
        "the rows of --eval_data": data.held_out.fingerprints,
        "the rows of --retention_data": manifest.retention_fingerprints,
        "the chat template": manifest.chat_template,
        "the rows that earlier runs trained on": data.known_rows.digest,
    }
    for what, content in contents.items():
        world.require_same(content, what, "Give every node the same files")
    flags = {name: value for name, value in flatten(manifest.settings).items() if name not in _NAMED_BY_NODE}
    world.require_same(flags, "their flags", "Give every node the same command, and --dtype if their GPUs differ")
    if shards:
        # Other GPUs would test other kernels, and so gather blocks a different number of times.
        world.require_same(compute_capability(pick_device()), "their kind of GPU", "Shard over GPUs of one kind")


def load_model(
    config: TrainConfig,
    spec: ModelSpec,
    weights: StoredWeights,
    parent: ParentRun,
    world: World,
    shards: bool = False,
    loader_class: type[BaseWeightLoader] = BaseWeightLoader,
) -> tuple[AdaptedModel, dict[str, LoraWeights]]:
    """Return the model with its initial adapters, which are the parent's if it has any, and PiSSA's initial factors."""
    adapter, seed, device = config.adapter, config.optimizer.seed, pick_device()
    spec.log_adapters(adapter.title)
    init = AdapterInit(seed, is_gaussian=adapter.init == "gaussian", pissa_init=parent.pissa_init)
    if adapter.init == "pissa" and not parent.pissa_init:
        init = AdapterInit(seed, splitter=PissaSplitter(spec.frozen_format, adapter.pissa_iters, seed))
    loader = loader_class(spec, weights, init, device)
    if world.size > 1:
        init.divide_svds_among_ranks(spec.adapters, spec.quantised, loader.lm, weights, device, world)
    built = build_model(spec, loader, world if shards else None)
    if init.splitter and init.splitter.error_saved is not None:
        logger.debug(
            "PiSSA saves %.1f%% of plain NF4's quantisation error (Frobenius norm, --pissa_iters %d).",
            100 * init.splitter.error_saved,
            adapter.pissa_iters,
        )
    world.require_same(weights.fingerprint, "the base's weights", "Give every node the same model")
    check_same_base(parent.base_fingerprint, spec.base, weights.fingerprint)
    if parent.sink:
        add_fixed_changes(built.model, built.adapters, parent.sink.changes, are_stored=True)
    if parent.factors:
        built.adapters.load(parent.factors, parent.added_rows)
    return built, init.pissa_init


def _keep_sink(
    run: PreparedRun, built: AdaptedModel, has_head: bool, attn_is_auto: bool, world: World
) -> tuple[PreparedRun, str | None]:
    """Return the run with --attention_sink settled on the loaded model, and why the sink was not kept if it failed."""
    choice = SinkSearch(built, run.base, run.data, run.config, has_head, world).run(attn_is_auto)
    if choice.token != run.data.encoder.sink_token:
        with world.one_per_node_first():
            run = retokenize(run, run.data.encoder.template, choice.token)
    attn = "cccc" if built.model.embeds_causally else "bbcc"
    config = with_values(run.config, attention_sink="keep" if choice.is_kept else "off", attn=attn)
    return dataclasses.replace(run, config=config), choice.failure


def _build_train_module(
    config: TrainConfig,
    built: AdaptedModel,
    objectives: dict[str, Objective],
    optimizer_name: OptimizerName,
    planner: Planner,
    plans: Plans,
    world: World,
) -> TrainModule:
    """Return all that one step needs. On a GPU, a dry run of the largest micro-batches checks that the plans fit."""
    adapters = built.adapters
    optimizer = FlatAdamW(adapters.parameters, config.optimizer, optimizer_name, adapters.loraplus_parameters)
    balancer = GradientBalancer(optimizer.gradients, [name for name, each in objectives.items() if each.is_balanced])
    log_forecast(planner, plans)
    memory = MemoryManager(planner, plans, built.model, world)
    trim_allocators()
    memory.try_largest_microbatches()
    return TrainModule(
        model=built.model,
        adapters=adapters,
        objectives=objectives,
        optimizer=optimizer,
        balancer=balancer,
        scaler=LossScaler(built.model.dtype),
        memory=memory,
        world=world,
        noise_seed=config.optimizer.seed if config.draws_noise else None,
        allows_tf32=config.base.tf32,
    )


def _write_run_folder(folder: Path, manifest: Manifest, resumed: Checkpoint | None, forgets_scores: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if forgets_scores:
        # Set the old scores aside before the manifest records the new held-out rows, in case of a kill between.
        forget_scores(folder)
    manifest.write(folder)
    with writing_file(folder / CONFIG_FILE) as path:
        path.write_text(dump_config(manifest.settings), encoding="utf-8")
    rewind(folder, resumed.state.step if resumed else None)
