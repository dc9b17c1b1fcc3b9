"""The `Model` that `adaptgrit.load` returns, and the tokenisation of prompts for generation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from adaptgrit.config.commands import Role, SamplingConfig
from adaptgrit.config.flags import LoadedModel, from_keywords
from adaptgrit.dataset.examples import BadRow, Conversation, Text
from adaptgrit.dataset.layouts.conversations import parse_messages
from adaptgrit.dataset.layouts.fields import optional_text
from adaptgrit.dataset.layouts.pairs import is_conversation, parse_conversation
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.opening import OpenModel, PromptTooLong
from adaptgrit.model.grit import truncate_vectors
from adaptgrit.retrieval.late_interaction import late_interaction
from adaptgrit.utils.errors import InputError

Prompt = str | Sequence[Mapping[str, Any]]


class Model(LoadedModel):
    """A loaded model that both embeds and generates. It is thread-safe: concurrent calls run one at a time."""

    _engine: Engine

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides a document's vector. Keep it with an index, and rebuild that when it changes."""
        return self._engine.fingerprint

    def encode(
        self,
        texts: Prompt | Iterable[Prompt],
        /,
        prompt_name: Role | None = None,
        prompt: str | None = None,
        *,
        truncate_dim: int | None = None,
        convert_to_tensor: bool = False,
        convert_to_numpy: bool = True,
        batch_size: int | None = None,
        normalize_embeddings: bool = True,
        show_progress_bar: bool | None = None,
    ) -> Any:
        """Embed texts. Return fp32 unit vectors, as an array of [len(texts), dim], or of [dim] for one string.

        `prompt_name` selects the model's stored prompt and length limit for "query" or "document". `prompt` is put
        before each text in place of the stored prompt. Vectors are normalised after truncation to `truncate_dim`.

        `batch_size` and `show_progress_bar`, which change no result, are accepted and have no effect, so that code
        written for sentence-transformers runs.
        """
        if not normalize_embeddings:
            raise InputError("normalize_embeddings cannot be False: the model gives unit vectors.\nLeave it out.")
        if prompt_name not in (None, "query", "document"):
            raise InputError(f'prompt_name cannot be {prompt_name!r}.\nGive it "query" or "document".')
        self._engine.opened.base.check_vector_sizes([] if truncate_dim is None else [truncate_dim], "truncate_dim")
        listed, is_single = _to_list(texts), isinstance(texts, str)
        if is_conversation(listed):
            listed, is_single = [listed], True
        prefix = "" if prompt is None and prompt_name is None else prompt
        parsed = [_to_text(text, number) for number, text in enumerate(listed, 1)]
        vectors = truncate_vectors(self._engine.embed_all(parsed, prompt_name or "document", prefix), truncate_dim)
        if is_single:
            vectors = vectors[0]
        return vectors.numpy() if convert_to_numpy and not convert_to_tensor else vectors

    def encode_query(self, texts: Prompt | Iterable[Prompt], /, **options: Any) -> Any:
        """Embed texts as `encode` does, with the prompt and the length limit for queries.

        A query may be a list of chat messages. Its oldest turns are dropped until it is within the limit.
        """
        return self.encode(texts, "query", **options)

    def encode_document(self, texts: str | Iterable[str], /, **options: Any) -> Any:
        """Embed texts as `encode` does, with the prompt and the length limit for passages."""
        return self.encode(texts, "document", **options)

    def similarity(self, first: np.ndarray | torch.Tensor, second: np.ndarray | torch.Tensor) -> torch.Tensor:
        """Return the matrix of cosine similarities between two sets of vectors."""
        rows, columns = (torch.atleast_2d(torch.as_tensor(vectors)) for vectors in (first, second))
        return normalize(rows, dim=1) @ normalize(columns, dim=1).T

    def rank(
        self,
        query: Prompt,
        documents: Iterable[str],
        top_k: int | None = None,
        return_documents: bool = False,
        *,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
    ) -> list[dict[str, Any]]:
        """Sort documents by late interaction with the query, best first, as `CrossEncoder.rank` does by its score.

        Each result has the document's index as "corpus_id", and a "score": the mean, over the query's tokens, of the
        best cosine with any token of the document.

        Args:
            query: A question, or a list of chat messages.
            documents: The candidates. Each is cut to the model's length limit for passages.
            top_k: How many results to return. By default, all.
            return_documents: Whether each result has its "text" too.
            batch_size: Has no effect, as in `encode`. Neither has `show_progress_bar`.
        """
        if not (top_k is None or (isinstance(top_k, Integral) and top_k > 0)):
            raise InputError(f"top_k cannot be {top_k!r}.\nGive a whole number above 0, or leave it out.")
        texts = [_to_text(text, number) for number, text in enumerate(_to_list(documents), 1)]
        queries = list(self._engine.token_states([_to_text(query, 1)], "query"))
        embedded = self._engine.embed_with_states(texts, "document")
        scores = [late_interaction(queries, states).item() for _, states in embedded]
        results: list[dict[str, Any]] = []
        for index in sorted(range(len(texts)), key=lambda index: -scores[index])[:top_k]:
            results.append({"corpus_id": index, "score": scores[index]})
            if return_documents:
                results[-1]["text"] = texts[index].text
        return results

    def generate(self, prompt: Prompt, *, stream: bool = False, **options: Any) -> Any:
        """Return the reply to a user message or a list of messages. With `stream`, return an iterator of its pieces.

        `options` are the generation flags of `adaptgrit generate`, such as `max_new_tokens` and `temperature`.
        """
        sampling = from_keywords(SamplingConfig, **options)
        return reply_to(self._engine, prompt_tokens(self._engine.opened, prompt, sampling), sampling, stream)


def reply_to(engine: Engine, ids: list[int], sampling: SamplingConfig, stream: bool) -> str | Iterator[str]:
    """Generate from a tokenised prompt. Return the reply or, with `stream`, an iterator over its pieces."""
    return engine.stream(ids, sampling) if stream else engine.generate([ids], sampling)[0]


def prompt_tokens(opened: OpenModel, prompt: Prompt | Conversation, sampling: SamplingConfig) -> list[int]:
    """Return the token ids of a prompt, formatted with the chat template.

    A string is tokenised as it is if `raw` is set, or if there is neither a chat template nor a system message.
    """
    if isinstance(prompt, str) and (sampling.raw or not (opened.tokenizer.chat_template or sampling.system)):
        return encode_within_context(opened, _to_text(prompt, 1).text)
    if sampling.raw:
        raise InputError("raw takes a string, and not messages.\nGive a string, or leave raw out.")
    try:
        system = parse_messages([{"role": "system", "content": sampling.system}], "system") if sampling.system else []
        if not isinstance(prompt, Conversation):
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            prompt = Conversation(tuple(parse_messages(turns, "prompt")))
        return encode_within_context(opened, replace(prompt, messages=(*system, *prompt.messages)))
    except BadRow as error:
        raise InputError(f"{error.cause}.\n{error.remedy}.") from None


def encode_within_context(opened: OpenModel, prompt: str | Conversation) -> list[int]:
    """Return the prompt's token ids. A prompt far beyond the context length is refused before it is all tokenised."""
    # An error from the chat template is ignored here, because `encode_prompt` reports it.
    with suppress(BadRow):
        limit = opened.base.max_positions
        if limit and opened.encoder.far_exceeds(prompt, limit):
            raise PromptTooLong(f"the prompt has far more tokens than the {limit:,} that the model takes.\nShorten it.")
    return opened.encode_prompt(prompt)


def _to_list(texts: Any) -> list[Any]:
    """Return one string or several texts as a list. A table is refused, since iterating it gives its column names."""
    if isinstance(texts, Mapping) or hasattr(texts, "iterrows"):
        raise InputError(f'texts cannot be a {type(texts).__name__}.\nGive one column, as in rows["text"].')
    return [texts] if isinstance(texts, str) else list(texts)


def _to_text(value: Any, number: int) -> Text:
    """Raise `InputError` unless the value is a string of valid Unicode, or a list of chat messages."""
    try:
        if isinstance(value, str):
            return Text(optional_text(value, f"text {number}"))
        if conversation := parse_conversation(value, f"text {number}"):
            return conversation
    except BadRow as error:
        remedy = "Give valid Unicode" if isinstance(value, str) else error.remedy
        raise InputError(f"{error.cause}.\n{remedy}.") from None
    raise InputError(f"text {number} is of type {type(value).__name__}.\nGive strings, or lists of chat messages.")
