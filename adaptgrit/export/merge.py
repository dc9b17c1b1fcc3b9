"""`adaptgrit merge`: write aside, verify, then rename."""

import glob
import itertools
import logging
import os
from pathlib import Path

import torch

from adaptgrit.atomic import check_creatable, check_space, remove_leftovers, writing_folder
from adaptgrit.config.settings import MergeConfig
from adaptgrit.errors import InputError, RunError
from adaptgrit.export.card import serving_commands, write_card
from adaptgrit.export.pushing import check_repository, push_folder
from adaptgrit.export.shards import write_shards
from adaptgrit.export.sidecars import write_embedding_files, write_json, write_model_files
from adaptgrit.export.verification import measure_deviation
from adaptgrit.export.weights import WeightMerger
from adaptgrit.model.agreement import ROUNDING
from adaptgrit.model.devices import DTYPE_NAMES, DTYPES, pick_device
from adaptgrit.model.outputs import compare_outputs
from adaptgrit.model.stored_weights import StoredWeights
from adaptgrit.progress import Track, untracked
from adaptgrit.results import MergeResult
from adaptgrit.runs.checkpoint import Checkpoint, find_checkpoint, read_checkpoint
from adaptgrit.runs.folder import check_same_base
from adaptgrit.runs.manifest import FORMAT_VERSION
from adaptgrit.runs.rebuilding import open_trained_base

logger = logging.getLogger(__name__)

RECORD_FILE = "adaptgrit_merge.json"
_NOTABLE_ROUNDING = 0.25


def merge_run(config: MergeConfig, track: Track = untracked) -> MergeResult:
    source = find_checkpoint(config.run)
    checkpoint = read_checkpoint(source)
    manifest, settings = checkpoint.manifest, checkpoint.manifest.settings
    base = open_trained_base(manifest, config.base_model, config.trust_remote_code)
    if base.is_quantised and config.base == "original":
        raise InputError(
            f"{base.files.name} is stored in 4 bits, so there is no 16-bit original to merge into.\n"
            "Use --base trained, or load the run's adapter folder on the 16-bit model with PEFT."
        )
    output_dir = Path(config.output_dir).expanduser()
    _check_target(output_dir, config.overwrite, {"the base model": base.files.folder, "the run": source})
    if config.push_to_hub:
        check_repository(config.push_to_hub, config.public, config.overwrite)
    skeleton = base.build_skeleton(torch.float32)
    num_values = sum(p.numel() for name, p in skeleton.named_parameters() if name not in skeleton.all_tied_weights_keys)
    remove_leftovers(output_dir.resolve().parent, glob.escape(output_dir.resolve().name))
    check_space(
        output_dir,
        num_values * DTYPES.get(config.dtype, base.stored_dtype).itemsize,
        "the merged model",
        "choose another disk",
    )
    weights = StoredWeights(base, skeleton)
    merger = WeightMerger(weights, checkpoint, config.base, DTYPES.get(config.dtype), pick_device())
    logger.info("Merging %s into %s.", source, base.files.name)

    with writing_folder(output_dir.resolve(), replace=config.overwrite) as folder:
        keys = [key for key in weights.files.keys if key not in weights.statistic_keys]
        write_shards(
            folder, itertools.chain(map(merger.merge, track(keys, "Merging weights", len(keys))), merger.untied())
        )
        check_same_base(manifest, base.files.name, weights.fingerprint, "--base_model")
        write_model_files(folder, base, manifest, type(skeleton).__name__, merger.written_dtype, merger.unties)
        embeds = settings.objective.embeds and not config.chat_only and write_embedding_files(folder, base, manifest)

        logger.info("Reloading the folder to compare it with the trained model.")
        deviation = measure_deviation(folder, checkpoint, base.trust_remote_code)
        verified = _judge(deviation, checkpoint, config, merger.written_dtype)
        has_template = bool(manifest.chat_template or base.tokenizer.chat_template)
        serving = serving_commands(config.push_to_hub or output_dir.resolve().name, manifest, embeds, has_template)
        write_card(folder, checkpoint, config.base, serving, deviation)
        write_json(folder / RECORD_FILE, _record(checkpoint, config, deviation))
    _warn_of_rounding(merger)
    if config.push_to_hub:
        push_folder(output_dir, config.push_to_hub, config.public)
    return MergeResult(
        output_dir=output_dir,
        deviation=deviation,
        training_change=compare_outputs(checkpoint.probes.untrained, checkpoint.probes.trained),
        verified=verified,
        serving=serving_commands(str(output_dir), manifest, embeds, has_template),
    )


def _check_target(target: Path, overwrite: bool, needed: dict[str, Path]) -> None:
    resolved = target.resolve()
    for what, folder in needed.items():
        if folder.resolve().is_relative_to(resolved):
            raise InputError(f"{target} holds {what}, which a merge never replaces.\nChoose another --output_dir.")
    if target.exists() and not target.is_dir():
        raise InputError(f"{target} is a file.\nChoose another --output_dir.")
    if (target / RECORD_FILE).exists():
        if not overwrite:
            raise InputError(f"{target} holds an earlier merge.\nChoose another --output_dir, or pass --overwrite.")
    elif target.exists() and any(target.iterdir()):
        raise InputError(f"{target} is not empty, and holds no earlier merge.\nChoose a new or empty --output_dir.")
    if os.path.ismount(resolved) or Path.cwd().is_relative_to(resolved):
        raise InputError(f"{target} is in use as a mount point or the current folder.\nChoose a new folder inside it.")
    check_creatable(resolved, "--output_dir")


def _judge(deviation: dict[str, float], checkpoint: Checkpoint, config: MergeConfig, written: torch.dtype) -> bool:
    trained = checkpoint.manifest.settings.base
    if config.base == "original" and trained.bits == 4:
        # Training saw the quantised base, so this is by design another model.
        return False
    limit = max(ROUNDING[DTYPES[trained.dtype]], ROUNDING.get(written, 0))
    name, worst = max(deviation.items(), key=lambda entry: entry[1])
    if worst > limit:
        remedy = "Merge on the kind of device, and with the library versions, that trained the run."
        raise RunError(
            f"the merged model's {name} are {worst:.1e} from the trained model's, and rounding explains {limit:.0e}, "
            f"so nothing was written.\n{remedy}" + " If that is so, try --dtype fp32." * (written != torch.float32)
        )
    return True


def _record(checkpoint: Checkpoint, config: MergeConfig, deviation: dict[str, float]) -> dict[str, object]:
    """What is needed to use the folder as it was trained. Merged folders get published, so it names no local path."""
    manifest = checkpoint.manifest
    objective, batch = manifest.settings.objective, manifest.settings.batch
    return {
        "format_version": FORMAT_VERSION,
        "step": checkpoint.state.step,
        "base": config.base,
        "deviation": deviation,
        "mode": objective.mode,
        "attn": objective.attn,
        "pooling_method": objective.pooling_method,
        "prompts": manifest.prompts,
        "pool_instruction": objective.pool_instruction,
        "instruction_separator": objective.instruction_separator,
        "embedding_template": objective.embedding_template,
        "matryoshka_dims": objective.matryoshka_dims,
        "query_max_len": batch.query_max_len,
        "passage_max_len": batch.passage_max_len,
    }


def _warn_of_rounding(merger: WeightMerger) -> None:
    dtype = merger.written_dtype
    if merger.rounding.share > _NOTABLE_ROUNDING and dtype in (torch.bfloat16, torch.float16):
        logger.warning(
            "Rounding the weights to %s adds an error %.0f%% as large as what training changed in them. "
            "To keep more of the change, merge with --dtype %s.",
            DTYPE_NAMES[dtype],
            100 * merger.rounding.share,
            "fp16 or fp32" if dtype == torch.bfloat16 else "fp32",
        )
