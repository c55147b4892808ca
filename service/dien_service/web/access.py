"""API key authentication and role authorisation."""

from collections.abc import Mapping
from enum import IntEnum
from hmac import compare_digest

from dien_service.protocol.errors import Problem
from dien_service.settings import Settings, is_loopback

Headers = Mapping[bytes, bytes]


class Role(IntEnum):
    RANK = 1
    ADMIN = 2


class Access:
    def __init__(self, settings: Settings) -> None:
        self._keys = settings.keys
        self._loopback_only = not (self._keys or settings.open)
        self._verified_host = b""

    def require_role(self, role: Role, headers: Headers) -> None:
        if not self._keys:
            self._reject_cross_origin(headers)
            return
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        presented_key = token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        # Every key is compared, in constant time.
        matches = [admin for key, admin in self._keys.items() if compare_digest(key, presented_key)]
        if not matches:
            raise Problem(401, "key", "Send a valid API key, as `Authorization: Bearer KEY`.")
        if role is Role.ADMIN and not matches[0]:
            raise Problem(
                403,
                "key",
                "This key may only rank. Writing, reading histories, `explain` and `effects` need an admin key.",
            )

    def _reject_cross_origin(self, headers: Headers) -> None:
        """Without keys, block cross-site request forgery and DNS rebinding."""
        host, origin = headers.get(b"host", b"localhost"), headers.get(b"origin")
        is_cross_origin = origin is not None and origin.partition(b"://")[2] != host
        if is_cross_origin or headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site"):
            raise Problem(403, "origin", "A web page from another origin may not call this service.")
        if self._loopback_only and host != self._verified_host:
            name = host.decode("latin-1")
            if not is_loopback(name[1:].partition("]")[0] if name.startswith("[") else name.partition(":")[0]):
                raise Problem(403, "origin", "Without keys, the Host must be localhost. Set keys, or pass --open.")
            self._verified_host = host
