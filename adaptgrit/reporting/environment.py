"""`adaptgrit env`: describes the installed versions and the hardware, for a bug report.

Only a fixed list of environment variables is read, none of which holds a token, a path or an address.
"""

import os
import platform
from importlib import metadata

import psutil

from adaptgrit.system.environment import DEVICE_VARIABLES
from adaptgrit.utils.errors import summarise
from adaptgrit.utils.sizes import format_size

_PACKAGES = (
    "adaptgrit",
    "torch",
    "transformers",
    "peft",
    "bitsandbytes",
    "trl",
    "datasets",
    "huggingface_hub",
    "liger-kernel",
)
_VARIABLES = (*DEVICE_VARIABLES, "HF_HUB_OFFLINE", "WORLD_SIZE")


def describe_environment() -> dict[str, str]:
    """Return the system, package versions, GPUs and relevant environment variables, by name."""
    facts = {"system": platform.platform(), "python": platform.python_version()}
    facts |= {name: _version(name) for name in _PACKAGES}
    num_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    facts["host"] = f"{num_cores} cores, {format_size(psutil.virtual_memory().total)}"
    try:
        facts |= _gpus()
    except Exception as error:
        # Report the error and carry on, since a broken torch may be the subject of the bug report.
        facts["gpu"] = f"unknown ({summarise(error)})"
    return facts | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _gpus() -> dict[str, str]:
    import torch

    found = {}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        found[f"gpu {index}"] = f"{gpu.name}, sm{gpu.major}{gpu.minor}, {format_size(gpu.total_memory)}"
    return {"cuda": torch.version.cuda or "none"} | (found or {"gpu": "none"})
