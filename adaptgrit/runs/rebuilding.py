"""Finds the base of a checkpoint, and checks that a model rebuilt from the two is the one that was trained."""

import math
from pathlib import Path

import torch

from adaptgrit.config.files import code_needs_consent
from adaptgrit.model.adapters.lora import spec_for
from adaptgrit.model.base.pretrained import BaseModel, open_base
from adaptgrit.model.fastpaths.self_tests import errors_against_fp32
from adaptgrit.model.grit import GritModel
from adaptgrit.model.precision import FP32_TOLERANCE, coarsest, excess_error
from adaptgrit.model.reference_outputs import (
    compare_outputs,
    compute_adapter_outputs,
    measure_rounding,
    recompute_outputs,
)
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.runs.manifest import Manifest
from adaptgrit.system.devices import DTYPE_NAMES, DTYPES
from adaptgrit.utils.errors import InputError, RunError

_ADAPTER_TOLERANCE = 1e-6


def open_trained_base(manifest: Manifest, moved_to: str | None, trust_remote_code: bool) -> BaseModel:
    """Open the base that a run was trained on, at its recorded revision or in the folder that it has moved to."""
    trained = manifest.settings.base
    # A run folder can come from anyone, so it cannot consent to running code.
    if trained.trust_remote_code and not trust_remote_code:
        raise code_needs_consent(trained.model)
    name = moved_to or trained.model
    if not (moved_to or trained.revision or Path(name).is_dir()):
        raise InputError(f"the run's base model is no longer in {name}.\nGive its new place as --base_model.")
    base = open_base(name, trained.revision if name == trained.model else None, trained.trust_remote_code)
    return base.as_loaded_by(manifest.base_record).with_tokens(manifest.settings.adapter.add_tokens)


def check_adapters(stored: Checkpoint) -> None:
    """Raise `RunError` unless each stored adapter, at its stored scale, does what it did in training."""
    specs, flags = stored.adapters, stored.manifest.settings.adapter
    # A run that began with --init_from has that adapter's scales, which need not follow from the flags.
    from_flags = {} if flags.init_from and stored.reference_outputs.adapters is not None else specs
    wrong = [
        name for name, spec in from_flags.items() if spec.scale != spec_for(name, spec.kind, spec.shape, flags).scale
    ]
    if (trained := stored.reference_outputs.adapters) is not None:
        found = compute_adapter_outputs(stored.factors, stored.pissa_init, specs)
        for name, row, expected in zip(sorted(stored.factors), found, trained, strict=True):
            if not (row - expected).norm() <= _ADAPTER_TOLERANCE * expected.norm():
                wrong.append(name)
    if wrong:
        raise RunError(
            f"the stored adapter of {min(wrong)}, or its scale, differs from the trained model's.\n"
            "Use a checkpoint that has not been changed since it was written."
        )


def check_rebuilt(model: GritModel, stored: Checkpoint, source: Path) -> None:
    """Raise `RunError` unless `model` gives the outputs that the checkpoint recorded, to within rounding."""
    check_adapters(stored)
    _check_outputs(model, stored, source)
    # The recorded outputs are compared on the plain path in fp32, and the model will run otherwise.
    error, plain_error = errors_against_fp32(model, stored.reference_outputs.texts)
    if not math.isfinite(plain_error):
        raise RunError(f"the model of {source} overflows {DTYPE_NAMES[model.dtype]}.\nPass --dtype fp32.")
    # There is no other path to fall back on here, so rounding is allowed for twice.
    if excess := excess_error(error, model.dtype, 2 * plain_error):
        raise RunError(f"with the adapters of {source}, the fast paths' outputs are {excess}.\nPass --dtype fp32.")


def _check_outputs(model: GritModel, stored: Checkpoint, source: Path) -> None:
    trained = stored.manifest.settings
    as_trained = model.with_embedding(trained.objective.pooling_method, trained.objective.embeds_causally)
    found = recompute_outputs(as_trained, stored.reference_outputs)
    deviation = compare_outputs(found, stored.reference_outputs.trained)
    if max(deviation.values()) <= FP32_TOLERANCE:
        return
    # Another dtype rounds the frozen weights otherwise, and another device may quantise a few of them otherwise.
    dtype = coarsest(model.dtype, DTYPES[trained.base.dtype])
    if dtype != torch.float32:
        for deviation, explained in measure_rounding(as_trained, stored.reference_outputs, found, dtype):
            if all(deviation[kind] <= explained[kind] + FP32_TOLERANCE for kind in deviation):
                return
    raise RunError(
        f"the model rebuilt from {source} is {max(deviation.values()):.1e} from the saved one, which is beyond "
        "rounding.\nUse the kind of device, and the library versions, that trained the run."
    )
