"""Evaluates replies: tokenises held-out rows for the SFT loss, and matches generated replies with the references."""

import logging
import re
import string
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from adaptgrit.config.inference import SamplingConfig
from adaptgrit.dataset.examples import BadRow, Completion, Conversation, DroppedRow, Pair
from adaptgrit.dataset.reading import LocatedExample
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.errors import InputError
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.model import encode_within_context
from adaptgrit.inference.opening import OpenModel
from adaptgrit.objectives.scores import Score
from adaptgrit.progress import Track

logger = logging.getLogger(__name__)

_PROMPTS_PER_BATCH = 8
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def encode_replies(
    rows: Sequence[LocatedExample], opened: OpenModel, max_length: int, skips: bool
) -> list[list[Tokens]]:
    """Return the supervised sequences of each row. A bad row raises `InputError` unless `skips` is set.

    A row that cannot be evaluated gets an empty list, so that the rows stay aligned across the models being compared.
    """
    limit, encoded = min(max_length, opened.base.max_positions or max_length), []
    for row in rows:
        assert not isinstance(row.example, Pair)
        try:
            encoded.append([sequence.tokens for sequence in opened.encoder.encode_supervised(row.example, limit)])
        except (BadRow, DroppedRow) as error:
            if isinstance(error, BadRow) and not skips:
                raise InputError(f"{row.place}: {error.cause}.\nMend the row, or pass --skip_bad_rows.") from None
            encoded.append([])
    if rows and not any(encoded):
        raise InputError(f"no conversation has a reply within {limit:,} tokens.\nRaise --generative_max_len.")
    if num_left_out := sum(not sequences for sequences in encoded):
        logger.warning(
            "%d conversations are bad, or have no reply within %d tokens, and add no loss.", num_left_out, limit
        )
    return encoded


def encode_questions(rows: Sequence[LocatedExample], opened: OpenModel, match: str) -> list[tuple[list[int], str]]:
    """Return (prompt token ids, reference answer) for each row. The answer is the row's last supervised reply."""
    questions = []
    for row in rows:
        example = row.example
        if isinstance(example, Conversation):
            turn = example.supervised_turns[-1]
            prompt: str | Conversation = Conversation(example.messages[:turn], example.tools)
            answer = example.messages[turn]["content"]
        elif isinstance(example, Completion) and example.prompt:
            prompt, answer = example.prompt, example.completion
        else:
            raise InputError(f"{row.place}: raw text has no answer to match.\nLeave --match out.")
        if match == "number" and final_number(answer) is None:
            raise InputError(f"{row.place}: the reply holds no number.\nUse --match exact.")
        try:
            questions.append((encode_within_context(opened, prompt), answer))
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None
    return questions


def score_matches(
    engine: Engine, questions: list[tuple[list[int], str]], match: str, max_new_tokens: int, track: Track
) -> Score:
    """Generate a reply to each question, and return the fraction that match their reference answers."""
    order = sorted(range(len(questions)), key=lambda number: len(questions[number][0]))
    batches = [order[first : first + _PROMPTS_PER_BATCH] for first in range(0, len(order), _PROMPTS_PER_BATCH)]
    normalise, matches = final_number if match == "number" else plain_words, np.zeros(len(questions))
    num_truncated = 0
    for batch in track(batches, "Generating replies", len(batches)):
        replies = engine.generate([questions[number][0] for number in batch], SamplingConfig(max_new_tokens))
        for number, reply in zip(batch, replies, strict=True):
            num_truncated += len(engine.opened.encoder.backend.encode(reply)) >= max_new_tokens
            matches[number] = normalise(reply) == normalise(questions[number][1])
    if num_truncated:
        logger.warning("%d replies were cut by --max_new_tokens, and may have lost their answers.", num_truncated)
    return Score.mean_of(matches)


def final_number(text: str) -> Decimal | None:
    """Return the text's final answer as a number, or None if it has no number.

    A number after GSM8K's "####" marker is preferred, but only if it ends the line, because "####" also starts a
    Markdown heading. Otherwise the last number in the text is taken.
    """
    found = re.findall(rf"(?m)####[ \t]*({_NUMBER.pattern})[ \t.]*$", text)[:1] or _NUMBER.findall(text)
    return Decimal(re.sub("[$,]", "", found[-1])) if found else None


def plain_words(text: str) -> list[str]:
    """Return the text's words, case-folded and without the punctuation around them.

    Minus signs and punctuation inside a word are kept, as in -1.5.
    """
    marks = string.punctuation.replace("-", "")
    return list(filter(None, (word.strip(marks) for word in text.casefold().split())))
