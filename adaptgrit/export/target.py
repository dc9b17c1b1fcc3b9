"""Checks that a merge's output folder is new, empty, or an earlier merge that holds none of the user's files."""

import glob
import os
from pathlib import Path

from adaptgrit.config.filenames import MERGED_ROWS_FILE, RECORD_FILE
from adaptgrit.errors import InputError
from adaptgrit.ownership import TOKENIZER_FILES, check_folder_is_ours
from adaptgrit.pretrained.base import BaseModel
from adaptgrit.pretrained.hub import LICENCE_FILES
from adaptgrit.runs.merges import run_that_needs

_STANDARD_FILES = (
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("config.json", "generation_config.json", "README.md", RECORD_FILE, MERGED_ROWS_FILE, *TOKENIZER_FILES),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"),
)
# Only known kinds of file are copied, since a local base may lie beside logs or notes, and a merge may be published.
_COPIED_FILES = (
    *("*processor_config.json", "chat_template.json", "*SYSTEM_PROMPT.txt", *LICENCE_FILES),
    *("*.model", "*.model.v*", "*.tiktoken", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"),
)


def copied_files(base: BaseModel) -> list[Path]:
    """Return the base's files that are copied unchanged into a merged folder."""
    patterns = [*_COPIED_FILES, "*.py"] if base.trust_remote_code else _COPIED_FILES
    return [path for pattern in patterns for path in base.files.folder.glob(pattern) if path.is_file()]


def standard_files(base: BaseModel) -> list[str]:
    """Return glob patterns for every file that a merge of `base` can write.

    They identify adaptgrit's files in an earlier merge that has no record of its files.
    """
    return [*_STANDARD_FILES, *(glob.escape(path.name) for path in copied_files(base))]


def check_place(target: Path, needed: dict[str, Path]) -> None:
    """Raise `InputError` if `target` contains one of the `needed` input folders, or cannot be replaced by a rename."""
    resolved = target.resolve()
    for what, folder in needed.items():
        if folder.resolve().is_relative_to(resolved):
            raise InputError(f"{target} holds {what}, which a merge never replaces.\nChoose another --output_dir.")
    if os.path.ismount(resolved) or Path.cwd().is_relative_to(resolved):
        raise InputError(f"{target} is in use as a mount point or the current folder.\nChoose a new folder inside it.")


def check_replaceable(target: Path, base: BaseModel, overwrite: bool) -> None:
    """Raise `InputError` unless `target` is absent, empty, or an unedited earlier merge and `overwrite` is set."""
    if not target.exists():
        return
    if not target.is_dir():
        raise InputError(f"{target} is a file.\nChoose another --output_dir.")
    if (target / RECORD_FILE).exists():
        if not overwrite:
            raise InputError(f"{target} holds an earlier merge.\nChoose another --output_dir, or pass --overwrite.")
        if run := run_that_needs(target):
            raise InputError(
                f"{target} is the base model of the run {run}, which could not be used without it.\n"
                "Merge elsewhere, or resume with --merge_and_save false. If that run is gone, delete the merge first."
            )
        check_folder_is_ours(target.resolve(), standard_files(base), "--output_dir")
    elif first := min(target.iterdir(), default=None):
        raise InputError(
            f"{target} is not empty: it holds {first.name}, and no earlier merge.\nChoose a new or empty --output_dir."
        )
