"""Writes the table at the end of docs/models.md, from the tiny models that the tests train. `make format` runs it."""

from pathlib import Path

import torch

from adaptgrit.model.base.architecture import drop_encoders, dropped_prefixes, find_causal_blocks, find_projections
from adaptgrit.model.fastpaths.self_tests import packing_obstacle
from adaptgrit.model.grit import GritModel
from tests.support import tiny

PAGE = Path(__file__).with_name("models.md")
_OPENING = "| Kind | Families |\n|---|---|\n"
_KINDS = ("Dense", "Multimodal", "Mixtures of experts", "Hybrids", "On padded batches")


def render() -> str:
    kinds = {family: _kinds_of(family) for family in sorted(tiny.FAMILIES | tiny.RECENT_FAMILIES)}
    rows = (f"| {kind} | {', '.join(family for family in kinds if kind in kinds[family])} |\n" for kind in _KINDS)
    return _OPENING + "".join(rows)


def _kinds_of(family: str) -> set[str]:
    drop_encoders(lm := tiny.build_model(family))
    traits = {
        "Multimodal": dropped_prefixes(lm),
        "Mixtures of experts": any(each.num_experts for each in find_projections(lm)),
        "Hybrids": find_causal_blocks(lm),
        "On padded batches": packing_obstacle(GritModel(lm, "mean", False, torch.float32)),
    }
    return {kind for kind, is_so in traits.items() if is_so} or {"Dense"}


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(_OPENING)[0] + render())
