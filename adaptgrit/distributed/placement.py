"""Where a launcher has put this process, read from the environment without importing torch."""

import os
import re
from dataclasses import dataclass

from adaptgrit.errors import InputError


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0


def find_placement() -> Placement | None:
    """None outside torchrun, accelerate launch and an srun of several tasks."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _read("RANK", "WORLD_SIZE", "LOCAL_RANK")
    # A batch script has SLURM_NTASKS too, though it is one process. Only srun sets the step's count.
    # The shell of `srun --pty` is one process too, whatever that count is.
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" and "SLURM_PTY_PORT" not in os.environ:
        return _read("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    return None


def is_main_process() -> bool:
    return (find_placement() or Placement()).rank == 0


def meeting_point() -> dict[str, str]:
    """The variables by which torch finds rank 0. Slurm sets neither, so they follow from its job."""
    found = {}
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        # The first of a list such as gpu[07-09,12],big1.
        first = re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]
        step = int(os.environ.get("SLURM_JOB_ID", 0)) + 97 * int(os.environ.get("SLURM_STEP_ID", 0))
        found = {"MASTER_ADDR": first, "MASTER_PORT": str(20_000 + step % 10_000)}
    found |= {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT") if name in os.environ}
    if len(found) < 2:
        raise InputError("WORLD_SIZE is set, but not MASTER_ADDR and MASTER_PORT.\nStart with torchrun, or unset it.")
    return found


def _read(*names: str) -> Placement:
    try:
        return Placement(*(int(os.environ.get(name, 0)) for name in names))
    except ValueError:
        raise InputError(f"{', '.join(names)} are not all numbers.\nStart with torchrun, or unset them.") from None
