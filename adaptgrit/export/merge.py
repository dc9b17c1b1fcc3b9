"""`adaptgrit merge`. The folder is written under a temporary name, and gets its own only once it is verified.

A repository on the Hub is checked before the merge, and is written to only after that.
"""

import logging
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id

from adaptgrit.config.run_format import CALIBRATION_FILE, RECORD_FILE
from adaptgrit.config.settings import MergeConfig
from adaptgrit.export.card import Usage, write_card
from adaptgrit.export.gguf import GgufWriter, suits_ollama, vector_obstacle
from adaptgrit.export.llama_cpp import LlamaCpp, find_llama_cpp
from adaptgrit.export.side_files import mark_for_embedding_servers, write_embedding_files, write_json, write_model_files
from adaptgrit.export.verification import Verification, verify_folder
from adaptgrit.export.weights import WeightMerger, write_shards
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.model.build import ModelSpec
from adaptgrit.runs.checkpoint import Checkpoint, adapters_digest, read_checkpoint
from adaptgrit.runs.folder import check_same_base
from adaptgrit.runs.history import find_checkpoint
from adaptgrit.runs.manifest import Manifest
from adaptgrit.runs.merged_folders import check_place, check_replaceable, is_merge_of, record_origin, standard_files
from adaptgrit.runs.rebuilding import open_trained_base
from adaptgrit.system.devices import DTYPES, pick_device
from adaptgrit.system.host_memory import returning_freed_memory
from adaptgrit.utils.errors import InputError, RunError, summarise
from adaptgrit.utils.files import check_space
from adaptgrit.utils.ownership import claiming, writing_recorded_folder
from adaptgrit.utils.results import CALIBRATE_COMMAND, MergeResult

logger = logging.getLogger(__name__)

# Of what a merged folder records of its run.
_RECORD_VERSION = 1

# Files to delete from an earlier upload, which would otherwise be loaded instead of the new files or alongside them.
_STALE_PATTERNS = [
    "model*.safetensors",
    "model.safetensors.index.json",
    "modules.json",
    "chat_template.jinja",
    "adapter_*",
    CALIBRATION_FILE,
]


def merge_run(config: MergeConfig) -> MergeResult:
    """Merge a run's adapters into its base, verify the folder, and make its GGUF and upload it if asked to."""
    source = find_checkpoint(config.run)
    checkpoint = read_checkpoint(source)
    base = open_trained_base(checkpoint.manifest, config.base_model, config.trust_remote_code)
    if base.is_quantised and config.base == "original":
        raise InputError(
            f"{base.files.name} is stored in 4 bits, so there is no 16-bit original to merge into.\n"
            "Use --base trained, or load the run's adapter folder on the 16-bit model with PEFT."
        )
    if config.embed_only and not checkpoint.manifest.embeds:
        raise InputError(f"{config.run} was not trained to embed.\nLeave --embed_only out.")
    tools = _find_gguf_tools(config, checkpoint.manifest, base) if config.gguf else None
    output_dir = Path(config.output_dir).expanduser()
    check_place(output_dir, {"the base model": base.files.folder, "the run": source})
    with claiming(output_dir.resolve(), "--output_dir"):
        check_replaceable(output_dir, base, config.overwrite)
        if config.push_to_hub:
            _check_repository(config.push_to_hub, config.public, config.overwrite)
        logger.info("Merging %s into %s.", source, base.files.name)
        with returning_freed_memory():
            result = _write_merge(config, checkpoint, source, base, output_dir, tools)
        if config.push_to_hub:
            _push_folder(output_dir, config.push_to_hub, config.public)
    return result


def _write_merge(
    config: MergeConfig, checkpoint: Checkpoint, source: Path, base: BaseModel, output_dir: Path, tools: LlamaCpp | None
) -> MergeResult:
    manifest, target, digest = checkpoint.manifest, output_dir.resolve(), adapters_digest(source)
    spec = ModelSpec.of_run(manifest.settings, base, checkpoint.adapters, manifest.sink_token)
    skeleton = base.skeleton
    sizes = {name: p.numel() for name, p in skeleton.named_parameters() if name not in skeleton.all_tied_weights_keys}
    itemsize = DTYPES.get(config.dtype, base.stored_dtype).itemsize
    check_space(output_dir, sum(sizes.values()) * itemsize, "the merged model", "choose another disk")
    weights = StoredWeights(base, skeleton)
    # transformers offloads a second copy of the weights that it fuses as it loads, such as experts.
    fused = sum(sizes.get(conversion.name, 0) for conversion in weights.key_mapping.conversions)
    check_space(output_dir, (sum(sizes.values()) + fused) * itemsize, "verifying the merge", "choose another disk")
    if tools:
        num_values = (3 + suits_ollama(manifest)) * sum(sizes.values()) + fused
        check_space(output_dir, num_values * itemsize, "the merge and its GGUF", "choose another disk")
    merger = WeightMerger(spec, weights, checkpoint, config.base, DTYPES.get(config.dtype), pick_device())

    with writing_recorded_folder(target, standard_files(base), "--output_dir") as folder:
        write_shards(folder, merger.merged_tensors())
        check_same_base(manifest.base_fingerprint, base, weights.fingerprint, "--base_model")
        write_model_files(folder, base, manifest, merger.written_dtype, merger.unties)
        wants_embedding = manifest.embeds and not config.chat_only
        embeds = wants_embedding and write_embedding_files(folder, base, manifest)
        usage = Usage(manifest, base, embeds, config.embed_only)
        if embeds:
            mark_for_embedding_servers(folder, base, usage.has_tei_flag)

        logger.info("Reloading the folder to compare it with the trained model.")
        found = verify_folder(folder, target, checkpoint, merger, embeds, base.trust_remote_code)
        gguf_failure = None
        if tools and config.gguf:
            serves_vectors = wants_embedding and not vector_obstacle(manifest)
            writer = GgufWriter(tools, folder, target, manifest, usage.chats, serves_vectors, base.trust_remote_code)
            try:
                usage.gguf = writer.write(config.gguf.upper(), merger.written_dtype)
            except RunError as error:
                gguf_failure = error
        commands = usage.markdown(config.push_to_hub or target.name, is_on_hub=bool(config.push_to_hub))
        write_card(folder, checkpoint, config.base, commands, found, usage.gguf)
        calibrations = [target / CALIBRATION_FILE] if is_merge_of(target, digest, config.base) else []
        if found.verdict != "another model":
            calibrations.append(source / CALIBRATION_FILE)
        _copy_newest_calibration(calibrations, folder, run_has_one=bool(checkpoint.calibration))
        write_json(folder / RECORD_FILE, _record(checkpoint, digest, config, found))
    record_origin(target, source, checkpoint)
    if gguf_failure:
        raise RunError(
            f"there is no GGUF, because {gguf_failure}.\n"
            f"The merge itself is whole, in {output_dir}. Update llama.cpp and its converter, and pass --overwrite."
        )
    return MergeResult(
        output_dir=output_dir,
        deviation=found.deviation,
        training_change=found.change,
        int8_gap=checkpoint.reference_outputs.int8_gap,
        verified=found.verdict == "verified",
        verdict=found.verdict,
        serving=usage.markdown(str(output_dir)),
        gguf=usage.gguf and replace(usage.gguf, path=output_dir / usage.gguf.path),
    )


def _copy_newest_calibration(paths: list[Path], folder: Path, run_has_one: bool) -> None:
    """Take the run's calibration, or a later one that `eval --calibrate` gave an earlier merge of the same weights."""
    newest = max(filter(Path.is_file, paths), key=lambda path: path.stat().st_mtime_ns, default=None)
    if newest:
        shutil.copyfile(newest, folder / CALIBRATION_FILE)
    elif run_has_one:
        logger.warning("This model needs a calibration of its own in order to abstain: `%s`.", CALIBRATE_COMMAND)


def _find_gguf_tools(config: MergeConfig, manifest: Manifest, base: BaseModel) -> LlamaCpp:
    """Raise `InputError` if a tool is missing, or if llama.cpp could serve nothing of this model."""
    serves_chat = not config.embed_only and (manifest.generates or config.chat_only)
    if not serves_chat and (obstacle := vector_obstacle(manifest)):
        raise InputError(f"llama.cpp cannot reproduce this model's vectors: {obstacle}.\nLeave --gguf out.")
    tools = find_llama_cpp(config.llama_cpp)
    tools.check_converts(type(base.skeleton).__name__)
    return tools


def _record(checkpoint: Checkpoint, digest: str, config: MergeConfig, found: Verification) -> dict[str, object]:
    """Return what is needed to use the folder as it was trained. It may be published, so it names no local path."""
    manifest = checkpoint.manifest
    objective, batch = manifest.settings.objective, manifest.settings.batch
    return {
        "format_version": _RECORD_VERSION,
        "step": checkpoint.state.step,
        "base": config.base,
        "deviation": found.deviation,
        "training_change": found.change,
        "int8_gap": checkpoint.reference_outputs.int8_gap,
        "verdict": found.verdict,
        "mode": manifest.skills,
        "checkpoint_digest": digest,
        "attn": objective.attn,
        "pooling_method": objective.pooling_method,
        "prompts": manifest.prompts,
        "answer_prompt": manifest.answer_prompt.to_json(),
        "sink_token": manifest.sink_token,
        "pool_instruction": objective.pool_instruction,
        "instruction_separator": objective.instruction_separator,
        "embedding_template": objective.embedding_template,
        "split_special_tokens": objective.split_special_tokens,
        "matryoshka_dims": objective.matryoshka_dims,
        "query_max_len": batch.query_max_len,
        "passage_max_len": batch.passage_max_len,
    }


def _check_repository(name: str, public: bool, overwrite: bool) -> None:
    """Raise `InputError` unless the name is valid, the user is logged in, and `public` and `overwrite` allow it."""
    if name.count("/") != 1:
        raise InputError(f"--push_to_hub {name} names no repository.\nGive it as OWNER/NAME.")
    api = HfApi()
    try:
        validate_repo_id(name)
        api.whoami()
        info = api.model_info(name) if api.repo_exists(name) else None
    except hub_errors.HFValidationError as error:
        raise InputError(f"--push_to_hub {name} is not valid: {summarise(error)}.\nChoose another name.") from None
    except Exception as error:
        raise InputError(
            f"the Hub cannot be used ({summarise(error)}).\nCheck the network, and run `hf auth login`."
        ) from error
    if info and not info.private and not public:
        raise InputError(f"{name} is a public repository.\nPass --public to publish the model, or choose another name.")
    if info and not overwrite and any(file.rfilename.endswith("config.json") for file in info.siblings or []):
        raise InputError(f"{name} already holds a model.\nPass --overwrite, or choose another name.")


def _push_folder(folder: Path, name: str, public: bool) -> None:
    """Upload `folder` to the Hub repository `name`, creating the repository if needed."""
    api = HfApi()
    try:
        url = api.create_repo(name, private=not public, exist_ok=True)
        api.upload_folder(
            repo_id=name, folder_path=folder, delete_patterns=_STALE_PATTERNS, commit_message="Add merged model"
        )
    except Exception as error:
        command = ["hf", "upload", name, str(folder), "."]
        if not public:
            command.append("--private")
        retry = shlex.join(command)
        raise RunError(f"{folder} is whole, but its upload failed ({summarise(error)}).\nTry `{retry}`.") from error
    logger.info("Uploaded to %s.", url)
