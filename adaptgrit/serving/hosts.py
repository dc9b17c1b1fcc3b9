"""Keeps web pages from using the server through a visitor's browser, under another origin or by DNS rebinding."""

import ipaddress
import socket
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from adaptgrit.serving.errors import ApiError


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
