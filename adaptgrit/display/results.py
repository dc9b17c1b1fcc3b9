"""The results of `train` and `merge`, as plain text for standard output."""

import shlex

from adaptgrit.results import MergeResult, TrainResult


def format_training(result: TrainResult) -> str:
    lines = [f"Trained to step {result.num_steps:,}: {result.output_dir}"]
    if compared := [name for name in result.after if name in result.before]:
        lines += ["", f"{'held out':<12}{'before':>8}{'after':>8}"]
        lines += [f"{name:<12}{result.before[name]:>8.3f}{result.after[name]:>8.3f}" for name in compared]
    follow_up = f"Next: adaptgrit merge {shlex.quote(str(result.output_dir))} --output_dir merged"
    return "\n".join([*lines, "", format_merge(result.merged) if result.merged else follow_up])


def format_merge(result: MergeResult) -> str:
    verdict = (
        "Verified: its outputs on the probe texts are the trained model's, within rounding."
        if result.verified
        else "Not the trained model, by design: training saw the quantised base, and this has the original."
    )
    lines = [
        f"Merged: {result.output_dir}",
        verdict,
        "",
        f"{'distance from trained':<22}{'merged':>9}{'untrained':>11}",
    ]
    lines += [
        f"{name:<22}{value:>9.1e}{result.training_change[name]:>11.1e}" for name, value in result.deviation.items()
    ]
    return "\n".join([*lines, "", result.serving])
