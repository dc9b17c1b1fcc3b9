"""The environment variables that tune the devices and give a process its rank. Reading them needs no torch."""

import os
import re
from dataclasses import dataclass

from adaptgrit.utils.errors import InputError

ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", *ALLOCATOR_VARIABLES, "OMP_NUM_THREADS")


def worker_variables(num_processes: int) -> dict[str, str]:
    """Return the defaults that divide this machine's CPU threads among the processes of a run."""
    return {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // num_processes))}


@dataclass(frozen=True)
class Placement:
    """A process's global rank, the world size, and its rank within its node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0


def find_placement() -> Placement | None:
    """Return this process's placement, or None unless torchrun, accelerate launch or a multi-task srun started it."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _read_placement("RANK", "WORLD_SIZE", "LOCAL_RANK")
    # SLURM_NTASKS is also set in a batch script, which is one process. Only srun sets SLURM_STEP_NUM_TASKS.
    # The shell of `srun --pty` is also one process, whatever the number of tasks.
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" and "SLURM_PTY_PORT" not in os.environ:
        return _read_placement("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    return None


def is_main_process() -> bool:
    return (find_placement() or Placement()).rank == 0


def meeting_point() -> dict[str, str]:
    """Return MASTER_ADDR and MASTER_PORT, the rendezvous address at which torch finds rank 0.

    Slurm sets neither, so they are derived from its node list and its job and step ids. Variables that are already set
    take precedence.
    """
    found = {}
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        # Take the first host of a node list such as gpu[07-09,12],big1.
        first = re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]
        step = int(os.environ.get("SLURM_JOB_ID", 0)) + 97 * int(os.environ.get("SLURM_STEP_ID", 0))
        found = {"MASTER_ADDR": first, "MASTER_PORT": str(20_000 + step % 10_000)}
    found |= {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT") if name in os.environ}
    if len(found) < 2:
        raise InputError("WORLD_SIZE is set, but not MASTER_ADDR and MASTER_PORT.\nStart with torchrun, or unset it.")
    return found


def _read_placement(*names: str) -> Placement:
    try:
        return Placement(*(int(os.environ.get(name, 0)) for name in names))
    except ValueError:
        raise InputError(f"{', '.join(names)} are not all numbers.\nStart with torchrun, or unset them.") from None
