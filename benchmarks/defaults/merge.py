"""What the default merge loses by rounding to bf16: the quickstart's rows with LoRA on an unquantised base.

That is the hard case, since the base's weights are already in bf16, and a change below half of their last bit is lost.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import adaptgrit
from adaptgrit.config.files import PRESETS, read_config
from benchmarks.defaults.data import GRANITE, SMOL
from benchmarks.harness import isolated, kept_result, print_header, print_row

_METRICS = ("ndcg@10", "loss_gen")


def measure(model: str) -> dict[str, Any]:
    """Return the held-out scores of a run and of its merge, both computed in fp32, and the merge's own figures."""
    held_out = list(read_config(PRESETS / "quickstart.yaml")["eval_data"])
    with tempfile.TemporaryDirectory() as name:
        flags = {"model": model, "bits": 16, "init": "lora", "dtype": "bf16", "eval_data": [], "quiet": True}
        run = adaptgrit.train(config="quickstart", **flags, output_dir=Path(name) / "run")
        merged = adaptgrit.merge(run, Path(name) / "merged")
        scores = [adaptgrit.eval(each, held_out, dtype="fp32") for each in (run, merged)]
    shares = [merged.deviation[kind] / merged.training_change[kind] for kind in merged.deviation]
    return {metric: [each[metric] for each in scores] for metric in _METRICS} | {
        "share": max(shares),
        "verdict": merged.verdict,
    }


def show(_: Path, folder: Path) -> dict[str, bool]:
    print_header("Model", "nDCG@10: run, merge", "Reply loss: run, merge", "Distance, as a share of training's")
    targets = {}
    for model in (GRANITE, SMOL):
        if found := kept_result(folder / f"{Path(model).name}.json", partial(isolated, measure, model)):
            scores = ("{:.4f}, {:.4f}".format(*found[metric]) for metric in _METRICS)
            print_row([Path(model).name, *scores, f"{found['share']:.1%}"])
            targets[f"{model}: {found['verdict']}"] = found["verdict"] == "verified"
    return targets
