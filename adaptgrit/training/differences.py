"""Says how a new run differs from the run that it continues, or from the one that it repeats."""

import logging
from pathlib import Path

import numpy as np

from adaptgrit.config.flags import flags_of, flatten
from adaptgrit.config.settings import MemoryConfig, RunConfig
from adaptgrit.dataset.corpus import Corpus, is_among
from adaptgrit.dataset.loading import Data
from adaptgrit.dataset.readers.locate import absolute_entry
from adaptgrit.runs.folder import format_flag_value
from adaptgrit.runs.manifest import Manifest, read_manifest
from adaptgrit.training.parent import ParentRun

logger = logging.getLogger(__name__)

# These change no result, or name something that is compared by its content.
_NOT_COMPARED = {
    *flags_of(RunConfig),
    *flags_of(MemoryConfig),
    "init_from",
    "train_data",
    "eval_data",
    "retention_data",
    "chat_template",
}


def fingerprints_by_source(corpus: Corpus) -> dict[str, str]:
    """Files are named by absolute path, so that a later run knows them however and wherever it is started."""
    return {str(absolute_entry(part.source.name)): part.fingerprint for part in corpus.parts}


def compare_with_parent(parent: ParentRun, manifest: Manifest, data: Data) -> None:
    """Say how a new run differs from its parent, and warn of a skill that it neglects and of rows seen before."""
    objective = manifest.settings.objective
    if parent.manifest:
        comparisons = _changed_settings, _changed_data, _changed_versions
        changes = [change for compare in comparisons for change in compare(parent.manifest, manifest)]
        logger.info("Differences from its parent: %s.", "; ".join(changes) or "none")
    skills = (
        (parent.lineage.inherits_embedding and not objective.embeds, "retrieve", "retrieval pairs"),
        (parent.lineage.inherits_generation and not objective.generates, "answer", "conversations"),
    )
    for is_starved, skill, rows in skills:
        if is_starved:
            logger.warning(
                "The parent learned to %s, and this run has no %s. The export keeps that skill's settings, but "
                "training without it wears it down: add some of the earlier %s, or check it with `adaptgrit eval`.",
                skill,
                rows,
                rows,
            )
    tables = [table for part in data.held_out.parts for table in (part.pairs, part.conversations)]
    earlier = parent.known_rows.trained
    if count := sum(np.count_nonzero(is_among(table["question"], earlier)) for table in tables):
        logger.warning(
            "An earlier run trained on %s of the held-out examples, which flatters their scores.", f"{count:,}"
        )
    if manifest.settings.data.eval_fraction and not data.known_rows.is_complete:
        logger.warning(
            "An earlier run has no record of its rows, so some held-out rows may have been trained on. For scores that "
            "you can trust, give --eval_data that is new."
        )


def compare_with_original(manifest: Manifest) -> None:
    """Name all that has changed since the run of --repeat_of. Call it once the base's fingerprint is known."""
    if not (folder := manifest.settings.run.repeat_of):
        return
    original = read_manifest(Path(folder).expanduser())
    changes = _changed_data(original, manifest) + _changed_versions(original, manifest)
    before, now = original.lineage, manifest.lineage
    if before.parent_digest and before.parent_digest != now.parent_digest:
        changes.insert(0, f"its parent has changed: it was {before.parent}, and is {now.parent or 'none'}")
    if original.base_fingerprint != manifest.base_fingerprint:
        changes.insert(0, "the base's weights have changed")
    if original.chat_template != manifest.chat_template:
        changes.append("the chat template has changed")
    if original.splits_by_order and manifest.settings.data.eval_fraction:
        changes.append("--eval_fraction now holds out other rows")
    if original.settings.adapter.init_from and not before.parent:
        changes.append("its parent cannot be compared, since it was not recorded")
    if settings := _changed_settings(original, manifest):
        logger.info("Settings that differ from %s: %s.", folder, "; ".join(settings))
    if changes:
        logger.warning("This run may not repeat %s: %s.", folder, "; ".join(changes))
    elif not settings:
        logger.info("This run repeats %s: nothing that it recorded has changed.", folder)


def _changed_settings(earlier: Manifest, manifest: Manifest) -> list[str]:
    before, now = flatten(earlier.settings), flatten(manifest.settings)
    return [
        f"--{name} {format_flag_value(name, now[name])} (was {format_flag_value(name, before[name])})"
        for name in now
        if name not in _NOT_COMPARED and before[name] != now[name]
    ]


def _changed_data(earlier: Manifest, manifest: Manifest) -> list[str]:
    before, now, changes = earlier.lineage, manifest.lineage, []
    known = {*earlier.data_fingerprints, *(earlier.held_out_fingerprints or ())}
    present = {*now.train_data.values(), *now.eval_data.values()}
    # A run without lineage knows its sources by fingerprint alone.
    names = {*before.train_data, *before.eval_data} or {*map(str, earlier.settings.data.train_data)}
    for name, fingerprint in (now.train_data | now.eval_data).items():
        if fingerprint not in known:
            changes.append(f"{name} has changed" if name in names else f"{name} is new")
    for name, fingerprint in (before.train_data | before.eval_data).items():
        if fingerprint not in present and name not in now.train_data | now.eval_data:
            changes.append(f"{name} is left out")
    if earlier.retention_fingerprints != manifest.retention_fingerprints:
        changes.append("the rows of --retention_data have changed")
    return changes


def _changed_versions(earlier: Manifest, manifest: Manifest) -> list[str]:
    now = manifest.lineage.versions
    return [
        f"{name} {now.get(name)} (was {was})" for name, was in earlier.lineage.versions.items() if now.get(name) != was
    ]
