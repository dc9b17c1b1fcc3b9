"""What every request passes before any work: its host and origin, the key, and the limits on size, queue and time."""

import asyncio
import ipaddress
import secrets
import socket
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from adaptgrit.config.commands import LimitsConfig
from adaptgrit.serving.schemas import ApiError

# A client that sends its body more slowly than this would hold a place in the queue.
_BODY_SECONDS = 30
# How long a connection may go without a request, or without taking any of what waits to be sent to it.
_PATIENCE_SECONDS = 10
# How long a client that does read may keep a reply waiting.
_SLOWEST_READ_SECONDS = 120


@dataclass(frozen=True)
class KnownHosts:
    """The names that the server answers to. `is_local` says that it listens on a loopback address alone."""

    names: frozenset[str]
    is_local: bool

    @classmethod
    def of(cls, host: str, address: str, allowed: Collection[str]) -> Self:
        is_local = ipaddress.ip_address(address).is_loopback
        names = {"localhost", host, *allowed} | (set() if is_local else {socket.gethostname()})
        return cls(frozenset(name if name == "*" else _name_in(name) or name for name in names), is_local)

    def check(self, headers: Headers) -> None:
        if "*" in self.names:
            return
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not self._answers_to(_name_in(host)):
            raise ApiError(403, f"This server does not answer to {host[:200]}. Start it with that in --allowed_hosts.")
        if origin is not None and origin.partition("://")[2] != host and not self._is_named(_name_in(origin)):
            raise ApiError(403, f"Pages from {origin[:200]} may not use this server. Name it in --allowed_hosts.")

    def _is_named(self, name: str) -> bool:
        address = _as_address(name)
        return name in self.names or bool(address and address.is_loopback)

    def _answers_to(self, name: str) -> bool:
        """A stranger can point a public name at this server, but not an address or a name such as a container's."""
        return self._is_named(name) or (
            not self.is_local and bool(name) and ("." not in name or bool(_as_address(name)))
        )


def _name_in(text: str) -> str:
    """Return the lower-case host name of a URL or of HOST:PORT, or "" if there is none."""
    try:
        return urlsplit(text if "://" in text else f"//{text}").hostname or ""
    except ValueError:
        return ""


def _as_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


class Guard:
    """ASGI middleware. It also cancels the handling of a request whose client has left.

    A handler finds the body in `request.state.body`, and registers what frees its work with `request.state.cleanup`.
    """

    def __init__(self, app: ASGIApp, api_key: str | None, hosts: KnownHosts, limits: LimitsConfig) -> None:
        self._hosts = hosts
        self._app, self._api_key, self._limits, self._num_requests = app, api_key, limits, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as cleanup:
            try:
                self._hosts.check(Headers(scope=scope))
                if scope["path"] == "/health":
                    return await self._app(scope, receive, send)
                self._admit(Headers(scope=scope), cleanup)
                body = await self._read_body(receive)
            except ApiError as error:
                return await error.response()(scope, receive, send)
            if body is None:
                return None
            # The handler never reads from the client again, so that only this one waits for it to leave.
            handling = asyncio.ensure_future(
                self._app({**scope, "state": {"body": body, "cleanup": cleanup}}, asyncio.Queue().get, send)
            )
            leaving = asyncio.ensure_future(receive())
            for task in (handling, leaving):
                cleanup.callback(task.cancel)
            await asyncio.wait([handling, leaving], return_when=asyncio.FIRST_COMPLETED)
            return handling.result() if handling.done() else None

    def _admit(self, headers: Headers, cleanup: ExitStack) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        sent = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if self._api_key and not secrets.compare_digest(sent, self._api_key.encode()):
            raise ApiError(
                401, 'The key is missing or wrong. Send "Authorization: Bearer KEY".', code="invalid_api_key"
            )
        self._check_size(int(headers.get("content-length", 0)))
        if self._num_requests >= self._limits.max_requests:
            message = f"The server has {self._num_requests} requests, which is its --max_requests. Try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._num_requests += 1
        cleanup.callback(self._leave)

    def _leave(self) -> None:
        self._num_requests -= 1

    async def _read_body(self, receive: Receive) -> bytes | None:
        """Return the body, or None if the client left before sending all of it."""
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self._check_size(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {_BODY_SECONDS} seconds. Send it again.") from None
        return None

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._limits.max_body_bytes:
            raise ApiError(
                413, f"The body is over the --max_body_size of {self._limits.max_body_size}. Send less at a time."
            )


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
        if self._stalled_seconds >= _PATIENCE_SECONDS or self._backlog_seconds >= _SLOWEST_READ_SECONDS:
            self.transport.abort()
        else:
            self._watch = self.loop.call_later(1, self._check)
