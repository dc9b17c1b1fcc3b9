"""Drops the questions that would teach the wrong thing. The tests are on words, in any script, and need no model."""

import re
from difflib import SequenceMatcher
from enum import StrEnum

import regex

from adaptgrit.dataset.answer_prompt import is_abstention
from adaptgrit.dataset.layouts.grounded import is_generic
from adaptgrit.rag.support import is_supported
from adaptgrit.rag.synthesis.writers import EXAMPLE_SUBJECT, Draft
from adaptgrit.retrieval.bm25 import plain_spelling, split_words
from adaptgrit.retrieval.content_words import content_stems

_NEEDS_PASSAGE = re.compile(
    r"\b(th(e|is|ese) (\w+ )?(passage|excerpt)s?\b(?! of)"
    r"|th(is|ese) (text|paragraph|article|document|section|page|chapter|study|paper|research|trial|report)s?\b"
    r"|(according to|(mentioned|described|discussed|stated) in) the (text|paragraph|article|document|paper)"
    r"|the (text|paragraph|article|document|paper) (say|state|mention|describe|suggest|about)"
    r"|the (present |current )?(study|authors?|researchers)\b(?! (of|on|about|that|who|which|comparing|by))"
    r"|(mentioned|described|discussed|listed|stated) (above|here|earlier)|(is|are|was|were) mentioned"
    r"|(laut|im|in diesem) (text|abschnitt)\b|(selon le|dans ce) (texte|passage)|(según el|segundo o) texto|в тексте)"
    r"|根据(本文|上文|文章|文本|这段)|文中(提到|所说)|この文章|本文(では|によると)",
    re.IGNORECASE,
)
_OFFERS_A_CHOICE = re.compile(r"(?i)\b(or|oder|ou|o|или)\b|还是|還是|それとも|หรือ")
# A question copies its passage if one unbroken run of the passage's words is this share of it, and this long.
_COPIED_SHARE, _FEWEST_COPIED_WORDS = 0.75, 6
_MAX_QUESTION_CHARACTERS = 600
# What tells two questions with the same words apart.
_SYMBOL = regex.compile(r"[\p{S}#%]|-(?=\d)|(?<=\d)[.,:/](?=\d)")


class Reason(StrEnum):
    """Why a question is dropped, in the order in which the filters apply."""

    UNREADABLE = "reply without a question and an answer"
    NOT_STANDING_ALONE = "does not stand without the passage"
    FROM_EXAMPLE = "asks about the prompt's example"
    COPIED = "copies the passage"
    UNSUPPORTED = "answer not supported by the passage"
    GIVEN_AWAY = "gives its answer away"
    REPEATED = "repeats another question"


class Filters:
    """Judges one draft after another, and remembers the questions that it kept."""

    def __init__(self) -> None:
        self._kept: set[tuple[str, ...]] = set()

    def reason_to_drop(self, draft: Draft, passage: str) -> Reason | None:
        """Return the first reason that applies, or None to keep the draft."""
        question, source = split_words(draft.question), split_words(passage)
        if (
            len(question) <= 2
            or len(draft.question) > _MAX_QUESTION_CHARACTERS
            or _NEEDS_PASSAGE.search(draft.question)
            or is_generic(draft.question, [passage])
        ):
            return Reason.NOT_STANDING_ALONE
        if content_stems(" ".join(EXAMPLE_SUBJECT.intersection(question))) - content_stems(passage):
            return Reason.FROM_EXAMPLE
        copied = SequenceMatcher(None, question, source, autojunk=False).find_longest_match().size
        if copied >= min(len(question), max(_FEWEST_COPIED_WORDS, _COPIED_SHARE * len(question))):
            return Reason.COPIED
        if is_abstention(draft.answer) or not is_supported(draft.answer, passage):
            return Reason.UNSUPPORTED
        if content_stems(draft.answer) <= content_stems(draft.question) and not _OFFERS_A_CHOICE.search(draft.question):
            return Reason.GIVEN_AWAY
        key = (*question, *_SYMBOL.findall(plain_spelling(draft.question)))
        if key in self._kept:
            return Reason.REPEATED
        self._kept.add(key)
        return None
