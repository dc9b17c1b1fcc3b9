"""Says whether a run has kept the model able to chat, and which flag helps if it has not."""

from collections.abc import Mapping
from typing import Any

# Training has harmed general chat if its loss rises by more than this share, or if the KL from the start, in nats a
# token, is above this. docs/training.md has the runs that the limits were set by.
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
    rise = after["loss"] / before["loss"] - 1
    facts = [f"the loss on built-in chats went from {before['loss']:.3f} to {after['loss']:.3f} ({rise:+.0%})"]
    training_harmed = rise > _MAX_LOSS_RISE or after.get("kl_from_start", 0) > _MAX_KL_FROM_START
    if "kl_from_start" in after:
        facts.append(f"the KL from the starting model is {after['kl_from_start']:.2f}")
    if "num_replies" in before and "num_replies" in after:
        facts.append(
            f"of {after['num_replies']} replies, {after['num_ending']} end early enough to see (before: "
            f"{before['num_ending']}) and {after['num_looping']} loop (before: {before['num_looping']})"
        )
        training_harmed |= after["num_looping"] > before["num_looping"]
        training_harmed |= before["num_ending"] - after["num_ending"] > _MAX_ENDINGS_LOST
    is_far_from_base = after.get("kl_from_base", 0) > _MAX_KL_FROM_BASE
    verdict = "has suffered" if training_harmed or is_far_from_base else "has survived"
    notes = [f"General chat ability {verdict}: {'; '.join(facts)}."]
    if "kl_from_base" in before and "kl_from_base" in after:
        notes.append(
            f"Its KL from the untouched base is {after['kl_from_base']:.2f}, and was {before['kl_from_base']:.2f} "
            "before the first step."
        )
    start_harmed = is_far_from_base and before.get("kl_from_base", 0) > after["kl_from_base"] / 2
    if start_harmed:
        notes.append(_remedy_for_start(run))
    if training_harmed or (is_far_from_base and not start_harmed):
        notes.append(_remedy_for_training(run))
    return notes


def _remedy_for_start(run: Mapping[str, Any]) -> str:
    causes = []
    if run.get("is_continued"):
        causes.append("the adapters of --init_from, which a run from the base goes without")
    if run.get("is_quantised"):
        causes.append("quantising, which --bits 16 avoids")
    cause = ", or from ".join(causes) or "the attention sink, which --attention_sink off avoids"
    return f"Most of that comes from {cause}."


def _remedy_for_training(run: Mapping[str, Any]) -> str:
    if weight := run.get("retention_weight"):
        return f"To keep more of it, pass --retention_weight {3 * weight:g}, or a lower --learning_rate."
    return "To keep it, train with a --retention_weight, or a lower --learning_rate."
