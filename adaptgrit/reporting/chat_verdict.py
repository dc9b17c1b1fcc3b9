"""Says whether a run has kept the model able to chat, and which flag helps if it has not."""

from collections.abc import Mapping
from typing import Any

# Training has harmed general chat if its loss rises by more than this share, or if the KL from the start, in nats a
# token, is above this. Runs without retention reach 0.5 to 2.
_MAX_LOSS_RISE, _MAX_KL_FROM_START = 0.1, 0.25
# A model this far from the untouched base gives other replies, whatever moved it there.
_MAX_KL_FROM_BASE = 0.5
# One reply may run past the limit by chance.
_MAX_ENDINGS_LOST = 1


def describe_chat(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Return the figures of general chat "before" and "after", from those two stages of samples.json."""

    def figures(stage: Mapping[str, Any]) -> dict[str, Any]:
        chat = stage.get("chat", {})
        found = {"loss": stage["chat_loss"]} | {name: value for name, value in chat.items() if name.startswith("kl_")}
        if replies := chat.get("replies"):
            found["num_replies"] = len(replies)
            found["num_ending"] = sum(reply["ends"] for reply in replies)
            found["num_looping"] = sum(reply["loops"] for reply in replies)
        return found

    return {"before": figures(before), "after": figures(after)}


def judge_chat(chat: Mapping[str, Any], run: Mapping[str, Any]) -> list[str]:
    """Return the verdict on the result of `describe_chat`, and any remedies. `run` is `ChatCheck.settings`."""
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
    verdict = "has suffered" if training_harmed or start_harmed else "has survived"
    notes = [f"General chat ability {verdict}: {'; '.join(_facts(before, after))}."]
    if "kl_from_base" in before and "kl_from_base" in after:
        notes.append(
            f"Its KL from the untouched base is {after['kl_from_base']:.2f}, and was {before['kl_from_base']:.2f} "
            "before the first step."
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
        "is_quantised": "quantising, which --bits 16 avoids",
        "has_sink": "the attention sink, which --attention_sink off avoids",
    }
    found = [cause for key, cause in causes.items() if run.get(key)] or ["the base itself, so try another --model"]
    return f"Most of the harm was there before the first step. It comes from {', or from '.join(found)}."


def _remedy_for_training(run: Mapping[str, Any]) -> str:
    if weight := run.get("retention_weight"):
        return f"To keep more of it, pass --retention_weight {2 * weight:g}, or a lower --learning_rate."
    if run.get("base_chats", True):
        return "To keep it, pass --retention_weight 1, or a lower --learning_rate."
    return "To teach it, add varied chats to --train_data, or pass a lower --learning_rate."
