"""RUN/adapter, a plain LoRA adapter that PEFT loads on the untouched base, and the tokenizer that goes with it."""

import copy
import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import mode
from typing import Any

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from transformers import AddedToken, AutoTokenizer, PreTrainedTokenizerBase

from adaptgrit.config.run_format import PEFT_PREFIX, PEFT_SINK_KEY, PEFT_TOKENS_KEY, PEFT_WEIGHTS
from adaptgrit.dataset.tokenization.special_tokens import can_be_taken_for_bytes
from adaptgrit.model.adapters.lora import LoraWeights, lora_weights_from_tensors, lora_weights_to_tensors
from adaptgrit.model.base.architecture import Projection, names_module
from adaptgrit.model.base.pretrained import BaseModel, set_chat_template
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.runs.folder import ADAPTER_FILES
from adaptgrit.runs.manifest import Manifest
from adaptgrit.system.devices import CPU
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.ownership import writing_recorded_folder

_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_SINK_NOTE = """This adapter's last rank keeps the base's attention sink under bidirectional attention.
Every text that it embeds must begin with this token, unless the tokenizer adds it as its BOS:

    {token}

Chats need no such token. `adaptgrit train --init_from` knows the last rank by the metadata of the weights file, which
PEFT's `save_pretrained` does not keep.
"""


def as_trained(tokenizer: PreTrainedTokenizerBase, manifest: Manifest) -> PreTrainedTokenizerBase:
    """Return a copy of `tokenizer` with the run's EOS token, chat template and added stop tokens."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.eos_token = manifest.eos_token
    if manifest.chat_template is not None:
        set_chat_template(tokenizer, manifest.chat_template, manifest.named_templates)
    # Only added stop tokens are marked special. Other added tokens stay plain text, so that decoding keeps them.
    stops = [token for token in manifest.stop_tokens if token in manifest.settings.adapter.add_tokens]
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in stops], special_tokens=True)
    return tokenizer


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, added_tokens: Iterable[str], folder: Path) -> None:
    """Save the tokenizer, under the generic class if its decoder respells added tokens. A family's would not."""
    tokenizer.save_pretrained(folder)
    if any(map(can_be_taken_for_bytes, added_tokens)):
        path = folder / "tokenizer_config.json"
        config = json.loads(path.read_bytes()) | {"tokenizer_class": "PreTrainedTokenizerFast"}
        path.write_text(json.dumps(config, indent=2) + "\n")


def check_added_tokens_decode(base: BaseModel) -> None:
    """Refuse a token that an export would garble: transformers loads some families with their own class regardless."""
    if not (at_risk := [token for token in base.added_tokens if can_be_taken_for_bytes(token)]):
        return
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(base.tokenizer, at_risk, Path(folder))
        reloaded: Any = AutoTokenizer.from_pretrained(folder, config=base.config, trust_remote_code=False)
    for token in at_risk:
        if (decoded := reloaded.decode([reloaded.convert_tokens_to_ids(token)])) != token:
            raise InputError(
                f"--add_tokens {token} would decode as {decoded}, since transformers reads its letters as bytes in a "
                f"{base.config.model_type} model.\nLeave it out, or spell it in ASCII."
            )


def to_peft_tensors(
    factors: Mapping[str, LoraWeights], added_rows: Mapping[str, torch.Tensor], embedding: str | None
) -> dict[str, torch.Tensor]:
    """Return the tensors of PEFT's weights file. `factors` is in the order of the model's own parameters."""
    paths = _expert_paths([name for name, pair in factors.items() if pair.a.ndim == 3])
    flat = {paths.get(name, name): _flatten(pair) if name in paths else pair for name, pair in factors.items()}
    tensors = lora_weights_to_tensors(flat, prefix=PEFT_PREFIX)
    if embedding:
        # PEFT holds an embedding's factors the other way round.
        for ours, theirs in ("AB", "BA"):
            matrix = tensors.pop(f"{PEFT_PREFIX}{embedding}.lora_{ours}.weight")
            tensors[f"{PEFT_PREFIX}{embedding}.lora_embedding_{theirs}"] = matrix.T.contiguous()
    rows = {PEFT_PREFIX + name + _ROWS_SUFFIX: each.detach().to("cpu", copy=True) for name, each in added_rows.items()}
    return tensors | rows


def from_peft_tensors(
    tensors: Mapping[str, torch.Tensor], layers: Sequence[Projection], folder: Path
) -> tuple[dict[str, LoraWeights], dict[str, torch.Tensor]]:
    """Return the factors and the new tokens' rows, by the names that they have among the targeted `layers`."""
    experts = {layer.name: layer for layer in layers if layer.num_experts}
    by_path = {path: name for name, path in _expert_paths(list(experts)).items()}
    paths = [*by_path, *(layer.name for layer in layers)]
    renamed, rows = {}, {}
    for key, tensor in tensors.items():
        path, is_adapter, end = key.removeprefix(PEFT_PREFIX).partition(".lora_")
        if path.endswith(_ROWS_SUFFIX):
            rows[path.removesuffix(_ROWS_SUFFIX)] = tensor.float()
        elif is_adapter:
            if end.startswith("embedding_"):
                end, tensor = "B.weight" if end.endswith("A") else "A.weight", tensor.T
            renamed[f"{_find_path(path, paths)}.lora_{end}"] = tensor
        # PEFT saves an adapted embedding's frozen weight too.
        elif ".base_layer." not in key:
            raise InputError(f"{folder} also holds {key}, which is no adapter.\nMerge it with PEFT, and train on that.")
    try:
        flat = lora_weights_from_tensors(renamed)
    except KeyError as absent:
        raise InputError(f"{folder} lacks {absent}.\nCopy it again.") from None
    factors = {path: pair for path, pair in flat.items() if path not in by_path}
    for path in flat.keys() & by_path.keys():
        factors[by_path[path]] = _unflatten(flat[path], experts[by_path[path]].num_experts)
    return factors, rows


def _find_path(stored: str, paths: Sequence[str]) -> str:
    """An adapter of the bare decoder, or of a wrapper's text model, has other names before its list of blocks."""
    if stored in paths:
        return stored
    tails = [stored]
    if "vis" not in stored and "audio" not in stored:
        tails.append(re.sub(r"^model\.(?=\w+\.\d+\.|\w+$)", "", stored))
    return next((path for tail in tails for path in paths if names_module(tail, path)), stored)


def _expert_paths(names: Sequence[str]) -> dict[str, str]:
    """Return where PEFT keeps each stack's factors. It wraps the experts' module once for each, the first innermost."""
    paths = {}
    for number, name in enumerate(names):
        module = name.rpartition(".")[0]
        depth = sum(later.rpartition(".")[0] == module for later in names[number + 1 : number + 3])
        paths[name] = module + ".base_layer" * depth
    return paths


def _flatten(stacked: LoraWeights) -> LoraWeights:
    """PEFT's A is [experts x rank, in], and its B is [out, rank x experts]."""
    return LoraWeights(stacked.a.flatten(0, 1), stacked.b.permute(1, 2, 0).flatten(1))


def _unflatten(flat: LoraWeights, num_experts: int) -> LoraWeights:
    if len(flat.a) % num_experts or flat.b.shape[1] != len(flat.a):
        return flat
    return LoraWeights(flat.a.unflatten(0, (num_experts, -1)), flat.b.unflatten(1, (-1, num_experts)).permute(2, 0, 1))


def write_peft_adapter(target: Path, checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write what training changed as a PEFT adapter. PiSSA's has twice the rank, since it subtracts its start.

    The attention sink's change takes one more rank. Every layer but the experts gets that rank, as zeros where it has
    no change, since servers expect one rank throughout.
    """
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"{target} is read-only")
    manifest, specs = checkpoint.manifest, checkpoint.adapters
    changes = {name: checkpoint.factors[name].to(CPU).minus(checkpoint.pissa_init.get(name)) for name in specs}
    experts = [name for name, spec in specs.items() if spec.kind == "experts"]
    metadata = {"format": "pt"}
    if (sink := checkpoint.sink) and sink.changes:
        metadata[PEFT_SINK_KEY] = sink.token
        for name in specs.keys() - experts:
            zeros = LoraWeights(torch.zeros_like(changes[name].a[:1]), torch.zeros_like(changes[name].b[:, :1]))
            changes[name] = changes[name].plus(sink.changes.get(name, zeros), specs[name].scale)
    if tokens := list(manifest.settings.adapter.add_tokens):
        metadata[PEFT_TOKENS_KEY] = json.dumps(tokens)
    ranks = {name: change.a.shape[-2] for name, change in changes.items()}
    # PEFT's scale is alpha / rank.
    alphas = {name: _as_int_if_whole(specs[name].scale * rank) for name, rank in ranks.items()}
    rank, alpha = mode(
        (ranks[name], alphas[name]) for name in [name for name in specs if name not in experts] or experts
    )
    config = LoraConfig(
        base_model_name_or_path=manifest.settings.base.model,
        revision=manifest.settings.base.revision,
        r=rank,
        lora_alpha=alpha,
        rank_pattern={name: each for name, each in ranks.items() if each != rank},
        alpha_pattern={name: each for name, each in alphas.items() if each != alpha},
        # PEFT refuses dropout beside `target_parameters`.
        lora_dropout=0.0 if experts else manifest.settings.adapter.lora_dropout,
        target_modules=manifest.peft_targets,
        target_parameters=experts or None,
        trainable_token_indices=dict.fromkeys(checkpoint.added_rows, tokenizer.convert_tokens_to_ids(tokens)) or None,
        use_dora=manifest.settings.adapter.use_dora,
        fan_in_fan_out=manifest.transposed,
        inference_mode=True,
        **_model_class_options(manifest),
    )
    with writing_recorded_folder(target, ADAPTER_FILES, "--output_dir") as folder:
        config.save_pretrained(folder)
        tensors = to_peft_tensors(changes, checkpoint.added_rows, manifest.adapted_embedding)
        save_file(tensors, folder / PEFT_WEIGHTS, metadata=metadata)
        if sink and sink.changes:
            (folder / "README.md").write_text(_SINK_NOTE.format(token=sink.token), encoding="utf-8")
        save_tokenizer(as_trained(tokenizer, manifest), tokens, folder)


def _model_class_options(manifest: Manifest) -> dict[str, Any]:
    """Tell `AutoPeftModel` the base's class. For a wrapper, the task CAUSAL_LM could give one with other names."""
    if not manifest.is_wrapper or manifest.base_record.as_causal_lm:
        return {"task_type": "CAUSAL_LM"}
    return {"auto_mapping": {"base_model_class": manifest.base_record.architecture, "parent_library": "transformers"}}


def _as_int_if_whole(number: float) -> float:
    return int(number) if number.is_integer() else number
