"""Asks an OpenAI-compatible server for replies, with bounded concurrency and retries."""

import itertools
import logging
import os
import random
import threading
from collections.abc import Generator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import openai

from adaptgrit.config.synthesis import SynthesizeConfig
from adaptgrit.errors import InputError, RunError, summarise
from adaptgrit.synthesis.journal import Journal
from adaptgrit.synthesis.prompting import Reply, parse_reply

logger = logging.getLogger(__name__)

FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 1.0, 60.0
# After this many passages in a row have got no reply, the fault is the server's and not a passage's.
_MAX_FAILURES_IN_A_ROW = 8
_KEY_VARIABLE = "OPENAI_API_KEY"


class _Failure(Exception):
    """A request that gave no reply. `wait_seconds` is the server's Retry-After."""

    def __init__(self, cause: str, may_pass: bool = True, wait_seconds: float = 0) -> None:
        super().__init__(cause)
        self.may_pass, self.wait_seconds = may_pass, wait_seconds


class EndpointWriter:
    """Sends requests through the official client. One loop retries all faults, so --max_retries bounds them all."""

    def __init__(self, config: SynthesizeConfig, journal: Journal) -> None:
        self._config, self._journal, self._stopping = config, journal, threading.Event()
        self._key = os.environ.get(_KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{_KEY_VARIABLE} has a character that no key has.\nSet it to the key alone.")

    def write(self, requests: Mapping[str, list[dict[str, str]]]) -> Generator[str | None, None, None]:
        """Add the replies to the journal. Yield None for each one, and the cause for each request that failed."""
        server, waiting, num_failures = self._config.server, iter(requests.items()), 0
        running: set[Future[str | None]] = set()
        # The client insists on a key, though a local server needs none. A redirect could take the passages elsewhere.
        client = openai.OpenAI(
            base_url=server.endpoint,
            api_key=self._key or "none",
            timeout=server.timeout,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        with client, ThreadPoolExecutor(server.concurrency) as threads:
            try:
                while running := running | {
                    threads.submit(self._ask, client, *request)
                    for request in itertools.islice(waiting, server.concurrency - len(running))
                }:
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    for cause in (future.result() for future in done):
                        num_failures = num_failures + 1 if cause else 0
                        if num_failures >= _MAX_FAILURES_IN_A_ROW:
                            raise self.failure(f"{num_failures} passages in a row", str(cause))
                        yield cause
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

    def _ask(self, client: openai.OpenAI, key: str, messages: list[dict[str, str]]) -> str | None:
        was_unreadable = False
        for attempt in itertools.count():
            try:
                reply = self._request(client, messages)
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
                    return str(failure)
        return None

    def _request(self, client: openai.OpenAI, messages: Any) -> Reply:
        config = self._config
        try:
            choice = client.chat.completions.create(
                model=config.model,
                messages=messages,
                max_completion_tokens=config.reply_tokens,
                temperature=openai.omit if config.temperature is None else config.temperature,
            ).choices[0]
            text, is_cut = (choice.message.content or "").strip(), choice.finish_reason == "length"
        except openai.APIStatusError as error:
            raise self._status_fault(error) from None
        except openai.APITimeoutError:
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
            return InputError(f"{endpoint} refused the key ({cause}).\nSet {_KEY_VARIABLE} to a key for that server.")
        if status in (404, 405) or status < 400:
            return InputError(
                f"{endpoint} does not serve {self._config.model} ({cause}).\n"
                "Check the model's name and the address, which usually ends in /v1."
            )
        wait_seconds = 0.0
        with suppress(ValueError):
            wait_seconds = float(error.response.headers.get("retry-after", ""))
        return _Failure(cause, status in (408, 409, 429) or status >= 500, wait_seconds)
