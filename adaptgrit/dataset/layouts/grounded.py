"""Parses grounded rows: a question, its context and an answer. One gives a retrieval pair and a conversation.

A generic question, such as "Summarise this text", could find any passage, so it gives no pair.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from adaptgrit.dataset.answer_prompt import NO_ANSWER, AnswerPrompt, is_abstention, with_citation
from adaptgrit.dataset.examples import (
    BadRow,
    Conversation,
    DroppedRow,
    Example,
    GroundedQuestion,
    Pair,
    Text,
    plain_name,
)
from adaptgrit.dataset.layouts.conversations import build_exchange
from adaptgrit.dataset.layouts.fields import (
    Fields,
    Use,
    as_boolean,
    as_items,
    as_list,
    is_blank,
    is_empty,
    optional_text,
    parse_list_cell,
    parse_serialised,
    parse_structured_cell,
    required_text,
)
from adaptgrit.dataset.layouts.pairs import (
    PASSAGE_TEXTS,
    read_negatives,
    read_passage_verdicts,
    read_row_verdicts,
    text_of_object,
)
from adaptgrit.dataset.layouts.refusals import refuse_rejected_reply
from adaptgrit.retrieval.bm25 import WORD_PART, search_terms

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

# The names of a grounded row's columns, each in order of precedence.
QUESTIONS = ("question", "query", "instruction", "user_input", "input")
_ALL_POSITIVE = ("positive_ctxs", "reference_contexts", "gold_passages")
# One word of ASCII, or a file's name.
_NAME = re.compile(r"[!-~]+|[^\n]{1,200}\.(pdf|docx?|txt|md|html?|pptx?|xlsx?|csv|json)", re.IGNORECASE)
# These may hold a file's name or an id instead.
_MAY_BE_CONTEXTS = ("passage", "passages", "paragraph", "paragraphs", "document", "documents", "evidence", "support")
CONTEXTS = ("context", "contexts", *_ALL_POSITIVE, "retrieved_contexts", "ctxs", *_MAY_BE_CONTEXTS)
ANSWERS = ("answer", "answers", "response", "output", "long_answer", "correct_answer", "ground_truth", "reference")

# Such an answer occurs in passages that have nothing to do with the question.
_NO_EVIDENCE = (
    *("yes", "no", "true", "false", "maybe", "ja", "nein", "oui", "non", "sí", "sì", "sim", "não", "да", "нет"),
    *("是", "否", "是的", "不是", "はい", "いいえ", "예", "네", "아니요", "نعم", "لا", "हाँ", "नहीं"),
)
_MAX_EVIDENCE_CHARACTERS = 2000
# Korean joins particles to its words, so one may end there.
_WITHIN_A_WORD = regex.compile(rf"(?<={WORD_PART})[{WORD_PART}--\p{{Hangul}}]", regex.V1)


@dataclass(frozen=True)
class _Context:
    """A passage of the row, and whether the row marks it as relevant, if it says."""

    text: Text
    is_relevant: bool | None = None


def read_grounded(fields: Fields, question: str, context: str | None, answer: str | None, mode: str) -> list[Example]:
    """Return the row's pair and its conversation, as far as the row has them and `mode` wants them.

    `question`, `context` and `answer` are the names of columns, as `find_columns` gives them.
    """
    asked = required_text(fields.use_with_input("question", question), f'"{question}"')
    contexts = _read_contexts(fields, context, reads_labels=mode != "generative") if context else []
    shown = tuple(each.text.text for each in contexts)
    use_of_answer = "a check that the question is answerable" if mode == "embedding" else "reply"
    answers, start = _read_answers(fields, answer, use_of_answer) if answer else ([], 0)
    if not contexts and not answers:
        raise BadRow("the row has neither a context nor an answer", "Give it one or both")
    is_refusal = bool(answers and is_abstention(answers[0]))
    is_marked = _is_marked_unanswerable(fields)
    if not (answers or is_marked) and (context in _ALL_POSITIVE or any(each.is_relevant for each in contexts)):
        # The answer is in the passage that the row marks as relevant, and nobody has written it down.
        answer = None
    is_unanswerable = is_marked or is_refusal or bool(answer and not answers)
    if is_unanswerable:
        fields.context.grounded = GroundedQuestion(asked, (), (), shown)

    examples: list[Example] = []
    if mode != "generative":
        try:
            pair = _make_pair(fields, asked, contexts, answers, start, is_unanswerable)
        except DroppedRow as reason:
            if mode == "embedding" or not answer:
                raise
            fields.context.notes.append(f"for SFT only ({reason})")
        else:
            examples.append(pair)
            if answers:
                positives = tuple(each.text for each in pair.positives)
                fields.context.grounded = GroundedQuestion(asked, positives, tuple(answers), shown)
    elif not answer:
        raise DroppedRow("not used by --mode generative")
    if answer and mode != "embedding":
        if not examples and not is_unanswerable:
            refuse_rejected_reply(fields)
        reply = NO_ANSWER if is_unanswerable and not is_refusal else answers[0]
        examples.append(_make_conversation(fields, asked, shown, reply, is_unanswerable))
    return examples


def find_columns(row: Mapping[str, Any]) -> tuple[str | None, ...]:
    """Return the names of the question's, the context's and the answer's column, with None for any that is absent."""
    contexts = [name for name in CONTEXTS if name in row and may_be_context(name, row[name])]
    contexts.sort(key=lambda name: is_empty(row[name]))
    return tuple(next((name for name in kind if name in row), None) for kind in (QUESTIONS, contexts, ANSWERS))


def may_be_context(column: str, value: Any) -> bool:
    """Return False for an object with no text, and for what is more likely the name or the id of a document."""
    first = next(iter(as_list(value) or ()), value)
    if isinstance(first, Mapping):
        return any(plain_name(key) in PASSAGE_TEXTS for key in first)
    is_name = isinstance(first, int | float) or (isinstance(first, str) and _NAME.fullmatch(first))
    return not (is_name and column in _MAY_BE_CONTEXTS)


def _make_conversation(
    fields: Fields, question: str, passages: Sequence[str], reply: str, is_unanswerable: bool
) -> Conversation:
    if distraction := fields.context.hints.distraction:
        others, index = distraction.passages, distraction.own_index
        if index is None:
            passages, reply = others, NO_ANSWER
            fields.context.notes.append("shown no helpful passage, to learn to abstain")
        elif is_unanswerable:
            passages = [*others[:index], *passages, *others[index:]]
            fields.context.notes.append("unanswerable, and shown distractors too")
        else:
            passages, reply = [*others[:index], *passages, *others[index:]], with_citation(reply, index + 1)
            fields.context.notes.append("shown distractors too, to learn to cite")
    prompt = AnswerPrompt().fill(question, passages) if passages else question
    return build_exchange(fields, prompt, reply, has_history=True)


def _make_pair(
    fields: Fields, question: str, contexts: list[_Context], answers: list[str], start: int, is_unanswerable: bool
) -> Pair:
    """Return the pair. Raise DroppedRow if no context is known to be the one that the question should find."""
    if not contexts:
        raise DroppedRow("no context")
    if is_unanswerable:
        raise DroppedRow("unanswerable")
    if fields.context.hints.is_generic or is_generic(question, [each.text.text for each in contexts]):
        raise DroppedRow("a generic instruction")
    ends = [_find_evidence(each.text.text, answers, start if len(contexts) == 1 else 0) for each in contexts]
    if any(each.is_relevant is not None for each in contexts):
        chosen, rule = [bool(each.is_relevant) for each in contexts], "those that the row marks"
        if not any(chosen):
            raise DroppedRow("no context is marked as relevant")
    elif len(contexts) == 1:
        chosen, rule = [True], ""
    else:
        chosen, rule = [end is not None for end in ends], "those that hold the answer"
        if not any(chosen):
            raise DroppedRow("none of several contexts is marked, or holds the answer")
    if len(contexts) > 1:
        fields.context.notes.append(f"with several contexts, whose positives are {rule}")
    positives = [(each.text, end) for each, end, is_chosen in zip(contexts, ends, chosen, strict=True) if is_chosen]
    marked = [each.text for each in contexts if each.is_relevant is False]
    negatives = (*marked, *(text for text in read_negatives(fields) if text not in marked))
    texts, evidence = zip(*positives, strict=True)
    return Pair(Text(question), texts, negatives, evidence=evidence)


def _find_evidence(text: str, answers: list[str], start: int) -> int | None:
    """Return where an answer ends in the text, looking from `start` first, or None if none is quoted there."""
    for answer in answers:
        words = answer.strip().rstrip(".。।").split()
        if not words or len(answer) > _MAX_EVIDENCE_CHARACTERS or " ".join(words).casefold() in _NO_EVIDENCE:
            continue
        quote = re.compile(r"\s+".join(map(re.escape, words)), re.IGNORECASE)
        for found in itertools.chain(quote.finditer(text, start), quote.finditer(text)):
            if not any(_WITHIN_A_WORD.match(text, edge) for edge in found.span()):
                return found.end()
    return None


def is_generic(question: str, contexts: Sequence[str]) -> bool:
    """Return whether a question points at its text, and names nothing that is in it.

    This goes by words, and errs towards keeping a question. `hinted_rows` finds the repeated ones, in any language.
    """
    if len(question) > _MAX_CHARACTERS or _ASKS_FOR_HELP.match(question):
        return False
    rest, num_pointers = _POINTS_AT_TEXT.subn(" ", question.casefold())
    if not num_pointers:
        return False
    subjects = [word for word in search_terms(rest) if _EMPTY_WORDS.isdisjoint((word, word.removesuffix("s")))]
    numbers = {word for word in subjects if word.isdigit()}
    stems = tuple(word.removesuffix("s")[:_STEM_LENGTH] for word in subjects if word not in numbers)
    return not any(word in numbers or word.startswith(stems) for text in contexts for word in search_terms(text))


def _read_contexts(fields: Fields, column: str, reads_labels: bool) -> list[_Context]:
    """Parse one passage or a list of them, each with what the row says of its relevance."""
    what, objects = f'a passage in "{column}"', []
    for item in _list_contexts(fields, column):
        titled = as_list(item) or []
        if len(titled) == 2:
            item = {"title": titled[0], "text": titled[1]}
        if not is_blank(item):
            # A bare text has no keys of its own to report.
            is_bare = not isinstance(item, Mapping)
            objects.append(Fields({"text": item}, what) if is_bare else fields.opener(column)(item, what))
    marks: Sequence[bool | None] = [None] * len(objects)
    if reads_labels:
        if column in _ALL_POSITIVE:
            marks = [True] * len(objects)
        elif supporting := _read_supporting_titles(fields):
            marks = [passage.get("title") in supporting for passage in objects]
        else:
            by_row = read_row_verdicts(fields, len(objects), lists_only=True) if len(objects) > 1 else None
            marks = by_row or read_passage_verdicts(objects)
    return [_Context(text_of_object(passage, what), mark) for passage, mark in zip(objects, marks, strict=True)]


def _list_contexts(fields: Fields, column: str) -> list[Any]:
    """Return the column's items. An object of lists, as MS MARCO and HotpotQA have, gives an object for each text."""
    value = parse_structured_cell(fields.use("context", column))
    if not (isinstance(value, Mapping) and all(as_list(item) is not None for item in value.values())):
        return _items_of(value)
    table = fields.opener(column)(value, f'"{column}"')
    count = len(as_list(table.first(*PASSAGE_TEXTS)) or ())
    lists = {key: _items_of(table.use("context", key)) for key in table if len(_items_of(table[key])) == count}
    return [dict(zip(lists, items, strict=True)) for items in zip(*lists.values(), strict=True)]


def _read_supporting_titles(fields: Fields) -> list[Any]:
    """Return the titles in HotpotQA's "supporting_facts", which has a list of them or [title, sentence] pairs."""
    facts = parse_serialised(fields.get("supporting_facts"))
    if isinstance(facts, Mapping):
        titles = as_list(facts.get("title")) or []
    else:
        titles = [pair[0] for pair in map(as_list, as_list(facts) or []) if pair]
    if titles:
        fields.use(Use.LABEL, "supporting_facts")
    return titles


def _read_answers(fields: Fields, column: str, use: str) -> tuple[list[str], int]:
    """Return the accepted answers, of which the first is trained, and where SQuAD says that it starts."""
    value, what = fields.use(use, column), f'"{column}"'
    # An "answer" in a table may well be JSON itself.
    value = parse_serialised(value) if column == "answers" else parse_list_cell(value)
    if column == "answers" and isinstance(value, str) and value.lstrip().startswith("{"):
        raise BadRow(f"{what} begins like an object, and cannot be read as one", "Write it as JSON")
    answers, starts = [], []
    for item in _items_of(value):
        if isinstance(item, Mapping):
            answer = fields.opener(column)(item, what)
            if not answer.keys() & {"text", "value"}:
                raise BadRow(f'{what} is an object with no "text"', "Make it text")
            starts += _items_of(answer.use("evidence", "answer_start"))
            answers += _items_of(answer.use(use, "text", "value"))
            answers += _items_of(answer.use("evidence", "aliases"))
        else:
            answers.append(item)
    texts = [optional_text(answer, what) for answer in answers]
    start = str(starts[0])[:9] if starts else ""
    return [text for text in texts if text.strip()], int(start) if start.isdecimal() else 0


def _items_of(value: Any) -> list[Any]:
    return [] if is_empty(value) else as_items(value)


def _is_marked_unanswerable(fields: Fields) -> bool:
    marks = {"is_impossible": True, "unanswerable": True, "answerable": False, "is_answerable": False}
    present = [name for name in marks if as_boolean(fields.get(name)) is not None]
    verdicts = [as_boolean(fields.use("unanswerability", name)) == marks[name] for name in present]
    return any(verdicts)
