"""The sizes of the suite: for a GPU, and for a test of its logic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu.managed_memory import forbid_oversubscription
from benchmarks.gpu.rows import Row
from benchmarks.harness import isolated
from benchmarks.synthetic import chat_rows, pair_rows, random_model

Rows = Iterator[Row]


@dataclass(frozen=True)
class Scale:
    folder: Path
    models: tuple[str, ...]
    caps: tuple[str, ...]
    num_rows: int
    median_tokens: int
    max_length: int
    # The lengths among which the longest that fits is sought.
    long_lengths: range
    # Overrides that give two blocks' adapters 100,000 parameters, under which bitsandbytes pages nothing.
    pageable: dict[str, int]
    # Calls a function, in a process of its own where a peak is to be measured.
    run: Callable[..., Any]
    # Where profiles are saved, if not beside the models.
    traces: Path | None = None

    def model(self, number: int = 0, **overrides: int) -> str:
        return str(self.run(random_model, self.models[number], self.folder, **overrides))

    def unified(self, num_rows: int | None = None) -> dict[str, Any]:
        """Flags for steps that each take all of some pairs and chats."""
        count = num_rows or self.num_rows
        return {
            "train_data": [pair_rows(count, self.median_tokens), chat_rows(count, self.median_tokens)],
            "batch_size": count,
            "num_processes": 1,
            "passage_max_len": self.max_length,
            "generative_max_len": self.max_length,
        }


def describe_model(name: str, config: Any) -> Row:
    """The sizes that a figure was measured at, which may differ from those that `name` was published with."""
    return {
        "model": name,
        "blocks": config.num_hidden_layers,
        "width": config.hidden_size,
        "vocabulary": config.vocab_size,
    }


def run_here(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return function(*arguments, **options)


def run_isolated(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a function in a new process, which may not oversubscribe managed memory either."""
    return isolated(_call_guarded, function, arguments, options)


def _call_guarded(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    forbid_oversubscription()
    return function(*arguments, **options)


FULL: dict[str, Any] = {
    "models": ("llama-3.1-8b", "mistral-7b"),
    "caps": ("24GB", "16GB"),
    "num_rows": 64,
    "median_tokens": 320,
    "max_length": 2048,
    "long_lengths": range(8192, 131073, 4096),
    "pageable": {},
    "run": run_isolated,
}
TOY: dict[str, Any] = {
    "models": ("toy",),
    "caps": ("4GB",),
    "num_rows": 4,
    "median_tokens": 24,
    "max_length": 96,
    "long_lengths": range(128, 513, 128),
    "pageable": {"intermediate_size": 1024},
    "run": run_here,
}
