"""Whether a passage supports an answer. The tests are on words, in any script, and need no model."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

import regex

from adaptgrit.dataset.answer_prompt import cited_claims, is_abstention
from adaptgrit.retrieval.bm25 import UNSPACED, WORD_PART, plain_spelling, split_words
from adaptgrit.retrieval.content_words import (
    FUNCTION_WORDS,
    asked_stems,
    content_stems,
    content_words,
    split_sentences,
    stems_by_sentence,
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
# An answer is supported if the passage has this share of its content words.
_SUPPORTED_SHARE = 0.8
# A longer difference between an answer and its passage is a rewording, or a part that was left out.
_LONGEST_EDIT = 3
# The sentences that state an answer are about its question if they have this share of the question's content words.
_ON_TOPIC_SHARE = 0.3
# Two words are forms of one if they share this many first letters, and all but this many last ones.
_SHORTEST_ROOT, _LONGEST_ENDING = 4, 3


def supported_citations(question: str, reply: str, passages: Sequence[str]) -> set[int]:
    """Return the numbers, from 1, of the cited passages that support all that the reply cites them for.

    A passage must have the claim's words, and must have them in sentences that are about the question.
    """
    if is_abstention(reply):
        return set()
    verdicts: dict[int, bool] = {}
    for claim, number in cited_claims(reply):
        passage = passages[number - 1] if 0 < number <= len(passages) else ""
        holds = is_supported(claim, passage) and _has_all_added_words(question, claim, passage)
        holds = holds and _is_about(question, claim, passage)
        verdicts[number] = holds and verdicts.get(number, True)
    return {number for number, holds in verdicts.items() if holds}


def _has_all_added_words(question: str, claim: str, passage: str) -> bool:
    """Whether the passage has each content word that the claim adds to the question, but for its ending."""
    claimed, known = content_words(claim), content_words(passage)

    def is_form_of(word: str, other: str) -> bool:
        root = max(_SHORTEST_ROOT, max(len(word), len(other)) - _LONGEST_ENDING)
        return word.isalpha() and word[:root] == other[:root]

    added = claimed - content_words(question) or claimed
    return all(word in known or any(is_form_of(word, other) for other in known) for word in added)


def _is_about(question: str, claim: str, passage: str) -> bool:
    """Whether a sentence that has most of what the claim adds to the question has enough of the question too."""
    asked = asked_stems(question)
    added = content_stems(claim) - asked or content_stems(claim)
    sentences = stems_by_sentence(passage)
    most = max(len(added & words) for words in sentences)
    stating = [words for words in sentences if len(added & words) == most]
    return any(len(asked & words) >= _ON_TOPIC_SHARE * len(asked) for words in stating)


def is_supported(answer: str, passage: str) -> bool:
    """Return whether the passage has the answer's words. A bare yes or no has none to check, and so fails."""
    answer, passage = (re.sub(r"(?<=\d),(?=\d{3})", "", plain_spelling(text)) for text in (answer, passage))
    answer = re.sub(r"(?i)^\W*(yes|no)\s*([,.!]|$)", "", answer)
    claimed, known = content_stems(answer), content_stems(passage)
    if not claimed or len(claimed & known) < _SUPPORTED_SHARE * len(claimed):
        return False
    if not _quantities_in(answer) <= _quantities_in(passage) or _has_other_polarity(answer, passage):
        return False
    return not _alters_a_quotation(split_words(answer), split_words(passage), known)


def _quantities_in(text: str) -> set[str]:
    """Return the text's numbers with their signs, those that some common languages spell out, and its short units."""
    units = {*_UNIT.findall(text)} - FUNCTION_WORDS - {"st", "nd", "rd", "th"}
    return {*_NUMBER.findall(text), *_NUMBER_WORDS.intersection(split_words(text)), *units}


def _is_negated(text: str) -> bool:
    return bool(_NEGATIONS.intersection(split_words(text)) or _JOINED_NEGATION.search(text))


def _has_other_polarity(answer: str, passage: str) -> bool:
    """Return whether the answer denies what its closest sentences say, or quotes them from just after a negation."""
    claimed, sentences = content_stems(answer) - _NEGATIONS, split_sentences(passage)
    shared = [len(claimed & content_stems(sentence)) for sentence in sentences]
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
            is_new = content_stems(("" if regex.match(UNSPACED, "".join(added), regex.V1) else " ").join(added)) - known
            if is_new or _NEGATIONS.isdisjoint(removed) != _NEGATIONS.isdisjoint(added):
                return True
    return False
