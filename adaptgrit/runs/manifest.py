"""adaptgrit.json, which describes a run and where it comes from. No later command asks the user for what it holds."""

import json
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path, PurePath
from typing import Any, Self

from adaptgrit.config.flags import build, convert_values, flags_of, flatten
from adaptgrit.config.run_format import MANIFEST_FILE, MEANING_OF_ABSENT
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.answer_prompt import AnswerPrompt
from adaptgrit.model.adapters.lora import AdapterSpec
from adaptgrit.model.base.pretrained import BaseRecord
from adaptgrit.utils.errors import InputError, summarise
from adaptgrit.utils.files import writing_file

_LIBRARIES = ("adaptgrit", "torch", "transformers", "tokenizers", "peft", "bitsandbytes")
_DIGITS_SHOWN = 12


@dataclass(frozen=True)
class Lineage:
    # The folder that --init_from led to, and a hash of the adapters in it.
    parent: str | None = None
    parent_digest: str | None = None
    # The fingerprint of each source's rows, by its name.
    train_data: dict[str, str] = field(default_factory=dict)
    eval_data: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    # Whether an ancestor learned each skill. The model keeps it, even if this run has no data for it.
    inherits_embedding: bool = False
    inherits_generation: bool = False

    def describe(self, with_paths: bool) -> dict[str, str]:
        """Return its facts by title. What may be published leaves out the local paths."""

        def named(name: str, digest: str, num_parts: int = 1) -> str:
            shown = name if with_paths else "/".join(PurePath(name).parts[-num_parts:])
            return f"{shown} ({digest[:_DIGITS_SHOWN]})"

        facts = {
            "Continues": named(self.parent, self.parent_digest or "", 2) if self.parent else "",
            "Trained on": ", ".join(named(*source) for source in self.train_data.items()),
            "Evaluated on": ", ".join(named(*source) for source in self.eval_data.items()),
            "Libraries": ", ".join(f"{name} {version}" for name, version in self.versions.items()),
        }
        return {title: fact for title, fact in facts.items() if fact}

    def to_json(self) -> dict[str, Any]:
        return {
            "parent": self.parent and {"checkpoint": self.parent, "digest": self.parent_digest},
            "train_data": self.train_data,
            "eval_data": self.eval_data,
            "versions": self.versions,
            "inherits": {"embedding": self.inherits_embedding, "generation": self.inherits_generation},
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        parent = content["parent"] or {}
        return cls(
            parent.get("checkpoint"),
            parent.get("digest"),
            dict(content["train_data"]),
            dict(content["eval_data"]),
            dict(content["versions"]),
            bool(content["inherits"]["embedding"]),
            bool(content["inherits"]["generation"]),
        )


def library_versions() -> dict[str, str]:
    """Return the version of each installed library that a run's result depends on."""
    return {name: each.version for name in _LIBRARIES for each in list(metadata.distributions(name=name))[:1]}


# Covers the run folder and its checkpoints. Raising it takes a migration from every earlier version.
FORMAT_VERSION = 1


class Damaged(InputError):
    """A file of a run is not as it was written."""


@dataclass(frozen=True)
class Manifest:
    """The resolved settings, and what was found out in applying them."""

    settings: TrainConfig
    base_fingerprint: str
    data_fingerprints: list[str]
    has_head: bool
    # The full names of the adapted layers, and what PEFT needs in order to find them.
    targets: list[str]
    peft_targets: list[str]
    transposed: bool
    # What the exported model puts before a "query" and a "document": the instruction and its separator.
    prompts: dict[str, str]
    # None where the run neither used nor set a template, so that the base's stays.
    chat_template: str | None
    eos_token: str
    stop_tokens: list[str]
    # The embedding's name, if it is among the targets.
    adapted_embedding: str | None = None
    # Of the rows that the run's held-out scores were taken on. None where a run did not record them.
    held_out_fingerprints: list[str] | None = None
    # By the name of the adapted layer. None where a run did not record them; see `Checkpoint.adapters`.
    adapters: dict[str, AdapterSpec] | None = None
    # The token that begins every embedded text, and the layers whose fixed changes keep it an attention sink.
    sink_token: str | None = None
    sink_layers: list[str] = field(default_factory=list)
    # Why the run goes without a sink that it tried to keep.
    sink_failure: str | None = None
    # None where a run did not record it; see `BaseModel.is_legacy`.
    base_record: BaseRecord | None = None
    # Whether the base is a multimodal wrapper, whose towers the run left out.
    is_wrapper: bool = False
    # Whether PEFT can express what the run trains, so that it has an adapter folder.
    has_peft_adapter: bool = True
    # The templates for other uses, such as tool_use, that came with the adapter of --init_from.
    named_templates: dict[str, str] = field(default_factory=dict)
    # The prompt in which grounded rows were trained, and which `ask` therefore sends.
    answer_prompt: AnswerPrompt = field(default_factory=AnswerPrompt)
    # A hash of each source's tokenised examples. None where a run did not record them.
    example_fingerprints: list[str] | None = None
    # Empty where a run did not record it.
    lineage: Lineage = field(default_factory=Lineage)
    # Whether --eval_fraction chose its rows by their order, and not by their texts. A resumed run keeps its way.
    splits_by_order: bool = False
    # Of the sources of --retention_data.
    retention_fingerprints: list[str] = field(default_factory=list)
    # Whether the run chose its own learning rate, which a run that continues it then does too.
    has_auto_rate: bool = False

    @property
    def embeds(self) -> bool:
        """Whether the model has learned to embed, in this run or an earlier one."""
        return self.settings.objective.embeds or self.lineage.inherits_embedding

    @property
    def generates(self) -> bool:
        return self.settings.objective.generates or self.lineage.inherits_generation

    @property
    def skills(self) -> str:
        """The --mode that trains all that the model has learned."""
        return "unified" if self.embeds and self.generates else self.settings.objective.mode

    def write(self, folder: Path) -> None:
        with writing_file(folder / MANIFEST_FILE) as path:
            path.write_text(json.dumps(_to_json(self), indent=2) + "\n")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) > FORMAT_VERSION:
            novelty = f"format {version}"
        elif unknown := content["settings"].keys() - flags_of(TrainConfig).keys():
            novelty = f"the setting {min(unknown)!r}"
        else:
            return _from_json(content)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise Damaged(f"{path} is damaged ({summarise(error)}).\nUse another checkpoint, or a backup.") from None
    raise InputError(f"{path} has {novelty}, which is newer than this adaptgrit.\nUpgrade adaptgrit.")


def _to_json(manifest: Manifest) -> dict[str, Any]:
    """The stored keys are spelled out, so that no rename in the code changes a file."""
    adapters = {
        name: {"kind": spec.kind, "shape": spec.shape, "rank": spec.rank, "scale": spec.scale, "dora": spec.use_dora}
        for name, spec in (manifest.adapters or {}).items()
    }
    return {
        "format_version": FORMAT_VERSION,
        "settings": flatten(manifest.settings),
        "base_fingerprint": manifest.base_fingerprint,
        "data_fingerprints": manifest.data_fingerprints,
        "has_head": manifest.has_head,
        "targets": manifest.targets,
        "peft_targets": manifest.peft_targets,
        "transposed": manifest.transposed,
        "prompts": manifest.prompts,
        "chat_template": manifest.chat_template,
        "eos_token": manifest.eos_token,
        "stop_tokens": manifest.stop_tokens,
        "adapted_embedding": manifest.adapted_embedding,
        "held_out_fingerprints": manifest.held_out_fingerprints,
        "adapters": adapters or None,
        "sink_token": manifest.sink_token,
        "sink_layers": manifest.sink_layers,
        "sink_failure": manifest.sink_failure,
        "base": manifest.base_record and manifest.base_record.to_json(),
        "is_wrapper": manifest.is_wrapper,
        "has_peft_adapter": manifest.has_peft_adapter,
        "named_templates": manifest.named_templates,
        "answer_prompt": manifest.answer_prompt.to_json(),
        "example_fingerprints": manifest.example_fingerprints,
        "lineage": manifest.lineage.to_json(),
        "splits_by_order": manifest.splits_by_order,
        "retention_fingerprints": manifest.retention_fingerprints,
        "has_auto_rate": manifest.has_auto_rate,
    }


def _from_json(content: dict[str, Any]) -> Manifest:
    adapters = {
        name: AdapterSpec(spec["kind"], tuple(spec["shape"]), int(spec["rank"]), float(spec["scale"]), spec["dora"])
        for name, spec in (content.get("adapters") or {}).items()
    }
    return Manifest(
        settings=build(TrainConfig, convert_values(MEANING_OF_ABSENT | content["settings"], TrainConfig)),
        base_fingerprint=content["base_fingerprint"],
        data_fingerprints=content["data_fingerprints"],
        has_head=content["has_head"],
        targets=content["targets"],
        peft_targets=content["peft_targets"],
        transposed=content["transposed"],
        prompts=content["prompts"],
        chat_template=content["chat_template"],
        eos_token=content["eos_token"],
        stop_tokens=content["stop_tokens"],
        adapted_embedding=content.get("adapted_embedding"),
        held_out_fingerprints=content.get("held_out_fingerprints"),
        adapters=adapters or None,
        sink_token=content.get("sink_token"),
        sink_layers=content.get("sink_layers", []),
        sink_failure=content.get("sink_failure"),
        answer_prompt=AnswerPrompt.from_json(content.get("answer_prompt")),
        example_fingerprints=content.get("example_fingerprints"),
        lineage=Lineage.from_json(content["lineage"]) if "lineage" in content else Lineage(),
        splits_by_order=content.get("splits_by_order", True),
        retention_fingerprints=content.get("retention_fingerprints", []),
        has_auto_rate=content.get("has_auto_rate", False),
        named_templates=dict(content.get("named_templates", {})),
        base_record=BaseRecord.from_json(content["base"]) if content.get("base") else None,
        is_wrapper=content.get("is_wrapper", False),
        has_peft_adapter=content.get("has_peft_adapter", not content["settings"].get("add_tokens")),
    )
