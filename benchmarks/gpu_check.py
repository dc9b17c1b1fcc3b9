"""Checks and measures the CUDA path, on random weights and synthetic rows. It downloads nothing.

Each part is sized to take under eight minutes on an H100, and writes PART.json. With no part named, all run in turn.
"""

import argparse
import json
import time
import traceback
from pathlib import Path

import torch
import transformers

from benchmarks.gpu import capacity, correctness, throughput
from benchmarks.gpu.scale import FULL, TOY, Scale

PARTS = {
    "parity": correctness.parity,
    "optimizers": correctness.optimizers,
    "merge": correctness.merge_on_the_cpu,
    "forecast": capacity.forecast,
    "longest": capacity.longest_sequence,
    "pissa": throughput.pissa_start,
    "sft": throughput.sft,
    "contrastive": throughput.contrastive,
}


def _device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"


def run_part(name: str, scale: Scale, folder: Path) -> bool:
    """Each row is on disk as soon as it is known, so a part that is cut off still leaves its figures."""
    device = scale.run(_device_name)
    record = {"device": device, "torch": torch.__version__, "transformers": transformers.__version__}
    rows, start = [], time.perf_counter()

    def note(row: dict[str, object]) -> None:
        rows.append(row)
        print(name, json.dumps(row), flush=True)
        content = record | {"seconds": time.perf_counter() - start, "rows": rows}
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")

    folder.mkdir(parents=True, exist_ok=True)
    try:
        for row in PARTS[name](scale):
            note(row)
    except Exception:
        note({"passed": False, "error": traceback.format_exc()})
    return all(row.get("passed", True) for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--output_dir", type=Path, default=Path("build/gpu-check"))
    parser.add_argument("--models", type=Path, default=Path("build/models"), help="random models take 35 GB here")
    parser.add_argument("--toy", action="store_true", help="run the same logic at a tiny size, on a CPU too")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is no part; choose among {', '.join(PARTS)}")
    if not (torch.cuda.is_available() or arguments.toy):
        print("Skipped: there is no CUDA device.")
        return
    scale = Scale(arguments.models, **TOY if arguments.toy else FULL)
    # A part's own process gives its memory back before the next is measured.
    failed = [name for name in arguments.parts or PARTS if not scale.run(run_part, name, scale, arguments.output_dir)]
    raise SystemExit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
