"""From settings to a run that is ready for its next step. Nothing is written until every check has passed."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from adaptgrit.atomic import writing_file
from adaptgrit.config.files import CONFIG_FILE, dump_config
from adaptgrit.config.flags import with_values
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.loading import locate_data
from adaptgrit.dataset.report import describe_briefly
from adaptgrit.errors import InputError, RunError
from adaptgrit.model.adapters import Adapters
from adaptgrit.model.agreement import ROUNDING
from adaptgrit.model.architecture import peft_targets, select_targets
from adaptgrit.model.assembly import assemble_model
from adaptgrit.model.base import open_base
from adaptgrit.model.devices import DTYPES, pick_device, pick_dtype
from adaptgrit.model.factors import Factors
from adaptgrit.model.grit import GritModel
from adaptgrit.model.outputs import compare_outputs, compute_outputs, encode_probes
from adaptgrit.model.stored_weights import StoredWeights
from adaptgrit.planning.allocator import hold_to, trim_allocators
from adaptgrit.planning.costs import ModelCosts
from adaptgrit.progress import Track, untracked
from adaptgrit.runs.checkpoint import Checkpoint, TrainState, list_checkpoints, read_checkpoint, read_optimizer_state
from adaptgrit.runs.folder import check_run_folder, check_same_base, check_same_run
from adaptgrit.runs.manifest import Manifest
from adaptgrit.runs.metrics import trim_metrics
from adaptgrit.training.job import Job, prepare_job, with_trained_terminators
from adaptgrit.training.memory import MemoryKeeper, announce
from adaptgrit.training.optimizer import FlatAdamW, resolve_optimizer
from adaptgrit.training.preflight import check_disk, plan_job, settle_fit

logger = logging.getLogger(__name__)

_INITIAL_FP16_SCALE = 2.0**12


@dataclass
class Run:
    job: Job
    folder: Path
    manifest: Manifest
    model: GritModel
    adapters: Adapters
    principal: dict[str, Factors]
    optimizer: FlatAdamW
    memory: MemoryKeeper
    state: TrainState
    untrained_outputs: dict[str, torch.Tensor]

    @property
    def config(self) -> TrainConfig:
        return self.job.config

    def probe_outputs(self) -> dict[str, torch.Tensor]:
        texts = encode_probes(self.job.base.tokenizer)
        return compute_outputs(self.model, texts, self.manifest.has_head, self.config.objective.embeds)


def set_up_run(config: TrainConfig, track: Track = untracked) -> Run:
    folder = Path(config.run.output_dir).expanduser()
    check_run_folder(folder, config.run.resume)
    newest = list_checkpoints(folder)[-1:]
    stored = read_checkpoint(newest[0]) if newest else None
    run = _build_run(config, folder, stored, track)
    if stored:
        _restore(run, stored, newest[0])
    logger.info(
        "Training %s steps (%s per epoch) on %s in %s.",
        *(f"{count:,}" for count in (run.job.schedule.num_steps, run.job.schedule.steps_per_epoch)),
        run.model.device,
        run.config.base.dtype,
    )
    folder.mkdir(parents=True, exist_ok=True)
    run.manifest.write(folder)
    with writing_file(folder / CONFIG_FILE) as path:
        path.write_text(dump_config(run.config), encoding="utf-8")
    trim_metrics(folder, run.state.step if stored else -1)
    return run


def _build_run(config: TrainConfig, folder: Path, stored: Checkpoint | None, track: Track) -> Run:
    device = pick_device()
    config = with_values(config, dtype=pick_dtype(config.base.dtype, device))
    sources = locate_data(config)
    base = open_base(config.base.model, config.base.revision, config.base.trust_remote_code)
    skeleton = base.build_skeleton(DTYPES[config.base.dtype])
    targets = select_targets(skeleton, config.adapter.target_modules, config.adapter.lora_r)
    short_targets = peft_targets(skeleton, targets)
    job = prepare_job(config, sources, base, track)
    job.schedule.check_negatives()
    describe_briefly(job.data, job.config, uses_default_template=not base.tokenizer.chat_template)
    planner = plan_job(job)
    fit = settle_fit(planner, stored)
    check_disk(planner, folder)
    optim = resolve_optimizer(config.optimizer.optim, device)
    # Paged state lies outside torch's allocator.
    outside = planner.machine.runtime_bytes + planner.optimizer_bytes * optim.startswith("paged")
    hold_to(planner.machine.memory - outside, device)

    weights = StoredWeights(base, skeleton)
    job = with_trained_terminators(job, weights, track)
    config, fingerprints = job.config, [part.fingerprint for part in job.data.train.parts]
    if stored:
        check_same_run(stored.manifest, config, fingerprints, job.template)
        if stored.state.step > job.schedule.num_steps:
            raise InputError(f"{folder} is already at step {stored.state.step}.\nAsk for at least as many steps.")
    adapted = assemble_model(
        base, skeleton, weights, targets, config, device, stored.principal if stored else None, track
    )

    manifest = Manifest(
        settings=config,
        base_fingerprint=adapted.loaded.fingerprint,
        data_fingerprints=fingerprints,
        has_head=weights.has_head,
        targets=[target.name for target in targets],
        peft_targets=short_targets,
        transposed=targets[0].transposed,
        prompts=job.prompts,
        chat_template=job.template,
        eos_token=base.tokenizer.eos_token,
        stop_tokens=job.stop_tokens,
    )
    optimizer = FlatAdamW(adapted.adapters.parameters, config.optimizer, optim)
    if not planner.costs.holds_for(adapted.model.fast_paths):
        planner = dataclasses.replace(
            planner, costs=ModelCosts(base, config, planner.machine.is_gpu, adapted.model.fast_paths)
        )
        fit = settle_fit(planner, stored)
    announce(planner, fit)
    memory = MemoryKeeper(planner, fit, adapted.model)
    trim_allocators()
    memory.try_worst_passes()
    state = TrainState(0, memory.fit, _INITIAL_FP16_SCALE if config.base.dtype == "fp16" else 1.0)
    run = Run(
        job, folder, manifest, adapted.model, adapted.adapters, adapted.loaded.principal, optimizer, memory, state, {}
    )
    run.untrained_outputs = run.probe_outputs()
    return run


def _restore(run: Run, stored: Checkpoint, source: Path) -> None:
    check_same_base(stored.manifest, run.job.base.files.name, run.manifest.base_fingerprint)
    run.adapters.load(stored.factors)
    run.optimizer.load_state(read_optimizer_state(source))
    run.state = dataclasses.replace(stored.state, fit=run.memory.fit)
    deviation = max(compare_outputs(run.probe_outputs(), stored.probes.trained).values())
    if deviation > ROUNDING[run.model.dtype]:
        raise RunError(
            f"the model rebuilt from {source} is {deviation:.1e} from the saved one, which is beyond rounding.\n"
            "Resume on the kind of device, and with the library versions, that started the run."
        )
    logger.info("Resuming from %s.", source)
