"""What a run takes over from the runs before it, other than their adapters."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from adaptgrit.config.inheritance import run_of_adapter
from adaptgrit.config.run_format import MANIFEST_FILE, PEFT_WEIGHTS, RECORD_FILE
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.loading import Ancestry
from adaptgrit.dataset.splits import KnownRows
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.objectives.retention import CachedChats, Retention
from adaptgrit.runs.checkpoint import ROWS_FILE, Checkpoint, adapters_digest, find_checkpoint, list_checkpoints
from adaptgrit.runs.manifest import Lineage, Manifest, read_manifest
from adaptgrit.runs.merged_folders import rows_of_merge
from adaptgrit.utils.files import digest_of


@dataclass(frozen=True)
class Heritage:
    """`lineage` names the parent and the inherited skills. The run adds its own data and libraries."""

    lineage: Lineage = field(default_factory=Lineage)
    stop_tokens: tuple[str, ...] = ()
    ancestry: Ancestry = field(default_factory=Ancestry)
    # The manifest of --init_from, if that is a run and this one is new.
    parent: Manifest | None = None
    # The chats and targets of retention, if this run is resumed and has it.
    retention_chats: CachedChats | None = None


def read_heritage(config: TrainConfig, base: BaseModel, resumed: Checkpoint | None = None) -> Heritage:
    """A resumed run takes it from its own checkpoint, since its parent may be gone."""
    start = config.adapter.init_from
    if resumed:
        own, rows = resumed.manifest, resumed.known_rows or KnownRows(is_complete=not start)
        stop_tokens, chats = tuple(own.stop_tokens) if start else (), resumed.cached_chats.get(Retention.name)
        return Heritage(own.lineage, stop_tokens, Ancestry(rows, own.splits_by_order), retention_chats=chats)
    # The base may itself be a merged run.
    in_base = rows_of_merge(base.files.folder)
    in_base = in_base or KnownRows(is_complete=not (base.files.folder / RECORD_FILE).is_file())
    if not start:
        return Heritage(ancestry=Ancestry(in_base))
    named = Path(start).expanduser().absolute()
    if (named / MANIFEST_FILE).is_file():
        checkpoint = find_checkpoint(str(named))
        lineage = Lineage(str(checkpoint), adapters_digest(checkpoint))
    else:
        lineage = Lineage(str(named), digest_of(named / PEFT_WEIGHTS))
        if not ((run := run_of_adapter(named)) and (checkpoints := list_checkpoints(run))):
            return Heritage(lineage, ancestry=Ancestry(replace(in_base, is_complete=False)))
        checkpoint = checkpoints[-1]
    parent = read_manifest(checkpoint)
    lineage = replace(lineage, inherits_embedding=parent.embeds, inherits_generation=parent.generates)
    ancestry = _ancestry(config, parent, KnownRows.read(checkpoint / ROWS_FILE), in_base)
    return Heritage(lineage, tuple(parent.stop_tokens), ancestry, parent)


def _ancestry(config: TrainConfig, parent: Manifest, rows: KnownRows | None, in_base: KnownRows) -> Ancestry:
    earlier = parent.settings
    if rows:
        # A lower fraction asks to train on some of what the parent held out.
        is_lower = config.data.eval_fraction < earlier.data.eval_fraction
        return Ancestry(replace(rows, held_out=rows.held_out[:0]) if is_lower else rows)
    # The parent's split can be made again only from the same examples. Otherwise all its rows count as trained on.
    mode = "unified" if config.objective.mode == "auto" else config.objective.mode
    limits = [
        (each.batch.query_max_len, each.batch.passage_max_len, each.batch.generative_max_len)
        for each in (config, earlier)
    ]
    reads_alike = (mode, config.reading, limits[0]) == (earlier.objective.mode, earlier.reading, limits[1])
    is_capped = any(config.data.source_max_rows + earlier.data.source_max_rows)
    fraction = earlier.data.eval_fraction if reads_alike and not is_capped else 0.0
    is_complete = in_base.is_complete and not (earlier.adapter.init_from or any(config.data.source_max_rows))
    return Ancestry(replace(in_base, is_complete=is_complete), unrecorded=(parent.data_fingerprints, fraction))
