"""Where a run comes from: its parent, its data, and the libraries that trained it."""

from dataclasses import dataclass, field
from importlib import metadata
from pathlib import PurePath
from typing import Any, Self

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
