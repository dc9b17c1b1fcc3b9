"""How a model turns a text into a vector."""

from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from adaptgrit.config.flags import flatten
from adaptgrit.config.settings import Pooling, TrainConfig, check_pooling
from adaptgrit.errors import InputError


@dataclass(frozen=True)
class EmbeddingSpec:
    """The resolved values of the flags of the same names. None of them is "auto"."""

    attn: Literal["bbcc", "cccc"]
    pooling_method: Pooling
    query_instruction: str
    passage_instruction: str
    instruction_separator: str
    embedding_template: Literal["plain", "gritlm"] | None
    pool_instruction: bool
    query_max_len: int
    passage_max_len: int
    split_special_tokens: bool = True
    # Not a flag: the token that begins every text, where the attention sink is kept.
    sink_token: str | None = None

    def __post_init__(self) -> None:
        check_pooling(self.pooling_method, self.attn)
        if self.sink_token and self.pooling_method == "cls":
            raise InputError(
                "--pooling_method cls would pool this model's attention sink, which is the same for every text.\n"
                "Use another --pooling_method."
            )

    @classmethod
    def of(cls, config: TrainConfig, sink_token: str | None = None) -> Self:
        """Take them from the settings of a run, once these are adapted to its base."""
        flags: dict[str, Any] = flatten(config) | {"sink_token": sink_token}
        return cls(**{field.name: flags[field.name] for field in fields(cls)})

    @property
    def is_causal(self) -> bool:
        return self.attn == "cccc"
