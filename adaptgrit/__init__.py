"""Train adapters so that one language model both retrieves and answers.

The names in `__all__` are the public interface. Every submodule is internal.
"""

import logging
from typing import TYPE_CHECKING, Any

from adaptgrit.api import ask, data, embed, env, eval, generate, load, merge, mine, plan, serve, synthesize, train
from adaptgrit.utils.errors import InputError, RunError
from adaptgrit.utils.errors import refuse_windows as _refuse_windows
from adaptgrit.utils.results import MergeResult, TrainResult

if TYPE_CHECKING:
    from adaptgrit.inference.model import Model

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "MergeResult",
    "Model",
    "RunError",
    "TrainResult",
    "ask",
    "data",
    "embed",
    "env",
    "eval",
    "generate",
    "load",
    "merge",
    "mine",
    "plan",
    "serve",
    "synthesize",
    "train",
]

# On a CPU with AVX-512 bf16, importing bitsandbytes searches the Hub for a kernel that we never call, and warns.
# Filter that warning out.
for _logger in ("bitsandbytes.backends.cpu.ops", "kernels._internals.hf_hub"):
    logging.getLogger(_logger).addFilter(
        lambda record: (
            not any(kernel in str(record.msg) for kernel in ("gemm_4bit_forward", "quantization-bitsandbytes"))
        )
    )


def __getattr__(name: str) -> Any:
    # Import Model lazily: it needs torch, which takes seconds to import.
    if name != "Model":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _refuse_windows()

    from adaptgrit.inference.model import Model

    return Model
