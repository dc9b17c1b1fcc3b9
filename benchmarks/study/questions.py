"""What the study asks. Rates are chosen on the validation rows, and all else is reported on the test rows."""

from collections.abc import Iterator, Sequence
from typing import Any

from adaptgrit.config.settings import DEFAULT_RATES
from adaptgrit.runs.history import merit
from benchmarks.study.trials import Scores, Trials

# The best rate, and the scores of those tried.
Sweep = tuple[float, dict[float, Scores]]
# A name, a rate, and the scores of each seed.
Row = tuple[str, float | None, list[Scores]]

RATES = (5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2)
_LORA, _PISSA = {"init": "lora", "bits": 16}, {"init": "pissa", "bits": 16}
# Each arm's flags, and the rate at which its search starts.
ARMS: dict[str, tuple[dict[str, Any], float]] = {
    "LoRA": (_LORA, 2e-3),
    "LoRA, embedding only": (_LORA | {"mode": "embedding"}, 1e-3),
    "LoRA, generative only": (_LORA | {"mode": "generative"}, 5e-3),
    "LoRA, plain sum": (_LORA | {"loss_gen_factor": 1}, 2e-3),
    "PiSSA": (_PISSA, 2e-4),
    "LoRA, 4 bits": (_LORA | {"bits": 4}, 5e-3),
    "PiSSA, 4 bits": (_PISSA | {"bits": 4}, 1e-3),
}
# Each is an arm with one change.
_VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "LoRA": {"causal embedding": {"attn": "cccc"}, "default rate": {"learning_rate": DEFAULT_RATES["lora"]}},
    "PiSSA": {"default rate": {"learning_rate": DEFAULT_RATES["pissa"]}},
    "PiSSA, 4 bits": {"5 rounds": {"pissa_iters": 5}},
}
_UNTRAINED_METRIC = {"embedding": "loss_gen", "generative": "ndcg@10"}


def sweep_arms(trials: Trials, seed: int) -> dict[str, Sweep]:
    return {name: sweep_rates(trials, flags | {"seed": seed}, first) for name, (flags, first) in ARMS.items()}


def sweep_rates(trials: Trials, flags: dict[str, Any], first_rate: float) -> Sweep:
    """The search goes on until both neighbours of the best rate are worse. A specialist is judged on its own skill."""
    untrained, best = trials.untrained("validation", bits=16), first_rate
    found: dict[float, Scores] = {}
    ignored = _UNTRAINED_METRIC.get(flags.get("mode", ""))
    while untried := [rate for rate in _around(best) if rate not in found]:
        for rate in untried:
            scores = trials.trained("validation", **flags, learning_rate=rate)
            found[rate] = {name: score for name, score in scores.items() if name != ignored}
        best = max(found, key=lambda rate: merit(found[rate], untrained))
    return best, dict(sorted(found.items()))


def _around(rate: float) -> Sequence[float]:
    return RATES[max(0, RATES.index(rate) - 1) : RATES.index(rate) + 2]


def final_rows(trials: Trials, rates: dict[str, float], seeds: Sequence[int]) -> Iterator[Row]:
    for bits in (16, 4):
        yield "Untrained" + ", 4 bits" * (bits == 4), None, [trials.untrained("test", bits=bits)]
    for arm, rate in rates.items():
        flags = ARMS[arm][0] | {"learning_rate": rate}
        yield arm, rate, [trials.trained("test", **flags, seed=seed) for seed in seeds]
        for name, change in _VARIANTS.get(arm, {}).items():
            varied = flags | change
            by_seed = [trials.trained("test", **varied, seed=seed) for seed in seeds]
            yield f"{arm}, {name}", varied["learning_rate"], by_seed
        for base in ("trained", "original") if flags["bits"] == 4 else ():
            yield f"{arm}, merged on the {base} base", rate, [trials.merged("test", base, **flags, seed=seeds[0])]
