"""Writes the table at the end of docs/models.md, from the tiny models that the tests train. `make format` runs it."""

from pathlib import Path

import torch

from adaptgrit.model.base.architecture import drop_encoders, dropped_prefixes, find_causal_blocks, find_projections
from adaptgrit.model.fastpaths.self_tests import packing_obstacle
from adaptgrit.model.grit import GritModel
from tests.support import tiny

PAGE = Path(__file__).with_name("models.md")
_HEADER = "| Family | Class | Wrapper | Experts | Hybrid | Batches |\n|---|---|---|---|---|---|\n"


def render() -> str:
    return _HEADER + "".join(map(_row, sorted(tiny.FAMILIES | tiny.RECENT_FAMILIES)))


def _row(family: str) -> str:
    drop_encoders(lm := tiny.build_model(family))
    traits = (dropped_prefixes(lm), any(each.num_experts for each in find_projections(lm)), find_causal_blocks(lm))
    batches = "padded" if packing_obstacle(GritModel(lm, "mean", False, torch.float32)) else "packed"
    cells = [family, f"`{type(lm).__name__}`", *("yes" if trait else "" for trait in traits), batches]
    return f"| {' | '.join(cells)} |\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(_HEADER)[0] + render())
