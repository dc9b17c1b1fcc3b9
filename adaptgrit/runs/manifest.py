"""adaptgrit.json, which describes a run and where it comes from. No later command asks the user for what it holds."""

import json
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path, PurePath
from typing import Any, Self

from safetensors import SafetensorError

from adaptgrit.config.flags import flags_of, flatten, from_keywords
from adaptgrit.config.run_format import FORMAT_VERSION, MANIFEST_FILE, read_records
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.answer_prompt import AnswerPrompt
from adaptgrit.model.adapters.lora import AdapterSpec
from adaptgrit.model.base.pretrained import BaseRecord
from adaptgrit.utils.errors import InputError, summarise
from adaptgrit.utils.files import writing_file

_LIBRARIES = ("adaptgrit", "torch", "transformers", "tokenizers", "peft", "bitsandbytes")
_DIGITS_SHOWN = 12
# The fields of `Manifest` that are stored as they are. They are spelled out, so that no rename changes a file unseen.
_PLAIN_KEYS = (
    *("not_inherited", "base_fingerprint", "has_head", "is_wrapper", "has_peft_adapter", "peft_targets", "transposed"),
    *("data_fingerprints", "retention_fingerprints", "held_out_fingerprints", "example_fingerprints"),
    *("splits_by_order", "prompts", "chat_template", "named_templates", "eos_token", "stop_tokens"),
    *("sink_token", "sink_layers", "sink_failure"),
)
# What reading a missing or malformed file raises. Any other OSError may be transient, and is no damage.
DAMAGE = (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, OverflowError, SafetensorError)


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


@cache
def library_versions() -> dict[str, str]:
    """Return the version of each installed library that a run's result depends on."""
    return {name: each.version for name in _LIBRARIES for each in list(metadata.distributions(name=name))[:1]}


class Damaged(InputError):
    """A file of a run is not as it was written."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The resolved settings, and what was found out in applying them."""

    settings: TrainConfig
    # The settings that a run with --init_from chooses anew, such as a learning rate that this run chose for itself.
    not_inherited: list[str] = field(default_factory=list)
    lineage: Lineage = field(default_factory=Lineage)

    base_fingerprint: str
    base_record: BaseRecord
    has_head: bool
    # Whether the base is a multimodal checkpoint, whose vision and audio encoders the run left out.
    is_wrapper: bool = False

    # By the full name of the adapted layer.
    adapters: dict[str, AdapterSpec]
    # Whether PEFT can express what the run trains, so that it has an adapter folder, and what PEFT needs to load that.
    has_peft_adapter: bool = True
    peft_targets: list[str]
    transposed: bool

    # A hash of each source's rows: those of --train_data, those of --retention_data, and those that were evaluated on.
    data_fingerprints: list[str]
    retention_fingerprints: list[str] = field(default_factory=list)
    held_out_fingerprints: list[str] | None = None
    # A hash of each training source's tokenised examples. This and the last are None if they are not known.
    example_fingerprints: list[str] | None = None
    # Whether --eval_fraction chose its rows by their order, and not by their texts. A resumed run keeps its way.
    splits_by_order: bool = False

    # What the exported model puts before a "query" and a "document": the instruction and its separator.
    prompts: dict[str, str]
    # None where the run neither used nor set a template, so that the base's stays.
    chat_template: str | None
    # The templates for other uses, such as tool_use, that came with --init_from or that --system has changed.
    named_templates: dict[str, str] = field(default_factory=dict)
    eos_token: str
    stop_tokens: list[str]
    # The prompt in which grounded rows were trained, and which `ask` therefore sends.
    answer_prompt: AnswerPrompt = field(default_factory=AnswerPrompt)

    # The token that begins every embedded text, and the layers whose fixed changes keep it an attention sink.
    sink_token: str | None = None
    sink_layers: list[str] = field(default_factory=list)
    # Why the run goes without a sink that it tried to keep.
    sink_failure: str | None = None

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

    @property
    def targets(self) -> list[str]:
        return list(self.adapters)

    @property
    def adapted_embedding(self) -> str | None:
        """The embedding's name, if it has an adapter."""
        return next((name for name, spec in self.adapters.items() if spec.kind == "embedding"), None)

    def write(self, folder: Path) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "settings": flatten(self.settings),
            **{key: getattr(self, key) for key in _PLAIN_KEYS},
            "targets": self.targets,
            "adapters": {
                name: {"kind": it.kind, "shape": it.shape, "rank": it.rank, "scale": it.scale, "dora": it.use_dora}
                for name, it in self.adapters.items()
            },
            "base": self.base_record.to_json(),
            "answer_prompt": self.answer_prompt.to_json(),
            "lineage": self.lineage.to_json(),
        }
        with writing_file(folder / MANIFEST_FILE) as path:
            path.write_text(json.dumps(content, indent=2) + "\n")

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(
            settings=from_keywords(TrainConfig, **content["settings"]),
            **{key: content[key] for key in _PLAIN_KEYS},
            adapters={
                name: AdapterSpec(it["kind"], tuple(it["shape"]), int(it["rank"]), float(it["scale"]), it["dora"])
                for name, it in content["adapters"].items()
            },
            base_record=BaseRecord.from_json(content["base"]),
            answer_prompt=AnswerPrompt.from_json(content["answer_prompt"]),
            lineage=Lineage.from_json(content["lineage"]),
        )


def read_manifest(folder: Path) -> Manifest:
    """Read the manifest of a run or a checkpoint. Raise `Damaged` if it cannot be read."""
    path = folder / MANIFEST_FILE
    try:
        content = read_records(folder)
        if content["format_version"] > FORMAT_VERSION:
            novelty = f"format {content['format_version']}"
        elif unknown := content["settings"].keys() - flags_of(TrainConfig).keys():
            novelty = f"the setting {min(unknown)!r}"
        else:
            return Manifest.from_json(content)
    except DAMAGE as error:
        raise Damaged(f"{path} is damaged ({summarise(error)}).\nUse another checkpoint, or a backup.") from None
    raise InputError(f"{path} has {novelty}, which is newer than this adaptgrit.\nUpgrade adaptgrit.")
