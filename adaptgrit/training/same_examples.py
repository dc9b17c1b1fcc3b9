"""Checks that a resumed run makes the same examples of its rows as before."""

import logging

from adaptgrit.dataset.summary import Summary
from adaptgrit.runs.manifest import Manifest
from adaptgrit.training.job import Job
from adaptgrit.utils.errors import InputError

logger = logging.getLogger(__name__)

# The uses of a column that every release has read alike.
_SETTLED_USES = {
    *("query", "positive", "negative", "instruction", "title", "text", "teacher's scores"),
    *("messages", "role", "content", "prompt", "reply", "system", "earlier turns"),
}
_NEWER_COLUMNS = {"rejected_response", "negative_ctxs", "hard_negative_ctxs"}


def check_same_examples(stored: Manifest, job: Job) -> None:
    """Refuse reading flags that change a run's examples, and warn if they may have changed for another reason.

    Another release may read a row otherwise, and a chat template may write the date. The run goes on in those cases,
    since nothing could bring its examples back.
    """
    parts, before, now = job.data.train.parts, stored.settings.reading, job.config.reading
    names = ("ignore_columns", "score_threshold", "data_encoding")
    flags = [f"--{name}" for name in names if getattr(before, name) != getattr(now, name)]
    if stored.example_fingerprints is None:
        for part in parts:
            if reasons := _unsettled(part.store.summary) + flags:
                logger.warning(
                    "The run was started by a release that may have made other examples of %s, because of: %s. It goes "
                    "on with those that `adaptgrit data` shows.",
                    part.source.name,
                    ", ".join(reasons),
                )
        return
    pairs = zip(parts, stored.example_fingerprints, strict=True)
    changed = ", ".join(part.source.name for part, earlier in pairs if part.example_fingerprint != earlier)
    if changed and flags:
        raise InputError(
            f"{job.config.run.output_dir} cannot be resumed: {' and '.join(flags)} would change the examples of "
            f"{changed}.\nUndo the change, or start a new run in another --output_dir."
        )
    if changed:
        logger.warning(
            "The rows of %s are the same, but give other tokens than earlier in the run, as after an upgrade or under "
            "a chat template that writes the date. The run goes on with the new ones.",
            changed,
        )


def _unsettled(summary: Summary) -> list[str]:
    """Return the columns and the notes of a source that show a rule which earlier releases did not have."""
    dropped = [reason for reason in summary.dropped if "weight 0" in reason or "no positive" in reason]
    columns = [name for name, use in summary.used_columns.items() if use not in _SETTLED_USES or name in _NEWER_COLUMNS]
    return [*columns, *(f"rows {note}" for note in summary.notes), *(f"rows left out ({each})" for each in dropped)]
