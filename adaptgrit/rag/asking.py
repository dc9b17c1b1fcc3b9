"""`adaptgrit ask`: one model retrieves passages for a question or a conversation, and then answers from them."""

import json
import logging
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from adaptgrit.config.commands import AskConfig, Retrieval, SamplingConfig
from adaptgrit.config.flags import InMemory
from adaptgrit.dataset.answer_prompt import NO_ANSWER, cited_numbers, is_abstention
from adaptgrit.dataset.examples import BadRow, Conversation, Text
from adaptgrit.dataset.layouts.conversations import Message, new_message, parse_messages
from adaptgrit.dataset.layouts.pairs import conversation_query
from adaptgrit.dataset.tokenization.special_tokens import MARK
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.model import prompt_tokens
from adaptgrit.inference.opening import OpenModel, PromptTooLong
from adaptgrit.rag.embedding import StoredVectors, open_with_texts
from adaptgrit.rag.index import SearchCorpus, cached_vectors
from adaptgrit.rag.search import Found, Hit, SearchSettings, search
from adaptgrit.rag.support import supported_citations
from adaptgrit.rag.token_states import TokenStates
from adaptgrit.retrieval.calibration import CorpusMean
from adaptgrit.utils.errors import InputError, summarise
from adaptgrit.utils.progress import track

logger = logging.getLogger(__name__)

# However long the context, the sources have no more tokens each than this on average, which bounds time and memory.
_SOURCE_TOKENS = 8192
# The maximum number of sources for a model that states no context length.
_MAX_SOURCES = 10_000


@dataclass(frozen=True)
class Question:
    """A question, and the messages of the conversation before it."""

    text: str
    history: tuple[Message, ...] = ()

    @classmethod
    def of_messages(cls, value: Any, prompt: str | None = None) -> Self:
        """Take the question from `prompt`, or else from the last of the messages."""
        try:
            messages = parse_messages(value, "messages")
        except BadRow as error:
            raise InputError(f"{error.cause}.\n{error.remedy}.") from None
        if prompt:
            return cls(prompt, tuple(messages))
        if messages[-1]["role"] != "user":
            raise InputError("the last message is not the user's.\nEnd the messages with the question.")
        return cls(messages[-1]["content"], tuple(messages[:-1]))

    @property
    def query(self) -> Text:
        asked = {"role": "user", "content": self.text}
        return conversation_query([*self.history, asked], "messages") if self.history else Text(self.text)


def ask_corpus(config: AskConfig) -> dict[str, Any]:
    """Retrieve the best passages for the prompt, and answer from them. Return the "answer" and its "sources"."""
    question = _read_question(config.prompt, config.messages)
    opened, passages, are_documents = open_with_texts(
        config.model, config.load, config.corpus, "document", config.texts
    )
    corpus = SearchCorpus(str(config.corpus), passages)
    stored = StoredVectors(config.vectors, corpus, opened, are_documents) if config.vectors else None
    # A question or a number of sources that the context cannot hold is refused before the weights load.
    tokens_per_source(opened, question.text, config.sampling, config.sources.num_sources, len(corpus))
    settings = SearchSettings.of(config.sources, opened, corpus, are_documents)
    engine = Engine(opened)
    retriever = Retriever(engine, corpus, settings, stored.chunks(engine) if stored else None)
    found, prompt = retriever.prepare(question, config.sampling)
    reply = NO_ANSWER if found.abstains else engine.generate([prompt], config.sampling)[0]
    return retriever.describe_answer(question, reply, found)


@dataclass
class Retriever:
    """Finds a question's sources, and writes the prompt that answers from them. `vectors` are the corpus's."""

    engine: Engine
    corpus: SearchCorpus
    settings: SearchSettings
    vectors: Iterable[torch.Tensor] | None = None
    # Why the model's calibration may not hold for this corpus. It is known after the first search.
    reasons_to_refit: list[str] | None = None

    def __post_init__(self) -> None:
        self.corpus.forget_stale_states(self.engine)

    def hold_index(self) -> None:
        """Keep the corpus's vectors and keyword index in memory, for many questions."""
        self.vectors = list(self._read_vectors())
        if self.settings.needs_states:
            TokenStates(self.engine).fill(self.corpus, self.corpus.paths)
        self.prepare(Question("?"), SamplingConfig(), retrieval="hybrid")

    def prepare(
        self,
        question: Question,
        sampling: SamplingConfig,
        num_sources: int | None = None,
        retrieval: Retrieval | None = None,
    ) -> tuple[Found, list[int]]:
        """Return what was found, and the prompt's tokens. The last two arguments override the settings."""
        settings = replace(self.settings, num_sources=num_sources or self.settings.num_sources)
        if retrieval and retrieval != "auto":
            settings = replace(settings, retrieval=retrieval)
        return self.prepare_all([question], sampling, settings)[0]

    def prepare_all(
        self, questions: Sequence[Question], sampling: SamplingConfig, settings: SearchSettings
    ) -> list[tuple[Found, list[int]]]:
        """Do what `prepare` does for many questions, in one pass over the corpus."""
        opened, corpus, count = self.engine.opened, self.corpus, settings.num_sources
        limits = [tokens_per_source(opened, each.text, sampling, count, len(corpus)) for each in questions]
        searched = self.search([question.query for question in questions], settings)
        prepared = []
        for question, found, limit in zip(questions, searched, limits, strict=True):
            sources = _fit_sources(opened, found.sources, limit)
            prepared.append(
                (replace(found, sources=sources), _answer_prompt_tokens(opened, question, sources, sampling))
            )
        return prepared

    def search(self, queries: Sequence[Text], settings: SearchSettings) -> list[Found]:
        """Search the corpus. The first search also compares it with the one that the model was calibrated on."""
        opened, vectors = self.engine.opened, self.vectors or self._read_vectors()
        if self.reasons_to_refit is not None or not (opened.calibration and settings.wrong_abstention):
            return search(self.engine, self.corpus, queries, settings, vectors)
        mean = CorpusMean()
        found = search(self.engine, self.corpus, queries, settings, mean.adding(vectors))
        mean.num_passages = len(self.corpus)
        self.reasons_to_refit = opened.calibration.reasons_to_refit(mean, opened.search_settings)
        if self.reasons_to_refit:
            logger.warning(
                "The model may abstain at other rates than it was calibrated to, since %s. Fit it again with "
                "`adaptgrit eval MODEL --eval_data ROWS --corpus CORPUS --calibrate`.",
                ", and ".join(self.reasons_to_refit),
            )
        return found

    def describe_answer(self, question: Question, reply: str, found: Found) -> dict[str, Any]:
        """Return what `ask --json` prints."""
        answer = reply.strip()
        cited = cited_numbers(answer)
        supported = supported_citations(question.query.keywords, answer, [each.text for each in found.sources])
        sources = [
            {
                "id": each.passage.name,
                "score": each.cosine,
                "late_interaction": each.late_interaction,
                "text": each.text,
                "cited": number in cited,
                "supported": number in supported,
            }
            | ({} if each.length is None else {"truncated": True})
            for number, each in enumerate(found.sources, 1)
        ]
        return {
            "answer": answer,
            "sources": sources,
            "abstained": is_abstention(answer),
            "confidence": found.confidence,
            "low_confidence": found.is_doubtful,
            "reranked": found.is_reranked,
            "reasons_to_refit": self.reasons_to_refit or [],
        }

    def _read_vectors(self) -> Iterator[torch.Tensor]:
        return cached_vectors(self.engine, track(self.corpus, "Indexing"), keeps_states=self.settings.needs_states)


def tokens_per_source(
    opened: OpenModel, question: str, sampling: SamplingConfig, num_wanted: int, num_passages: int
) -> int:
    """Return the token limit of each source, within its share of the context left by the question and the reply.

    Raise `InputError` if there are so many sources that their numbering alone would fill the context.

    Args:
        num_wanted: The value of --num_sources.
        num_passages: The size of the corpus, which may have fewer.
    """
    num_sources = min(num_wanted, num_passages)

    def num_fixed_tokens(count: int) -> int:
        return len(prompt_tokens(opened, opened.answer_prompt.fill(question, [""] * count), sampling))

    def overflows(count: int) -> bool:
        try:
            num_fixed_tokens(count)
        except InputError:
            return True
        return False

    # Raise any error in the question itself here, so that it is not blamed on --num_sources.
    num_fixed_tokens(1)
    counts = range(1, min(num_sources, opened.base.max_positions or _MAX_SOURCES) + 1)
    if num_sources not in counts or overflows(num_sources):
        raise InputError(
            f"--num_sources is {num_wanted:,}, and the model's context has room for no more than "
            f"{bisect_left(counts, True, key=overflows):,}, even if they are empty.\nGive fewer."
        )
    room = (opened.base.max_positions or 2**62) - num_fixed_tokens(num_sources)
    share = (room - min(sampling.max_new_tokens, room // 2)) // num_sources
    if not share:
        raise InputError(
            "the context has no room for any text of the sources.\nLower --num_sources, or shorten --prompt."
        )
    return min(max(_SOURCE_TOKENS, opened.spec.embedding.passage_max_len), share)


def _read_question(prompt: str | None, messages: str | InMemory | None) -> Question:
    """Return the question of --prompt and --messages."""
    if messages is None:
        return Question(prompt or "")
    if isinstance(messages, InMemory):
        return Question.of_messages(messages.value, prompt)
    try:
        content = json.loads(Path(messages).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"--messages {messages} cannot be read ({summarise(error)}).\n"
            'Give a JSON list of objects with "role" and "content".'
        ) from None
    return Question.of_messages(content.get("messages") if isinstance(content, dict) else content, prompt)


def _answer_prompt_tokens(
    opened: OpenModel, question: Question, sources: Sequence[Hit], sampling: SamplingConfig
) -> list[int]:
    """Return the prompt that asks the question of these sources.

    Before it stand as many of the newest exchanges of its conversation as leave room for the reply.
    """
    # A model without a chat template gets this as raw text, in which special tokens would count.
    asked = opened.encoder.as_text(opened.answer_prompt.fill(question.text, [source.text for source in sources]))
    system = [message for message in question.history if message["role"] == "system"]
    turns = [*(message for message in question.history if message["role"] != "system"), new_message("user", asked)]
    starts = [number for number, message in enumerate(turns) if message["role"] == "user"]

    def from_turn(first: int) -> list[int]:
        return prompt_tokens(opened, Conversation((*system, *turns[first:])) if question.history else asked, sampling)

    def fits(first: int) -> bool:
        with suppress(PromptTooLong):
            return len(from_turn(first)) + sampling.max_new_tokens <= (opened.base.max_positions or 2**62)
        return False

    # The earliest user turn from which the conversation fits, or else the question alone.
    return from_turn(starts[bisect_left(starts[:-1], True, key=fits)])


def _fit_sources(opened: OpenModel, sources: Sequence[Hit], tokens_each: int) -> list[Hit]:
    """Return the sources with the text that the prompt has room for. What a short one leaves goes to the others."""
    encoder, room, fitted = opened.encoder, tokens_each * len(sources), list(sources)
    shortest_first = sorted(range(len(sources)), key=lambda number: len(sources[number].text))
    for num_done, number in enumerate(shortest_first):
        limit = room // (len(sources) - num_done)
        text = encoder.as_text(sources[number].text)
        offsets = encoder.tokenise(encoder.excerpt(text, limit)).offsets
        if len(offsets) > limit:
            fitted[number] = replace(sources[number], length=len(text[: offsets[limit][0]].replace(MARK, "")))
        room -= min(len(offsets), limit)
    return fitted
