"""Asks an OpenAI-compatible server for questions. Only --endpoint imports this, since `openai` is in an extra."""

import asyncio
import itertools
import logging
import os
import random
import re
import threading
from collections import Counter
from collections.abc import Generator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlsplit

import openai

from adaptgrit.config.commands import KEY_VARIABLE, SynthesizeConfig
from adaptgrit.rag.synthesis.writers import Chat, Journal, Reply, parse_reply, request_for
from adaptgrit.utils.errors import InputError, RunError, summarise
from adaptgrit.utils.progress import track

logger = logging.getLogger(__name__)


_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 1.0, 60.0
# After this many passages in a row have got no reply, the server is tested with a request of our own.
_MAX_FAILURES_IN_A_ROW = 8


def write_on_server(
    config: SynthesizeConfig, requests: Mapping[str, Chat], journal: Journal, has_replies: bool
) -> None:
    """Add the server's replies to the journal. If it gives none, fail, unless an earlier call `has_replies`."""
    writer = _EndpointWriter(config, journal)
    logger.info("Sending %s passages to %s.", f"{len(requests):,}", config.server.endpoint)
    with closing(writer.write(requests)) as outcomes:
        failures = Counter(filter(None, track(outcomes, "Writing questions", len(requests))))
    if failures.total() == len(requests) and not has_replies:
        raise writer.failure("any passage", failures.most_common(1)[0][0])
    for cause, count in failures.most_common(3):
        logger.warning(
            "Passages without a reply: %d (%s). Run again with --overwrite, which keeps the replies so far and asks "
            "for only those.",
            count,
            cause,
        )


class _Failure(Exception):
    """A request that gave no reply. `wait_seconds` is the server's Retry-After."""

    def __init__(self, cause: str, is_transient: bool = True, wait_seconds: float = 0) -> None:
        super().__init__(cause)
        self.is_transient, self.wait_seconds = is_transient, wait_seconds


class _EndpointWriter:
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

    def write(self, requests: Mapping[str, Chat]) -> Generator[str | None, None, None]:
        """Add the replies to the journal. Yield None for each one, and the cause for each request that failed."""
        server, waiting, num_failures = self._config.server, iter(requests.items()), 0
        running: set[Future[_Failure | None]] = set()
        with ThreadPoolExecutor(server.concurrency) as threads:
            try:
                while True:
                    for key, chat in itertools.islice(waiting, server.concurrency - len(running)):
                        running.add(threads.submit(self._ask, key, chat))
                    if not running:
                        return
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    for failure in (future.result() for future in done):
                        num_failures = num_failures + failure.is_transient if failure else 0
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

    def _ask(self, key: str, messages: Chat) -> _Failure | None:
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
                backoff = _FIRST_WAIT_SECONDS * 2**attempt * random.SystemRandom().uniform(0.5, 1)
                seconds = min(max(backoff, failure.wait_seconds), _LONGEST_WAIT_SECONDS)
                if (
                    not failure.is_transient
                    or attempt == self._config.server.max_retries
                    or self._stopping.wait(seconds)
                ):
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
