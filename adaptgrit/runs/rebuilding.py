"""What it takes to have a checkpoint's model again: its base, and the proof that the result is the same."""

from pathlib import Path

import torch

from adaptgrit.backends.devices import DTYPES
from adaptgrit.config.files import code_needs_consent
from adaptgrit.errors import InputError, RunError
from adaptgrit.model.agreement import TOLERANCES
from adaptgrit.model.grit import GritModel
from adaptgrit.model.outputs import compare_outputs, compute_adapter_outputs, recompute_outputs
from adaptgrit.pretrained.base import BaseModel, open_base
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.runs.manifest import Manifest

_ADAPTER_TOLERANCE = 1e-6


def open_trained_base(manifest: Manifest, moved_to: str | None, trust_remote_code: bool) -> BaseModel:
    trained = manifest.settings.base
    # A run folder can come from anyone, so it cannot consent to running code.
    if trained.trust_remote_code and not trust_remote_code:
        raise code_needs_consent(trained.model)
    name = moved_to or trained.model
    if not (moved_to or trained.revision or Path(name).is_dir()):
        raise InputError(f"the run's base model is no longer in {name}.\nGive its new place as --base_model.")
    base = open_base(name, trained.revision if name == trained.model else None, trained.trust_remote_code)
    return base.with_tokens(manifest.settings.adapter.add_tokens)


def check_adapters(stored: Checkpoint) -> None:
    """Each stored adapter, at the stored scale, must do what it did in training."""
    if (trained := stored.probes.adapters) is None:
        return
    found = compute_adapter_outputs(stored.factors, stored.principal, stored.manifest.settings.adapter.scale)
    for name, row, expected in zip(sorted(stored.factors), found, trained, strict=True):
        if not (row - expected).norm() <= _ADAPTER_TOLERANCE * expected.norm():
            raise RunError(
                f"the stored adapter of {name}, or its scale, differs from the trained model's.\n"
                "Use a checkpoint that has not been changed since it was written."
            )


def check_rebuilt(model: GritModel, stored: Checkpoint, source: Path) -> None:
    check_adapters(stored)
    deviation = max(compare_outputs(recompute_outputs(model, stored.probes), stored.probes.trained).values())
    dtypes: list[torch.dtype] = [model.dtype, DTYPES[stored.manifest.settings.base.dtype]]
    if deviation > max(TOLERANCES[dtype] for dtype in dtypes):
        raise RunError(
            f"the model rebuilt from {source} is {deviation:.1e} from the saved one, which is beyond rounding.\n"
            "Use the kind of device, and the library versions, that trained the run."
        )
