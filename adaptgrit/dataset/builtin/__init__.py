"""A few model-written chats and texts that ship with the package, for retention and for measuring a model."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from adaptgrit.dataset.examples import BadRow, Conversation, DroppedRow
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.utils.errors import InputError

# What retention trains on, unless the user gives other chats. None of them is in any other file here.
RETENTION_CHATS = Path(__file__).with_name("retention_chats.jsonl")


def general_chats(encoder: Encoder, max_length: int) -> list[Tokens]:
    """Return everyday chats on unrelated subjects. Their loss shows whether a model can still hold a conversation."""
    return _encode_chats("general_chats", encoder, max_length)


def check_chats(encoder: Encoder, max_length: int) -> list[Tokens]:
    """Return chats of many kinds, on which a model's predictions and replies are compared with those of its start."""
    return _encode_chats("check_chats", encoder, max_length)


def general_texts() -> list[str]:
    """Return texts to check the attention sink on: two short ones from the general chats, and all of those in a row."""
    turns = [message["content"] for row in _read("general_chats") for message in row["messages"]]
    return [turns[1], turns[0], "\n".join(turns)]


def calibration_chats(encoder: Encoder, max_length: int) -> list[Tokens]:
    """Return chats to fit the attention sink's change on. None of them is among `general_chats`, which check it."""
    return _encode_chats("calibration_chats", encoder, max_length)


def calibration_texts() -> list[str]:
    """Return passages and short queries of many kinds: prose, manuals, abstracts, code and several languages."""
    return [row["text"] for row in _read("calibration_texts")]


def _encode_chats(name: str, encoder: Encoder, max_length: int) -> list[Tokens]:
    """Tokenise the chats of a file, less any that the template refuses or that have no reply within `max_length`."""
    sequences = []
    for row in _read(name):
        with suppress(BadRow, DroppedRow, InputError):
            encoded = encoder.for_general_chats.encode_supervised(Conversation(tuple(row["messages"])), max_length)
            sequences += [each.tokens for each in encoded]
    return sequences


def _read(name: str) -> list[dict[str, Any]]:
    return [*map(json.loads, Path(__file__).with_name(f"{name}.jsonl").read_bytes().splitlines())]
