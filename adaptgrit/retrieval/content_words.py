"""The words that carry a text's meaning, for comparing a question or an answer with a passage.

Only English function words are known. In another language they count as content.
"""

import regex

from adaptgrit.retrieval.bm25 import IDEOGRAPHS, search_terms, split_words

FUNCTION_WORDS = frozenset(
    split_words(
        "a an the of to in on at by for from with as and or but that which who this these those it its they their them "
        "he she his her you your is are was were be been being has have had do does did can could will would should "
        "may because so if when than then there"
    )
)
_QUESTION_WORDS = frozenset(split_words("what when where why how whom whose many much"))
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}(?!\d)|\n\n")
# Ideographs are compared one by one, since a paraphrase reorders them. Korean is compared by pairs of syllables.
_TOO_LONG_A_TERM = regex.compile(rf"{IDEOGRAPHS}{{2}}|\p{{Hangul}}{{3}}", regex.V1)
# Words that begin alike for this many letters count as forms of one word.
_STEM_LETTERS = 5


def content_stems(text: str) -> set[str]:
    """Return the text's content words, each cut to its stem."""
    return set(map(_stem, content_words(text)))


def content_words(text: str) -> set[str]:
    return {word for word in search_terms(text) if word not in FUNCTION_WORDS and not _TOO_LONG_A_TERM.match(word)}


def asked_stems(question: str) -> set[str]:
    return set(map(_stem, content_words(question) - _QUESTION_WORDS))


def stems_by_sentence(passage: str) -> list[set[str]]:
    return [content_stems(sentence) for sentence in split_sentences(passage)]


def split_sentences(text: str) -> list[str]:
    return _SENTENCE_END.split(text)


def _stem(term: str) -> str:
    """Return a form that most inflections of a word share, in any language that inflects by its endings."""
    return term.removesuffix("s")[:_STEM_LETTERS] if term.isalpha() else term
