"""The overwrite rule of every command: replace only what adaptgrit wrote, and otherwise refuse, naming the file.

To recognise its outputs, adaptgrit stores their digests in a hidden record file: inside an exported folder, or next to
a single file. A file that was edited afterwards contains the user's work, and so counts as the user's.
"""

import glob
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from adaptgrit.utils.errors import InputError
from adaptgrit.utils.files import check_creatable, digest_of, locking, remove_leftovers, writing_file, writing_folder

_FOLDER_RECORD = ".adaptgrit_files.json"
# The files that a tokenizer saves. They count as adaptgrit's in an exported folder that has no record.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)

# Returns a context manager that yields a staging path, and renames it to the output when the block ends.
WriteOutput = Callable[[], AbstractContextManager[Path]]


@contextmanager
def claiming(target: Path, flag: str) -> Iterator[None]:
    """Lock `target` against other writers, and delete the temporary files that a killed writer left next to it."""
    check_creatable(target, flag)
    busy = f"another command is writing {target}.\nWait until it has finished, or choose another {flag}."
    with locking(target.with_name(f".{target.name}.lock"), busy):
        remove_leftovers(target.parent, glob.escape(target.name))
        yield


@contextmanager
def claiming_file(target: Path, flag: str, overwrite: bool) -> Iterator[WriteOutput]:
    """Lock and check an output file before any work is done, and yield the function to write it with.

    An earlier output is replaced only with `overwrite`.
    """
    if target.exists() and not target.is_file():
        raise InputError(f"{target} is not a file.\nGive {flag} a file name.")
    with claiming(target, flag):
        if _earlier_digest(target, flag) and not overwrite:
            raise InputError(f"{target} already exists.\nChoose another {flag}, or pass --overwrite.")
        yield partial(_writing_recorded_file, target, flag)


@contextmanager
def writing_recorded_folder(target: Path, standard_files: Sequence[str], flag: str) -> Iterator[Path]:
    """Write `target` atomically, like `writing_folder`, and add a record of its files' digests.

    An earlier export is replaced, unless the user has added or edited a file in it.
    """
    with writing_folder(target, replace=True) as staging:
        yield staging
        files = [path for path in sorted(staging.rglob("*")) if path.is_file()]
        digests = {path.relative_to(staging).as_posix(): digest_of(path) for path in files}
        (staging / _FOLDER_RECORD).write_text(json.dumps(digests, indent=2) + "\n")
        check_folder_is_ours(target, standard_files, flag)


def replace_in_folder(folder: Path, name: str, text: str) -> None:
    """Write one file of a checkpoint or an exported folder, and keep any record of the folder's digests true."""
    with writing_file(folder / name) as staging:
        staging.write_text(text)
    record = folder / _FOLDER_RECORD
    if record.is_file():
        digests = json.loads(record.read_bytes()) | {name: digest_of(folder / name)}
        with writing_file(record) as staging:
            staging.write_text(json.dumps(digests, indent=2) + "\n")


def check_folder_is_ours(folder: Path, standard_files: Sequence[str], flag: str) -> None:
    """Raise `InputError` if replacing `folder` would destroy a file of the user's."""
    if foreign := find_foreign_file(folder, standard_files):
        raise not_ours(foreign, flag)


def find_foreign_file(folder: Path, standard_files: Sequence[str]) -> Path | None:
    """Return the first file in `folder` that adaptgrit did not write or that was edited since, or None.

    If the folder has no record, files that match the glob patterns in `standard_files` count as adaptgrit's.
    """
    if folder.is_symlink() or folder.is_file():
        return folder
    files = [path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir()]
    try:
        digests = dict(json.loads((folder / _FOLDER_RECORD).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        standard = {path for pattern in standard_files for path in folder.glob(pattern)}
        return next((path for path in files if path.is_symlink() or path not in standard), None)

    def is_recorded(path: Path) -> bool:
        name = path.relative_to(folder).as_posix()
        return name == _FOLDER_RECORD or (
            name in digests and not path.is_symlink() and digests[name] == digest_of(path)
        )

    return next((path for path in files if not is_recorded(path)), None)


def not_ours(path: Path, flag: str) -> InputError:
    """Return the error for a path that cannot be replaced, because adaptgrit did not write it or it was edited."""
    return InputError(
        f"{path} already exists and is not as adaptgrit wrote it, so it is not replaced.\n"
        f"Move it away, or choose another {flag}."
    )


@contextmanager
def _writing_recorded_file(target: Path, flag: str) -> Iterator[Path]:
    """Write `target` atomically, like `writing_file`, and store its digest in the record next to it."""
    with writing_file(target) as staging:
        yield staging
        # Record the earlier file's digest too: that file stays if the process is killed before the rename.
        digests = filter(None, [digest_of(staging), _earlier_digest(target, flag)])
        with writing_file(_record_path(target)) as record:
            record.write_text("".join(f"{digest}\n" for digest in digests))


def _earlier_digest(target: Path, flag: str) -> str | None:
    """Return the digest of the earlier output at `target`, or None if the file is missing or empty.

    Raise `InputError` for a file that does not match its record.
    """
    if not os.path.lexists(target) or (target.is_file() and not target.stat().st_size):
        return None
    record = _record_path(target)
    if target.is_file() and record.is_file():
        digest = digest_of(target)
        if digest.encode() in record.read_bytes().split():
            return digest
    raise not_ours(target, flag)


def _record_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.adaptgrit")
