"""Shows grounded rows what retrieval will show them: passages that resemble the question and do not answer it.

As in RAFT (Zhang et al. 2024), some rows get distractors beside their own passage, and their reply cites that one.
Others get distractors alone, and their reply abstains.
"""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from adaptgrit.config.data import DataConfig
from adaptgrit.dataset.answer_prompt import AnswerPrompt
from adaptgrit.dataset.examples import BadRow, Conversation, DroppedRow, GroundedQuestion
from adaptgrit.dataset.layouts.survey import HintedSource, hinted_rows
from adaptgrit.dataset.rows import Distraction, Row
from adaptgrit.dataset.sources.source import Source, combine_fingerprints
from adaptgrit.dataset.spacing import gist
from adaptgrit.dataset.tokenization.preparation import Preparer
from adaptgrit.retrieval.bm25 import Bm25Index
from adaptgrit.retrieval.words import split_words

# A row's distractors come from the block of rows that it is in, which bounds time and memory.
_ROWS_PER_BLOCK = 2000
_CANDIDATES_PER_ROW = 64
# Allows for a source's number, and for the citation or the abstention in the reply.
_TOKENS_PER_SOURCE, _TOKENS_PER_REPLY = 8, 32


@dataclass(frozen=True)
class _Answerable:
    """A row with one context and an answer, and the tokens that its conversation leaves for distractors."""

    number: int
    asked: GroundedQuestion
    room: int


@dataclass(frozen=True)
class DistractedSource(HintedSource):
    """`source`, with a `Distraction` in the hints of some rows. Each of `sides` lists rows that may share passages."""

    source: Source
    sides: Sequence[np.ndarray]
    config: DataConfig
    preparer: Preparer

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def recipe(self) -> str:
        """A hash of all that decides the distractors, apart from the source and its tokenisation."""
        sides = [xxhash.xxh3_128_hexdigest(rows.tobytes()) for rows in self.sides]
        return combine_fingerprints(
            sides, self.config.distractor_fraction, self.config.abstain_fraction, self.config.num_sources
        )

    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def rows(self) -> Iterator[Row]:
        # Contexts are told from their labels only where pairs are read.
        reader = dataclasses.replace(self.preparer.layouts, mode="auto")
        numbered = enumerate(hinted_rows(self.source, self.preparer.layouts))
        while block := dict(itertools.islice(numbered, _ROWS_PER_BLOCK)):
            chosen: dict[int, Distraction] = {}
            for side in self.sides:
                answerable = []
                for number in np.intersect1d(side, [*block]).tolist():
                    with suppress(BadRow):
                        context, outcomes = reader.read_outcomes(block[number])
                        chat = next((each for each in outcomes if isinstance(each, Conversation)), None)
                        if chat and (asked := context.grounded) and _has_one_context(chat, asked):
                            answerable.append(_Answerable(number, asked, self._room(chat)))
                chosen |= self._choose(answerable)
            for number, row in block.items():
                yield Row(row.place, row.value, dataclasses.replace(row.hints, distraction=chosen.get(number)))

    def _choose(self, rows: list[_Answerable]) -> dict[int, Distraction]:
        """Return the rows' distractions. A row's draws depend on its texts alone, and not on --seed."""
        passages = list(dict.fromkeys(row.asked.contexts[0] for row in rows))
        if len(passages) < 2:
            return {}
        index, chosen = Bm25Index.build(passages), {}
        gists, lengths = [*map(_spaced_words, passages)], [self._count(text) + _TOKENS_PER_SOURCE for text in passages]
        number_of = {text: number for number, text in enumerate(passages)}
        helpful: dict[str, set[str]] = {}
        for row in rows:
            helpful.setdefault(gist(row.asked.question), set()).add(gists[number_of[row.asked.contexts[0]]])
        for row in rows:
            asked = row.asked
            draws = random.Random(f"{asked.question}\0{asked.contexts[0]}")
            if (draw := draws.random()) >= self.config.abstain_fraction + self.config.distractor_fraction:
                continue
            abstains, known = draw < self.config.abstain_fraction, helpful[gist(asked.question)]
            # Both kinds of prompt have as many passages, or their number would give the reply away.
            count, room = (
                self.config.num_sources - (not abstains),
                row.room + abstains * lengths[number_of[asked.contexts[0]]],
            )
            others: list[str] = []
            answers = [*map(_spaced_words, asked.answers)]
            for number in np.argsort(-index.scores(asked.question), kind="stable")[:_CANDIDATES_PER_ROW]:
                if len(others) == count:
                    break
                overlaps = any(gists[number] in text or text in gists[number] for text in known)
                if lengths[number] <= room and not overlaps and not any(answer in gists[number] for answer in answers):
                    others.append(passages[number])
                    room -= lengths[number]
            if others or not count:
                draws.shuffle(others)
                chosen[row.number] = Distraction((*others,), None if abstains else draws.randint(0, len(others)))
        return chosen

    def _room(self, chat: Conversation) -> int:
        used = sum(self._count(message["content"]) + _TOKENS_PER_SOURCE for message in chat.messages)
        return self.preparer.limits.conversation - used - self._template_tokens - _TOKENS_PER_REPLY

    def _count(self, text: str) -> int:
        encoder = self.preparer.encoder
        return len(encoder.backend.encode(encoder.excerpt(text, self.preparer.limits.conversation)))

    @cached_property
    def _template_tokens(self) -> int:
        """The tokens that the chat template adds to an exchange, such as its default system message."""
        exchange = Conversation(({"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}))
        with suppress(DroppedRow):
            return self.preparer.encoder.encode_supervised(exchange, self.preparer.limits.conversation)[0].full_length
        return self.preparer.limits.conversation


def _has_one_context(chat: Conversation, asked: GroundedQuestion) -> bool:
    """Return whether the prompt shows one passage. A row that brings several is trained as it is."""
    prompt = AnswerPrompt().fill(asked.question, asked.contexts)
    return len(asked.contexts) == 1 and chat.messages[-2]["content"].endswith(prompt)


def _spaced_words(text: str) -> str:
    """Return a form in which one text is within another if its words are, whatever punctuation or markup they have."""
    return f" {' '.join(split_words(text.replace('_', ' ')))} "
