"""The request for questions about a passage, the parsing and keeping of replies, and a local model as the writer.

The format is plain lines, shown in a worked example, because small models follow that where they would break JSON.
"""

import json
import logging
import os
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex

from adaptgrit.config.commands import LoadConfig, SamplingConfig, SynthesizeConfig
from adaptgrit.config.flags import flatten, from_keywords
from adaptgrit.dataset.cache import modification_time
from adaptgrit.dataset.examples import Conversation
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.model import encode_within_context
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.retrieval.bm25 import UNSPACED
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.progress import track

logger = logging.getLogger(__name__)

# Messages, each with a role and content.
Chat = list[dict[str, str]]

_INSTRUCTION = (
    "You write questions that people would put to a search engine, each with its short answer from the passage. "
    "Each question asks about a different fact, in your own words and in the language of the passage. It names its "
    "subject, so that it can be understood without the passage, and never mentions the passage."
)
# The example is model-written. Its questions differ in kind, and so do those that follow its pattern.
_EXAMPLE_PASSAGE = (
    "Tern 40 kettle > Descaling\n\nHard water leaves lime on the element, which slows boiling. Descale the kettle "
    "every six weeks: boil 500 ml of water with two spoons of citric acid, then rinse twice. Vinegar damages the "
    "lid's seal. The amber light blinks when descaling is due."
)
# A small writer sometimes carries these over into its own questions.
EXAMPLE_SUBJECT = frozenset({"tern", "kettle"})
_EXAMPLE_QUESTIONS = (
    ("How often does the Tern 40 kettle need descaling?", "Every six weeks."),
    ("Why has my kettle become slow to boil?", "Hard water leaves lime on the element."),
    ("What does a blinking amber light mean on a Tern kettle?", "Descaling is due."),
    ("Which part of the Tern 40 is harmed by vinegar?", "The lid's seal."),
)
# What follows a blank line is the writer's closing remark, unless a colon announces it or it is an item of a list.
_END_OF_ANSWER = re.compile(r"(?<![:\n])\n\n+(?![\n \t]*([-*]|\d+[.)]) )")
_LABEL = r"^[ \t>*#_\-\d.)]*(?:{})[ \t]*[\d一二三四五六七八九十]*[ \t*_]*[:\uff1a](?:[*_]+(?=\s))?"
_ENGLISH_LABELS = "question|q", "answer|a"
# A writer that answers in the passage's language translates the labels too. Then a question is known by its end.
_ANY_LABEL = _LABEL.format(r"(\p{L}[\p{L}\p{M}]{0,15}?(?: [\p{L}\p{M}]{1,8})?)")
_OTHER_LABELS = [
    regex.compile(rf"{_ANY_LABEL}[^\n]*{end}[*_ \r]*\n\s*?{_ANY_LABEL}", regex.MULTILINE | regex.V1)
    for end in (r"[?;\uff1f\u061f]", rf"{UNSPACED}[\p{{M}}。]*")
]


@dataclass(frozen=True)
class Reply:
    """What the writer said about one passage. `is_cut` says that it ran into the token limit."""

    text: str
    is_cut: bool = False


@dataclass(frozen=True)
class Draft:
    question: str
    answer: str


class Journal:
    """A private file with one line for each reply, under the hash of its request. Threads may share it.

    It also records, under a hash of the settings of the split, whether each document is held out.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self.replies: dict[str, Reply] = {}
        self.sides: dict[str, dict[str, bool]] = {}
        for line in path.read_bytes().splitlines() if path.is_file() else []:
            # A line that a kill cut short is asked for again.
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                if "split" in entry:
                    self.sides.setdefault(entry["split"], {}).update(entry["is_held_out"])
                else:
                    self.replies[entry["request"]] = Reply(str(entry["text"]), bool(entry["is_cut"]))

    def add(self, request: str, reply: Reply) -> None:
        self._append({"request": request, "text": reply.text, "is_cut": reply.is_cut})
        self.replies[request] = reply

    def add_sides(self, split: str, is_held_out: dict[str, bool]) -> None:
        self._append({"split": split, "is_held_out": is_held_out})

    def _append(self, entry: dict[str, Any]) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        with self._lock, os.fdopen(os.open(self.path, flags, 0o600), "w") as file:
            # The line break comes first, which parts this entry from an unfinished one.
            file.write(f"\n{json.dumps(entry)}")
            file.flush()
            os.fsync(file.fileno())


def request_for(passage: str, count: int) -> Chat:
    """Return the chat that asks for `count` questions about a passage."""

    def asking(text: str, number: int) -> dict[str, str]:
        task = (
            f"Write {number} question{'s' * (number > 1)} about this. Vary how they begin, as with How, Why, When, "
            "Who, Which or Does. Answer each in a few words."
        )
        return {"role": "user", "content": f"Passage:\n{text}\n\n{task}"}

    shown = _EXAMPLE_QUESTIONS[:count]
    return [
        {"role": "system", "content": _INSTRUCTION},
        asking(_EXAMPLE_PASSAGE, len(shown)),
        {"role": "assistant", "content": "\n\n".join(f"Question: {asked}\nAnswer: {said}" for asked, said in shown)},
        asking(passage, count),
    ]


def parse_reply(reply: Reply) -> list[Draft]:
    """Return the reply's complete questions and answers, without any reasoning before them."""
    text = reply.text.rpartition("</think>")[2].strip()
    if text.startswith("<think>"):
        return []
    drafts = _parse_labelled(text, _ENGLISH_LABELS, reply.is_cut) or _parse_json(text)
    if not drafts:
        labels = next(filter(None, (each.search(text) for each in _OTHER_LABELS)), None)
        drafts = _parse_labelled(text, labels.groups(), reply.is_cut) if labels else []
    return [draft for draft in drafts if draft.question and draft.answer]


def _parse_labelled(text: str, labels: Sequence[str], is_cut: bool) -> list[Draft]:
    """Read the lines that begin with a question's and an answer's label."""
    question_label, answer_label = (re.compile(_LABEL.format(each), re.IGNORECASE | re.MULTILINE) for each in labels)
    blocks, drafts = question_label.split(text)[1:], []
    for block in blocks[:-1] if is_cut else blocks:
        question, *answers = answer_label.split(block)
        drafts += [_tidy(question, _END_OF_ANSWER.split(answer.strip())[0]) for answer in answers[:1]]
    return drafts


def _parse_json(text: str) -> list[Draft]:
    """Read the flat JSON objects with a question and an answer, which some models write whatever they are shown."""
    drafts = []
    for found in re.findall(r"\{[^{}]*\}", text):
        with suppress(ValueError, KeyError, RecursionError):
            fields = {
                key.lower(): value for key, value in json.loads(found).items() if isinstance(value, str | int | float)
            }
            drafts.append(_tidy(str(fields["question"]), str(fields["answer"])))
    return drafts


def _tidy(*texts: str) -> Draft:
    # A lone surrogate could not be written as UTF-8.
    return Draft(*(_unwrap(" ".join(text.encode(errors="replace").decode().split())) for text in texts))


def _unwrap(text: str) -> str:
    """Remove Markdown that encloses the whole text, or that began before it. Code such as `*args` keeps its marks."""
    for mark in ("```", "**", "*"):
        if text.count(mark) % 2:
            text = text.removesuffix(mark).rstrip()
    return re.sub(r"^([*`]+)([^*`]+)\1$", r"\2", text)


def open_writer(config: SynthesizeConfig) -> OpenModel:
    flags = {name: value for name, value in flatten(config.local).items() if name != "batch_size"}
    opened = open_model(config.model, from_keywords(LoadConfig, **flags), embeds=False)
    if not opened.tokenizer.chat_template:
        raise InputError(
            f"{config.model} has no chat template, so it follows no request.\nGive an instruction-tuned model."
        )
    return opened


def describe_weights(opened: OpenModel) -> list[Any]:
    """Return what changes whenever the writer's weights do, without reading them."""
    files = opened.base.files
    stored = [] if files.revision else sorted(files.folder.glob("*.safetensors")) + sorted(files.folder.glob("*.bin"))
    return [files.revision, opened.checkpoint_digest, opened.spec.bits, [*map(modification_time, stored)]]


def write_locally(opened: OpenModel, config: SynthesizeConfig, requests: Mapping[str, Chat], journal: Journal) -> None:
    """Load the model, and add its reply to each request to the journal."""
    batch_size = config.local.batch_size
    # Reasoning would use up the reply.
    chats = {
        key: Conversation(tuple(turns), template_kwargs={"enable_thinking": False}) for key, turns in requests.items()
    }
    try:
        lengths = {key: len(encode_within_context(opened, chat)) for key, chat in chats.items()}
    except InputError as error:
        raise InputError(f"{str(error).splitlines()[0]}\nLower --passage_tokens, or give another model.") from None
    engine, order = Engine(opened), sorted(lengths, key=lengths.__getitem__, reverse=True)
    sampling = SamplingConfig(config.reply_tokens, config.temperature, seed=config.seed)
    batches = [order[first : first + batch_size] for first in range(0, len(order), batch_size)]
    logger.info("Writing questions for %s passages, %d at a time.", f"{len(order):,}", len(batches[0]))
    for keys in track(batches, "Writing batches of questions"):
        limit = min(config.reply_tokens, (opened.base.max_positions or 2**62) - lengths[keys[0]])
        replies = engine.generate_ids([opened.encode_prompt(chats[key]) for key in keys], sampling)
        for key, ids in zip(keys, replies, strict=True):
            journal.add(key, Reply(opened.encoder.backend.decode(ids), len(ids) >= limit))
