"""The loaded model as the routes use it, from the server's event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from adaptgrit.config.commands import SamplingConfig, ServeConfig
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.generation import Event, Finish, Generation, Scheduler
from adaptgrit.rag.asking import Retriever
from adaptgrit.serving.schemas import ApiError

Result = TypeVar("Result")
# For clients that can send no `input_type`, a name with this ending embeds queries.
QUERY_SUFFIX = ":query"


@dataclass(frozen=True)
class Service:
    name: str
    config: ServeConfig
    engine: Engine
    # None for a model without an LM head.
    scheduler: Scheduler | None
    retriever: Retriever | None
    response_template: Any
    # One thread for all embedding, which thus takes turns with decoding, however many requests there are.
    embedding_thread: Executor

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name, str(self.config.model)):
            message = (
                f'This server has only the model "{self.name}". Ask for that, or start it with --served_model_name.'
            )
            raise ApiError(404, message, "model", "model_not_found")

    async def in_embedding_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self.embedding_thread, function, *arguments)

    def start_reply(self, prompt: list[int], sampling: SamplingConfig, cleanup: ExitStack) -> "Reply":
        """Queue a reply, which `cleanup` cancels if it has not ended by then."""
        self.engine.require_head()
        assert self.scheduler
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def listen(event: Event) -> None:
            # A second Ctrl-C closes the loop under a running reply.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(events.put_nowait, event)

        generation = self.scheduler.submit(prompt, sampling, listen)
        cleanup.callback(generation.cancel)
        return Reply(events, generation)


@dataclass
class Reply:
    """An asynchronous iterator of a reply's tokens. Afterwards, `finish` says why it ended."""

    events: asyncio.Queue[Event]
    generation: Generation
    finish: Finish | None = None

    async def __aiter__(self) -> AsyncIterator[int]:
        while isinstance(event := await self.events.get(), int):
            yield event
        if isinstance(event, Exception):
            raise ApiError(500, f"The reply failed: {event}")
        self.finish = event
