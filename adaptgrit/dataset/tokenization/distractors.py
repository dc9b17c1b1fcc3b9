"""Shows grounded rows what retrieval will show them: passages that resemble the question and do not answer it.

As in RAFT (Zhang et al. 2024), some rows get distractors beside their own passage, and their reply cites that one.
Others get distractors alone, and their reply abstains. The user's own unanswerable rows get distractors too.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from adaptgrit.config.settings import DataConfig
from adaptgrit.dataset.examples import BadRow, Conversation, Distraction, DroppedRow, GroundedQuestion, Row, gist
from adaptgrit.dataset.layouts.detection import HintedSource, hinted_rows
from adaptgrit.dataset.readers.source import Source, combine_fingerprints
from adaptgrit.dataset.tokenization.preparation import Preparer
from adaptgrit.retrieval.bm25 import Bm25Index, split_words

# A row's distractors come from the block of rows that it is in, which bounds time and memory.
_ROWS_PER_BLOCK = 2000
_CANDIDATES_PER_ROW = 64
# Allows for a source's number, and for the citation or the abstention in the reply.
_TOKENS_PER_SOURCE, _TOKENS_PER_REPLY = 8, 32


@dataclass(frozen=True)
class _Candidate:
    """A row that may get distractors: its number, its question, and the tokens that its conversation has left."""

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
    def paths(self) -> Sequence[Path]:
        return self.source.paths

    @property
    def recipe(self) -> str:
        """A hash of all that decides the distractors, apart from the source and its tokenisation."""
        sides = [xxhash.xxh3_128_hexdigest(rows.tobytes()) for rows in self.sides]
        config = self.config
        return combine_fingerprints(
            sides, config.distractor_fraction, config.abstain_fraction, config.num_sources, config.count_unanswerable
        )

    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def rows(self) -> Iterator[Row]:
        numbered = enumerate(hinted_rows(self.source, self.preparer.layouts))
        while block := dict(itertools.islice(numbered, _ROWS_PER_BLOCK)):
            chosen: dict[int, Distraction] = {}
            for side in self.sides:
                chosen |= self._choose(self._candidates(block, side))
            for number, row in block.items():
                yield replace(row, hints=replace(row.hints, distraction=chosen.get(number)))

    def _candidates(self, block: dict[int, Row], side: np.ndarray) -> list[_Candidate]:
        """Return the block's grounded conversations that are on this side of the split."""
        # Contexts are told from their labels only where pairs are read.
        reader = replace(self.preparer.layouts, mode="auto")
        candidates = []
        for number in np.intersect1d(side, [*block]).tolist():
            with suppress(BadRow):
                context, outcomes = reader.read_outcomes(block[number])
                chat = next((each for each in outcomes if isinstance(each, Conversation)), None)
                asked = context.grounded
                if not (chat and asked):
                    continue
                # An answerable row that shows several passages is trained as it is, and so is a row that shows none.
                is_wanted = len(asked.shown) == 1 if asked.answers else self.config.count_unanswerable and asked.shown
                if is_wanted:
                    candidates.append(_Candidate(number, asked, self._tokens_left_for_passages(chat)))
        return candidates

    def _choose(self, candidates: list[_Candidate]) -> dict[int, Distraction]:
        """Return the rows' distractions. A row's draws depend on its texts alone, and not on --seed."""
        answerable = [row for row in candidates if row.asked.answers]
        if len({row.asked.shown[0] for row in candidates}) < 2 or not answerable:
            return {}
        pool, chosen = _Pool(answerable, self._count), {}
        # The user's own unanswerable rows count towards the share of refusals.
        own_share = (len(candidates) - len(answerable)) / len(answerable)
        abstain_fraction = max(0.0, self.config.abstain_fraction * (1 + own_share) - own_share)
        for row in candidates:
            draws = random.Random(f"{row.asked.question}\0{row.asked.shown[0]}")
            draw, is_answerable = draws.random(), bool(row.asked.answers)
            if is_answerable and draw >= abstain_fraction + self.config.distractor_fraction:
                continue
            # Every kind of prompt has as many passages, or their number would give the reply away.
            loses_passage = is_answerable and draw < abstain_fraction
            if loses_passage:
                count, room = self.config.num_sources, row.room + pool.length_of[row.asked.shown[0]]
            else:
                count, room = max(0, self.config.num_sources - len(row.asked.shown)), row.room
            others = pool.distractors(row, count, room)
            if others or (is_answerable and not count):
                draws.shuffle(others)
                chosen[row.number] = Distraction((*others,), None if loses_passage else draws.randint(0, len(others)))
        return chosen

    def _tokens_left_for_passages(self, chat: Conversation) -> int:
        used = sum(self._count(message["content"]) + _TOKENS_PER_SOURCE for message in chat.messages)
        return self.preparer.limits["conversation"] - used - self._template_tokens - _TOKENS_PER_REPLY

    def _count(self, text: str) -> int:
        encoder = self.preparer.encoder
        return len(encoder.tokenise(encoder.excerpt(encoder.as_text(text), self.preparer.limits["conversation"])))

    @cached_property
    def _template_tokens(self) -> int:
        """The tokens that the chat template adds to an exchange, such as its default system message."""
        exchange = Conversation(({"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}))
        limit = self.preparer.limits["conversation"]
        with suppress(DroppedRow):
            return self.preparer.encoder.encode_supervised(exchange, limit)[0].full_length
        return limit


class _Pool:
    """The passages of some answerable rows, from which distractors are taken."""

    def __init__(self, rows: list[_Candidate], count_tokens: Callable[[str], int]) -> None:
        self._passages = list(dict.fromkeys(row.asked.shown[0] for row in rows))
        self._index = Bm25Index.build(self._passages)
        self._words = {text: _spaced_words(text) for text in self._passages}
        self.length_of = {text: count_tokens(text) + _TOKENS_PER_SOURCE for text in self._passages}
        # By question, the passages that any row gives as its answer's.
        self._helpful: dict[str, set[str]] = {}
        for row in rows:
            self._helpful.setdefault(gist(row.asked.question), set()).add(self._words[row.asked.shown[0]])

    def distractors(self, row: _Candidate, count: int, room: int) -> list[str]:
        """Return up to `count` passages, of `room` tokens in all, that resemble the row and do not answer it."""
        known = self._helpful.get(gist(row.asked.question), set()) | {*map(_spaced_words, row.asked.shown)}
        answers = [*map(_spaced_words, row.asked.answers)]
        # Without an answer to look for, the passages nearest to the question could well be ones that answer it.
        like = row.asked.question if answers else row.asked.shown[0]
        others: list[str] = []
        for number in np.argsort(-self._index.scores(like), kind="stable")[:_CANDIDATES_PER_ROW]:
            if len(others) == count:
                break
            passage = self._passages[number]
            words = self._words[passage]
            overlaps = any(words in text or text in words for text in known)
            if self.length_of[passage] <= room and not overlaps and not any(answer in words for answer in answers):
                others.append(passage)
                room -= self.length_of[passage]
        return others


def _spaced_words(text: str) -> str:
    """Return a form in which one text is within another if its words are, whatever punctuation or markup they have."""
    return f" {' '.join(split_words(text.replace('_', ' ')))} "
