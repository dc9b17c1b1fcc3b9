"""Asks a local model or an OpenAI-compatible server for questions about passages, and keeps each reply on disk.

The format is plain lines, shown in a worked example, because small models follow that where they would break JSON.
"""

import asyncio
import itertools
import json
import logging
import os
import random
import re
import threading
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai
import regex

from adaptgrit.config.commands import KEY_VARIABLE, LoadConfig, SamplingConfig, SynthesizeConfig
from adaptgrit.config.flags import flatten, from_keywords
from adaptgrit.dataset.cache import modification_time
from adaptgrit.dataset.examples import Conversation
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.model import encode_within_context
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.retrieval.bm25 import UNSPACED
from adaptgrit.utils.errors import InputError, RunError, summarise
from adaptgrit.utils.progress import track

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reply:
    """What the writer said about one passage. `is_cut` says that it ran into the token limit."""

    text: str
    is_cut: bool = False


class Journal:
    """A private file with one line for each reply, under the hash of its request. Threads may share it.

    It also records, under a hash of the settings of the split, whether each document is held out.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.replies, self._lock = path, dict[str, Reply](), threading.Lock()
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
class Draft:
    question: str
    answer: str


def request_for(passage: str, count: int) -> list[dict[str, str]]:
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
    if not drafts and (other := next(filter(None, (each.search(text) for each in _OTHER_LABELS)), None)):
        drafts = _parse_labelled(text, other.groups(), reply.is_cut)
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


FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 1.0, 60.0
# After this many passages in a row have got no reply, the server is tested with a request of our own.
_MAX_FAILURES_IN_A_ROW = 8


class _Failure(Exception):
    """A request that gave no reply. `wait_seconds` is the server's Retry-After."""

    def __init__(self, cause: str, may_pass: bool = True, wait_seconds: float = 0) -> None:
        super().__init__(cause)
        self.may_pass, self.wait_seconds = may_pass, wait_seconds


class EndpointWriter:
    """Sends requests through the official client. One loop retries all faults, so --max_retries bounds them all."""

    def __init__(self, config: SynthesizeConfig, journal: Journal) -> None:
        self._config, self._journal, self._stopping = config, journal, threading.Event()
        address = urlsplit(config.server.endpoint or "")
        self._is_openai = address.scheme == "https" and f".{address.hostname}".endswith(".api.openai.com")
        self._is_local = bool(re.fullmatch(r"localhost|127(\.\d+){3}|::1", address.hostname or ""))
        # OpenAI's key goes to OpenAI alone.
        self._key_variable = "OPENAI_API_KEY" if self._is_openai and not os.environ.get(KEY_VARIABLE) else KEY_VARIABLE
        self._key = os.environ.get(self._key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{self._key_variable} has a character that no key has.\nSet it to the key alone.")

    def write(self, requests: Mapping[str, list[dict[str, str]]]) -> Generator[str | None, None, None]:
        """Add the replies to the journal. Yield None for each one, and the cause for each request that failed."""
        server, waiting, num_failures = self._config.server, iter(requests.items()), 0
        running: set[Future[_Failure | None]] = set()
        with ThreadPoolExecutor(server.concurrency) as threads:
            try:
                while running := running | {
                    threads.submit(self._ask, *request)
                    for request in itertools.islice(waiting, server.concurrency - len(running))
                }:
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    for failure in (future.result() for future in done):
                        num_failures = num_failures + failure.may_pass if failure else 0
                        if num_failures == _MAX_FAILURES_IN_A_ROW:
                            if not threads.submit(self._is_answering).result():
                                raise self.failure(f"{num_failures} passages in a row", str(failure))
                            num_failures = 0
                        yield str(failure) if failure else None
            except KeyboardInterrupt:
                logger.info("Waiting for the replies that are on their way, to keep them.")
                raise
            finally:
                self._stopping.set()

    def failure(self, which: str, cause: str) -> RunError:
        return RunError(
            f"{self._config.server.endpoint} gave no reply for {which} ({cause}).\n"
            "Check the server, and run the command again: the replies so far are kept."
        )

    def _ask(self, key: str, messages: list[dict[str, str]]) -> _Failure | None:
        was_unreadable = False
        for attempt in itertools.count():
            try:
                reply = self._request(messages)
                # A reply without a question costs as much as a good one, so it is asked for only once more.
                may_retry = not (was_unreadable or reply.is_cut) and attempt < self._config.server.max_retries
                if may_retry and not parse_reply(reply):
                    was_unreadable = True
                    raise _Failure("a reply without a question")
                self._journal.add(key, reply)
                break
            except _Failure as failure:
                backoff = FIRST_WAIT_SECONDS * 2**attempt * random.SystemRandom().uniform(0.5, 1)
                seconds = min(max(backoff, failure.wait_seconds), _LONGEST_WAIT_SECONDS)
                if not failure.may_pass or attempt == self._config.server.max_retries or self._stopping.wait(seconds):
                    return failure
        return None

    def _is_answering(self) -> bool:
        """Return whether the server replies to a request that holds none of the user's passages."""
        with suppress(_Failure):
            return bool(self._request(request_for("The lamp is on for 16 hours a day.", 1)))
        return False

    async def _complete(self, messages: Any) -> Any:
        """The client's own timeout is for each read, which a server that drips bytes never exceeds."""
        config = self._config
        options: dict[str, Any] = {"max_completion_tokens" if self._is_openai else "max_tokens": config.reply_tokens}
        if config.temperature is not None:
            options["temperature"] = config.temperature
        # The client insists on a key, though a local server needs none. A redirect could take the passages elsewhere,
        # and so could a proxy, on the way to this very machine.
        connection = openai.DefaultAsyncHttpxClient(follow_redirects=False, trust_env=not self._is_local)
        client = openai.AsyncOpenAI(
            base_url=config.server.endpoint,
            api_key=self._key or "none",
            timeout=None,
            max_retries=0,
            http_client=connection,
        )
        if not self._is_openai:
            # The client reads these from the environment too, where they are meant for OpenAI.
            custom = [
                line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
            ]
            withheld = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project", *custom], openai.omit)
            options["extra_headers"] = withheld | {"Authorization": f"Bearer {client.api_key}"}
        async with client, asyncio.timeout(config.server.timeout):
            return await client.chat.completions.create(model=str(config.model), messages=messages, **options)

    def _request(self, messages: Any) -> Reply:
        try:
            choice = asyncio.run(self._complete(messages)).choices[0]
            text, is_cut = (choice.message.content or "").strip(), choice.finish_reason == "length"
        except openai.APIStatusError as error:
            raise self._status_fault(error) from None
        except TimeoutError:
            raise _Failure("no reply within --timeout") from None
        except openai.APIConnectionError:
            raise _Failure("no connection") from None
        except (ValueError, AttributeError, LookupError, TypeError):
            # The client hands over whatever the server sent, without checking its shape.
            raise _Failure("a reply that is not a chat completion") from None
        if not text:
            raise _Failure("an empty reply; raise --max_new_tokens" if is_cut else "an empty reply", not is_cut)
        return Reply(text, is_cut)

    def _status_fault(self, error: openai.APIStatusError) -> Exception:
        """Return an `InputError` for a fault that every request would meet, and otherwise a `_Failure`."""
        said = str(error.body.get("message", error.body) if isinstance(error.body, dict) else error.body)
        said = said.replace(self._key, "[key]") if self._key else said
        status, endpoint = error.status_code, self._config.server.endpoint
        cause = f"HTTP {status}: {summarise(Exception(said or 'no message'))[:200]}"
        if status in (401, 403):
            return InputError(
                f"{endpoint} refused the key ({cause}).\nSet {self._key_variable} to a key for that server."
            )
        if status in (404, 405) or status < 400:
            return InputError(
                f"{endpoint} does not serve {self._config.model} ({cause}).\n"
                "Check the model's name and the address, which usually ends in /v1."
            )
        wait_seconds = 0.0
        with suppress(ValueError):
            wait_seconds = float(error.response.headers.get("retry-after", ""))
        return _Failure(cause, status in (408, 409, 429) or status >= 500, wait_seconds)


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


def write_locally(
    opened: OpenModel,
    config: SynthesizeConfig,
    requests: Mapping[str, list[dict[str, str]]],
    journal: Journal,
) -> None:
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
