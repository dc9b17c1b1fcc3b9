"""Whether a folder may take a new run, or continue its own."""

import errno
import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from adaptgrit.atomic import check_creatable
from adaptgrit.config.filenames import MANIFEST_FILE, PEFT_CONFIG
from adaptgrit.config.files import CONFIG_FILE
from adaptgrit.config.flags import flags_of, flatten
from adaptgrit.config.settings import MemoryConfig, RunConfig, TrainConfig
from adaptgrit.errors import InputError
from adaptgrit.runs.checkpoint import is_checkpoint, list_checkpoints
from adaptgrit.runs.manifest import Manifest
from adaptgrit.runs.metrics import METRICS_FILE

logger = logging.getLogger(__name__)

ADAPTER_FOLDER = "adapter"
MERGED_FOLDER = "merged"

# These do not change what a step computes, or are compared by content instead of by name.
_FREE_ON_RESUME = {
    *flags_of(RunConfig),
    *flags_of(MemoryConfig),
    *("eval_data", "max_steps", "num_train_epochs", "trust_remote_code"),
    *("model", "revision", "train_data", "chat_template", "init_from"),
}
_LOCK_FILE = ".lock"


@contextmanager
def locking(folder: Path) -> Iterator[None]:
    """Keeps other processes out. The system drops the lock of one that is killed, so none is ever stale."""
    if not folder.exists():
        check_creatable(folder, "--output_dir")
    elif not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{folder} is not a folder that can be written to.\nChoose another --output_dir.")
    created, path = [place for place in (folder, *folder.parents) if not place.exists()], folder / _LOCK_FILE
    folder.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its last holder may have removed the file meanwhile.
            is_held = os.path.samestat(os.fstat(file.fileno()), path.stat())
        except OSError as error:
            is_held = error.errno not in (errno.EAGAIN, errno.EACCES, errno.ENOENT)
            if is_held:
                logger.warning("%s cannot be locked (%s), so start no second run in it.", folder, error.strerror)
        if not is_held:
            raise InputError(
                f"another process is training in {folder}.\nStop it first, or choose another --output_dir."
            )
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
                # A refused run leaves nothing behind.
                for place in created:
                    place.rmdir()


def check_run_folder(folder: Path, resume: bool) -> None:
    if (folder / MANIFEST_FILE).exists():
        if is_checkpoint(folder):
            raise InputError(f"{folder} is a checkpoint.\nTo continue its run, give the folder above it and --resume.")
        if not resume:
            raise InputError(
                f"{folder} holds another run.\nChoose another --output_dir, or pass --resume to continue it."
            )
        return
    names = (CONFIG_FILE, METRICS_FILE, ADAPTER_FOLDER, MERGED_FOLDER, "config.json", PEFT_CONFIG)
    if taken := [path for path in (*(folder / name for name in names), *list_checkpoints(folder)) if path.exists()]:
        raise InputError(f"{folder} already holds {taken[0].name}, from something else.\nChoose another --output_dir.")


def check_same_run(stored: Manifest, manifest: Manifest) -> None:
    before, now = flatten(stored.settings), flatten(manifest.settings)
    changes = [
        f"--{name} was {_shown(name, before[name])} and is {_shown(name, now[name])}"
        for name in now
        if name not in _FREE_ON_RESUME and before[name] != now[name]
    ]
    if manifest.data_fingerprints != stored.data_fingerprints:
        changes.append("the rows of --train_data are not the same")
    if manifest.chat_template != stored.chat_template:
        changes.append("the chat template is not the same")
    if changes:
        raise InputError(
            f"{manifest.settings.run.output_dir} cannot be resumed: {'; '.join(changes)}.\n"
            "Undo the change, or start a new run in another --output_dir."
        )


def _shown(name: str, value: object) -> str:
    return (flags_of(TrainConfig)[name].unset or "none") if value is None else repr(value)


def check_same_base(stored: Manifest, name: str, fingerprint: str, flag: str = "--model") -> None:
    if fingerprint != stored.base_fingerprint:
        raise InputError(
            f"the weights of {name} are not those that the run was trained on.\nPoint {flag} at the same base."
        )
