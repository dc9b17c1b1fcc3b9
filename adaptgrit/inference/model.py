"""The object that `adaptgrit.load` returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from adaptgrit.config.flags import from_keywords
from adaptgrit.config.inference import Role, SamplingConfig
from adaptgrit.dataset.examples import BadRow, Conversation, Text
from adaptgrit.dataset.layouts.conversations import parse_messages
from adaptgrit.dataset.layouts.fields import optional_text
from adaptgrit.errors import InputError
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.opening import OpenModel
from adaptgrit.model.pooling import truncate_vectors

Prompt = str | Sequence[Mapping[str, Any]]


class Model:
    """One model that embeds and answers. Threads may share it; their calls take turns."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def encode(
        self,
        texts: str | Iterable[str],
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
        """fp32 unit vectors, as an array of [len(texts), dim], or of [dim] for one string.

        `prompt_name` picks the model's own prompt and length limit, and `prompt` is put before each text instead.
        Vectors are normalised after `truncate_dim`. The last three arguments are taken so that code written for
        sentence-transformers runs; they change nothing.
        """
        if prompt_name not in (None, "query", "document"):
            raise InputError(f'prompt_name cannot be {prompt_name!r}.\nGive it "query" or "document".')
        self._engine.opened.base.check_vector_sizes([] if truncate_dim is None else [truncate_dim], "truncate_dim")
        listed = [texts] if isinstance(texts, str) else list(texts)
        prefix = "" if prompt is None and prompt_name is None else prompt
        vectors = self._engine.embed_all(map(Text, _checked(listed)), prompt_name or "document", prefix)
        vectors = truncate_vectors(vectors, truncate_dim)[0 if isinstance(texts, str) else slice(None)]
        return vectors.numpy() if convert_to_numpy and not convert_to_tensor else vectors

    def encode_query(self, texts: str | Iterable[str], /, **options: Any) -> Any:
        """`encode`, with the prompt and the length limit of queries."""
        return self.encode(texts, "query", **options)

    def encode_document(self, texts: str | Iterable[str], /, **options: Any) -> Any:
        """`encode`, with the prompt and the length limit of passages."""
        return self.encode(texts, "document", **options)

    def similarity(self, first: np.ndarray | torch.Tensor, second: np.ndarray | torch.Tensor) -> torch.Tensor:
        """The cosine of each of the `first` unit vectors with each of the `second`."""
        rows, columns = (torch.atleast_2d(torch.as_tensor(vectors)) for vectors in (first, second))
        return rows @ columns.T

    def generate(self, prompt: Prompt, *, stream: bool = False, **options: Any) -> Any:
        """The reply to a user's message or to a list of messages; with `stream`, an iterator over its pieces.

        `options` are the generation flags of `adaptgrit generate`, such as `max_new_tokens` and `temperature`.
        """
        sampling = from_keywords(SamplingConfig, **options)
        return reply_to(self._engine, prompt_tokens(self._engine.opened, prompt, sampling), sampling, stream)


def reply_to(engine: Engine, ids: list[int], sampling: SamplingConfig, stream: bool) -> str | Iterator[str]:
    return engine.stream(ids, sampling) if stream else engine.generate([ids], sampling)[0]


def prompt_tokens(opened: OpenModel, prompt: Prompt, sampling: SamplingConfig) -> list[int]:
    """A model without a chat template continues a string as it is."""
    if isinstance(prompt, str) and (sampling.raw or not (opened.tokenizer.chat_template or sampling.system)):
        return encode_within_context(opened, _checked([prompt])[0])
    if sampling.raw:
        raise InputError("raw takes a string, and not messages.\nGive a string, or leave raw out.")
    system = [{"role": "system", "content": sampling.system}] if sampling.system else []
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    try:
        return encode_within_context(opened, Conversation(tuple(parse_messages([*system, *turns], "prompt"))))
    except BadRow as fault:
        raise InputError(f"{fault.cause}.\n{fault.remedy}.") from None


def encode_within_context(opened: OpenModel, prompt: str | Conversation) -> list[int]:
    """The prompt's tokens. A huge prompt that the model cannot take is refused without being tokenised whole."""
    # A fault of the template is reported below.
    with suppress(BadRow):
        if (limit := opened.base.max_positions) and opened.encoder.far_exceeds(prompt, limit):
            raise InputError(f"the prompt has far more tokens than the {limit:,} that the model takes.\nShorten it.")
    return opened.encode_prompt(prompt)


def _checked(texts: list[Any]) -> list[str]:
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise InputError(f"text {number} is of type {type(text).__name__}.\nGive strings.")
        try:
            optional_text(text, f"text {number}")
        except BadRow as fault:
            raise InputError(f"{fault.cause}.\nGive valid Unicode.") from None
    return texts
