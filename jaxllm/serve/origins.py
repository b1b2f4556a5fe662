"""Which web pages may call the server.

CORS only keeps a page from reading the reply, and a plain POST needs no permission. So others are refused outright.
"""

import ipaddress
import reprlib
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxllm.api.rpc.outcomes import Forbidden
from jaxllm.serve.http_exchange import ID_HEADERS, error_response, http_call
from jaxllm.serve.service import Service


class Origins:
    """Lets in the named origins, the server's own page, and callers that are not web pages."""

    def __init__(self, app: ASGIApp, service: Service, allowed: Sequence[str], on_loopback: bool) -> None:
        self._app, self._service, self._allowed, self._on_loopback = app, service, allowed, on_loopback
        self._cors = CORSMiddleware(
            app,
            allow_origins=allowed,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=(*ID_HEADERS, "retry-after"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope)
        origin, app = http.headers.get("origin"), self._app
        if origin in self._allowed or (origin and "*" in self._allowed):
            app = self._cors
        elif origin and not self._is_own(origin, http.headers.get("host", "")):
            problem = f"pages of {reprlib.repr(origin)} may not call this server; start it with --cors-origin for them"
            self._service.turn_away(http.headers, http_call(http), Forbidden)
            app = await error_response(http, Forbidden(problem))
        await app(scope, receive, send)

    def _is_own(self, origin: str, host: str) -> bool:
        """Anyone can point a name of theirs at 127.0.0.1, so there only an address or localhost counts."""
        if origin not in (f"http://{host}", f"https://{host}"):
            return False
        try:
            return (
                not self._on_loopback
                or (name := urlsplit(origin).hostname) == "localhost"
                or bool(ipaddress.ip_address(name or ""))
            )
        except ValueError:
            return False
