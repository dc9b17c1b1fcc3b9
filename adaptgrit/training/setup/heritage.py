"""What a run takes over from the runs before it, other than their adapters."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from adaptgrit.atomic import digest_of
from adaptgrit.config.filenames import MANIFEST_FILE, MERGED_ROWS_FILE, PEFT_WEIGHTS
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.loading import Ancestry
from adaptgrit.dataset.splits.known_rows import KnownRows
from adaptgrit.pretrained.base import BaseModel
from adaptgrit.runs.checkpoint import ROWS_FILE, Checkpoint, adapters_digest, find_checkpoint, list_checkpoints
from adaptgrit.runs.folder import ADAPTER_FOLDER
from adaptgrit.runs.lineage import Lineage
from adaptgrit.runs.manifest import Manifest, read_manifest


@dataclass(frozen=True)
class Heritage:
    """`lineage` names the parent and the inherited skills. The run adds its own data and libraries."""

    lineage: Lineage = field(default_factory=Lineage)
    stop_tokens: tuple[str, ...] = ()
    ancestry: Ancestry = field(default_factory=Ancestry)
    # The manifest of --init_from, if that is a run and this one is new.
    parent: Manifest | None = None
    # Whether the parent has no record of the rows that it was trained on.
    lacks_rows: bool = False


def read_heritage(config: TrainConfig, base: BaseModel, resumed: Checkpoint | None = None) -> Heritage:
    """A resumed run takes it from its own checkpoint, since its parent may be gone."""
    if resumed:
        own = resumed.manifest
        stop_tokens = tuple(own.stop_tokens) if own.settings.adapter.init_from else ()
        return Heritage(own.lineage, stop_tokens, Ancestry(resumed.known_rows or KnownRows(), own.splits_by_order))
    # The base may itself be a merged run.
    in_base = KnownRows.read(base.files.folder / MERGED_ROWS_FILE) or KnownRows()
    if not config.adapter.init_from:
        return Heritage(ancestry=Ancestry(in_base))
    folder = Path(config.adapter.init_from).expanduser().absolute()
    if not (folder / MANIFEST_FILE).is_file():
        newest = list_checkpoints(folder.parent)[-1:] if folder.name == ADAPTER_FOLDER else []
        rows = KnownRows.read(newest[0] / ROWS_FILE) if newest else None
        lineage = Lineage(str(folder), digest_of(folder / PEFT_WEIGHTS))
        return Heritage(lineage, ancestry=Ancestry(rows or in_base), lacks_rows=not rows)
    folder = find_checkpoint(str(folder))
    parent, rows = read_manifest(folder), KnownRows.read(folder / ROWS_FILE)
    if rows and config.data.eval_fraction < parent.settings.data.eval_fraction:
        # The user wants to train on more of what the parent held out.
        rows = replace(rows, held_out=rows.held_out[:0])
    lineage = Lineage(
        str(folder), adapters_digest(folder), inherits_embedding=parent.embeds, inherits_generation=parent.generates
    )
    unrecorded = None if rows else (parent.data_fingerprints, parent.settings.data.eval_fraction)
    return Heritage(lineage, tuple(parent.stop_tokens), Ancestry(rows or in_base, False, unrecorded), parent, not rows)
