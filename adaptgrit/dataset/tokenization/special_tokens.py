"""Special tokens: adding new ones, and keeping those that a message or a passage quotes as plain text.

A chat template joins its own markers and the user's text into one string. So each quoted token is first broken by
`MARK`, which keeps the tokenizer from matching it, and a normaliser takes the mark out again before the text is split.

A byte-level decoder takes each character of its alphabet for one byte, in added tokens too. That alphabet includes most
accented Latin letters, so "café" would come back as "caf" and a broken character.
"""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers
from transformers import AddedToken

from adaptgrit.dataset.examples import Conversation

# A code point that Unicode reserves for a program's own use.
MARK = "\ufdd0"
_MARKER = re.compile(r"[<\[].*[>\]]", re.DOTALL)
_REASONING_TAG = re.compile(r"think|thought|reason", re.IGNORECASE)
# These end a turn that calls a tool, and so are not in a plain chat.
_END_OF_A_CALL = {"<|call|>", "<|eom_id|>"}
_RESULT_TAG = re.compile(r"tool\W?_?(response|result|output)", re.IGNORECASE)
# A reply may be meant to write these, and the reserved and numbered ones exist to be given a meaning.
_FOR_REPLIES = re.compile(r"think|thought|reason|tool|function|reserved|unused|placeholder|\d\W*$", re.IGNORECASE)


class ChatQuoting:
    """Decides which tokens are text within the messages of one chat template.

    Args:
        backend: The tokenizer.
        template: The template's source.
        plain_chat: What the template writes for a conversation without tools or reasoning, and the EOS token.
        splits_special: Whether all special tokens are text, and not only those that mark turns.
    """

    def __init__(self, backend: Tokenizer, template: str, plain_chat: str, splits_special: bool) -> None:
        special = special_tokens(backend)
        added = [token.content for token in backend.get_added_tokens_decoder().values()]
        # Some tokenizers do not call their turn markers special. Some templates write an empty thought into each reply.
        markers = [token for token in added if token in special or _MARKER.fullmatch(token)]
        turn_tokens = {token for token in markers if token in plain_chat and not _REASONING_TAG.search(token)}
        turn_tokens |= special & _END_OF_A_CALL
        others = special - turn_tokens if splits_special else set()
        not_for_replies = {token for token in others if token not in template and not _FOR_REPLIES.search(token)}
        self._result_tags = tuple(token for token in markers if token in template and _RESULT_TAG.search(token))
        self._in_prompt = TokenBreaker(turn_tokens | others)
        self._in_reply = TokenBreaker(turn_tokens | not_for_replies)
        self._in_input = TokenBreaker({*turn_tokens, *others, *self._result_tags})

    def in_conversation(self, conversation: Conversation) -> Conversation:
        """Return the conversation with the tokens that it quotes broken, so that they are tokenised as text."""
        messages = tuple(self._breaker_for(message)(message) for message in conversation.messages)
        tools, variables = self._in_prompt(conversation.tools), self._in_prompt(conversation.template_kwargs)
        return replace(conversation, messages=messages, tools=tools, template_kwargs=variables)

    def _breaker_for(self, message: dict[str, Any]) -> "TokenBreaker":
        """A system message may explain the tags around a tool's result, and a user's may be a result in its tags."""
        if message["role"] == "assistant":
            return self._in_reply
        is_result = message["role"] == "user" and str(message.get("content")).startswith(self._result_tags)
        return self._in_prompt if is_result or message["role"] == "system" else self._in_input


class TokenBreaker:
    """Breaks each of some tokens wherever a text has it."""

    def __init__(self, tokens: Collection[str]) -> None:
        rests: dict[str, list[str]] = {}
        for token in tokens:
            if len(token) > 1:
                rests.setdefault(token[0], []).append(re.escape(token[1:]))
        starts = [f"{re.escape(first)}(?={'|'.join(each)})" for first, each in rests.items()]
        self._first_character = re.compile("|".join(starts) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """Return a text, or a JSON value with all the texts in it, with the tokens broken."""
        if isinstance(value, str):
            return self._first_character.sub(rf"\g<0>{MARK}", value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self, value))
        return value


def special_tokens(backend: Tokenizer) -> set[str]:
    return {token.content for token in backend.get_added_tokens_decoder().values() if token.special}


def without_marks(backend: Tokenizer) -> Tokenizer:
    """Return a copy of the tokenizer that drops each `MARK`, once it has looked for added tokens."""
    content = json.loads(backend.to_str())
    steps = [{"type": "Replace", "pattern": {"String": MARK}, "content": ""}, content["normalizer"]]
    content["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
    markers = [token for token in content["added_tokens"] if token["special"] or _MARKER.fullmatch(token["content"])]
    for token in markers:
        token["normalized"] = False
        # A Unigram model would otherwise choose the token as an ordinary piece.
        if content["model"]["type"] == "Unigram" and token["id"] < len(content["model"]["vocab"]):
            content["model"]["vocab"][token["id"]][1] = -1e9
    return Tokenizer.from_str(json.dumps(content))


def can_be_taken_for_bytes(token: str) -> bool:
    return decoders.ByteLevel().decode([token]) != token


def add_tokens(tokenizer: Any, tokens: Iterable[str]) -> None:
    """Add the tokens. Those that the decoder would garble are respelled in its alphabet before it sees them."""
    tokens = list(tokens)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens])
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    for token in filter(can_be_taken_for_bytes, tokens):
        backend = tokenizer.backend_tokenizer
        spelling, _ = as_bytes.pre_tokenize_str(token)[0]
        if backend.decoder and backend.decoder.decode([spelling]) == token:
            respell = decoders.Replace(Regex(rf"\A{re.escape(token)}\z"), spelling)
            backend.decoder = decoders.Sequence([respell, backend.decoder])
