"""Tells a question that could be asked of any text, such as "Summarise this", from one that could find its text.

This goes by words, and errs towards keeping a question. `survey` finds the repeated ones, in any language.
"""

import re
from collections.abc import Sequence

from adaptgrit.retrieval.words import search_terms

_TEXTS = "text|passage|paragraph|article|context|excerpt|snippet|story|sentence|abstract|transcript|dialogue"
_TASKS = "summari[sz]e|translate|rewrite|rephrase|paraphrase|simplify|shorten|condense|proofread|continue|tl;?dr"
# By language: how a question refers to the text that it comes with, and words that name no subject.
_LANGUAGES = {
    "English": (
        r"\b(this(?! (year|season|month|week|morning)\b)|these|following|above|below|(given|provided)(?= \w))\b"
        rf"|^\W*(please )?(({_TASKS})\b(?! an? )|(give|write|provide) (me )?an? (\w+ )?(summary|overview)\b)"
        r"|^what is (it|the document) (?=about\W*$)|^(extract all|(fix|correct) the (grammar|spelling))\b"
        rf"|\bthe ({_TEXTS})s?\b|^what (is|are) the (main|key) \w+\W*$|^who is the author\W*$",
        f"{_TEXTS.replace('|', ' ')} document content section input reference information report email review "
        "conversation description summary piece extract summarise summarize translate rewrite classify fix edit "
        "improve correct analyse analyze a an the that those it its they them their he she his her i me my we our you "
        "your s is are was were be been do does did can could would should will has have had what which who whom when "
        "where why how and or but of in into on to for from with without about by as at all any some each few one two "
        "three four five only please here there based using give tell write provide list make create generate describe "
        "explain identify find state say show read answer discuss mentioned discussed described said talk talking "
        "happened happen mean main key important short brief briefly concise simple own plain point idea topic theme "
        "fact detail takeaway gist overview title headline word bullet term name question grammar spelling error "
        "mistake sentiment tone style author writer trying language english french german spanish chinese japanese",
    ),
    "German": (
        r"\b(diese[mnrs]?|folgende[mnrs]?|obige[mnrs]?|den|dem|im|laut) (text|abschnitt|absatz|artikel)",
        "fasse zusammen bitte was worum geht es steht ist sind der die das in ins um kurz wird",
    ),
    "French": (
        r"\b(ce|cet|le|du) (texte|passage|paragraphe|extrait)|\bcet article",
        "résume résumez de quoi parle que quel quelle est le la les l d en dans selon suivant",
    ),
    "Spanish and Portuguese": (
        r"\b(este|el|del|siguiente|o|do|neste) (texto|pasaje|párrafo|parágrafo|trecho|artículo|artigo)",
        "resume resuma de qué que trata cuál qual es é el la o a en em según segundo por favor",
    ),
    "Russian": (
        r"\b(этот|этом|этого|данн\w+|следующ\w+) (текст|отрыв|абзац)\w*|\bв тексте",
        "кратко перескажи о чём чем что в говорится",  # noqa: RUF001
    ),
    "Chinese and Japanese": (
        r"(这段|這段|这篇|這篇|上述)(文字|文本|文章|内容|话)?|(以下|下面)的?(文字|文本|文章|内容|段落)|本文|文中"
        r"|(この|次の|以下の)(文章|テキスト|記事)",
        "请总结一下 概括 讲了什么 主要内容是什么 的 を要約してください",
    ),
}
_POINTS_AT_TEXT = re.compile("|".join(pattern for pattern, _ in _LANGUAGES.values()))
_ASKS_FOR_HELP = re.compile(r"how (do|can|should) (i|we)\b", re.IGNORECASE)
_EMPTY_WORDS = frozenset(term for _, words in _LANGUAGES.values() for term in search_terms(words))
# Words count as the same if they begin alike for this many letters, which stands in for stemming.
_STEM_LENGTH = 5
# A longer question has a subject of its own.
_MAX_CHARACTERS = 1000


def is_generic(question: str, contexts: Sequence[str]) -> bool:
    """Return whether a question points at its text, and names nothing that is in it."""
    if len(question) > _MAX_CHARACTERS or _ASKS_FOR_HELP.match(question):
        return False
    rest, num_pointers = _POINTS_AT_TEXT.subn(" ", question.casefold())
    if not num_pointers:
        return False
    subjects = [word for word in search_terms(rest) if _EMPTY_WORDS.isdisjoint((word, word.removesuffix("s")))]
    numbers = {word for word in subjects if word.isdigit()}
    stems = tuple(word.removesuffix("s")[:_STEM_LENGTH] for word in subjects if word not in numbers)
    return not any(word in numbers or word.startswith(stems) for text in contexts for word in search_terms(text))
