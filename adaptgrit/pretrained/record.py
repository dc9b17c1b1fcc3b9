"""What a run records of how it loaded its base, so that it is rebuilt in the same way whatever the defaults become."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class BaseRecord:
    # The class whose module names the adapters use.
    architecture: str
    # The projections that were frozen in 4 bits.
    quantised: tuple[str, ...]
    # The stored keys that load under another name, with * for the number of a block or an expert.
    key_mapping: dict[str, str]

    def to_json(self) -> dict[str, Any]:
        return {"architecture": self.architecture, "quantised": self.quantised, "key_mapping": self.key_mapping}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "BaseRecord":
        return cls(content["architecture"], tuple(content["quantised"]), dict(content["key_mapping"]))
