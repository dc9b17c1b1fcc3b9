"""Drops the questions that would teach the wrong thing. The tests are on words, and need no second model."""

import re
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from adaptgrit.dataset.answer_prompt import is_abstention
from adaptgrit.dataset.layouts.generic_questions import is_generic
from adaptgrit.retrieval.words import split_words
from adaptgrit.synthesis.prompting import EXAMPLE_SUBJECT, Draft

_NEEDS_PASSAGE = re.compile(
    r"\b(th(e|is|ese) (\w+ )?(passage|excerpt)s?\b(?! of)"
    r"|th(is|ese) (text|paragraph|article|document|section|page|chapter|study|paper|research|trial|report)s?\b"
    r"|(according to|(mentioned|described|discussed|stated) in) the (text|paragraph|article|document|paper)"
    r"|the (text|paragraph|article|document|paper) (say|state|mention|describe|suggest|about)"
    r"|the (present |current )?(study|authors?|researchers)\b(?! (of|on|about|that|who|which|comparing|by))"
    r"|(mentioned|described|discussed|listed|stated) (above|here|earlier)|(is|are|was|were) mentioned)",
    re.IGNORECASE,
)
_FUNCTION_WORDS = frozenset(
    [
        "a",
        "an",
        "the",
        "of",
        "to",
        "in",
        "on",
        "at",
        "by",
        "for",
        "from",
        "with",
        "as",
        "and",
        "or",
        "but",
        "that",
        "which",
        "who",
        "this",
        "these",
        "those",
        "it",
        "its",
        "they",
        "their",
        "them",
        "he",
        "she",
        "his",
        "her",
        "you",
        "your",
        "is",
        "are",
        "was",
        "were",
        "be",
        "been",
        "being",
        "has",
        "have",
        "had",
        "do",
        "does",
        "did",
        "can",
        "could",
        "will",
        "would",
        "should",
        "may",
        "because",
        "so",
        "if",
        "when",
        "than",
        "then",
        "there",
    ]
)
_NEGATIONS = frozenset({"no", "not", "never", "cannot", "t", "without"})
# A question copies its passage if one unbroken run of the passage's words is this share of it, and this long.
_COPIED_SHARE, _FEWEST_COPIED_WORDS = 0.75, 6
# An answer is supported if the passage has this share of its content words, and all of its numbers.
_SUPPORTED_SHARE = 0.8
# Words that begin alike for this many letters count as forms of one word.
_STEM_LETTERS = 5
_MAX_QUESTION_WORDS = 100

REASONS = NOT_STANDING_ALONE, FROM_EXAMPLE, COPIED, UNSUPPORTED, GIVEN_AWAY, REPEATED = (
    "does not stand without the passage",
    "asks about the prompt's example",
    "copies the passage",
    "answer not supported by the passage",
    "gives its answer away",
    "repeats another question",
)


@dataclass
class Filters:
    """Judges one draft after another, and remembers the questions that it kept."""

    _kept: set[tuple[str, ...]] = field(default_factory=set)

    def reason_to_drop(self, draft: Draft, passage: str) -> str | None:
        """Return the first of `REASONS` that applies, or None to keep the draft."""
        question, answer, source = map(split_words, (draft.question, draft.answer, passage))
        if (
            not 2 < len(question) <= _MAX_QUESTION_WORDS
            or _NEEDS_PASSAGE.search(draft.question)
            or is_generic(draft.question, [passage])
        ):
            return NOT_STANDING_ALONE
        if _stems([*EXAMPLE_SUBJECT.intersection(question)]) - _stems(source):
            return FROM_EXAMPLE
        copied = SequenceMatcher(None, question, source, autojunk=False).find_longest_match().size
        if copied >= min(len(question), max(_FEWEST_COPIED_WORDS, _COPIED_SHARE * len(question))):
            return COPIED
        if is_abstention(draft.answer) or not _is_supported(draft.answer, passage):
            return UNSUPPORTED
        if _stems(answer) <= _stems(question) and "or" not in question:
            return GIVEN_AWAY
        if tuple(question) in self._kept:
            return REPEATED
        self._kept.add(tuple(question))
        return None


def _is_supported(answer: str, passage: str) -> bool:
    """Return whether the passage has the answer's words. A bare yes or no has none to check, and so fails."""
    answer, passage = (re.sub(r"(?<=\d),(?=\d{3})", "", text) for text in (answer, passage))
    words, source = split_words(re.sub(r"(?i)^\W*(yes|no)\s*([,.!]|$)", "", answer)), split_words(passage)
    if not _numbers(answer) <= _numbers(passage) or (_NEGATIONS & {*words} and not _NEGATIONS & {*source}):
        return False
    claimed = _stems(words)
    return bool(claimed) and len(claimed & _stems(source)) >= _SUPPORTED_SHARE * len(claimed)


def _stems(words: list[str]) -> set[str]:
    return {
        word.removesuffix("s")[:_STEM_LETTERS] if word.isalpha() else word
        for word in words
        if word not in _FUNCTION_WORDS
    }


def _numbers(text: str) -> set[str]:
    return set(re.findall(r"\d+(?:[.,]\d+)*", text))
