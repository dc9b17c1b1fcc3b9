"""What the study asks. Settings are chosen on validation rows, and test rows score the defaults and their baselines."""

from dataclasses import dataclass
from typing import Any

from benchmarks.study.trials import Trial

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
ENCODER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_SEEDS = (1, 2, 3)
# What each tuning run differs from.
_CENTRE = {"learning_rate": 5e-3, "temperature": 0.05}


@dataclass(frozen=True)
class Row:
    """A table's row, with a trial for each seed. It is compared with the row that is named `against`."""

    name: str
    trials: tuple[Trial, ...]
    against: str | None = None


def _tuning(task: str, common: dict[str, Any], changes: dict[str, dict[str, Any]]) -> list[Row]:
    def trial(change: dict[str, Any]) -> tuple[Trial]:
        return (Trial(task, "validation", "trained", SMALL, common | _CENTRE | change),)

    centre = "LoRA at 0.005, temperature 0.05"
    return [Row(centre, trial({})), *(Row(name, trial(change), centre) for name, change in changes.items())]


def _rates(*rates: float, **flags: Any) -> dict[str, dict[str, Any]]:
    method = ("PiSSA" if flags.get("init") == "pissa" else "LoRA") + (", 4 bits," if flags.get("bits") == 4 else "")
    return {f"{method} at {rate:g}": flags | {"learning_rate": rate} for rate in rates}


def _trained(task: str, model: str = SMALL, seeds: tuple[int, ...] = (1,), **options: Any) -> tuple[Trial, ...]:
    mining, threads = options.pop("mining", {}), options.pop("threads", None)
    return tuple(Trial(task, "test", "trained", model, options | {"seed": seed}, mining, threads) for seed in seeds)


def _beside_baselines(task: str, against: str) -> list[Row]:
    return [
        Row("BM25", (Trial(task, "test", "bm25"),)),
        Row("MiniLM", (Trial(task, "test", "encoder", ENCODER),)),
        Row("SmolLM2-135M-Instruct", _trained(task), against),
        Row("SmolLM2-360M-Instruct, bf16", _trained(task, LARGER, dtype="bf16"), against),
    ]


def _unified(suffix: str, **options: Any) -> list[Row]:
    specialists = [f"Embedding only{suffix}", f"Generative only{suffix}"]
    return [
        Row(specialists[0], _trained("xquad", mode="embedding", **options), f"Unified{suffix}"),
        Row(specialists[1], _trained("xquad", mode="generative", **options), f"Unified{suffix}"),
        Row(f"Unified{suffix}", _trained("xquad", **options)),
    ]


def _teacher() -> list[Row]:
    flags = {"mode": "embedding", "train_group_size": 4, "passage_max_len": 128, "max_steps": 10}
    flags |= {"dtype": "bf16"}
    plain = {"model": "bm25", "num_negatives": 3}
    taught, first = plain | {"teacher": RERANKER}, "Negatives from BM25"
    return [
        Row(first, _trained("xquad", mining=plain, **flags)),
        Row("Filtered by the teacher", _trained("xquad", mining=taught, **flags), first),
        Row("Filtered, and distilled", _trained("xquad", mining=taught, distill_weight=1, **flags), first),
    ]


_TEMPERATURES = {f"Temperature {value}": {"temperature": value} for value in (0.02, 0.1)}
_TUNED_ENCODER = Trial("banking77", "test", "tuned encoder", ENCODER, {"learning_rate": 1e-4})

QUESTIONS: dict[str, list[Row]] = {
    "tuning-xquad": _tuning(
        "xquad",
        {},
        _rates(1e-3, 2e-3, 1e-2)
        | _rates(5e-4, 1e-3, 2e-3, init="pissa")
        | _rates(5e-3, bits=4)
        | _TEMPERATURES
        | {"Sink off": {"attention_sink": "off"}, "Plain sum of the losses": {"loss_gen_factor": 1}},
    ),
    "tuning-banking77": _tuning(
        "banking77",
        {"max_steps": 50},
        _rates(2e-3, 1e-2)
        | _TEMPERATURES
        | {
            "Sink off": {"attention_sink": "off"},
            "Causal, last token": {"attn": "cccc", "pooling_method": "lasttoken"},
            "Weighted mean": {"pooling_method": "weightedmean"},
            "Batch 16, twice the steps": {"batch_size": 16, "max_steps": 100},
            "Batch 64, half the steps": {"batch_size": 64, "max_steps": 25},
            "AdamW's second beta at 0.95": {"adam_beta2": 0.95},
        },
    ),
    "quickstart": [
        Row(f"{name}, seed {seed}", _trained("quickstart", seeds=(seed,), threads=threads))
        for name, threads in (("One thread", 1), ("Two threads", 2))
        for seed in (1, 2, 3, 4, 5)
    ],
    "banking77": [Row("MiniLM, tuned", (_TUNED_ENCODER,)), *_beside_baselines("banking77", "MiniLM, tuned")],
    "pubmedqa": _beside_baselines("pubmedqa", "BM25"),
    "unified": [*_unified("", seeds=_SEEDS), *_unified(", 4 bits", bits=4)],
    "teacher": _teacher(),
}
