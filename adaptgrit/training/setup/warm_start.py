"""--init_from: the adapters of an earlier run or of PEFT, matched with this run's layers before any weight loads."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file

from adaptgrit.adapters.factors import Factors, factors_from_tensors
from adaptgrit.adapters.sink import Sink
from adaptgrit.adapters.spec import AdapterSpec
from adaptgrit.config.filenames import PEFT_CONFIG, PEFT_PREFIX, PEFT_WEIGHTS
from adaptgrit.config.flags import from_keywords
from adaptgrit.config.inheritance import inherited_settings, read_exported_sink
from adaptgrit.config.settings import AdapterConfig
from adaptgrit.errors import InputError
from adaptgrit.pretrained.architecture import names_module
from adaptgrit.runs.checkpoint import find_checkpoint, read_checkpoint
from adaptgrit.runs.manifest import Manifest

logger = logging.getLogger(__name__)

_FIXED_FLAGS = ("lora_r", "lora_alpha", "use_rslora", "use_dora", "add_tokens")


@dataclass(frozen=True)
class WarmStart:
    """The adapters that --init_from loads. A PEFT adapter has no `manifest`, so its base cannot be checked."""

    factors: dict[str, Factors]
    principal: dict[str, Factors] = field(default_factory=dict)
    added_rows: dict[str, torch.Tensor] = field(default_factory=dict)
    manifest: Manifest | None = None
    sink: Sink | None = None


def read_warm_start(config: AdapterConfig, specs: Mapping[str, AdapterSpec]) -> WarmStart | None:
    """Return the adapters that --init_from names, if it is given. They must have the shapes of `specs`."""
    if not (name := config.init_from):
        return None
    inherited = inherited_settings(name, None)
    earlier = from_keywords(AdapterConfig, **{key: inherited.get(key) for key in (*_FIXED_FLAGS, "init")})
    for key in (*_FIXED_FLAGS, "init") if "pissa" in (config.init, earlier.init) else _FIXED_FLAGS:
        if getattr(config, key) != getattr(earlier, key):
            raise InputError(
                f"--init_from {name} has --{key} {getattr(earlier, key)}, which cannot change.\nLeave --{key} out."
            )
    if (folder := Path(name).expanduser()).joinpath(PEFT_CONFIG).is_file():
        start = _split_off_sink(folder, _read_peft(folder, list(specs)))
    else:
        stored = read_checkpoint(folder := find_checkpoint(name))
        start = WarmStart(stored.factors, stored.principal, stored.added_rows, stored.manifest, stored.sink)
    wanted = {layer: spec.parameter_shapes for layer, spec in specs.items()}
    found = {layer: [tuple(tensor.shape) for tensor in pair.tensors.values()] for layer, pair in start.factors.items()}
    if wrong := sorted(layer for layer in wanted.keys() | found.keys() if wanted.get(layer) != found.get(layer)):
        raise InputError(
            f"--init_from {name} does not match this run's adapters, as at {wrong[0]}.\n"
            "Give its own base as --model, and leave --target_modules out."
        )
    logger.info("Starting from the adapters of %s, with a new optimizer and schedule.", folder)
    return start


def _split_off_sink(folder: Path, factors: dict[str, Factors]) -> WarmStart:
    """Take the attention sink's change, which must not train, out of the last rank of an adapter that we exported."""
    if not (record := read_exported_sink(folder)):
        return WarmStart(factors)
    trained = {name: Factors(each.a[:-1], each.b[:, :-1], each.magnitude) for name, each in factors.items()}
    changes = {
        name: Factors(each.a[-1:].float(), record.scale * each.b[:, -1:].float())
        for name, each in factors.items()
        if each.b[:, -1].any()
    }
    return WarmStart(trained, sink=Sink(record.token, changes))


def _read_peft(folder: Path, targets: list[str]) -> dict[str, Factors]:
    tensors = {}
    for key, tensor in load_file(folder / PEFT_WEIGHTS).items():
        layer, is_adapter, end = key.removeprefix(PEFT_PREFIX).partition(".lora_")
        if not is_adapter:
            # PEFT saves an adapted embedding's frozen weight too.
            if ".base_layer." in key:
                continue
            raise InputError(f"{folder} also holds {key}, which is no adapter.\nMerge it with PEFT, and train on that.")
        if end.startswith("embedding_"):
            end, tensor = "B.weight" if end.endswith("A") else "A.weight", tensor.T
        # An adapter of the bare decoder lacks the first part of each name.
        name = next((target for target in targets if names_module(layer, target)), layer)
        tensors[f"{name}.lora_{end}"] = tensor
    try:
        return factors_from_tensors(tensors)
    except KeyError as absent:
        raise InputError(f"{folder} lacks {absent}.\nCopy it again.") from None
