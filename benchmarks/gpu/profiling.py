"""Profiles one QLoRA step, which shows where its time goes."""

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.rows import Row
from benchmarks.gpu.scale import Rows, Scale
from benchmarks.gpu.throughput import describe_step, training_alone, work_alone
from benchmarks.speed.work import now

_NUM_KERNELS_LISTED = 30


def one_step(scale: Scale) -> Rows:
    """Yield the time of the step that `our_speed` times, and its costliest kernels. Then save a trace for Perfetto."""
    work, activities = work_alone(scale), torch.profiler.supported_activities()
    with training_alone(work) as trainer:
        yield describe_step(scale, work, trainer)
        trainer.module.train_step(trainer.schedule.batch(1), 0.0)
        with profile(activities=activities) as profiler:
            start = now()
            trainer.module.train_step(trainer.schedule.batch(2), 0.0)
            seconds = now() - start
    on_gpu = ProfilerActivity.CUDA in activities
    kernels = _costliest_first(profiler, on_gpu)
    busy_seconds = sum(row["seconds"] for row in kernels)
    yield {"step_seconds": seconds, "busy_seconds": busy_seconds, "on_gpu": on_gpu, "passed": busy_seconds > 0}
    yield from kernels[:_NUM_KERNELS_LISTED]
    path = (scale.traces or scale.folder) / "step.trace.json.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(path))
    yield {"trace": path.name}


def _costliest_first(profiler: profile, on_gpu: bool) -> list[Row]:
    """Return a row for each of the GPU's kernels, or without a GPU for each of the host's operators."""
    rows = []
    for event in profiler.key_averages():
        if not on_gpu or event.device_type.name == "CUDA":
            microseconds = event.self_device_time_total or event.self_cpu_time_total
            rows.append({"kernel": event.key[:120], "calls": event.count, "seconds": 1e-6 * microseconds})
    return sorted(rows, key=lambda row: -row["seconds"])
