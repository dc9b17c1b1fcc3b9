"""Evaluates replies: tokenises held-out rows for the SFT loss, and matches generated replies with the references."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from adaptgrit.config.commands import SamplingConfig
from adaptgrit.dataset.examples import BadRow, Completion, Conversation, DroppedRow, Pair
from adaptgrit.dataset.reading import LocatedExample
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.evaluation.answers import Reference, final_number, without_reasoning
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.model import encode_within_context
from adaptgrit.inference.opening import OpenModel
from adaptgrit.objectives.evaluator import Score
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.progress import track

logger = logging.getLogger(__name__)

_PROMPTS_PER_BATCH = 8
_END_OF_THINKING = "</think>"


def encode_replies(
    rows: Sequence[LocatedExample], opened: OpenModel, max_length: int, skip_bad_rows: bool
) -> list[list[Tokens]]:
    """Return the supervised sequences of each row. A bad row raises `InputError` unless `skip_bad_rows` is set.

    A row that cannot be evaluated gets an empty list, so that the rows stay aligned across the models being compared.
    """
    limit, encoded = min(max_length, opened.base.max_positions or max_length), []
    for row in rows:
        assert not isinstance(row.example, Pair)
        try:
            encoded.append([sequence.tokens for sequence in opened.encoder.encode_supervised(row.example, limit)])
        except (BadRow, DroppedRow) as error:
            if isinstance(error, BadRow) and not skip_bad_rows:
                raise InputError(f"{row.place}: {error.cause}.\nFix the row, or pass --skip_bad_rows.") from None
            encoded.append([])
    if rows and not any(encoded):
        raise InputError(f"no conversation has a reply within {limit:,} tokens.\nRaise --generative_max_len.")
    if num_left_out := sum(not sequences for sequences in encoded):
        logger.warning(
            "%d conversations are bad, or have no reply within %d tokens, and add no loss.", num_left_out, limit
        )
    return encoded


def encode_questions(
    rows: Sequence[LocatedExample], opened: OpenModel, match: str
) -> list[tuple[list[int], Reference]]:
    """Return (prompt token ids, reference answer) for each row. The answer is the row's last supervised reply."""
    questions = []
    for row in rows:
        example = row.example
        if isinstance(example, Conversation):
            turn = example.supervised_turns[-1]
            prompt: str | Conversation = replace(example, messages=example.messages[:turn])
            try:
                answer = _reference_of(example, opened)
            except BadRow as error:
                raise InputError(f"{row.place}: {error.cause}.\n{error.remedy}.") from None
        elif isinstance(example, Completion) and example.prompt:
            prompt, answer = example.prompt, Reference(without_reasoning(example.completion, [_END_OF_THINKING]))
        else:
            raise InputError(f"{row.place}: raw text has no answer to match.\nLeave --match out.")
        if match == "number" and not answer.calls and final_number(answer.text) is None:
            raise InputError(f"{row.place}: the reply holds no number.\nUse --match exact.")
        try:
            questions.append((encode_within_context(opened, prompt), answer))
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None
    return questions


def score_matches(
    engine: Engine, questions: list[tuple[list[int], Reference]], match: str, max_new_tokens: int
) -> Score:
    """Generate a reply to each question, and return the fraction that match their reference answers."""
    replies = generate_answers(engine, [prompt for prompt, _ in questions], max_new_tokens)
    matches = [reference.is_matched_by(reply, match) for reply, (_, reference) in zip(replies, questions, strict=True)]
    return Score.mean_of(np.array(matches, float))


def generate_answers(engine: Engine, prompts: list[list[int]], max_new_tokens: int) -> list[str]:
    """Return the greedy reply to each prompt, without its reasoning. Prompts of like length share a batch."""
    order = sorted(range(len(prompts)), key=lambda number: len(prompts[number]))
    batches = [order[first : first + _PROMPTS_PER_BATCH] for first in range(0, len(order), _PROMPTS_PER_BATCH)]
    answers, num_truncated = [""] * len(prompts), 0
    for batch in track(batches, "Generating replies, in batches"):
        replies = engine.generate_ids([prompts[number] for number in batch], SamplingConfig(max_new_tokens))
        for number, reply in zip(batch, replies, strict=True):
            num_truncated += len(reply) >= max_new_tokens
            answers[number] = _answer_in(reply, engine.opened, prompts[number])
    if num_truncated:
        logger.warning("%d replies were cut by --max_new_tokens, and may have lost their answers.", num_truncated)
    return answers


def _reference_of(example: Conversation, opened: OpenModel) -> Reference:
    """Return the last supervised reply. Its tool calls are written as the chat template would have the model do."""
    turn = example.supervised_turns[-1]
    message = example.messages[turn]
    calls = message.get("tool_calls")
    if not calls:
        return Reference(without_reasoning(message["content"], [_END_OF_THINKING]))
    bare = {"role": "assistant", "content": "", "tool_calls": calls}
    context = [other | {"weight": 0} if other["role"] == "assistant" else other for other in example.messages[:turn]]
    transcript = opened.encoder.chat.transcribe(replace(example, messages=(*context, bare)), lambda _: False)[-1]
    ids = opened.encoder.backend.encode(transcript.text[slice(*transcript.replies[-1])]).ids
    text = _answer_in(ids, opened).removesuffix(opened.encoder.chat.terminator)
    return Reference(text, tuple((call["function"]["name"], call["function"]["arguments"]) for call in calls))


def _answer_in(ids: list[int], opened: OpenModel, prompt: Sequence[int] = ()) -> str:
    """Decode a reply without its reasoning. Special tokens go last, since one of them may be what ends that."""
    backend, closings = opened.encoder.backend, [_END_OF_THINKING]
    with suppress(InputError):
        closings += filter(None, [opened.encoder.chat.end_of_reasoning])
    text = backend.decode(ids, skip_special_tokens=False)
    # Some templates open the reasoning in the prompt.
    opens_reasoning = backend.decode(prompt[-16:], skip_special_tokens=False).rstrip().endswith("<think>")
    answer = without_reasoning(f"<think>{text}" if opens_reasoning else text, closings)
    if answer != text:
        ids = backend.encode(answer).ids
    return backend.decode(ids, skip_special_tokens=True)
