"""Says what a run's scores mean: beside BM25, for general chat, and whether they can be trusted at all."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from adaptgrit.objectives.evaluator import Score, interval
from adaptgrit.utils.results import judge_calibration, judge_size

# Training has harmed general chat if its loss rises by more than this share, or if the KL from the start, in nats a
# token, is above this. Runs without retention reach 0.5 to 2.
_MAX_LOSS_RISE, _MAX_KL_FROM_START = 0.1, 0.25
# A model this far from the untouched base gives other replies, whatever moved it there.
_MAX_KL_FROM_BASE = 0.5
# The attention sink alone stays well below this.
_NOTICEABLE_KL = 0.15
# One reply may run past the limit by chance.
_MAX_ENDINGS_LOST = 1
_NUM_WORST_SHOWN = 5
# A held-out loss that moves by less than this share has not changed, for the verdict.
_LEAST_LOSS_CHANGE = 0.01


def describe_chat(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Return the figures of general chat "before" and "after", from those two stages of samples.json."""

    def chat_metrics_of(stage: Mapping[str, Any]) -> dict[str, Any]:
        chat = stage.get("chat", {})
        found = {"loss": stage["chat_loss"]} | {name: value for name, value in chat.items() if name.startswith("kl_")}
        if replies := chat.get("replies"):
            found["num_replies"] = len(replies)
            found["num_ending"] = sum(reply["ends"] for reply in replies)
            found["num_looping"] = sum(reply["loops"] for reply in replies)
        return found

    return {"before": chat_metrics_of(before), "after": chat_metrics_of(after)}


def _find_harm(chat: Mapping[str, Any], run: Mapping[str, Any]) -> tuple[bool, bool]:
    """Return whether chat was harmed before the first step, and whether training harmed it."""
    before, after = chat["before"], chat["after"]
    # A base that is only learning to chat in this format is meant to move far.
    base_chats = run.get("base_chats", True)
    training_harmed = _got_worse(before, after) or (base_chats and after.get("kl_from_start", 0) > _MAX_KL_FROM_START)
    start_harmed = base_chats and _mostly_loops(before) and _mostly_loops(after)
    if base_chats and after.get("kl_from_base", 0) > _MAX_KL_FROM_BASE:
        if before.get("kl_from_base", 0) > after["kl_from_base"] / 2:
            start_harmed = True
        else:
            training_harmed = True
    return start_harmed, training_harmed


def judge_chat(chat: Mapping[str, Any], run: Mapping[str, Any]) -> list[str]:
    """Return the verdict on the result of `describe_chat`, and any remedies. `run` is `ChatCheck.settings`."""
    before, after = chat["before"], chat["after"]
    start_harmed, training_harmed = _find_harm(chat, run)
    verdict = "has suffered" if training_harmed or start_harmed else "has survived"
    notes = [f"General chat ability {verdict}: {'; '.join(_facts(before, after))}."]
    if "kl_from_base" in before and "kl_from_base" in after:
        notes.append(
            f"Its KL from the untouched base is {after['kl_from_base']:.2f}, where over {_MAX_KL_FROM_BASE} counts as "
            f"harm, and was {before['kl_from_base']:.2f} before the first step."
        )
        if run.get("is_quantised") and before["kl_from_base"] > _NOTICEABLE_KL:
            notes.append(
                "Quantising moved it that far, which can spoil a small model's replies, so read some in the report. "
                "`adaptgrit merge --base original` leaves the quantisation error out, and --bits 8 has far less."
            )
    if run.get("has_default_system"):
        notes.append(
            "That check ran without your --system message. The model uses it by default, and may then treat any "
            "prompt as your task. For general chat, give another, as in "
            "`adaptgrit generate --system 'You are a helpful assistant.'`."
        )
    if start_harmed:
        notes.append(_remedy_for_start(run))
    if training_harmed:
        notes.append(_remedy_for_training(run))
    return notes


def _got_worse(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    if after["loss"] > before["loss"] * (1 + _MAX_LOSS_RISE):
        return True
    if "num_replies" not in before or "num_replies" not in after:
        return False
    return (
        after["num_looping"] > before["num_looping"] or before["num_ending"] - after["num_ending"] > _MAX_ENDINGS_LOST
    )


def _mostly_loops(stage: Mapping[str, Any]) -> bool:
    return "num_replies" in stage and 2 * stage["num_looping"] >= stage["num_replies"]


def _facts(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    rise = after["loss"] / before["loss"] - 1
    facts = [f"the loss on built-in chats went from {before['loss']:.3f} to {after['loss']:.3f} ({rise:+.0%})"]
    if "kl_from_start" in after:
        facts.append(f"the KL from the starting model is {after['kl_from_start']:.2f}")
    if "num_replies" in before and "num_replies" in after:
        facts.append(
            f"of {after['num_replies']} short replies, {after['num_ending']} come to an end (before: "
            f"{before['num_ending']}) and {after['num_looping']} loop (before: {before['num_looping']})"
        )
    return facts


def _remedy_for_start(run: Mapping[str, Any]) -> str:
    causes = {
        "is_continued": "the adapters of --init_from",
        "is_quantised": "quantising, which --bits 8 lessens and --bits 16 avoids",
        "has_sink": "the attention sink, which --attention_sink off avoids",
    }
    found = [cause for key, cause in causes.items() if run.get(key)] or ["the base itself, so try another --model"]
    return f"Most of the harm was there before the first step. It comes from {', or from '.join(found)}."


def _remedy_for_training(run: Mapping[str, Any]) -> str:
    if weight := _stronger_retention(run):
        return f"To keep more of it, pass --retention_weight {weight:g}, or a lower --learning_rate."
    return "To teach it, add varied chats to --train_data, or pass a lower --learning_rate."


def _stronger_retention(run: Mapping[str, Any]) -> float | None:
    """Return the --retention_weight to try next, or None if the base has no chat to keep."""
    if run.get("retention_weight"):
        return 2 * float(run["retention_weight"])
    return 1 if run.get("base_chats", True) else None


def judged_step(samples: Mapping[str, Any], step: int) -> int:
    """Return the step that a run at `step` stands for: that one or, under --load_best_model_at_end, its best."""
    after = samples.get("after", {})
    return min(step, after["step"]) if after.get("is_best") else step


def derive_findings(samples: Mapping[str, Any], step: int, scores: Mapping[int, Mapping[str, float]]) -> dict[str, Any]:
    """Return `TrainResult.findings` for a run at `step`. Its "notes" are whole sentences.

    Args:
        samples: The stages of samples.json.
        step: The run's newest step.
        scores: The held-out scores, by step.
    """
    step = judged_step(samples, step)
    before, after = samples.get("before", {}), samples.get("after", {})
    findings: dict[str, Any] = {"notes": [], "verdict": "not measured"}
    if after.get("step") != step:
        return findings
    findings["step"] = step
    if after.get("task"):
        findings["task"] = _describe_task(before.get("task"), after["task"])
        findings["notes"] += _judge_task(findings["task"])
    if after.get("retrieval"):
        findings["retrieval"] = _describe_retrieval(before.get("retrieval"), after["retrieval"])
        findings["notes"] += _judge_retrieval(findings["retrieval"])
    if "calibration" in after:
        findings["calibration"] = after["calibration"]
        findings["notes"] += judge_calibration(after["calibration"])
    if len(after.get("by_source", ())) > 1:
        findings["by_source"] = after["by_source"]
    chat_suffered = False
    if before.get("chat_loss") and after.get("chat_loss"):
        findings["chat_loss"] = {"before": before["chat_loss"], "after": after["chat_loss"]}
        findings["chat"] = describe_chat(before, after)
        run = after.get("chat", {}).get("run", {})
        findings["notes"] += judge_chat(findings["chat"], run)
        start_harmed, training_harmed = _find_harm(findings["chat"], run)
        chat_suffered = start_harmed or training_harmed
        if training_harmed:
            findings["next_retention_weight"] = _stronger_retention(run)
    loss_before, loss_after = (scores.get(each, {}).get("loss_gen") for each in (0, step))
    findings["verdict"] = _verdict(findings, loss_before, loss_after, chat_suffered)
    return findings


def _verdict(
    findings: Mapping[str, Any], loss_before: float | None, loss_after: float | None, chat_suffered: bool
) -> str:
    """Sum the findings up. The worst of them decides, and a lower reply loss alone is no proof of better replies."""
    gains = []
    task, retrieval = findings.get("task", {}), findings.get("retrieval", {})
    if "change" in task:
        gains.append(sorted(task["sign"] * bound for bound in task["change"]["interval"]))
    if "before" in retrieval.get("gain_over", ()):
        gains.append(retrieval["gain_over"]["before"]["interval"])
    loss_rise = loss_after / loss_before - 1 if loss_before and loss_after is not None and not task else None
    if (loss_rise or 0) > _LEAST_LOSS_CHANGE or any(high < 0 for _, high in gains):
        return "worse"
    if chat_suffered:
        return "chat suffered"
    if any(low > 0 for low, _ in gains):
        return "better"
    if (loss_rise or 0) < -_LEAST_LOSS_CHANGE:
        return "lower loss"
    return "cannot tell" if gains or loss_rise is not None else "not measured"


def _describe_task(before: Mapping[str, Any] | None, after: Mapping[str, Any]) -> dict[str, Any]:
    trained = Score.mean_of(np.array(after["values"]))
    found = {key: value for key, value in after.items() if key != "values"}
    found |= {"num_rows": len(after["values"]), "after": _estimate(trained.value, trained.resampled)}
    if before and (before["metric"], len(before["values"])) == (after["metric"], found["num_rows"]):
        start = Score.mean_of(np.array(before["values"]))
        found["before"] = _estimate(start.value, start.resampled)
        found["change"] = _estimate(trained.value - start.value, trained.resampled - start.resampled)
        found["num_strays_before"] = _count_strays(before)
    return found


def _count_strays(task: Mapping[str, Any]) -> int:
    """Return how many replies are none of the labels."""
    return sum(count for _, predicted, count in task["confusions"] if predicted is None)


def _judge_task(found: Mapping[str, Any]) -> list[str]:
    notes = []
    if found["num_cut"]:
        notes.append(
            f"Of the {found['num_rows']:,} scored replies, {found['num_cut']:,} did not end within --max_new_tokens."
        )
    num_strays, num_before = _count_strays(found), found.get("num_strays_before", 0)
    if num_strays:
        notes.append(f"Of the {found['num_rows']:,} scored replies, {num_strays:,} are none of the held-out labels.")
    if num_before > num_strays:
        notes.append(f"Before training, {num_before:,} replies were no label, so part of any gain is in the format.")
    return notes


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
            f"The model loses to BM25, by {-gain['value']:.3f}, when it searches by its single vector. "
            "`adaptgrit eval` shows how it does with reranking, and together with keywords."
        )
    if low > 0:
        return f"The model beats BM25, by {gain['value']:.3f}."
    if gain["value"] < 0:
        return f"The model loses to BM25, by {-gain['value']:.3f}, though that is within the interval."
    return "The model is level with BM25, within the interval."
