"""Tells a question that could be asked of any text, such as "Summarise this", from one that could find its text."""

import re
from collections.abc import Sequence

_TEXTS = (
    "text passage paragraph article context document excerpt snippet story content section sentence input reference "
    "information abstract report email review transcript conversation dialogue description summary piece extract"
)
_TASKS = (
    "summarise summarize translate rewrite rephrase paraphrase simplify shorten condense proofread correct continue "
    "extract classify fix edit improve analyse analyze tldr tl"
)
_GRAMMAR = (
    "a an the this that these those it its they them their he she his her i me my we our you your s is are was were be "
    "been do does did can could would should will has have had what which who whom when where why how and or but of in "
    "into on to for from with without about by as at all any some each few one two three four five only please here "
    "there above below following given provided based using"
)
_REQUESTS = (
    "give tell write provide list make create generate describe explain identify find state say show read answer "
    "discuss mentioned discussed described said talk talking happened happen mean main key important short brief "
    "briefly concise simple own plain point idea topic theme fact detail takeaway gist overview title headline word "
    "bullet term name question dr grammar spelling error mistake sentiment tone style author writer trying language "
    "english french german spanish chinese japanese"
)
# Words that name no subject.
_EMPTY_WORDS = frozenset(f"{_TEXTS} {_TASKS} {_GRAMMAR} {_REQUESTS}".split())
_POINTS_AT_TEXT = re.compile(
    rf"\b(this|these|following|above|below|given|provided)\b|\bthe ({'|'.join(_TEXTS.split())})s?\b"
    rf"|^\W*(please )?({'|'.join(_TASKS.split())})\b"
)
# Words count as the same if they begin alike for this many letters, which stands in for stemming.
_STEM_LENGTH = 5
# A longer question has a subject of its own.
_MAX_CHARACTERS = 1000


def is_generic(question: str, contexts: Sequence[str]) -> bool:
    """Return whether an English question names no subject, or points at its text and names nothing that is in it.

    A number alone, as in "3 key points", is no subject unless the text has it too.
    """
    if len(question) > _MAX_CHARACTERS:
        return False
    words = re.findall(r"\w+", question := question.casefold())
    subjects = [word for word in words if _EMPTY_WORDS.isdisjoint((word, word.removesuffix("s")))]
    if not (all(map(str.isdigit, subjects)) or _POINTS_AT_TEXT.search(question)):
        return False
    stems = "|".join(
        rf"{word}\b" if word.isdigit() else re.escape(word.removesuffix("s")[:_STEM_LENGTH]) for word in subjects
    )
    return not (stems and any(re.search(rf"(?<!\w)({stems})", context, re.IGNORECASE) for context in contexts))
