"""The prompt that puts passages before a question. Grounded rows are trained in it, and `ask` sends it."""

from collections.abc import Iterable
from dataclasses import dataclass
from string import Template
from typing import Any, Self


@dataclass(frozen=True)
class AnswerPrompt:
    """`whole` has the placeholders $sources and $question, and `source` has $number and $text.

    The defaults also stand for the runs and merges that recorded no prompt, so they must not change.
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
