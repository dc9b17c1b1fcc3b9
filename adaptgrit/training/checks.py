"""Checks and plans a run, up to the point where its weights load. Nothing is written to its folder here."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from adaptgrit.config.flags import flatten, with_values
from adaptgrit.config.settings import OptimizerName, TrainConfig
from adaptgrit.dataset.loading import locate_data
from adaptgrit.dataset.report import describe_briefly
from adaptgrit.model.adapters.lora import AdapterSpec, resolve_adapters
from adaptgrit.model.base.architecture import peft_targets, tower_prefixes
from adaptgrit.model.base.pretrained import BaseRecord
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.model.build import ModelSpec, check_adapters_can_train
from adaptgrit.model.defaults import explain_hybrid
from adaptgrit.objectives.retention import Retention
from adaptgrit.planning.forecast import Planner, Plans
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.runs.folder import MERGED_FOLDER, check_same_run
from adaptgrit.runs.history import newest_intact
from adaptgrit.runs.manifest import Manifest, library_versions
from adaptgrit.runs.merged_folders import check_replaceable
from adaptgrit.runs.peft_adapter import check_added_tokens_decode
from adaptgrit.system.devices import compute_capability, pick_device
from adaptgrit.system.distributed import World
from adaptgrit.training.base import open_base_of
from adaptgrit.training.differences import compare_with_parent, fingerprints_by_source
from adaptgrit.training.job import (
    Job,
    prepare_job,
    warn_of_untrained_tokens,
    with_learning_rate,
    with_trained_terminators,
    without_retention,
)
from adaptgrit.training.optimizer import resolve_optimizer
from adaptgrit.training.preflight import check_disk, choose_plans, plan_job
from adaptgrit.training.resuming import pick_run_dtype
from adaptgrit.training.same_examples import check_same_examples
from adaptgrit.training.sink import plan_sink
from adaptgrit.training.warm_start import WarmStart, read_warm_start
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.progress import Track

logger = logging.getLogger(__name__)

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
}


@dataclass(frozen=True)
class CheckedRun:
    """What `build_trainer` needs of a run that has passed every check that can be made without its weights."""

    job: Job
    folder: Path
    spec: ModelSpec
    weights: StoredWeights
    # It lacks the base's fingerprint, which is known only once the weights have been read.
    manifest: Manifest
    device: torch.device
    optimizer_name: OptimizerName
    planner: Planner
    plans: Plans
    # Whether `plans` were shrunk after memory ran out, and so must not be chosen again.
    is_restart: bool
    # Where the adapters come from, if not from their initialisation: --resume or --init_from.
    resumed_from: Path | None
    checkpoint: Checkpoint | None
    warm_start: WarmStart | None
    # Whether the user left --attn open, so that the run may still turn to causal attention.
    attn_is_auto: bool

    def with_job(self, job: Job) -> "CheckedRun":
        """Return the run once its attention sink is settled. Its plans stand, since no text has grown."""
        spec = _model_spec(job, self.spec.adapters)
        return dataclasses.replace(
            self, job=job, spec=spec, manifest=_describe_run(job, spec, self.weights, self.checkpoint)
        )


def check_run(config: TrainConfig, world: World, track: Track, restart_plans: Plans | None = None) -> CheckedRun:
    """Read the data, plan the memory, and raise `InputError` for whatever would stop the run.

    With `restart_plans`, the run has run out of memory, and starts again from its newest checkpoint with those plans.
    """
    folder, device = Path(config.run.output_dir).expanduser(), pick_device()
    source, stored = ((config.run.resume or restart_plans) and newest_intact(folder)) or (None, None)
    world.require_same(source and source.name, "their newest checkpoint", "Put --output_dir where all nodes see it")
    with world.one_per_node_first():
        job = _read_job(with_values(config, dtype=pick_run_dtype(config, folder, device)), folder, stored, world, track)
    job.schedule.check()
    explain_hybrid(job.config, job.base)
    warm_start = None if stored else read_warm_start(job.config.adapter, job.base)
    adapters = _choose_adapters(job, stored, warm_start)
    with world.one_per_node_first():
        job = plan_sink(job, stored, warm_start, track)
    spec = _model_spec(job, adapters)
    describe_briefly(job.data, job.config, uses_default_template=not job.base.tokenizer.chat_template)

    planner, optimizer_name = plan_job(job, spec, world), resolve_optimizer(config.optimizer.optim, device)
    plans = restart_plans or choose_plans(planner, stored)
    with world.one_per_node_first():
        if not world.local_rank:
            check_disk(planner, folder)
        weights = StoredWeights(job.base, job.base.skeleton)
        job = with_trained_terminators(job, weights, track)
        if Retention.name in job.objectives and not weights.has_head:
            job = without_retention(job, track)
    if job.objectives.keys() != plans.keys():
        # The weights have shown that the base cannot chat, so retention is gone.
        planner = plan_job(job, spec, world)
        plans = restart_plans or choose_plans(planner, stored)
    job = with_learning_rate(job, weights)
    job.log_choices()
    manifest = _describe_run(job, spec, weights, stored)
    warn_of_untrained_tokens(job, weights, spec)
    if obstacle := _peft_obstacle(spec):
        logger.info("The run gets no adapter folder, since PEFT cannot add new tokens %s.", obstacle)
    _check_ranks_agree(job, planner.shards, world)
    if stored:
        check_same_run(stored.manifest, manifest)
        check_same_examples(stored.manifest, job)
        if stored.state.step > job.schedule.num_steps:
            raise InputError(f"{folder} is already at step {stored.state.step}.\nAsk for at least as many steps.")
    else:
        compare_with_parent(job, manifest)
    if job.config.objective.generates and not weights.has_head:
        raise InputError(
            f"{job.base.files.name} is stored without a language-model head, so it cannot learn to answer.\n"
            "Pass --mode embedding, or start from a model that has one."
        )
    return CheckedRun(
        job=job,
        folder=folder,
        spec=spec,
        weights=weights,
        manifest=manifest,
        device=device,
        optimizer_name=optimizer_name,
        planner=planner,
        plans=plans,
        is_restart=bool(restart_plans),
        resumed_from=source,
        checkpoint=stored,
        warm_start=warm_start,
        attn_is_auto=config.objective.attn == "auto",
    )


def _read_job(config: TrainConfig, folder: Path, stored: Checkpoint | None, world: World, track: Track) -> Job:
    """Tokenise the data. That can take long, so the quick checks come first."""
    sources = locate_data(config, stored.manifest.data_fingerprints if stored else ())
    base = open_base_of(config, stored.manifest if stored else None)
    if config.run.merge_and_save and world.is_main:
        check_replaceable(folder / MERGED_FOLDER, base, overwrite=True)
    if not config.adapter.init_from:
        resolve_adapters(base, config.adapter)
        if not stored:
            check_added_tokens_decode(base)
    return prepare_job(config, sources, base, track, stored)


def _model_spec(job: Job, adapters: Mapping[str, AdapterSpec]) -> ModelSpec:
    return dataclasses.replace(ModelSpec.of_run(job.config, job.base, adapters, job.sink_token), embeds=job.embeds)


def _choose_adapters(job: Job, stored: Checkpoint | None, warm_start: WarmStart | None) -> Mapping[str, AdapterSpec]:
    """Return the run's adapters. Those that came through --init_from keep their own ranks and scales."""
    if stored and job.config.adapter.init_from:
        return stored.adapters
    if warm_start:
        check_adapters_can_train(warm_start.specs, job.config)
        return warm_start.specs
    return ModelSpec.of_run(job.config, job.base).adapters


def _peft_obstacle(spec: ModelSpec) -> str | None:
    """Return what keeps PEFT from expressing the run's new tokens, if it has any."""
    if not spec.base.added_tokens:
        return None
    if not all(adapter.is_in_block for adapter in spec.adapters.values()):
        return "beside an adapter on the embedding or the LM head"
    return "to an LM head with a bias" if spec.base.skeleton.get_output_embeddings().bias is not None else None


def _describe_run(job: Job, spec: ModelSpec, weights: StoredWeights, stored: Checkpoint | None) -> Manifest:
    targets, lm = list(spec.adapters), job.base.skeleton
    first_projection = weights.projections.get(f"{targets[0]}.weight")
    record = BaseRecord(type(lm).__name__, tuple(sorted(spec.quantised)), weights.key_mapping.renamings)
    return Manifest(
        settings=job.config,
        base_fingerprint="",
        data_fingerprints=[part.fingerprint for part in job.data.train.parts],
        example_fingerprints=[part.example_fingerprint for part in job.data.train.parts],
        has_head=weights.has_head,
        targets=targets,
        peft_targets=peft_targets(lm, [name for name in targets if spec.adapters[name].kind != "experts"]),
        transposed=bool(first_projection and first_projection.transposed),
        prompts=job.prompts,
        chat_template=job.template,
        named_templates=job.base.named_templates if job.template == job.base.chat_template else {},
        eos_token=job.base.tokenizer.eos_token,
        stop_tokens=job.stop_tokens,
        adapted_embedding=next((name for name in targets if spec.adapters[name].kind == "embedding"), None),
        held_out_fingerprints=sorted(part.fingerprint for part in job.data.held_out.parts),
        adapters=dict(spec.adapters),
        sink_token=job.sink_token,
        sink_failure=stored.manifest.sink_failure if stored else job.sink_failure,
        base_record=None if job.base.is_legacy else record,
        is_wrapper=bool(tower_prefixes(lm)),
        has_peft_adapter=not _peft_obstacle(spec),
        lineage=dataclasses.replace(
            job.heritage.lineage,
            train_data=fingerprints_by_source(job.data.train),
            eval_data=fingerprints_by_source(job.data.held_out) if job.sources.held_out else {},
            versions=library_versions(),
        ),
        splits_by_order=job.heritage.ancestry.splits_by_order,
        retention_fingerprints=job.retention_fingerprints,
        has_auto_rate=stored.manifest.has_auto_rate if stored else job.requested.optimizer.learning_rate is None,
    )


def _check_ranks_agree(job: Job, shards: bool, world: World) -> None:
    contents = {
        "the rows of --train_data": [part.fingerprint for part in job.data.train.parts],
        "the rows of --eval_data": [part.fingerprint for part in job.data.held_out.parts],
        "the rows of --retention_data": job.retention_fingerprints,
        "the chat template": job.template,
        "the rows that earlier runs trained on": job.data.known_rows.digest,
    }
    for what, content in contents.items():
        world.require_same(content, what, "Give every node the same files")
    flags = {name: value for name, value in flatten(job.config).items() if name not in _NAMED_BY_NODE}
    world.require_same(flags, "their flags", "Give every node the same command, and --dtype if their GPUs differ")
    if shards:
        # Other GPUs would probe other kernels, and so gather blocks a different number of times.
        world.require_same(compute_capability(pick_device()), "their kind of GPU", "Shard over GPUs of one kind")
