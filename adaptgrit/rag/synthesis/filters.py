"""Drops the questions that would teach the wrong thing. The tests are on words, in any script, and need no model."""

import re
from difflib import SequenceMatcher
from enum import StrEnum

import regex

from adaptgrit.dataset.answer_prompt import is_abstention
from adaptgrit.dataset.layouts.grounded import is_generic
from adaptgrit.rag.synthesis.writers import EXAMPLE_SUBJECT, Draft
from adaptgrit.retrieval.bm25 import IDEOGRAPHS, UNSPACED, WORD_PART, plain_spelling, search_terms, split_words

_FUNCTION_WORDS = frozenset(
    split_words(
        "a an the of to in on at by for from with as and or but that which who this these those it its they their them "
        "he she his her you your is are was were be been being has have had do does did can could will would should "
        "may because so if when than then there"
    )
)
_NEGATIONS = frozenset(
    split_words(
        "no not never cannot t without nicht kein keine keinen nie niemals ohne ne pas jamais sans nunca sin não sem "
        "non mai senza niet geen nooit не нет никогда без нельзя değil नहीं لا ليس لن 不 没 沒 无 無 未 非 勿 안 못 "
        "inte ikke ei nem nu tidak bukan không δεν לא"
    )
)
_NUMBER_WORDS = frozenset(
    split_words(
        "two three four five six seven eight nine ten eleven twelve twenty thirty hundred thousand million "
        "zwei drei vier fünf sechs sieben acht neun zehn deux trois quatre cinq sept huit dix dos tres cuatro cinco "
        "seis siete ocho nueve diez два две три четыре пять шесть семь восемь девять десять "
        "零 二 两 兩 三 四 五 六 七 八 九 十 百 千 万 萬 亿 億"
    )
)
# These negations are parts of words.
_JOINED_NEGATION = re.compile("ません|ない|ไม่|않|없")
_NUMBER = regex.compile(rf"(?:(?<!{WORD_PART})-)?\d+(?:[.,]\d+)*|一(?=[年月日天周週次]|[个個]月|小[时時])", regex.V1)
_UNIT = regex.compile(r"[\p{Sc}%]|(?<=\d ?°?)[a-zμ]{1,2}\b", regex.IGNORECASE)
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}(?!\d)|\n\n")
# Ideographs are compared one by one, since a paraphrase reorders them. Korean is compared by pairs of syllables.
_TOO_LONG_A_TERM = regex.compile(rf"{IDEOGRAPHS}{{2}}|\p{{Hangul}}{{3}}", regex.V1)
# An answer is supported if the passage has this share of its content words.
_SUPPORTED_SHARE = 0.8
# Words that begin alike for this many letters count as forms of one word.
_STEM_LETTERS = 5
# A longer difference between an answer and its passage is a rewording, or a part that was left out.
_LONGEST_EDIT = 3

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
        if _stems(" ".join(EXAMPLE_SUBJECT.intersection(question))) - _stems(passage):
            return Reason.FROM_EXAMPLE
        copied = SequenceMatcher(None, question, source, autojunk=False).find_longest_match().size
        if copied >= min(len(question), max(_FEWEST_COPIED_WORDS, _COPIED_SHARE * len(question))):
            return Reason.COPIED
        if is_abstention(draft.answer) or not _is_supported(draft.answer, passage):
            return Reason.UNSUPPORTED
        if _stems(draft.answer) <= _stems(draft.question) and not _OFFERS_A_CHOICE.search(draft.question):
            return Reason.GIVEN_AWAY
        key = (*question, *_SYMBOL.findall(plain_spelling(draft.question)))
        if key in self._kept:
            return Reason.REPEATED
        self._kept.add(key)
        return None


def _is_supported(answer: str, passage: str) -> bool:
    """Return whether the passage has the answer's words. A bare yes or no has none to check, and so fails."""
    answer, passage = (re.sub(r"(?<=\d),(?=\d{3})", "", plain_spelling(text)) for text in (answer, passage))
    answer = re.sub(r"(?i)^\W*(yes|no)\s*([,.!]|$)", "", answer)
    claimed, known = _stems(answer), _stems(passage)
    if not claimed or len(claimed & known) < _SUPPORTED_SHARE * len(claimed):
        return False
    if not _quantities_in(answer) <= _quantities_in(passage) or _has_other_polarity(answer, passage):
        return False
    return not _alters_a_quotation(split_words(answer), split_words(passage), known)


def _stems(text: str) -> set[str]:
    """Return the text's content words, each cut to its stem."""
    return {
        word.removesuffix("s")[:_STEM_LETTERS] if word.isalpha() else word
        for word in search_terms(text)
        if word not in _FUNCTION_WORDS and not _TOO_LONG_A_TERM.match(word)
    }


def _quantities_in(text: str) -> set[str]:
    """Return the text's numbers with their signs, those that some common languages spell out, and its short units."""
    units = {*_UNIT.findall(text)} - _FUNCTION_WORDS - {"st", "nd", "rd", "th"}
    return {*_NUMBER.findall(text), *_NUMBER_WORDS.intersection(split_words(text)), *units}


def _is_negated(text: str) -> bool:
    return bool(_NEGATIONS.intersection(split_words(text)) or _JOINED_NEGATION.search(text))


def _has_other_polarity(answer: str, passage: str) -> bool:
    """Return whether the answer denies what its closest sentences say, or quotes them from just after a negation."""
    claimed, sentences = _stems(answer) - _NEGATIONS, _SENTENCE_END.split(passage)
    shared = [len(claimed & _stems(sentence)) for sentence in sentences]
    closest = [sentence for sentence, count in zip(sentences, shared, strict=True) if 2 * count >= max(shared)]
    if _is_negated(answer):
        return not any(map(_is_negated, closest))
    quoted = " ".join(split_words(answer))
    before = re.findall(rf"(\S+) {re.escape(quoted)}(?!\S)", " ".join(["-", *split_words(passage)]))
    return bool(before) and _NEGATIONS.issuperset(before)


def _alters_a_quotation(words: list[str], source: list[str], known: set[str]) -> bool:
    """Return whether the answer follows the passage, but for a few words within it that may turn its meaning round.

    That is a new content word, which in any language may be a negation or a number, or a negation that moved.
    """
    for _, start, end, first, last in SequenceMatcher(None, source, words, autojunk=False).get_opcodes()[1:-1]:
        removed, added = source[start:end], words[first:last]
        if removed != added and max(len(removed), len(added)) <= _LONGEST_EDIT:
            # Thai has terms only where its letters stand together.
            is_new = _stems(("" if regex.match(UNSPACED, "".join(added), regex.V1) else " ").join(added)) - known
            if is_new or _NEGATIONS.isdisjoint(removed) != _NEGATIONS.isdisjoint(added):
                return True
    return False
