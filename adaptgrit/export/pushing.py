"""Implements `merge --push_to_hub`.

The repository is checked before the merge, and is only written to after the merged folder has been verified.
"""

import logging
import shlex
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id

from adaptgrit.errors import InputError, RunError, summarise

logger = logging.getLogger(__name__)

# Files to delete from an earlier upload, which would otherwise be loaded instead of the new files or alongside them.
_STALE_PATTERNS = [
    "model*.safetensors",
    "model.safetensors.index.json",
    "modules.json",
    "chat_template.jinja",
    "adapter_*",
]


def check_repository(name: str, public: bool, overwrite: bool) -> None:
    """Raise `InputError` unless the name is valid, the user is logged in, and `public` and `overwrite` allow it."""
    if name.count("/") != 1:
        raise InputError(f"--push_to_hub {name} names no repository.\nGive it as OWNER/NAME.")
    api = HfApi()
    try:
        validate_repo_id(name)
        api.whoami()
        info = api.model_info(name) if api.repo_exists(name) else None
    except hub_errors.HFValidationError as error:
        raise InputError(f"--push_to_hub {name} is not valid: {summarise(error)}.\nChoose another name.") from None
    except Exception as error:
        raise InputError(
            f"the Hub cannot be used ({summarise(error)}).\nCheck the network, and run `hf auth login`."
        ) from error
    if info and not info.private and not public:
        raise InputError(f"{name} is a public repository.\nPass --public to publish the model, or choose another name.")
    if info and not overwrite and any(file.rfilename.endswith("config.json") for file in info.siblings or []):
        raise InputError(f"{name} already holds a model.\nPass --overwrite, or choose another name.")


def push_folder(folder: Path, name: str, public: bool) -> None:
    """Upload `folder` to the Hub repository `name`, creating the repository if needed."""
    api = HfApi()
    try:
        url = api.create_repo(name, private=not public, exist_ok=True)
        api.upload_folder(
            repo_id=name,
            folder_path=folder,
            delete_patterns=_STALE_PATTERNS,
            commit_message="Add merged model",
        )
    except Exception as error:
        command = ["hf", "upload", name, str(folder), "."]
        if not public:
            command.append("--private")
        retry = shlex.join(command)
        raise RunError(f"{folder} is whole, but its upload failed ({summarise(error)}).\nTry `{retry}`.") from error
    logger.info("Uploaded to %s.", url)
