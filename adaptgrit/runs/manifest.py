"""What a run is. No later command asks for anything that the manifest holds."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from adaptgrit.atomic import writing_file
from adaptgrit.config.filenames import MANIFEST_FILE
from adaptgrit.config.flags import build, convert_values, flags_of, flatten
from adaptgrit.config.settings import TrainConfig
from adaptgrit.errors import InputError, summarise

# Covers the run folder and its checkpoints. Raising it takes a migration from every earlier version.
FORMAT_VERSION = 1


class Damaged(InputError):
    """A file of a run is not as it was written."""


@dataclass(frozen=True)
class Manifest:
    """The resolved settings, and what was found out in applying them."""

    settings: TrainConfig
    base_fingerprint: str
    data_fingerprints: list[str]
    has_head: bool
    # The full names of the adapted layers, and what PEFT needs in order to find them.
    targets: list[str]
    peft_targets: list[str]
    transposed: bool
    # What the exported model puts before a "query" and a "document": the instruction and its separator.
    prompts: dict[str, str]
    # None where the run neither used nor set a template, so that the base's stays.
    chat_template: str | None
    eos_token: str
    stop_tokens: list[str]
    # The embedding's name, if it is among the targets.
    adapted_embedding: str | None = None
    # Of the rows that the run's held-out scores were taken on. None where a run did not record them.
    held_out_fingerprints: list[str] | None = None

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **vars(self), "settings": flatten(self.settings)}
        with writing_file(folder / MANIFEST_FILE) as path:
            path.write_text(json.dumps(content, indent=2) + "\n")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) > FORMAT_VERSION:
            novelty = f"format {version}"
        elif unknown := content["settings"].keys() - flags_of(TrainConfig).keys():
            novelty = f"the setting {min(unknown)!r}"
        else:
            values = {
                field.name: content[field.name] for field in dataclasses.fields(Manifest) if field.name in content
            }
            values["settings"] = build(TrainConfig, convert_values(values["settings"], TrainConfig))
            return Manifest(**values)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is damaged ({summarise(error)}).\nUse another checkpoint, or a backup.") from None
    raise InputError(f"{path} has {novelty}, which is newer than this adaptgrit.\nUpgrade adaptgrit.")
