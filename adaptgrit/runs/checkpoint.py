"""A checkpoint: with the base model, enough to resume, merge or embed. It holds safetensors and JSON only."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self, get_args

import torch
from safetensors.torch import load_file, save_file

from adaptgrit.config.run_format import CALIBRATION_FILE, FACTORS_FILE, MANIFEST_FILE, STATE_FILE, read_records
from adaptgrit.dataset.readers.source import combine_fingerprints
from adaptgrit.dataset.splits import KnownRows
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.model.adapters.lora import (
    AdapterSpec,
    LoraWeights,
    lora_weights_from_tensors,
    lora_weights_to_tensors,
)
from adaptgrit.model.adapters.sink_change import Sink
from adaptgrit.model.base.architecture import MatrixKind
from adaptgrit.model.reference_outputs import ReferenceOutputs
from adaptgrit.objectives.retention import CachedChats
from adaptgrit.objectives.runner import MicrobatchPlan
from adaptgrit.retrieval.calibration import Calibration
from adaptgrit.runs.manifest import DAMAGE, Damaged, Manifest, read_manifest
from adaptgrit.utils.errors import summarise
from adaptgrit.utils.files import digest_of, writing_folder

# No file is named as PEFT names its own: PiSSA's factors would load on the untouched base, and be wrong there.
_PISSA_INIT = "principal.safetensors"
_ROWS = "added_rows.safetensors"
_SINK = "sink.safetensors"
_OPTIMIZER = "optimizer.safetensors"
_REFERENCE_OUTPUTS = "probes.safetensors"
_CHATS = "cached_chats.safetensors"
ROWS_FILE = "known_rows.safetensors"
CHECKPOINT_FILES = (
    MANIFEST_FILE,
    FACTORS_FILE,
    _PISSA_INIT,
    _ROWS,
    _SINK,
    _OPTIMIZER,
    _REFERENCE_OUTPUTS,
    _CHATS,
    STATE_FILE,
    ROWS_FILE,
    CALIBRATION_FILE,
)


@dataclass(frozen=True)
class TrainState:
    """Where a run stands, apart from its tensors."""

    step: int
    # By the objective's name.
    plans: dict[str, MicrobatchPlan]
    loss_scale: float
    num_processes: int
    # The held-out scores at step 0.
    initial_scores: dict[str, float] = field(default_factory=dict)
    # Whether --save_minutes alone asked for this checkpoint.
    is_timed: bool = False
    # The held-out scores at this step, if it was evaluated.
    scores: dict[str, float] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "plans": {name: plan_to_json(plan) for name, plan in self.plans.items()},
            "loss_scale": self.loss_scale,
            "num_processes": self.num_processes,
            "before": self.initial_scores,
            "after": self.scores,
            "is_timed": self.is_timed,
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        keys = ("tokens", "recompute", "kept_tokens", "lanes", "plain_blocks", "tile_tokens")
        plans = {name: MicrobatchPlan(*(plan[key] for key in keys)) for name, plan in content["plans"].items()}
        return cls(
            content["step"],
            plans,
            content["loss_scale"],
            content["num_processes"],
            content["before"],
            content["is_timed"],
            content["after"],
        )


def plan_to_json(plan: MicrobatchPlan) -> dict[str, Any]:
    """Return a plan as state.json stores it and as `adaptgrit plan --json` prints it."""
    return {
        "tokens": plan.max_tokens,
        "recompute": plan.checkpointing,
        "kept_tokens": plan.kept_tokens,
        "lanes": plan.concurrency,
        "plain_blocks": plan.plain_blocks,
        "tile_tokens": plan.tile_tokens,
    }


@dataclass(frozen=True)
class Checkpoint:
    """All that a checkpoint holds but the optimizer's state, which only a resume reads.

    `factors` are the trained adapters. `pissa_init` holds PiSSA's initial factors, from which the frozen residual is
    rebuilt; LoRA has none.
    """

    manifest: Manifest
    state: TrainState
    factors: dict[str, LoraWeights]
    pissa_init: dict[str, LoraWeights]
    reference_outputs: ReferenceOutputs
    added_rows: dict[str, torch.Tensor] = field(default_factory=dict)
    sink_changes: dict[str, LoraWeights] = field(default_factory=dict)
    # None where a run did not record them.
    known_rows: KnownRows | None = None
    # The chats of "retention", and those that are checked against the "start" and the "base". Only a resume reads them.
    cached_chats: dict[str, CachedChats] = field(default_factory=dict)
    # None unless this step was evaluated on held-out pairs, or `eval --calibrate` has been run on it.
    calibration: Calibration | None = None

    @property
    def sink(self) -> Sink | None:
        """The token that serves as the attention sink, and the fixed changes of weights that keep it one."""
        return Sink(self.manifest.sink_token, self.sink_changes) if self.manifest.sink_token else None

    @property
    def adapters(self) -> dict[str, AdapterSpec]:
        return self.manifest.adapters

    @property
    def has_diverged(self) -> bool:
        trained = [tensor for pair in self.factors.values() for tensor in pair.tensors.values()]
        is_finite = all(tensor.isfinite().all() for tensor in (*trained, *self.added_rows.values()))
        return not is_finite or self.reference_outputs.has_diverged

    def write(self, run_folder: Path, optimizer: dict[str, torch.Tensor]) -> None:
        with writing_folder(run_folder / f"checkpoint-{self.state.step}") as folder:
            self.manifest.write(folder)
            save_file(lora_weights_to_tensors(self.factors), folder / FACTORS_FILE)
            if self.pissa_init:
                save_file(lora_weights_to_tensors(self.pissa_init), folder / _PISSA_INIT)
            if self.added_rows:
                save_file(
                    {name: rows.detach().to("cpu", copy=True) for name, rows in self.added_rows.items()}, folder / _ROWS
                )
            if self.sink_changes:
                save_file(lora_weights_to_tensors(self.sink_changes), folder / _SINK)
            if self.known_rows:
                self.known_rows.write(folder / ROWS_FILE)
            if self.cached_chats:
                save_file(_chats_to_tensors(self.cached_chats), folder / _CHATS)
            if self.calibration:
                (folder / CALIBRATION_FILE).write_text(self.calibration.dumps())
            save_file(optimizer, folder / _OPTIMIZER)
            save_file(_outputs_to_tensors(self.reference_outputs), folder / _REFERENCE_OUTPUTS)
            digests = {path.name: digest_of(path) for path in sorted(folder.glob("*.safetensors"))}
            state = self.state.to_json() | {"digests": digests}
            (folder / STATE_FILE).write_text(json.dumps(state, indent=2) + "\n")


def read_checkpoint(folder: Path, resuming: bool = False) -> Checkpoint:
    """Read a checkpoint, and raise `Damaged` if a file has changed or the model in it has diverged."""
    manifest = read_manifest(folder)
    with _damage(folder):
        content = read_records(folder, with_state=True)["state"]
        digests = content["digests"]
        for name, digest in digests.items():
            # Only a resume needs the optimizer's state, so people delete it.
            if (resuming or name not in (_OPTIMIZER, _CHATS)) and digest_of(folder / Path(name).name) != digest:
                raise ValueError(f"{name} has changed since it was written")
        state = TrainState.from_json(content)
        factors = lora_weights_from_tensors(_read(folder / FACTORS_FILE))
        is_pissa = manifest.settings.adapter.init == "pissa"
        pissa_init = lora_weights_from_tensors(_read(folder / _PISSA_INIT)) if is_pissa else {}
        if is_pissa and pissa_init.keys() != factors.keys():
            raise ValueError("its adapters are not those that its manifest lists")
        if not _specs_match(manifest.adapters, factors):
            raise ValueError("its adapters are not those that its manifest describes")
        added_rows = _read(folder / _ROWS) if manifest.settings.adapter.add_tokens else {}
        sink_changes = lora_weights_from_tensors(_read(folder / _SINK)) if manifest.sink_layers else {}
        if sorted(sink_changes) != manifest.sink_layers or not sink_changes.keys() <= factors.keys():
            raise ValueError("its attention sink is not the one that its manifest lists")
        outputs = _outputs_from_tensors(_read(folder / _REFERENCE_OUTPUTS))
        known_rows = KnownRows.read(folder / ROWS_FILE)
        chats = _chats_from_tensors(_read(folder / _CHATS)) if resuming and _CHATS in digests else {}
        calibration = None if resuming else Calibration.read(folder / CALIBRATION_FILE)
        checkpoint = Checkpoint(
            manifest, state, factors, pissa_init, outputs, added_rows, sink_changes, known_rows, chats, calibration
        )
        has_diverged = checkpoint.has_diverged
    if has_diverged:
        raise Damaged(f"{folder} holds a model that has diverged.\nUse an earlier checkpoint.")
    return checkpoint


def _outputs_to_tensors(outputs: ReferenceOutputs) -> dict[str, torch.Tensor]:
    tensors = {f"ids.{number}": torch.from_numpy(tokens.ids) for number, tokens in enumerate(outputs.texts)}
    for number, tokens in enumerate(outputs.prompted):
        tensors[f"prompted_ids.{number}"] = torch.tensor(tokens.ids)
        tensors[f"prompted_mask.{number}"] = torch.tensor(tokens.mask)
    for stage, by_kind in (("untrained", outputs.untrained), ("trained", outputs.trained)):
        tensors |= {f"{stage}.{kind}": tensor for kind, tensor in by_kind.items()}
    for kind, by_block in outputs.routing.items():
        tensors[f"routing.{kind}"] = torch.stack(by_block) if by_block else torch.empty(0, dtype=torch.int64)
    tensors |= {f"int8_gap.{kind}": torch.tensor(gap) for kind, gap in outputs.int8_gap.items()}
    if outputs.adapters is not None:
        tensors["adapters"] = outputs.adapters
    return tensors


def _outputs_from_tensors(tensors: dict[str, torch.Tensor]) -> ReferenceOutputs:
    section = partial(_section, tensors)
    texts = [Tokens.masked_from(ids.tolist(), 0) for _, ids in sorted(section("ids").items())]
    masks = section("prompted_mask")
    prompted = [Tokens(ids.numpy(), masks[name].numpy()) for name, ids in sorted(section("prompted_ids").items())]
    routing = {kind: list(stacked) for kind, stacked in section("routing").items()}
    int8_gap = {kind: gap.item() for kind, gap in section("int8_gap").items()}
    untrained, trained = section("untrained"), section("trained")
    return ReferenceOutputs(texts, untrained, trained, prompted, tensors.get("adapters"), routing, int8_gap)


def _chats_to_tensors(chats: dict[str, CachedChats]) -> dict[str, torch.Tensor]:
    return {f"{name}.{key}": tensor for name, each in chats.items() for key, tensor in each.to_tensors().items()}


def _chats_from_tensors(tensors: dict[str, torch.Tensor]) -> dict[str, CachedChats]:
    names = {key.partition(".")[0] for key in tensors}
    return {name: CachedChats.from_tensors(_section(tensors, name)) for name in names}


def _section(tensors: dict[str, torch.Tensor], name: str) -> dict[str, torch.Tensor]:
    return {key.partition(".")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{name}.")}


def _specs_match(specs: dict[str, AdapterSpec], factors: dict[str, LoraWeights]) -> bool:
    """Whether these specs are valid, and give the shapes of these factors."""
    shapes = {name: each.shapes for name, each in factors.items()}
    has_known_kinds = all(spec.kind in get_args(MatrixKind) for spec in specs.values())
    return has_known_kinds and {name: spec.parameter_shapes for name, spec in specs.items()} == shapes


def read_optimizer_state(folder: Path) -> dict[str, torch.Tensor]:
    with _damage(folder):
        return _read(folder / _OPTIMIZER)


def adapters_digest(folder: Path) -> str:
    """Return a hash that tells this checkpoint's trained weights from any others, wherever it is copied."""
    with _damage(folder):
        digests = json.loads((folder / STATE_FILE).read_bytes())["digests"]
        return combine_fingerprints(*(digests.get(name) for name in (FACTORS_FILE, _PISSA_INIT, _ROWS, _SINK)))


def is_timed(folder: Path) -> bool:
    """Whether --save_minutes alone asked for this checkpoint."""
    try:
        return json.loads((folder / STATE_FILE).read_bytes())["is_timed"] is True
    except (OSError, ValueError, KeyError, TypeError):
        return False


def list_checkpoints(run_folder: Path) -> list[Path]:
    """Return a run's checkpoint folders, the oldest first."""
    found = [path for path in run_folder.glob("*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def is_checkpoint(folder: Path) -> bool:
    return (folder / STATE_FILE).exists()


def _read(path: Path) -> dict[str, torch.Tensor]:
    """Read without mapping the file, which a job on Google Drive empties when it removes the checkpoint."""
    return load_file(path, backend="pread")


@contextmanager
def _damage(folder: Path) -> Iterator[None]:
    """Report a missing or malformed file as `Damaged`."""
    try:
        yield
    except DAMAGE as error:
        raise Damaged(f"{folder} is damaged ({summarise(error)}).\nUse another checkpoint, or a backup.") from None
