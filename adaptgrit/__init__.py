"""Train adapters so that one language model both retrieves and answers.

The names in `__all__` are the public interface. Every submodule is internal.
"""

from adaptgrit.api import ask, data, embed, env, eval, generate, load, merge, mine, plan, train
from adaptgrit.errors import InputError, RunError
from adaptgrit.results import MergeResult, TrainResult

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "MergeResult",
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
    "train",
]
