"""Applies the "tags" with which LLaMA-Factory's dataset_info.json names a file's own keys and roles of messages."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

# What the value of each tag is replaced by, and the values that are read as that in any case.
_KEYS = {"role_tag": ("role", "from"), "content_tag": ("content", "value")}
_ROLES = {
    "user_tag": ("user", "human"),
    "assistant_tag": ("assistant", "gpt"),
    "observation_tag": ("tool", "observation"),
    "function_tag": ("function_call",),
    "system_tag": ("system",),
}


def read_tags(path: Path) -> dict[str, str]:
    """Return the unusual tags that the nearest dataset_info.json to list this file, or a folder above it, gives it."""
    path = path.absolute()
    for folder in path.parents:
        # Another tool's file of that name has another shape.
        with suppress(OSError, ValueError, AttributeError, TypeError):
            for entry in json.loads((folder / "dataset_info.json").read_bytes()).values():
                if entry.get("file_name") and path.is_relative_to(folder / entry["file_name"]):
                    tags = entry.get("tags") or {}
                    usual = _KEYS | _ROLES
                    return {tag: str(tags[tag]) for tag in usual if tag in tags and tags[tag] not in usual[tag]}
    return {}


def with_standard_names(row: Any, tags: Mapping[str, str]) -> Any:
    """Return the row with the usual keys and roles in each of its lists of messages."""
    keys = {tags[tag]: usual[0] for tag, usual in _KEYS.items() if tag in tags}
    roles = {tags[tag]: usual[0] for tag, usual in _ROLES.items() if tag in tags}

    def standard(message: Any) -> Any:
        if not isinstance(message, Mapping):
            return message
        renamed = {keys.get(key, key): value for key, value in message.items()}
        return renamed | {key: roles[str(renamed[key])] for key in _KEYS["role_tag"] if str(renamed.get(key)) in roles}

    if not isinstance(row, Mapping):
        return row
    return {column: [*map(standard, value)] if isinstance(value, list) else value for column, value in row.items()}
