"""Drops the connections of clients that send no request, or that do not read their replies."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

# How long a connection may go without a request, or without taking any of what waits to be sent to it.
PATIENCE_SECONDS = 10
# How long a client that does read may keep a reply waiting.
_SLOWEST_READ_SECONDS = 120


class WatchedConnection(H11Protocol):
    """uvicorn times only the silence after a response, and waits for ever to send one. This looks once a second."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._num_unsent = self._stalled_seconds = self._backlog_seconds = 0
        self._last_cycle: object = None
        self._watch = self.loop.call_later(1, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def _check(self) -> None:
        num_unsent = self.transport.get_write_buffer_size()
        if num_unsent:
            has_progress = num_unsent < self._num_unsent
        else:
            # uvicorn makes a new cycle for each request whose headers are complete.
            has_progress = self.cycle is not self._last_cycle or bool(self.cycle and not self.cycle.response_complete)
        self._stalled_seconds = 0 if has_progress else self._stalled_seconds + 1
        self._backlog_seconds = self._backlog_seconds + 1 if num_unsent else 0
        self._num_unsent, self._last_cycle = num_unsent, self.cycle
        if self._stalled_seconds >= PATIENCE_SECONDS or self._backlog_seconds >= _SLOWEST_READ_SECONDS:
            self.transport.abort()
        else:
            self._watch = self.loop.call_later(1, self._check)
