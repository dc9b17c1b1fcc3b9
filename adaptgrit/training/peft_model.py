"""Hands a model to other trainers as a `PeftModel`, and takes it back as a run.

The model is built as `train` builds it, so PiSSA's residual is quantised as it loads. None of the fast paths is on.
"""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from peft import LoraConfig, PeftModel, PeftModelForCausalLM
from transformers import GenerationConfig

from adaptgrit.config.flags import with_values
from adaptgrit.config.inheritance import embedding_settings_of_merge
from adaptgrit.config.run_format import ADAPTER_FOLDER, PEFT_RESIDUAL_REVISION
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.loading import Sources, load_data
from adaptgrit.dataset.tokenization.chat import resolve_template
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.model.adapters.layers import ADAPTER
from adaptgrit.model.adapters.lora import LoraWeights
from adaptgrit.model.base.hub import read_conventions
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.model.build import AdaptedModel, BaseWeightLoader, ModelSpec
from adaptgrit.model.defaults import adapt_to_base, sink_token_of_base
from adaptgrit.model.generation import generation_settings
from adaptgrit.model.reference_outputs import compute_adapter_outputs, record_trained
from adaptgrit.runs.checkpoint import Checkpoint, TrainState
from adaptgrit.runs.folder import check_run_folder, locking_run
from adaptgrit.runs.merged_folders import record_use_as_base
from adaptgrit.runs.peft_adapter import write_peft_adapter
from adaptgrit.system.devices import pick_device, pick_dtype
from adaptgrit.system.distributed import World
from adaptgrit.training.description import describe_run, record_starting_outputs
from adaptgrit.training.parent import open_run_base, read_parent
from adaptgrit.training.set_up import load_model, model_spec
from adaptgrit.utils.errors import InputError, RunError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Origin:
    """What saving a `PeftModel` needs. `start` describes it as it was loaded, with its live parameters as factors."""

    base: BaseModel
    built: AdaptedModel
    start: Checkpoint


_origins: WeakKeyDictionary[PeftModel, _Origin] = WeakKeyDictionary()


class _PlainLoader(BaseWeightLoader):
    """Leaves the stock attention and PEFT's own layers in place, which other trainers rely on."""

    def enable_fast_paths(self, *_: Any, **__: Any) -> None:
        return None


def build_peft_model(config: TrainConfig) -> PeftModel:
    """Return the model that a run with these settings would start from."""
    dtype = pick_dtype(config.base.dtype, pick_device())
    config = with_values(
        config, mode="generative", dtype=dtype, matmul="dense", retention_weight=0.0, eval_fraction=0.0
    )
    base = open_run_base(config)
    parent = read_parent(config, base)
    if not parent.manifest:
        config = _with_embedding_of_base(config, base)
    config = adapt_to_base(config, base)
    sink_token = parent.sink.token if parent.sink else sink_token_of_base(base)
    config = with_values(config, attention_sink="keep" if parent.sink and parent.sink.changes else "off")
    spec = model_spec(config, base, parent, sink_token)
    _check_peft_can_train(spec)

    weights = StoredWeights(base, base.skeleton)
    if not weights.has_head:
        raise InputError(f"{base.files.name} is stored without a language-model head.\nGive a model that has one.")
    built, pissa_init = load_model(config, spec, weights, parent, World(), loader_class=_PlainLoader)
    encoder = Encoder.for_objective(
        base.tokenizer, resolve_template(None, base.tokenizer), config.objective, sink_token
    )
    no_data = load_data(Sources([], []), config, encoder, parent.rows_seen, splits_by_order=False)
    manifest = dataclasses.replace(
        describe_run(config, spec, weights, no_data, parent),
        not_inherited=["learning_rate"],
        base_fingerprint=weights.fingerprint,
        sink_layers=sorted(built.adapters.fixed_changes),
    )
    start = Checkpoint(
        manifest=manifest,
        state=TrainState(step=0, plans={}, loss_scale=1.0, num_processes=1),
        factors=built.adapters.factors,
        pissa_init=pissa_init,
        reference_outputs=record_starting_outputs(built.model, manifest, base, no_data),
        sink_changes=built.adapters.fixed_changes,
        # The other trainer's rows are unknown.
        known_rows=dataclasses.replace(no_data.known_rows, is_complete=False),
    )
    model = _wrap_in_peft(built, start)
    lm = built.model.lm
    lm.generation_config = GenerationConfig(**generation_settings(base, manifest.stop_tokens))
    lm.config._name_or_path = str(_tokenizer_folder(parent.lineage.parent) or base.files.folder)
    _origins[model] = _Origin(base, built, start)
    return model


def _with_embedding_of_base(config: TrainConfig, base: BaseModel) -> TrainConfig:
    """Return settings that embed as the base does, if its merge record or sentence-transformers files say how."""
    if recorded := embedding_settings_of_merge(base.files.folder):
        return with_values(config, mode="unified", **recorded)
    found = read_conventions(base.files.folder)
    if not found:
        return config
    # `adapt_to_base` takes the attention, the pooling and the prompts from the same files.
    names = ("query_max_len", "passage_max_len", "split_special_tokens")
    return with_values(config, mode="unified", **{name: found[name] for name in names if found[name] is not None})


def _check_peft_can_train(spec: ModelSpec) -> None:
    """Refuse what adaptgrit computes in hooks. TRL's fused loss and its reference adapter would go past those."""
    kinds = {adapter.kind for adapter in spec.adapters.values()}
    obstacles = {
        "use_dora": any(adapter.use_dora for adapter in spec.adapters.values()),
        "add_tokens": bool(spec.base.added_tokens),
        "an adapter on the embedding or the LM head": bool(kinds & {"embedding", "head"}),
        "adapters on the experts alone": "linear" not in kinds,
    }
    for obstacle, is_present in obstacles.items():
        if is_present:
            raise InputError(
                f"load_peft_model does not support {obstacle}.\n"
                "Leave it out or, if a run has it, merge the run and load the merged folder."
            )
    if "experts" in kinds:
        logger.info("The experts' adapters stay as they are. PEFT trains those of the other layers.")


def _wrap_in_peft(built: AdaptedModel, start: Checkpoint) -> PeftModel:
    """Put a `PeftModel` around a model whose LoRA layers are in place, and keep their weights."""
    specs = {name: start.adapters[name] for name in built.adapters.layers}
    settings, first = start.manifest.settings, next(iter(specs.values()))
    # PEFT saves only its own layers, so to it the experts' adapters are part of the base.
    has_experts = any(spec.kind == "experts" for spec in start.adapters.values())
    is_on_other_weights = bool(start.pissa_init or start.sink_changes or has_experts)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=settings.base.model,
        revision=PEFT_RESIDUAL_REVISION if is_on_other_weights else settings.base.revision,
        target_modules=list(specs),
        r=first.rank,
        lora_alpha=first.scale * first.rank,
        rank_pattern={name: spec.rank for name, spec in specs.items() if spec.rank != first.rank},
        alpha_pattern={
            name: spec.scale * spec.rank
            for name, spec in specs.items()
            if (spec.rank, spec.scale) != (first.rank, first.scale)
        },
        lora_dropout=settings.adapter.lora_dropout,
    )
    # The model is not marked as loaded in 4 bits, since TRL would then round the adapters to bf16. Under PiSSA they
    # hold the weights' largest components, and small updates to those would be lost.
    model = PeftModelForCausalLM(built.model.lm, config)
    for name, layer in built.adapters.layers.items():
        layer.lora_A[ADAPTER].weight = start.factors[name].a.requires_grad_()
        layer.lora_B[ADAPTER].weight = start.factors[name].b.requires_grad_()
    return model.eval()


def _tokenizer_folder(parent: str | None) -> Path | None:
    """Return where the parent keeps its tokenizer. TRL loads it from there, with the template of that run."""
    folders = [Path(parent), Path(parent).with_name(ADAPTER_FOLDER)] if parent else []
    return next((folder for folder in folders if (folder / "tokenizer_config.json").is_file()), None)


def save_as_run(model: PeftModel, folder: Path, is_kept: bool = True) -> None:
    """Write the model as a run with one checkpoint. Its own outputs are recorded, for a merge to be verified against.

    A run that `is_kept` protects a merged base from being replaced, as any run does.
    """
    origin = _origins.get(model)
    if origin is None:
        raise InputError(
            "this PeftModel does not come from load_peft_model.\n"
            "Save it with save_pretrained, and give that folder to load_peft_model."
        )
    if model.active_adapters != [ADAPTER]:
        raise InputError(f'only the adapter "{ADAPTER}" can be saved.\nActivate it with set_adapter("{ADAPTER}").')
    if any(layer.merged or layer.disable_adapters for layer in origin.built.adapters.layers.values()):
        raise InputError("the adapter is merged into the model, or disabled.\nSave it as the trainer left it.")
    start, factors = origin.start, dict(origin.start.factors)
    for name, layer in origin.built.adapters.layers.items():
        factors[name] = LoraWeights(layer.lora_A[ADAPTER].weight.float(), layer.lora_B[ADAPTER].weight.float())

    was_training = model.training
    try:
        model.eval()
        outputs = record_trained(origin.built.model, start.reference_outputs)
    finally:
        model.train(was_training)
    outputs = dataclasses.replace(outputs, adapters=compute_adapter_outputs(factors, start.pissa_init, start.adapters))
    manifest = dataclasses.replace(
        start.manifest, settings=with_values(start.manifest.settings, output_dir=str(folder))
    )
    checkpoint = dataclasses.replace(start, manifest=manifest, factors=factors, reference_outputs=outputs)
    if checkpoint.has_diverged:
        raise RunError("the model has diverged, so it is not saved.\nTrain it again at a lower learning rate.")
    with locking_run(folder):
        check_run_folder(folder, resume=False)
        manifest.write(folder)
        checkpoint.write(folder, optimizer={})
        write_peft_adapter(folder / ADAPTER_FOLDER, checkpoint, origin.base.tokenizer)
    if is_kept:
        record_use_as_base(origin.base.files.folder, folder)
