"""From examples to tokens. Every pooling mask and every loss mask is decided here."""

import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from transformers import PreTrainedTokenizerBase

from adaptgrit.dataset.chat import ChatFormat, Transcript
from adaptgrit.dataset.examples import BadRow, Completion, Conversation, DroppedRow, Text
from adaptgrit.dataset.tokens import Tokens


def instruction_prefix(instruction: str) -> str:
    return f"{instruction}\n" if instruction else ""


@dataclass(frozen=True)
class Encoded:
    """Tokens within their limit, and their number before the cut."""

    tokens: Tokens
    full_length: int


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str, pools_eos: bool) -> None:
        self._tokenizer = tokenizer
        self.template = template
        # The Rust tokenizer itself is several times faster per call, and a copy keeps no stored truncation.
        self.backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos: int = tokenizer.eos_token_id
        self._eos_text: str = tokenizer.eos_token
        sample = self.backend.encode("a")
        own = [index for index, added in enumerate(sample.special_tokens_mask) if not added]
        self._leading: list[int] = sample.ids[: own[0]]
        self._trailing: list[int] = sample.ids[own[-1] + 1 :]
        if pools_eos and self._trailing[-1:] != [self.eos]:
            self._trailing.append(self.eos)
        self._prefix_length = lru_cache(maxsize=1024)(self._count_prefix)

    @cached_property
    def chat(self) -> ChatFormat:
        """Made when first needed, so that a faulty template stops only a run that uses it."""
        return ChatFormat(self._tokenizer, self.template)

    def encode_text(self, text: Text, max_length: int) -> Encoded:
        """The tokenizer's default encoding, whose own special tokens survive the cut. The instruction is not pooled."""
        prefix = instruction_prefix(text.instruction)
        body = self.backend.encode(prefix + text.text, add_special_tokens=False).ids
        room = max(0, max_length - len(self._leading) - len(self._trailing))
        num_prefix = self._prefix_length(prefix)
        if min(len(body), room) <= num_prefix:
            raise BadRow(
                f"within {max_length} tokens, the instruction and special tokens leave none for the text",
                "Shorten the instruction, or raise --query_max_len and --passage_max_len",
            )
        start = len(self._leading) + num_prefix if prefix else 0
        tokens = Tokens.masked_from(self._leading + body[:room] + self._trailing, start)
        return Encoded(tokens, len(self._leading) + len(body) + len(self._trailing))

    def encode_supervised(self, example: Conversation | Completion, max_length: int) -> list[Encoded]:
        if isinstance(example, Completion):
            sequences = [self._encode_completion(example)]
        else:
            sequences = [self._encode_transcript(transcript) for transcript in self.chat.transcribe(example)]
        encoded = []
        for tokens in sequences:
            tokens.mask[0] = False
            # Tokens after the last supervised one would teach nothing.
            if len(supervised := np.flatnonzero(tokens.mask[:max_length])):
                end = supervised[-1] + 1
                encoded.append(Encoded(Tokens(tokens.ids[:end], tokens.mask[:end]), len(tokens)))
        if not encoded:
            raise DroppedRow("no reply within --generative_max_len")
        return encoded

    def _count_prefix(self, prefix: str) -> int:
        """Counted on its own, as sentence-transformers counts a prompt."""
        return len(self.backend.encode(prefix, add_special_tokens=False)) if prefix else 0

    def _encode_completion(self, example: Completion) -> Tokens:
        prompt = example.prompt or ""
        encoding = self.backend.encode(prompt + example.completion, add_special_tokens=False)
        # Text that was formatted by hand often spells its own BOS and EOS.
        leading = [] if encoding.ids[: len(self._leading)] == self._leading else self._leading
        trailing = [] if encoding.ids[-1:] == [self.eos] else [self.eos]
        num_prompt = sum(end <= len(prompt) for _, end in encoding.offsets)
        return Tokens.masked_from(leading + encoding.ids + trailing, len(leading) + num_prompt)

    def _encode_transcript(self, transcript: Transcript) -> Tokens:
        """The template writes any BOS itself, as in `apply_chat_template`."""
        encoding = self.backend.encode(transcript.text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets).T
        mask = np.zeros(len(encoding), bool)
        for start, end in transcript.replies:
            if np.any((starts < start) & (ends > start)):
                return self._encode_in_pieces(transcript)
            mask |= (ends > start) & (starts < end)
        return Tokens(np.array(encoding.ids, np.int32), mask)

    def _encode_in_pieces(self, transcript: Transcript) -> Tokens:
        """For a reply whose first character would share a token with its prompt, which at inference it cannot."""
        ids: list[int] = []
        mask: list[bool] = []
        position = 0
        for start, end in transcript.replies:
            for piece, supervised in ((transcript.text[position:start], False), (transcript.text[start:end], True)):
                # After a special token, SentencePiece adds no opening space.
                anchor = self._eos_text if ids else ""
                piece_ids = self.backend.encode(anchor + piece, add_special_tokens=False).ids[bool(anchor) :]
                ids += piece_ids
                mask += [supervised] * len(piece_ids)
            position = end
        return Tokens(np.array(ids, np.int32), np.array(mask))
