"""Profiles one QLoRA step, which shows where its time goes."""

from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.scale import Rows, Scale
from benchmarks.speed.ours import flags_of, training
from benchmarks.speed.work import Work, now
from benchmarks.synthetic import chat_rows

_NUM_KERNELS_LISTED = 30


def one_step(scale: Scale) -> Rows:
    work = Work(scale.model(), 4, scale.max_length, 2, chats=chat_rows(scale.num_rows, scale.median_tokens))
    yield from scale.run(_profile, work, (scale.traces or scale.folder) / "step.trace.json.gz")


def _profile(work: Work, path: Path) -> list[dict[str, object]]:
    """Save a trace for Perfetto, and return the step's time followed by the costliest kernels."""
    on_gpu = ProfilerActivity.CUDA in torch.profiler.supported_activities()
    with training(flags_of(work)) as trainer:
        trainer.module.train_step(trainer.schedule.batch(1), 0.0)
        with profile(activities=torch.profiler.supported_activities()) as profiler:
            start = now()
            trainer.module.train_step(batch := trainer.schedule.batch(2), 0.0)
            seconds = now() - start
    path.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(path))
    events = [event for event in profiler.key_averages() if not on_gpu or event.device_type.name == "CUDA"]
    rows = [
        {
            "kernel": each.key[:120],
            "calls": each.count,
            "seconds": 1e-6 * (each.self_device_time_total or each.self_cpu_time_total),
        }
        for each in events
    ]
    rows.sort(key=lambda row: -row["seconds"])
    step = {
        "trace": path.name,
        "tokens": batch.num_tokens,
        "seconds": seconds,
        "busy_seconds": sum(row["seconds"] for row in rows),
    }
    return [step, *rows[:_NUM_KERNELS_LISTED]]
