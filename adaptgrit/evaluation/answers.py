"""Compares a generated reply with a reference's answer. A sign or a symbol that can change the meaning counts."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import regex

from adaptgrit.evaluation.numbers import final_number
from adaptgrit.retrieval.words import UNSPACED, WORD_PART, plain_spelling

_WORD = rf"{UNSPACED}\p{{M}}*|{WORD_PART}+"
_TOKEN = regex.compile(rf"\d+(?:[.,]\d+)+|{_WORD}|\S", regex.V1)
# A full stop or the like after the last word. In 5! and in `id = ?`, it is a part of the answer.
_END_OF_SENTENCE = regex.compile(r"(?<=[^\s.])(?!(?<=[\d)]|\b[a-z])!)[\p{Sentence_Terminal},;]$")
# Quotation marks, emphasis or a code fence around the whole text, or the brackets of a choice such as (b).
_ENCLOSED = regex.compile(
    r"(?s)(?|```(?:\w*\n)?(.+)```|\*\*([^*]+)\*\*|\*([^*]+)\*|`([^`]+)`|\"([^\"]+)\"|'([^']+)'|«([^»]+)»|「([^」]+)」"
    r"|『([^』]+)』|\(?(\p{L})\)|[¿¡](.+))"
)
_ARTICLE = regex.compile(r"(^\W*(A|AN|An)|\b(a|an|[Tt]he|THE))\s+(?=\W?\w)")
_THOUSANDS = regex.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
# Within brackets, a comma parts the items of a list, with or without a space.
_COMMA_IN_A_LIST = regex.compile(r"(?<=[(\[][-\d.,]{1,200}),(?=[-\d., ]{1,200}[)\]])")
# The quotation marks around a text, which are no feet or inches.
_QUOTED = regex.compile(r"""(?<!\w)(["'])([^"']*)\1""")
# The marks in don't, well-known, COVID-19 and U.S., and a list's bullet.
_WITHIN_A_WORD = regex.compile(
    r"(?<!\d)'|'(?=\p{L})|(?<=\w)-(?=\p{L})|(?<=\p{Lu}{2})-(?=\d)|(?<=\b\p{L})\.(?=\p{L}\b)|^- (?=\p{L})"
)
# A number with its sign and separators, a word, or a symbol.
_ANSWER_TOKEN = regex.compile(
    rf"(?:(?<!{WORD_PART})-?\.?)?\d+(?:[.,:/^-]\d+)*{WORD_PART}*|{_WORD}|!=|[\p{{S}}--`]|[#%‰&@/-]"
    r"""|(?<=\d)["']"""
    r"|(?<=[\w)] ?)\*(?= ?[\d(])",
    regex.V1,
)


@dataclass(frozen=True)
class Reference:
    """The text of the right reply, without its reasoning. A reply that calls tools also has each name and arguments."""

    text: str
    calls: tuple[tuple[str, Any], ...] = ()

    def is_matched_by(self, reply: str, match: str) -> bool:
        """Compare calls by their names and their JSON, or word by word if the template writes them otherwise."""
        if not self.calls:
            normalise = final_number if match == "number" else exact_tokens
            return normalise(reply) == normalise(self.text)
        objects = _json_objects(self.text)
        if len(objects) == len(self.calls) and all(
            arguments in (found, *found.values()) for found, (_, arguments) in zip(objects, self.calls, strict=True)
        ):
            has_names = all(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", reply) for name, _ in self.calls)
            return has_names and _json_objects(reply) == objects
        # Text may come before the calls, but no other call.
        words, expected = reply.split(), self.text.split()
        return words[-len(expected) :] == expected and words.count(expected[0]) == expected.count(expected[0])


def without_reasoning(reply: str, closings: Sequence[str]) -> str:
    """Return what follows the reasoning, which ends in one of `closings`. Unfinished reasoning has no answer."""
    for closing in closings:
        reply = reply.rpartition(closing)[2]
    return "" if reply.lstrip().startswith("<think>") else reply


def exact_tokens(text: str) -> list[str]:
    """Return the text's case-folded words, numbers and symbols, without what only encloses it or ends its sentence."""
    text = _END_OF_SENTENCE.sub("", plain_spelling(text).strip())
    if enclosed := _ENCLOSED.fullmatch(text):
        text = _END_OF_SENTENCE.sub("", enclosed[1].strip())
    return _TOKEN.findall(_COMMA_IN_A_LIST.sub(", ", text).casefold())


def answer_tokens(text: str) -> list[str]:
    """Normalise as SQuAD's metric does, but keep symbols, and each number's sign and separators."""
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), _QUOTED.sub(r"\2", plain_spelling(text)))
    return _ANSWER_TOKEN.findall(_WITHIN_A_WORD.sub("", _ARTICLE.sub(" ", text)).casefold())


def token_f1(said: Sequence[str], expected: Sequence[str]) -> float:
    if not (said and expected):
        return float(said == expected)
    return 2 * (Counter(said) & Counter(expected)).total() / (len(said) + len(expected))


def _json_objects(text: str) -> list[Any]:
    """Return the JSON objects in a text. A call's "id" is left out, since the model makes it up."""
    objects, decoder, start = [], json.JSONDecoder(), 0
    while (start := text.find("{", start)) >= 0:
        try:
            found, start = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            start += 1
            continue
        objects.append({key: item for key, item in found.items() if key != "id" or "arguments" not in found})
    return objects
