"""The prompt that puts passages before a question, and how a reply to it cites them or abstains.

Grounded rows are trained in it, and `ask` sends it.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from string import Template
from typing import Any, Self

import regex

NO_ANSWER = "The passages do not answer the question."
_UNANSWERABLE = re.compile(
    r"\W*(unanswerable|cannotanswer|no[ _]?answer( present)?|not answerable|n/a|unknown)\W*$"
    r"|\W*((i'm )?sorry, (but )?)?(i (don['\u2019]t|do not) know|(i |it )?(cannot|can['\u2019]t) (be )?answer"
    r"|the (\w+ )?(context|passage|text|document)s? (does not|do not|doesn['\u2019]t) "
    r"(answer|say|contain|mention|provide|specify)"
    r"|ich wei(ß|ss) (es )?nicht|nicht beantwortbar|je ne sais pas|no (lo )?sé\b|não sei\b|non lo so\b|(я )?не знаю"
    r"|我?(不知道|无法回答|無法回答)(答案|[这這该該此][个個]?[问問][题題])?(?!\w)"
    r"|(わ|分)かりません|모르겠습니다|لا أعرف|मुझे नहीं पता)",
    re.IGNORECASE,
)
_WORD = re.compile(r"\w")
# Brackets that follow a lower-case identifier at once, as in items[1], are code. Chinese and Japanese have wider ones.
_CITATION = regex.compile(
    r"\s*(?:(?<!\b[a-z_][A-Za-z0-9_]*)\[|[\uff3b\u3010])(\d{1,4}(?:[,\uff0c\u3001] ?\d{1,4})*)[]\uff3d\u3011]"
)


@dataclass(frozen=True)
class AnswerPrompt:
    """`whole` has the placeholders $sources and $question, and `source` has $number and $text.

    The defaults also serve any model that has no prompt on record, so they must not change.
    """

    whole: str = "Answer the question from these passages.\n\n${sources}Question: $question"
    source: str = "[$number] $text\n\n"

    def fill(self, question: str, passages: Iterable[str]) -> str:
        numbered = (Template(self.source).safe_substitute(number=n, text=text) for n, text in enumerate(passages, 1))
        return Template(self.whole).safe_substitute(sources="".join(numbered), question=question)

    def to_json(self) -> dict[str, str]:
        return {"whole": self.whole, "source": self.source}

    @classmethod
    def from_json(cls, content: dict[str, Any] | None) -> Self:
        return cls(str(content["whole"]), str(content["source"])) if content else cls()


def is_abstention(reply: str) -> bool:
    """Return whether a reply says that there is no answer, in our own words or in common ones of a dozen languages."""
    return bool(_UNANSWERABLE.match(reply))


def with_citation(answer: str, number: int) -> str:
    return f"{answer.rstrip()} [{number}]"


def cited_numbers(reply: str) -> set[int]:
    """Return the numbers of the sources that a reply cites, as [2] or [1, 3]."""
    return {number for _, number in cited_claims(reply)}


def cited_claims(reply: str) -> list[tuple[str, int]]:
    """Return each citation's number with the text since the citation before it or, if it opens the reply, after it."""
    texts, citations = _CITATION.split(reply)[::2], _CITATION.findall(reply)
    claim, claims = next((text for text in texts if _WORD.search(text)), ""), []
    for text, numbers in zip(texts, citations, strict=False):
        if _WORD.search(text):
            claim = text
        claims += [(claim, int(number)) for number in re.findall(r"\d+", numbers)]
    return claims


def without_citations(reply: str) -> str:
    return _CITATION.sub("", reply)
