"""Adds tokens to a tokenizer so that they decode as they were typed.

A byte-level decoder takes each character of its alphabet for one byte, in added tokens too. That alphabet includes most
accented Latin letters, so "café" would come back as "caf" and a broken character.
"""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Regex, decoders, pre_tokenizers
from transformers import AddedToken


def can_be_taken_for_bytes(token: str) -> bool:
    return decoders.ByteLevel().decode([token]) != token


def add_tokens(tokenizer: Any, tokens: Iterable[str]) -> None:
    """Add the tokens. Those that the decoder would garble are respelled in its alphabet before it sees them."""
    tokens = list(tokens)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens])
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    for token in filter(can_be_taken_for_bytes, tokens):
        backend, ((spelling, _),) = tokenizer.backend_tokenizer, as_bytes.pre_tokenize_str(token)
        if backend.decoder and backend.decoder.decode([spelling]) == token:
            respell = decoders.Replace(Regex(rf"\A{re.escape(token)}\z"), spelling)
            backend.decoder = decoders.Sequence([respell, backend.decoder])
