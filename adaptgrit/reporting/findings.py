"""Says what a run's scores mean: beside BM25, with their intervals, and whether they can be trusted at all."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from adaptgrit.objectives.scores import Score, interval
from adaptgrit.reporting.chat_verdict import describe_chat, judge_chat

# With fewer, the interval of nDCG@10 is several points wide, and the bootstrap understates it.
FEWEST_QUERIES = 100
# With fewer, the first ten hold so much of the collection that guessing scores well.
_FEWEST_PASSAGES = 30
_NUM_WORST_SHOWN = 5


def derive_findings(samples: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Return `TrainResult.findings` for a step, from the stages of samples.json. Its "notes" are whole sentences."""
    before, after = samples.get("before", {}), samples.get("after", {})
    findings: dict[str, Any] = {"notes": []}
    if after.get("step") != step:
        return findings
    if after.get("retrieval"):
        findings["retrieval"] = _describe_retrieval(before.get("retrieval"), after["retrieval"])
        findings["notes"] += _judge_retrieval(findings["retrieval"])
    if len(after.get("by_source", ())) > 1:
        findings["by_source"] = after["by_source"]
    if before.get("chat_loss") and after.get("chat_loss"):
        findings["chat_loss"] = {"before": before["chat_loss"], "after": after["chat_loss"]}
        findings["chat"] = describe_chat(before, after)
        findings["notes"] += judge_chat(findings["chat"], after.get("chat", {}).get("run", {}))
    return findings


def _describe_retrieval(before: Mapping[str, Any] | None, after: Mapping[str, Any]) -> dict[str, Any]:
    per_query = {"after": after["ndcg@10"], "bm25": after["bm25"]}
    if before and before["queries"] == after["queries"]:
        per_query = {"before": before["ndcg@10"]} | per_query
    scores = {name: Score.mean_of(np.array(values)) for name, values in per_query.items()}
    trained = scores["after"]
    found = {key: value for key, value in after.items() if key.startswith("num_")} | {
        "num_queries": len(after["queries"]),
        "ndcg@10": {name: _estimate(score.value, score.resampled) for name, score in scores.items()},
        "gain_over": {
            name: _estimate(trained.value - score.value, trained.resampled - score.resampled)
            for name, score in scores.items()
            if score is not trained
        },
    }
    if "before" in scores:
        changes = trained.sums - scores["before"].sums
        worst = [row for row in changes.argsort(kind="stable")[:_NUM_WORST_SHOWN] if changes[row] < 0]
        found |= {"num_better": int((changes > 0).sum()), "num_worse": int((changes < 0).sum())}
        found["worst"] = [
            {"query": after["queries"][row], "before": per_query["before"][row], "after": per_query["after"][row]}
            for row in worst
        ]
    return found


def judge_size(num_queries: int, num_passages: int) -> str | None:
    """Return a note if so few held-out queries or passages cannot rank models."""
    sizes = (num_queries, FEWEST_QUERIES, "queries"), (num_passages, _FEWEST_PASSAGES, "passages")
    too_few = " and ".join(f"{fewest} {kind}" for count, fewest, kind in sizes if count < fewest)
    return f"The held-out set is too small to tell models apart. Hold out at least {too_few}." if too_few else None


def _estimate(value: float, resampled: np.ndarray) -> dict[str, Any]:
    return {"value": value, "interval": interval(resampled)}


def _judge_retrieval(found: Mapping[str, Any]) -> list[str]:
    notes = [_judge_against_bm25(found["gain_over"]["bm25"])]
    if gain := found["gain_over"].get("before"):
        low, high = gain["interval"]
        if high < 0:
            notes.append(f"Training made retrieval worse, by {-gain['value']:.3f}. Try a lower --learning_rate.")
        elif low <= 0:
            notes.append("These rows cannot tell whether training helped retrieval: the change's interval includes 0.")
    if too_few := judge_size(found["num_queries"], found["num_passages"]):
        notes.append(too_few)
    if count := found.get("num_passages_cut_alike"):
        notes.append(
            f"{count:,} held-out passages are the same as another once they are cut to --passage_max_len. The model "
            "was not asked to tell them apart, which flatters its score. Raise that limit, or score it with `eval`."
        )
    for kind in ("passages", "queries"):
        if count := found[f"num_{kind}_in_training"]:
            notes.append(
                f"Of the {found[f'num_{kind}']:,} held-out {kind}, {count:,} also occur in training, so the scores may "
                f"not hold for new {kind}."
            )
    return notes


def _judge_against_bm25(gain: Mapping[str, Any]) -> str:
    low, high = gain["interval"]
    if high < 0:
        return (
            f"The model loses to BM25, by {-gain['value']:.3f}: keyword search would serve these queries better. "
            "`adaptgrit eval` shows whether the two together do better still."
        )
    if low > 0:
        return f"The model beats BM25, by {gain['value']:.3f}."
    if gain["value"] < 0:
        return f"The model loses to BM25, by {-gain['value']:.3f}, though that is within the interval."
    return "The model is level with BM25, within the interval."
