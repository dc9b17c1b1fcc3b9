"""Do the presets and the longest sequences fit their cards, by forecast?

CONFIGS holds a folder with a config.json for each model named below.
"""

import argparse
from functools import partial
from pathlib import Path

import adaptgrit
from adaptgrit.utils.sizes import GIB
from benchmarks.harness import judge, print_header, print_row

_LONG = {"bits": 4, "mode": "generative", "batch_size": 1, "generative_max_len": 100_000}
_LEAN = {"mode": "generative", "generative_max_len": 1024, "optim": "paged_adamw_8bit"}
CASES = {
    "`mistral-7b-unified`": ("mistral-7b-v0.1", "22GiB", {}),
    "`mistral-7b-chat`": ("mistral-7b-v0.2", "22GiB", {}),
    "`gte-qwen2-7b-embedding`": ("gte-qwen2-7b-instruct", "22GiB", {}),
    "`llama-2-7b-pissa`": ("llama-2-7b-hf", "22GiB", {}),
    "`bloom-7b`": ("bloom-7b1", "22GiB", {}),
    "`t4-16gb`": ("qwen2.5-7b-instruct", "14.5GiB", {"dtype": "fp16"}),
    "`qwen3-30b-a3b`": ("qwen3-30b-a3b", "22GiB", {}),
    "`gpt-oss-20b`": ("gpt-oss-20b", "16GiB", {}),
    "`qwen3.5-9b`": ("qwen3.5-9b", "14.5GiB", {}),
    "`gemma-4-e4b`": ("gemma-4-e4b-it", "14.5GiB", {}),
    "Gemma 4 26B-A4B": ("gemma-4-26b-a4b", "22GiB", {"bits": 4}),
    "Devstral Small 2, 24B": ("devstral-small-2-24b", "22GiB", {"bits": 4}),
    "Qwen3-VL-8B": ("qwen3-vl-8b-instruct", "14.5GiB", {"bits": 4}),
    "LFM2.5-1.2B": ("lfm2.5-1.2b-thinking", "8GiB", {"bits": 4}),
    "Llama-3.1-8B, one sequence of 100,000 tokens": ("llama-3.1-8b-instruct", "22GiB", _LONG),
    "Llama-3.1-8B, unified at 2,048 tokens": ("llama-3.1-8b-instruct", "8GiB", {"bits": 4, "passage_max_len": 2048}),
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
    print()
    print_header("Model", "Least GiB, with the defaults", "With SFT alone, of 1,024 tokens, and 8-bit AdamW")
    for model in ("qwen3-30b-a3b", "gpt-oss-20b"):
        # Where nothing fits, the forecast is that of the leanest strategy.
        ask = partial(adaptgrit.plan, model=configs / model, bits=4, dtype="bf16", max_memory="2GiB")
        print_row([model, *(f"{ask(**flags)['peak_bytes'] / GIB:.1f}" for flags in ({}, _LEAN))])
    judge({"Every job fits, by a trace of its own model": all(fits)})


if __name__ == "__main__":
    main()
