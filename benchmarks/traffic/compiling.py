"""Compiles the Triton kernels of a real step, with its real arguments, for GPUs that need not be present."""

from typing import Any

from adaptgrit.objectives.runner import MicrobatchPlan
from benchmarks.traffic.counter import counting
from benchmarks.traffic.ours import build_module, take_step
from benchmarks.traffic.triton_kernels import compile_kernel, intercepting_launches
from benchmarks.traffic.work import Work

# By compute capability: the dtype that a run takes, and the shared memory that a block of threads may have.
TARGETS = {75: ("fp16", 64 * 1024), 89: ("bf16", 99 * 1024), 90: ("bf16", 227 * 1024)}


def compile_step(work: Work, capability: int) -> dict[str, int]:
    """Return the most shared memory that each kernel takes, by name. A kernel that does not compile raises."""
    shared: dict[str, int] = {}

    def compile_launch(kernel: Any, arguments: dict[str, Any], options: dict[str, Any]) -> None:
        compiled = compile_kernel(kernel, arguments, options)
        assert compiled.asm["cubin"]
        shared[kernel.__name__] = max(compiled.metadata.shared, shared.get(kernel.__name__, 0))

    module = build_module(work, MicrobatchPlan(work.num_tokens), with_liger=True, dtype=TARGETS[capability][0])
    with counting(), intercepting_launches(compile_launch, capability):
        take_step(module, work)
    return shared
