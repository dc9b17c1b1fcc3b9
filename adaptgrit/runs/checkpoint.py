"""A checkpoint: with the base model, enough to resume, merge or embed. It holds safetensors and JSON only."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, get_args

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from adaptgrit.config.run_format import MANIFEST_FILE
from adaptgrit.dataset.readers.source import combine_fingerprints
from adaptgrit.dataset.splits import KnownRows
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.model.adapters.lora import AdapterSpec, Factors, factors_from_tensors, factors_to_tensors, spec_for
from adaptgrit.model.adapters.sink_change import Sink
from adaptgrit.model.base.architecture import MatrixKind
from adaptgrit.model.reference_outputs import ProbeRecord
from adaptgrit.objectives.registry import OBJECTIVES
from adaptgrit.objectives.retention import CachedChats
from adaptgrit.objectives.runner import MicrobatchPlan
from adaptgrit.runs.manifest import Damaged, Manifest, read_manifest
from adaptgrit.utils.errors import InputError, summarise
from adaptgrit.utils.files import digest_of, writing_folder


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

    def to_json(self) -> dict[str, Any]:
        stored_names = {kind.name: kind.stored_name() for kind in OBJECTIVES}
        return {
            "step": self.step,
            "fit": {stored_names[name]: plan_to_json(plan) for name, plan in self.plans.items()},
            "loss_scale": self.loss_scale,
            "num_processes": self.num_processes,
            "before": self.initial_scores,
            "is_timed": self.is_timed,
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        names = {kind.stored_name(): kind.name for kind in OBJECTIVES}
        return cls(
            step=content["step"],
            plans={names.get(stored, stored): _plan_from_json(plan) for stored, plan in content["fit"].items()},
            loss_scale=content["loss_scale"],
            num_processes=content["num_processes"],
            initial_scores=content.get("before", {}),
            is_timed=content.get("is_timed", False),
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


def _plan_from_json(content: Mapping[str, Any]) -> MicrobatchPlan:
    return MicrobatchPlan(
        content["tokens"],
        content["recompute"],
        content["kept_tokens"],
        content.get("lanes", 1),
        content.get("plain_blocks", 0),
        content.get("tile_tokens", 0),
    )


# None is named as PEFT names its files: PiSSA's factors would load on the untouched base, and be wrong there.
_FACTORS = "factors.safetensors"
_PRINCIPAL = "principal.safetensors"
_ROWS = "added_rows.safetensors"
_SINK = "sink.safetensors"
_OPTIMIZER = "optimizer.safetensors"
_PROBES = "probes.safetensors"
_CHATS = "cached_chats.safetensors"
_STATE = "state.json"
ROWS_FILE = "known_rows.safetensors"
CHECKPOINT_FILES = (MANIFEST_FILE, _FACTORS, _PRINCIPAL, _ROWS, _SINK, _OPTIMIZER, _PROBES, _CHATS, _STATE, ROWS_FILE)


@dataclass(frozen=True)
class Checkpoint:
    """All that a checkpoint holds but the optimizer's state, which only a resume reads.

    `factors` are the trained adapters. `principal` holds PiSSA's initial factors, from which the frozen residual is
    rebuilt; LoRA has none.
    """

    manifest: Manifest
    state: TrainState
    factors: dict[str, Factors]
    principal: dict[str, Factors]
    probes: ProbeRecord
    added_rows: dict[str, torch.Tensor] = field(default_factory=dict)
    sink_changes: dict[str, Factors] = field(default_factory=dict)
    # None where a run did not record them.
    known_rows: KnownRows | None = None
    # The chats of "retention", and those that are checked against the "start" and the "base". Only a resume reads them.
    cached_chats: dict[str, CachedChats] = field(default_factory=dict)

    @property
    def sink(self) -> Sink | None:
        return Sink(self.manifest.sink_token, self.sink_changes) if self.manifest.sink_token else None

    @cached_property
    def adapters(self) -> dict[str, AdapterSpec]:
        """The adapters' specs. A manifest without them had one rank and one scale, and its factors show the shapes."""
        manifest = self.manifest
        if manifest.adapters is not None:
            return manifest.adapters
        specs = {}
        for name in manifest.targets:
            # A projection lies in a numbered block, and the LM head does not.
            kind: MatrixKind = "linear" if re.search(r"\.\d+\.", name) else "head"
            shape = len(self.factors[name].b), self.factors[name].a.shape[1]
            kind = "embedding" if name == manifest.adapted_embedding else kind
            specs[name] = spec_for(name, kind, shape, manifest.settings.adapter)
        return specs

    @property
    def has_diverged(self) -> bool:
        trained = [tensor for pair in self.factors.values() for tensor in pair.tensors.values()]
        is_finite = all(tensor.isfinite().all() for tensor in (*trained, *self.added_rows.values()))
        return not is_finite or self.probes.has_diverged

    def write(self, run_folder: Path, optimizer: dict[str, torch.Tensor]) -> None:
        probes = {f"ids.{number}": torch.from_numpy(tokens.ids) for number, tokens in enumerate(self.probes.texts)}
        for number, tokens in enumerate(self.probes.prompted):
            probes[f"prompted_ids.{number}"] = torch.tensor(tokens.ids)
            probes[f"prompted_mask.{number}"] = torch.tensor(tokens.mask)
        for stage, outputs in (("untrained", self.probes.untrained), ("trained", self.probes.trained)):
            probes |= {f"{stage}.{name}": tensor for name, tensor in outputs.items()}
        for kind, by_block in self.probes.routing.items():
            probes[f"routing.{kind}"] = torch.stack(by_block) if by_block else torch.empty(0, dtype=torch.int64)
        if self.probes.adapters is not None:
            probes["adapters"] = self.probes.adapters
        with writing_folder(run_folder / f"checkpoint-{self.state.step}") as folder:
            self.manifest.write(folder)
            save_file(factors_to_tensors(self.factors), folder / _FACTORS)
            if self.principal:
                save_file(factors_to_tensors(self.principal), folder / _PRINCIPAL)
            if self.added_rows:
                save_file(
                    {name: rows.detach().to("cpu", copy=True) for name, rows in self.added_rows.items()}, folder / _ROWS
                )
            if self.sink_changes:
                save_file(factors_to_tensors(self.sink_changes), folder / _SINK)
            if self.known_rows:
                self.known_rows.write(folder / ROWS_FILE)
            if self.cached_chats:
                save_file(_chats_to_tensors(self.cached_chats), folder / _CHATS)
            save_file(optimizer, folder / _OPTIMIZER)
            save_file(probes, folder / _PROBES)
            digests = {path.name: digest_of(path) for path in sorted(folder.glob("*.safetensors"))}
            state = self.state.to_json() | {"digests": digests}
            (folder / _STATE).write_text(json.dumps(state, indent=2) + "\n")


def read_checkpoint(folder: Path, resuming: bool = False) -> Checkpoint:
    """Read a checkpoint, and raise `Damaged` if a file has changed or the model in it has diverged."""
    manifest = read_manifest(folder)
    with _damage(folder):
        content = json.loads((folder / _STATE).read_bytes())
        digests = content.pop("digests")
        for name, digest in digests.items():
            # Only a resume needs the optimizer's state, so people delete it.
            if (resuming or name not in (_OPTIMIZER, _CHATS)) and digest_of(folder / Path(name).name) != digest:
                raise ValueError(f"{name} has changed since it was written")
        state = TrainState.from_json(content)
        factors = factors_from_tensors(_read(folder / _FACTORS))
        has_principal = manifest.settings.adapter.init == "pissa"
        principal = factors_from_tensors(_read(folder / _PRINCIPAL)) if has_principal else {}
        if {*factors} != {*manifest.targets} or (has_principal and {*principal} != {*factors}):
            raise ValueError("its adapters are not those that its manifest lists")
        if manifest.adapters is not None and not _specs_match(manifest.adapters, factors):
            raise ValueError("its adapters are not those that its manifest describes")
        added_rows = _read(folder / _ROWS) if manifest.settings.adapter.add_tokens else {}
        sink_changes = factors_from_tensors(_read(folder / _SINK)) if manifest.sink_layers else {}
        if sorted(sink_changes) != manifest.sink_layers or not sink_changes.keys() <= factors.keys():
            raise ValueError("its attention sink is not the one that its manifest lists")
        tensors = _read(folder / _PROBES)
        section = partial(_section, tensors)
        texts = [Tokens.masked_from(ids.tolist(), 0) for _, ids in sorted(section("ids").items())]
        masks = section("prompted_mask")
        prompted = [Tokens(ids.numpy(), masks[name].numpy()) for name, ids in sorted(section("prompted_ids").items())]
        routing = {kind: list(stacked) for kind, stacked in section("routing").items()}
        untrained, trained = section("untrained"), section("trained")
        probes = ProbeRecord(texts, untrained, trained, prompted, tensors.get("adapters"), routing)
        known_rows = KnownRows.read(folder / ROWS_FILE)
        chats = _chats_from_tensors(_read(folder / _CHATS)) if resuming and _CHATS in digests else {}
        checkpoint = Checkpoint(
            manifest, state, factors, principal, probes, added_rows, sink_changes, known_rows, chats
        )
        has_diverged = checkpoint.has_diverged
    if has_diverged:
        raise Damaged(f"{folder} holds a model that has diverged.\nUse an earlier checkpoint.")
    return checkpoint


def _chats_to_tensors(chats: dict[str, CachedChats]) -> dict[str, torch.Tensor]:
    return {f"{name}.{key}": tensor for name, each in chats.items() for key, tensor in each.to_tensors().items()}


def _chats_from_tensors(tensors: dict[str, torch.Tensor]) -> dict[str, CachedChats]:
    names = {key.partition(".")[0] for key in tensors}
    return {name: CachedChats.from_tensors(_section(tensors, name)) for name in names}


def _section(tensors: dict[str, torch.Tensor], name: str) -> dict[str, torch.Tensor]:
    return {key.partition(".")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{name}.")}


def _specs_match(specs: dict[str, AdapterSpec], factors: dict[str, Factors]) -> bool:
    """Whether these specs are valid, and give the shapes of these factors."""
    shapes = {name: [tuple(tensor.shape) for tensor in each.tensors.values()] for name, each in factors.items()}
    has_known_kinds = all(spec.kind in get_args(MatrixKind) for spec in specs.values())
    return has_known_kinds and {name: spec.parameter_shapes for name, spec in specs.items()} == shapes


def read_optimizer_state(folder: Path) -> dict[str, torch.Tensor]:
    with _damage(folder):
        return _read(folder / _OPTIMIZER)


def adapters_digest(folder: Path) -> str:
    """Return a hash that tells this checkpoint's trained weights from any others, wherever it is copied."""
    with _damage(folder):
        digests = json.loads((folder / _STATE).read_bytes())["digests"]
        return combine_fingerprints(*(digests.get(name) for name in (_FACTORS, _PRINCIPAL, _ROWS, _SINK)))


def is_timed(folder: Path) -> bool:
    """Whether --save_minutes alone asked for this checkpoint."""
    try:
        return json.loads((folder / _STATE).read_bytes())["is_timed"] is True
    except (OSError, ValueError, KeyError, TypeError):
        return False


def list_checkpoints(run_folder: Path) -> list[Path]:
    """Return a run's checkpoint folders, the oldest first."""
    found = [(match, path) for path in run_folder.glob("*") if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))]
    return [path for _, path in sorted(found, key=lambda entry: int(entry[0][1]))]


def is_checkpoint(folder: Path) -> bool:
    return (folder / _STATE).exists()


def find_checkpoint(name: str) -> Path:
    """Return the folder itself if it is a checkpoint, or else the newest checkpoint of its run."""
    folder = Path(name).expanduser()
    if not (folder / MANIFEST_FILE).is_file():
        problem = f"has no {MANIFEST_FILE}" if folder.is_dir() else "is not a folder"
        raise InputError(f"{name} {problem}.\nGive the --output_dir of `adaptgrit train`, or one of its checkpoints.")
    if is_checkpoint(folder):
        return folder
    if not (checkpoints := list_checkpoints(folder)):
        raise InputError(f"{name} has no checkpoint yet.\nLet the run reach --save_steps or its last step.")
    return checkpoints[-1]


def _read(path: Path) -> dict[str, torch.Tensor]:
    """Read without mapping the file, which a job on Google Drive empties when it removes the checkpoint."""
    return load_file(path, backend="pread")


@contextmanager
def _damage(folder: Path) -> Iterator[None]:
    """Report a missing or malformed file as `Damaged`. Any other OSError may be transient, and is no damage."""
    try:
        yield
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise Damaged(f"{folder} is damaged ({summarise(error)}).\nUse another checkpoint, or a backup.") from None
