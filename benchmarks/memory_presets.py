"""Do the presets and the longest sequences fit their cards, by forecast?

CONFIGS holds a folder with a config.json for each model named below.
"""

import argparse
from pathlib import Path

import adaptgrit
from adaptgrit.utils.sizes import GIB
from benchmarks.harness import judge, print_header, print_row

_LONG = {"bits": 4, "mode": "generative", "batch_size": 1, "generative_max_len": 100_000}
CASES = {
    "`qwen3-8b`": ("qwen3-8b", "22GiB", {}),
    "`qwen3.5-9b`": ("qwen3.5-9b", "14.5GiB", {}),
    "`qwen3-30b-a3b`": ("qwen3-30b-a3b", "22GiB", {}),
    "`gpt-oss-20b`": ("gpt-oss-20b", "16GiB", {}),
    "`gemma-4-e4b`": ("gemma-4-e4b-it", "14.5GiB", {}),
    "`t4-16gb`": ("qwen2.5-7b-instruct", "14.5GiB", {"dtype": "fp16"}),
    "`mistral-7b-unified`": ("mistral-7b-v0.1", "22GiB", {}),
    "Llama-3.1-8B, one sequence of 100,000 tokens": ("llama-3.1-8b-instruct", "22GiB", _LONG),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, metavar="CONFIGS")
    configs = parser.parse_args().configs
    print_header("Job", "Limit", "Device, GiB", "Host, GiB", "Passes")
    fits = []
    for title, (model, limit, flags) in CASES.items():
        preset = title.strip("`") if title.startswith("`") else None
        plan = adaptgrit.plan(config=preset, model=configs / model, max_memory=limit, **{"dtype": "bf16"} | flags)
        passes = "; ".join(f"{each['label']}: {each['summary']}" for each in plan["passes"].values())
        print_row([title, limit, *(f"{plan[key] / GIB:.1f}" for key in ("peak_bytes", "host_bytes")), passes])
        fits.append(plan["fits"] and plan["traced"])
    judge({"Every job fits, by a trace of its own model": all(fits)})


if __name__ == "__main__":
    main()
