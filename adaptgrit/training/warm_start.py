"""--init_from: the adapters of an earlier run or of PEFT, matched with this run's layers before any weight loads."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from peft.utils.other import get_pattern_key
from safetensors import safe_open
from safetensors.torch import load_file

from adaptgrit.config.flags import from_keywords
from adaptgrit.config.inheritance import inherited_settings
from adaptgrit.config.run_format import PEFT_CONFIG, PEFT_PREFIX, PEFT_SINK_KEY, PEFT_WEIGHTS
from adaptgrit.config.settings import AdapterConfig
from adaptgrit.model.adapters.lora import AdapterSpec, Factors
from adaptgrit.model.adapters.sink_change import Sink
from adaptgrit.model.base.architecture import Projection, select_targets
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.runs.checkpoint import find_checkpoint, read_checkpoint
from adaptgrit.runs.manifest import Manifest
from adaptgrit.runs.peft_adapter import from_peft_tensors
from adaptgrit.utils.errors import InputError

logger = logging.getLogger(__name__)

_FIXED_FLAGS = ("lora_r", "expert_lora_r", "lora_alpha", "use_rslora", "use_dora", "add_tokens")


@dataclass(frozen=True)
class WarmStart:
    """The adapters that --init_from loads, each with its own rank and scale.

    A PEFT adapter has no `manifest`, so its base cannot be checked.
    """

    specs: dict[str, AdapterSpec]
    factors: dict[str, Factors]
    principal: dict[str, Factors] = field(default_factory=dict)
    added_rows: dict[str, torch.Tensor] = field(default_factory=dict)
    manifest: Manifest | None = None
    sink: Sink | None = None


def read_warm_start(config: AdapterConfig, base: BaseModel) -> WarmStart | None:
    """Return the adapters that --init_from names, if it is given. They must be on the layers that the flags target."""
    if not (name := config.init_from):
        return None
    inherited = inherited_settings(name, None)
    earlier = from_keywords(AdapterConfig, **{key: inherited.get(key) for key in (*_FIXED_FLAGS, "init")})
    for key in (*_FIXED_FLAGS, "init") if "pissa" in (config.init, earlier.init) else _FIXED_FLAGS:
        if getattr(config, key) != getattr(earlier, key):
            raise InputError(
                f"--init_from {name} has --{key} {getattr(earlier, key)}, which cannot change.\nLeave --{key} out."
            )
    targets = select_targets(base.skeleton, base.projections, config.target_modules)
    if (folder := Path(name).expanduser()).joinpath(PEFT_CONFIG).is_file():
        _check_same_vocabulary(folder, base)
        start = _read_peft(folder, targets)
    else:
        stored = read_checkpoint(folder := find_checkpoint(name))
        start = WarmStart(
            stored.adapters, stored.factors, stored.principal, stored.added_rows, stored.manifest, stored.sink
        )
    # A short name such as down_proj also targets fused experts, which the earlier adapters may have left out.
    wanted = {target.name: target.shape for target in targets if target.name in start.factors or not target.num_experts}
    if wrong := sorted(layer for layer in wanted.keys() | start.factors.keys() if not _fits(start, layer, wanted)):
        raise InputError(
            f"--init_from {name} does not match this run's adapters, as at {wrong[0]}.\n"
            "Give its own base as --model, and leave --target_modules out."
        )
    logger.info("Starting from the adapters of %s, with a new optimizer and schedule.", folder)
    return start


def _fits(start: WarmStart, layer: str, wanted: dict[str, tuple[int, ...]]) -> bool:
    if not (spec := start.specs.get(layer)) or spec.shape != wanted.get(layer):
        return False
    return spec.parameter_shapes == [tuple(tensor.shape) for tensor in start.factors[layer].tensors.values()]


def _check_same_vocabulary(folder: Path, base: BaseModel) -> None:
    """PEFT saves the frozen weights under an adapted embedding or LM head too, and loads them over the base's."""
    with safe_open(folder / PEFT_WEIGHTS, "pt") as file:
        saved = [key for key in file.keys() if ".base_layer." in key and ".lora_" not in key]  # noqa: SIM118
        if not saved:
            return
        weights = StoredWeights(base, base.skeleton)
        for key in saved:
            ending = key.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".").removeprefix("model.")
            names = {weights.ties.get(name, name) for name in base.skeleton.state_dict() if name.endswith(ending)}
            own = next((tensor for _, tensor in weights.tensors(base.skeleton, names.__contains__)), None)
            theirs = file.get_tensor(key)
            # PEFT may have loaded the base in another dtype.
            if own is None or not (own.to(theirs.dtype).equal(theirs) or own.equal(theirs.to(own.dtype))):
                raise InputError(
                    f"{folder} holds other weights for {ending} than {base.files.name} has.\n"
                    "Merge it with PEFT, and train on that."
                )


def _read_peft(folder: Path, targets: Sequence[Projection]) -> WarmStart:
    """Read a PEFT adapter. In one that we exported, the last rank may keep the attention sink, and must not train."""
    config = json.loads((folder / PEFT_CONFIG).read_bytes())
    parameters = config.get("target_parameters") or []
    targets = [each for each in targets if not each.num_experts or any(map(each.is_named_by, parameters))]
    factors, added_rows = from_peft_tensors(load_file(folder / PEFT_WEIGHTS), targets, folder)
    with safe_open(folder / PEFT_WEIGHTS, "pt") as file:
        sink_token = (file.metadata() or {}).get(PEFT_SINK_KEY)
    alphas, specs, changes = config.get("alpha_pattern") or {}, {}, {}
    for target in (target for target in targets if target.name in factors):
        pair, alpha = factors[target.name], alphas.get(get_pattern_key(alphas, target.name), config["lora_alpha"])
        rank = pair.a.shape[-2]
        scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
        if sink_token and not target.num_experts:
            rank, factors[target.name] = rank - 1, Factors(pair.a[:-1], pair.b[:, :-1], pair.magnitude)
            if pair.b[:, -1].any():
                changes[target.name] = Factors(pair.a[-1:].float(), scale * pair.b[:, -1:].float())
        specs[target.name] = AdapterSpec(target.kind, target.shape, rank, scale, bool(config.get("use_dora")))
    return WarmStart(specs, factors, added_rows=added_rows, sink=Sink(sink_token, changes) if sink_token else None)
