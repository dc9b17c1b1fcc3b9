"""The environment variables that tune the devices. This module is read without importing torch."""

import os

ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", *ALLOCATOR_VARIABLES, "OMP_NUM_THREADS")


def worker_variables(num_processes: int) -> dict[str, str]:
    """Return the defaults that divide this machine's CPU threads among the processes of a run."""
    return {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // num_processes))}
