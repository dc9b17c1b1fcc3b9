"""Tokenises examples. Every pooling mask and every loss mask is decided here."""

import copy
import itertools
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from tokenizers import Encoding, Tokenizer
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerBase

from adaptgrit.config.settings import EmbeddingSpec, ObjectiveConfig
from adaptgrit.dataset.examples import BadRow, Completion, Conversation, DroppedRow, Text, join_turns
from adaptgrit.dataset.layouts.fields import quoted
from adaptgrit.dataset.tokenization.chat import ChatFormat, Transcript
from adaptgrit.dataset.tokenization.default_system import without_default_system
from adaptgrit.dataset.tokenization.rendering import template_for_tools
from adaptgrit.dataset.tokenization.special_tokens import MARK, ChatQuoting, TokenBreaker, special_tokens, without_marks
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.utils.errors import InputError

# Tokenising takes over a hundred bytes a character, so only the start of a longer text is tokenised.
_MAX_CHARACTERS_TOKENISED_WHOLE = 2**19
_MIN_EXCERPT_CHARACTERS = 2**16
# That start has this many tokens past those that are kept, since its last few may differ from the whole text's.
_SPARE_TOKENS = 1024
# Only `encode_batch` releases the GIL, which a server's other threads are waiting for.
_MIN_CHARACTERS_TO_RELEASE_GIL = 2**12


@dataclass(frozen=True)
class Encoded:
    """A truncated sequence, and its length before truncation, which for a huge text is an estimate."""

    tokens: Tokens
    full_length: int
    is_estimate: bool = False

    @classmethod
    def from_excerpt(cls, tokens: Tokens, length: int, excerpt: str, text: str) -> Self:
        """Build an `Encoded` for `text`, of which only the start, `excerpt`, was tokenised if it is huge.

        `length` counts the tokens of `excerpt`. The whole text's count is estimated in proportion to its characters.
        """
        if len(excerpt) == len(text):
            return cls(tokens, length)
        return cls(tokens, length * len(text) // len(excerpt), is_estimate=True)


class Encoder:
    """Tokenises texts for embedding, with a pooling mask, and conversations for SFT, with a loss mask."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: str,
        pools_eos: bool,
        separator: str = "\n",
        pools_instruction: bool = False,
        as_gritlm: bool = False,
        sink_token: str | None = None,
        splits_special: bool = True,
    ) -> None:
        """Copy the tokenizer, and find the special tokens that it adds.

        Args:
            tokenizer: The model's tokenizer.
            template: The chat template's source.
            pools_eos: Whether the last token is pooled, so that each text has to end in a special token.
            separator: What joins an instruction to its text.
            pools_instruction: Whether the instruction's tokens are pooled too.
            as_gritlm: Whether instructions are in GritLM's format.
            sink_token: Begins each text for embedding as a BOS would, unless the tokenizer adds a BOS itself.
            splits_special: Whether a special token that a text quotes is tokenised as plain text.
        """
        self._separator, self._pools_instruction = separator, pools_instruction
        self._tokenizer, self._as_gritlm = tokenizer, as_gritlm
        self.template, self.sink_token, self._splits_special = template, sink_token, splits_special
        # The Rust tokenizer itself is several times faster per call, and a copy keeps no stored truncation.
        self.backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos: int = tokenizer.eos_token_id
        self.eos_text: str = tokenizer.eos_token
        sample = self.backend.encode("a")
        text_indices = [index for index, added in enumerate(sample.special_tokens_mask) if not added]
        self.leading: list[int] = sample.ids[: text_indices[0]]
        self.text_leading = self.leading or ([tokenizer.convert_tokens_to_ids(sink_token)] if sink_token else [])
        self.trailing: list[int] = sample.ids[text_indices[-1] + 1 :]
        # A tokenizer that ends texts itself may do so with another token than its EOS, as Qwen3-Embedding's does.
        if pools_eos and not self.trailing:
            self.trailing.append(self.eos)
        if pools_eos and sink_token and tokenizer.convert_tokens_to_ids(sink_token) == self.trailing[-1]:
            raise InputError(
                f"--pooling_method lasttoken would pool {sink_token}, which this model keeps as its attention sink, "
                "and which has the same state in every text.\nPool by mean or weightedmean."
            )
        # The post-processor has nothing more to add, and some trim spaces off the offsets that masks are made from.
        self.backend.post_processor = None
        self._prefix_length = lru_cache(maxsize=1024)(self._count_prefix)

    @classmethod
    def for_objective(
        cls,
        tokenizer: PreTrainedTokenizerBase,
        template: str,
        objective: ObjectiveConfig | EmbeddingSpec,
        sink_token: str | None,
    ) -> Self:
        """Make the encoder that a run's flags, or a trained model's way of embedding, call for."""
        separator = "\n" if objective.instruction_separator is None else objective.instruction_separator
        pools_eos = objective.pooling_method == "lasttoken"
        pools_instruction, as_gritlm = bool(objective.pool_instruction), objective.embedding_template == "gritlm"
        splits_special = objective.split_special_tokens
        return cls(tokenizer, template, pools_eos, separator, pools_instruction, as_gritlm, sink_token, splits_special)

    @property
    def recipe(self) -> list[Any]:
        """Everything that decides the tokens of an example, as JSON values, for the token cache's key."""
        added = [self.leading, self.text_leading, self.trailing, self._tokenizer.special_tokens_map]
        templates = [self.template, template_for_tools(self._tokenizer, self.template)]
        instructions = [self._separator, self._pools_instruction, self._as_gritlm, self._splits_special]
        return [self.backend.to_str(), *added, *templates, instructions]

    @cached_property
    def chat(self) -> ChatFormat:
        """The chat format. It is built on first use, so that a broken template stops only a run that uses it."""
        return ChatFormat(self._tokenizer, self.template)

    @cached_property
    def for_general_chats(self) -> "Encoder":
        """The encoder of the chats that retain or measure what the starting model can do. They get no --system."""
        template = without_default_system(self.template)
        if template == self.template:
            return self
        return Encoder(self._tokenizer, template, pools_eos=False, splits_special=self._splits_special)

    def as_text(self, text: str) -> str:
        """Return a query or a passage in the form that `tokenise` makes no special token of."""
        return self._special_breaker(text) if self._splits_special else text

    def tokenise(self, text: str) -> Encoding:
        """Tokenise a text, and add nothing to it."""
        backend = self._backend_without_marks if MARK in text else self.backend
        if len(text) > _MIN_CHARACTERS_TO_RELEASE_GIL:
            return backend.encode_batch([text], add_special_tokens=False)[0]
        return backend.encode(text, add_special_tokens=False)

    def prefix(self, instruction: str) -> str:
        """Return the string that is put before a text with this instruction."""
        if self._as_gritlm:
            bare = instruction.strip("\t\n :")
            return f"<|user|>\n{bare}\n<|embed|>\n" if bare else "<|embed|>\n"
        return instruction + self._separator if instruction else ""

    def excerpt(self, text: str, num_tokens: int) -> str:
        """Return the text or, if it is huge, a start of it with the same first `num_tokens` tokens and some more.

        Words are tokenised separately, so the tokens of all but the last word are final. A BPE merge joins only
        neighbours, so there the start of a word is final too, which matters for tokenizers that take a whole text as
        one word.
        """
        size = _MIN_EXCERPT_CHARACTERS
        while len(text) > max(_MAX_CHARACTERS_TOKENISED_WHOLE, size, num_tokens):
            words = self.tokenise(text[:size]).word_ids
            has_spare = len(words) > num_tokens + _SPARE_TOKENS
            if has_spare and (isinstance(self.backend.model, BPE) or words[num_tokens] != words[-1]):
                return text[:size]
            size *= 2
        return text

    def encode_text(self, text: Text, max_length: int) -> Encoded:
        """Tokenise a query or passage with its instruction, and return it with its pooling mask."""
        return self.encode_after(self.prefix(text.instruction), text, max_length)

    def encode_after(self, prefix: str, text: Text, max_length: int, takes_any: bool = False) -> Encoded:
        """Like `encode_prefixed`, but a query that is a long conversation loses its oldest turns, and not its end."""
        whole = self.encode_prefixed(prefix, text.text, max_length, takes_any)
        if not text.turns or whole.full_length <= max_length:
            return whole
        # Each turn has at least one token.
        turns = text.turns[-max_length:]

        def from_turn(first: int) -> Encoded:
            return self.encode_prefixed(prefix, join_turns(turns[first:]), max_length, takes_any)

        first = bisect_left(range(len(turns) - 1), True, key=lambda first: from_turn(first).full_length <= max_length)
        return replace(whole, tokens=from_turn(first).tokens)

    def encode_prefixed(self, prefix: str, text: str, max_length: int, takes_any: bool = False) -> Encoded:
        """Tokenise `prefix + text` as the tokenizer does by default, keeping its special tokens when truncating.

        A text that adds no token to pool raises BadRow. With `takes_any`, it is instead pooled over whatever tokens
        there are, if need be an EOS.
        """
        whole = prefix + self.as_text(text)
        excerpt = self.excerpt(whole, max_length)
        body = self.tokenise(excerpt).ids
        room = max(0, max_length - len(self.text_leading) - len(self.trailing))
        num_prefix = self._prefix_length(self.excerpt(prefix, max_length))
        if room <= num_prefix:
            raise BadRow(
                f"within {max_length} tokens, the instruction and special tokens leave none for the text",
                "Shorten the instruction, or raise --query_max_len and --passage_max_len",
            )
        num_unpooled = 0 if self._pools_instruction else num_prefix
        if len(body) <= num_unpooled:
            if takes_any:
                ids = self.text_leading + body + self.trailing or [self.eos]
                return Encoded(Tokens.masked_from(ids, 0), len(ids))
            remedy = "Lengthen it"
            if prefix:
                remedy += ", or end --instruction_separator with a newline"
            raise BadRow(f"the text {quoted(text)} has no token of its own to pool", remedy)
        start = len(self.text_leading) + num_unpooled if num_unpooled else 0
        tokens = Tokens.masked_from(self.text_leading + body[:room] + self.trailing, start)
        return Encoded.from_excerpt(tokens, len(self.text_leading) + len(body) + len(self.trailing), excerpt, whole)

    def text_mask(self, tokens: Tokens) -> np.ndarray:
        """Return a mask of an embedded text's pooled tokens, less any BOS or sink token. A blank text keeps those."""
        own = tokens.mask & (np.arange(len(tokens)) >= len(self.text_leading))
        return own if own.any() else tokens.mask

    def decode_text(self, tokens: Tokens, instructions: Iterable[str] = ()) -> str:
        """Return as much of an embedded text as was not truncated, without its special tokens and instruction.

        An instruction that is pooled has no mask to tell it by, so it must be among `instructions`.
        """
        ids = tokens.ids[self.text_mask(tokens)].tolist()
        text = self.backend.decode(ids, skip_special_tokens=True)
        pooled = [self.tokenise(self.prefix(each)).ids for each in instructions] if self._pools_instruction else []
        prefixes = [self.backend.decode(each, skip_special_tokens=True) for each in pooled]
        return text.removeprefix(max(filter(text.startswith, prefixes), key=len, default=""))

    def encode_supervised(self, example: Conversation | Completion, max_length: int) -> list[Encoded]:
        """Return the example's sequences with their loss masks. Raise DroppedRow if truncation leaves no reply."""
        if isinstance(example, Completion):
            prompt = example.prompt or ""
            text = prompt + example.completion
            excerpt = self.excerpt(text, max_length)
            tokens = self._encode_completion(Completion(prompt[: len(excerpt)], excerpt[len(prompt) :]))
            sequences = [Encoded.from_excerpt(tokens, len(tokens), excerpt, text)]
        else:
            sequences = []
            chat = self._quoting.in_conversation(example) if self._splits_special else example
            for transcript in self.chat.transcribe(chat, lambda prompt: self._is_longer(prompt, max_length)):
                excerpt = self.excerpt(transcript.text, max_length)
                tokens = self._encode_transcript(Transcript(excerpt, transcript.replies))
                sequences.append(Encoded.from_excerpt(tokens, len(tokens), excerpt, transcript.text))
        encoded = []
        for sequence in sequences:
            ids, mask = sequence.tokens.ids, sequence.tokens.mask
            mask[0] = False
            # Tokens after the last supervised one would teach nothing.
            supervised = np.flatnonzero(mask[:max_length])
            if len(supervised):
                end = supervised[-1] + 1
                encoded.append(replace(sequence, tokens=Tokens(ids[:end].copy(), mask[:end].copy())))
        if not encoded:
            raise DroppedRow("no reply within --generative_max_len")
        if len(encoded) < len(sequences):
            # A reply that was lost with its whole transcript still counts as truncation.
            longest = max(sequences, key=lambda sequence: sequence.full_length)
            encoded[-1] = replace(longest, tokens=encoded[-1].tokens)
        return encoded

    def far_exceeds(self, prompt: str | Conversation, num_tokens: int) -> bool:
        """Return whether the start of a huge prompt alone exceeds `num_tokens`, so the rest need not be tokenised."""
        text = prompt if isinstance(prompt, str) else self.chat.prompt(prompt)
        return len(self.excerpt(text, num_tokens)) < len(text)

    def encode_prompt(self, prompt: str | Conversation) -> list[int]:
        """Return the token ids for a model to continue: raw text, or the turns before a reply."""
        if isinstance(prompt, str):
            return self._encode_completion(Completion(None, prompt), add_eos=False).ids.tolist()
        # No message may open a turn here, even if the run let its own rows do so.
        return self.tokenise(self.chat.prompt(self._quoting.in_conversation(prompt))).ids

    def quotes_special_token(self, example: Conversation) -> bool:
        return self._splits_special and self._quoting.in_conversation(example) != example

    @cached_property
    def _quoting(self) -> ChatQuoting:
        plain_chat = self.chat.renderer.plain_chat + self.eos_text
        return ChatQuoting(self.backend, self.template, plain_chat, self._splits_special)

    @cached_property
    def _special_breaker(self) -> TokenBreaker:
        return TokenBreaker(special_tokens(self.backend))

    @cached_property
    def _backend_without_marks(self) -> Tokenizer:
        return without_marks(self.backend)

    def _is_longer(self, text: str, num_tokens: int) -> bool:
        return len(self.tokenise(self.excerpt(text, num_tokens))) > num_tokens

    def _count_prefix(self, prefix: str) -> int:
        """Return the prefix's token count when tokenised alone, as sentence-transformers counts a prompt."""
        return len(self.tokenise(prefix)) if prefix else 0

    def _encode_completion(self, example: Completion, add_eos: bool = True) -> Tokens:
        """Tokenise raw text with the completion supervised, and end it with an EOS if `add_eos` is set."""
        prompt, completion = example.prompt or "", example.completion
        # Templates write a newline after the EOS, which a model never gets to produce.
        if add_eos and completion.rstrip().endswith(self.eos_text):
            completion = completion.rstrip()
        encoding = self.tokenise(prompt + completion)
        # Text that was formatted by hand often contains the BOS and EOS already.
        leading = [] if encoding.ids[: len(self.leading)] == self.leading else self.leading
        trailing = [self.eos] if add_eos and encoding.ids[-1:] != [self.eos] else []
        num_prompt = sum(end <= len(prompt) for _, end in encoding.offsets)
        return Tokens.masked_from(leading + encoding.ids + trailing, len(leading) + num_prompt)

    def _encode_transcript(self, transcript: Transcript) -> Tokens:
        """Tokenise a rendered chat with its replies supervised.

        No BOS is added: the template writes any itself, as in `apply_chat_template`.
        """
        ids, starts, ends = self._encode_piece(transcript.text, 0, len(transcript.text))
        # At inference a reply cannot share its first token with the prompt, so the text is split where it would.
        cuts = [start for start, _ in transcript.replies if np.any((starts < start) & (ends > start))]
        if cuts:
            spans = itertools.pairwise([0, *cuts, len(transcript.text)])
            ids, starts, ends = np.concatenate([self._encode_piece(transcript.text, *span) for span in spans], axis=1)
        mask = np.zeros(len(ids), bool)
        for start, end in transcript.replies:
            mask |= (ends > start) & (starts < end)
        return Tokens(ids.astype(np.int32), mask)

    def _encode_piece(self, text: str, start: int, end: int) -> np.ndarray:
        """Return a [3, num_tokens] array: the ids of text[start:end], and each one's start and end in `text`."""
        anchor = self._anchor if start else ""
        encoding = self.tokenise(anchor + text[start:end])
        offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2).T
        piece = np.vstack([np.array(encoding.ids, np.int64), offsets + (start - len(anchor))])
        return piece[:, offsets[1] > len(anchor)] if anchor else piece

    @cached_property
    def _anchor(self) -> str:
        """Text to put before a piece, so that SentencePiece opens it with no space of its own.

        A special token never merges with what follows. Older tokenizers add the space after one too, and some strip
        spaces there; in those, a newline merges with nothing.
        """
        spelled = [self.backend.encode(self.eos_text + text).tokens[1:] for text in ("a", " a")]
        return self.eos_text if spelled[0] == ["a"] != spelled[1] else "\n"
