"""What the study asks. Rates are chosen on the validation rows, and all else is reported on the test rows."""

from collections.abc import Iterator, Sequence
from typing import Any

from adaptgrit.runs.history import merit
from benchmarks.study.trials import Scores, Trials

RATES = (5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3)
_FIRST_RATES = {"lora": 1e-3, "pissa": 2e-4}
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
        "causal embedding": {"attn": "cccc"},
    },
    "PiSSA, 4 bits": {"5 rounds": {"pissa_iters": 5}},
}


def sweep_rates(trials: Trials, arm: dict[str, Any], seed: int) -> tuple[float, dict[float, Scores]]:
    """The best rate and the scores of those tried. The search goes on until both neighbours of the best are worse."""
    untrained, best = trials.untrained("validation", bits=16), _FIRST_RATES[arm["init"]]
    found: dict[float, Scores] = {}
    while untried := [rate for rate in _around(best) if rate not in found]:
        found |= {rate: trials.trained("validation", **arm, learning_rate=rate, seed=seed) for rate in untried}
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
            yield f"{arm}, {name}" if name else arm, [trials.trained("test", **flags | change, seed=n) for n in seeds]
    for name in ("LoRA, 4 bits", "PiSSA, 4 bits"):
        for base in ("trained", "original"):
            yield f"{name}, merged on the {base} base", [trials.merged("test", base, **tuned[name], seed=seeds[0])]
