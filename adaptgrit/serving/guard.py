"""What every request passes before any work: its host, the key, and the limits on the queue and the body."""

import asyncio
import secrets
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from adaptgrit.config.serving import LimitsConfig
from adaptgrit.serving.errors import ApiError
from adaptgrit.serving.hosts import KnownHosts

# A client that sends its body more slowly than this would hold a place in the queue.
BODY_SECONDS = 30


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
            async with asyncio.timeout(BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self._check_size(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds. Send it again.") from None
        return None

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._limits.max_body_bytes:
            raise ApiError(
                413, f"The body is over the --max_body_size of {self._limits.max_body_size}. Send less at a time."
            )
