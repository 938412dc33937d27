"""Who may use the server: API keys, and without them, which web pages and host names."""

import ipaddress
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers

from .errors import ApiError


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _without_port(host: str) -> str:
    return re.sub(r":\d*$", "", host).lower()


@dataclass(frozen=True)
class Access:
    """Its checks raise `ApiError`.

    Attributes:
        address: The IP address that the server listens on.
        keys: A request needs one of these, if there are any.
        origins: The web pages that may call, such as "http://localhost:3000", or "*".
        hosts: The names by which a server on loopback may be called, besides those of loopback.
    """

    address: str
    keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()

    def check_key(self, headers: Headers) -> str | None:
        """Returns the key that a request has come with, or None if the server needs none."""
        if not self.keys:
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        given = given if scheme.lower() == "bearer" else headers.get("x-api-key", "")  # Anthropic's clients send that.
        if not any(secrets.compare_digest(given.encode(), k.encode()) for k in self.keys):
            raise ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")
        return given

    def check_browser(self, headers: Headers) -> None:
        """Without a key, refuses what any web page can have a browser send.

        That is a request from the page's origin, or one to the page's own host name after it was pointed at loopback.
        """
        if self.keys:
            return
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        name = _without_port(host)
        if _is_loopback(self.address) and not (_is_loopback(name) or name in map(_without_port, self.hosts)):
            message = f"The host {host!r:.200} is not allowed. Start the server with --allow-host, or with --api-key."
            raise ApiError(message, status=403, code="host_not_allowed")
        is_ours = _is_loopback(name) and origin == f"http://{host}"
        if origin is not None and not (is_ours or origin in self.origins or "*" in self.origins):
            message = f"The origin {origin!r:.200} is not allowed. Start the server with --allow-origin."
            raise ApiError(message, status=403, code="origin_not_allowed")
