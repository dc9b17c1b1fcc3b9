"""What the study asks. Rates are chosen on the validation rows, and all else is reported on the test rows."""

from collections.abc import Iterator, Sequence
from typing import Any

from adaptgrit.runs.history import merit
from benchmarks.study.trials import Scores, Trials

# The best rate, and the scores of those tried.
Sweep = tuple[float, dict[float, Scores]]

RATES = (5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2)
_FIRST_RATES = {"lora": 2e-3, "pissa": 2e-4}
ARMS: dict[str, dict[str, Any]] = {
    "LoRA, 16 bits": {"init": "lora", "bits": 16},
    "PiSSA, 16 bits": {"init": "pissa", "bits": 16},
    "LoRA, 4 bits": {"init": "lora", "bits": 4},
    "PiSSA, 4 bits": {"init": "pissa", "bits": 4},
}
# Each is an arm with one change, at that arm's rate.
_VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "LoRA, 16 bits": {
        "embedding only": {"mode": "embedding"},
        "generative only": {"mode": "generative"},
        "plain sum": {"loss_gen_factor": 1},
        "causal embedding": {"attn": "cccc"},
    },
    "PiSSA, 4 bits": {"5 rounds": {"pissa_iters": 5}},
}
_UNREPEATED = ("plain sum", "causal embedding", "5 rounds")


def sweep_arms(trials: Trials, seed: int) -> dict[str, Sweep]:
    """A search at 4 bits starts from the best rate at 16."""
    sweeps, best = {}, dict(_FIRST_RATES)
    for name, arm in ARMS.items():
        sweeps[name] = sweep_rates(trials, arm | {"seed": seed}, best[arm["init"]])
        best[arm["init"]] = sweeps[name][0]
    return sweeps


def sweep_rates(trials: Trials, flags: dict[str, Any], first_rate: float) -> Sweep:
    """The search goes on until both neighbours of the best rate are worse."""
    untrained, best = trials.untrained("validation", bits=16), first_rate
    found: dict[float, Scores] = {}
    while untried := [rate for rate in _around(best) if rate not in found]:
        found |= {rate: trials.trained("validation", **flags, learning_rate=rate) for rate in untried}
        best = max(found, key=lambda rate: merit(found[rate], untrained["loss_gen"]))
    return best, dict(sorted(found.items()))


def _around(rate: float) -> Sequence[float]:
    return RATES[max(0, RATES.index(rate) - 1) : RATES.index(rate) + 2]


def final_rows(trials: Trials, rates: dict[str, float], seeds: Sequence[int]) -> Iterator[tuple[str, list[Scores]]]:
    """Each row's name, and its scores for each seed."""
    tuned = {name: arm | {"learning_rate": rates[name]} for name, arm in ARMS.items()}
    for bits in (16, 4):
        yield f"Untrained, {bits} bits", [trials.untrained("test", bits=bits)]
    for arm, flags in tuned.items():
        for name, change in ({"": {}} | _VARIANTS.get(arm, {})).items():
            own_seeds = seeds[:1] if name in _UNREPEATED else seeds
            scores = [trials.trained("test", **flags | change, seed=seed) for seed in own_seeds]
            yield f"{arm}, {name}" if name else arm, scores
    for name in ("LoRA, 4 bits", "PiSSA, 4 bits"):
        for base in ("trained", "original"):
            yield f"{name}, merged on the {base} base", [trials.merged("test", base, **tuned[name], seed=seeds[0])]
