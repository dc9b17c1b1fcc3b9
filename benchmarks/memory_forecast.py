"""Is the forecast true on a CPU, is the budget kept, and does every way of fitting give the same gradients?

Each case runs `plan`, then two steps of `train`, in processes of their own, on a random model and random rows.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import adaptgrit
from adaptgrit.system.devices import CPU, peak_memory_bytes
from adaptgrit.utils.sizes import GIB, MIB, parse_size
from benchmarks.harness import isolated, judge, print_header, print_row
from benchmarks.synthetic import chat_rows, pair_rows, random_model


@dataclass(frozen=True)
class Job:
    """It runs once under each budget. Sequences are of uneven length, up to `length`."""

    model: str
    bits: int
    mode: str
    batch_size: int
    length: int
    # In MiB beyond what the process takes without a model, so that each leads to the same way on any machine.
    budgets: tuple[int, ...]
    budgets_in_bf16: tuple[int, ...]
    init: str = "lora"


JOBS = (
    Job("qwen2-40m", 16, "embedding", 2, 2048, (3000, 900, 600, 380), (3000, 480, 340, 240), "pissa"),
    Job("qwen2-40m", 4, "generative", 1, 2048, (3000, 500, 315), (3000, 380, 290)),
    Job("smollm2-135m", 4, "unified", 2, 384, (3000, 520), (3000, 450), "pissa"),
    Job("smollm2-135m", 16, "embedding", 4, 192, (3000, 950), (3000, 600)),
    Job("smollm2-360m", 16, "generative", 1, 384, (4000,), (4000,)),
    Job("tinyllama-1.1b", 16, "unified", 2, 64, (6000,), (6000,)),
    Job("tinyllama-1.1b", 4, "generative", 1, 192, (1850,), (1400,)),
    Job("qwen3-moe-120m", 16, "embedding", 4, 512, (3000, 900), (3000, 550)),
    Job("qwen3-moe-120m", 4, "unified", 2, 1024, (3000, 420), (3000, 340), "pissa"),
)


def train_and_measure(**flags: Any) -> int:
    adaptgrit.train(**flags)
    return peak_memory_bytes(CPU)


def flags_of(job: Job, models: Path, dtype: str) -> dict[str, Any]:
    count, length = 2 * job.batch_size, job.length
    rows = {"embedding": [pair_rows(count, length * 3 // 4)], "generative": [chat_rows(count, length, spread=0.2)]}
    return {
        "model": random_model(job.model, models),
        "train_data": rows.get(job.mode, [*rows["embedding"], *rows["generative"]]),
        "bits": job.bits,
        "dtype": dtype,
        "init": job.init,
        "batch_size": job.batch_size,
        "passage_max_len": length,
        "generative_max_len": length,
        "max_steps": 2,
        # Adam's first moment is then a fixed sum of the two raw gradients.
        "learning_rate": 0,
        "loss_gen_factor": 1,
        "max_grad_norm": 0,
    }


def describe(plan: dict[str, Any]) -> str:
    strategy = {"none": "none", "blocks": "checkpointing", "offload": "offloading"}[plan["recompute"]]
    return (
        f"{strategy} + gradient caching".removeprefix("none + ") if "gradient caching" in plan["summary"] else strategy
    )


def run_job(job: Job, flags: dict[str, Any], idle_mib: int) -> list[tuple[float, bool, float]]:
    """For each budget: the forecast's error, whether the budget held, and the gradient's distance from the first."""
    outcomes, first = [], None
    spares = job.budgets if flags["dtype"] == "fp32" else job.budgets_in_bf16
    for budget in (f"{idle_mib + spare}MiB" for spare in spares):
        with tempfile.TemporaryDirectory() as folder:
            plan = isolated(adaptgrit.plan, **flags, device="cpu", max_memory=budget)
            peak = isolated(train_and_measure, **flags, max_memory=budget, output_dir=folder)
            checkpoint = Path(folder) / "checkpoint-2"
            moment = load_file(checkpoint / "optimizer.safetensors")["first_moment"].double()
            state = json.loads((checkpoint / "state.json").read_text())
            taken = [each["recompute"] for each in state["plans"].values()]
        if taken != [passes["recompute"] for passes in plan["passes"].values()]:
            print(f"Under {budget}, train chose {taken}, unlike plan.")
        first = moment if first is None else first
        error, distance = plan["peak_bytes"] / peak - 1, (torch.dist(moment, first) / first.norm()).item()
        outcomes.append((error, peak <= parse_size(budget), distance))
        ways = ", ".join(dict.fromkeys(map(describe, plan["passes"].values())))
        sizes = (f"{size / GIB:.2f}" for size in (parse_size(budget), plan["peak_bytes"], peak))
        print_row([job.model, job.bits, job.mode, ways, *sizes, f"{error:+.1%}", f"{distance:.0e}" if distance else ""])
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("build/models"), help="where random models are kept")
    parser.add_argument("--jobs", type=int, nargs="+", default=range(len(JOBS)), help="which, by number from 0")
    parser.add_argument("--at_once", type=int, default=1, help="nothing is timed, so jobs may run side by side")
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16")
    arguments = parser.parse_args()
    jobs = [JOBS[number] for number in arguments.jobs]
    flags = [flags_of(job, arguments.models, arguments.dtype) for job in jobs]
    idle_mib = isolated(adaptgrit.plan, **flags[0])["parts"]["runtime"] // MIB

    print_header(
        "Model", "Bits", "Mode", "Strategy", "Budget, GiB", "Forecast", "Measured", "Error", "Gradient moved by"
    )
    with ThreadPoolExecutor(arguments.at_once) as pool:
        errors, kept, distances = zip(
            *(row for rows in pool.map(partial(run_job, idle_mib=idle_mib), jobs, flags) for row in rows), strict=True
        )
    targets = {
        f"The forecast is at most {max(map(abs, errors)):.1%} off (10%)": max(map(abs, errors)) <= 0.1,
        "No budget is exceeded": all(kept),
    }
    # In bf16, rounding alone moves a gradient by far more than a fault in a strategy might.
    if arguments.dtype == "fp32":
        targets[f"Gradients differ by at most {max(distances):.0e} (1e-5)"] = max(distances) <= 1e-5
    judge(targets)


if __name__ == "__main__":
    main()
