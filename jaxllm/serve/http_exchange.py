"""One POST: receiving its body, writing its reply in pieces, and reporting an error in the caller's dialect."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jaxllm.api.rpc.outcomes import CallerLeft, check_size, statuses_of
from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.serve.call import Call, forget_frames
from jaxllm.serve.connections import Connections
from jaxllm.serve.dialects.errors import anthropic_error, openai_error
from jaxllm.serve.record import HttpCall
from jaxllm.serve.resources import STALL_SECONDS
from jaxllm.serve.service import Service

ID_HEADERS = ("x-request-id", "request-id")  # as OpenAI's clients and Anthropic's read it
_PIECE_BYTES = 2**16
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}


class Exchange:
    """Sends in pieces, each once the caller has taken the last. So a reply counts as held until it has been read."""

    def __init__(self, call: Call, service: Service, data: bytes, send: Send) -> None:
        self.call, self.model, self.adapters = call, service.model, service.adapters
        self.last_words: Callable[[JaxllmError], bytes] | None = None  # for an error in the middle of a stream
        self.answering = False
        self._data, self._send = data, send

    def take_body(self) -> bytes:
        """Only once, so that it is not kept for as long as the answer takes."""
        data, self._data = self._data, b""
        return data

    async def send_json(self, data: bytes) -> None:
        await self._start([(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))])
        await self._write(data, last=True)

    async def send_events(self, data: bytes, last: bool = False) -> None:
        await self._start(_STREAM_HEADERS)
        await self._write(data, last)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        if not self.answering:
            self.answering = True
            headers = [*headers, *((name.encode(), self.call.id.encode()) for name in ID_HEADERS)]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: bytes, last: bool) -> None:
        try:
            for start in range(0, len(data), _PIECE_BYTES):
                piece, more = data[start : start + _PIECE_BYTES], not last or start + _PIECE_BYTES < len(data)
                async with asyncio.timeout(STALL_SECONDS):
                    await self._send({"type": "http.response.body", "body": piece, "more_body": more})
                if start:
                    await asyncio.sleep(0)  # a quick reader would never make this wait
        except OSError:
            raise CallerLeft from None


Handler = Callable[[Exchange], Awaitable[None]]


class Post:
    """A route, written in plain ASGI.

    Starlette's streaming response sends its status before the first item, so a request that the engine then refused
    would already be a 200. Here the status waits for the first token. Only an error after that becomes an event.
    """

    def __init__(self, service: Service, connections: Connections, path: str, handler: Handler) -> None:
        self._service, self._connections, self._path, self._handler = service, connections, path, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, exchange = Request(scope, receive), None
        try:
            with self._service.call(self._path, http.headers, http_call(http)) as call:
                call.check_open()
                exchange = Exchange(call, self._service, await self._receive_body(call, http), send)
                hang_up = asyncio.ensure_future(receive())  # after the body, the only message is the disconnect
                hang_up.add_done_callback(lambda _: call.fail(CallerLeft()))
                try:
                    with self._connections.busy(scope["client"]):
                        await self._handler(exchange)
                finally:
                    hang_up.cancel()
                    http_call(http).answering = exchange.answering
        except JaxllmError as error:
            forget_frames(error)
            with contextlib.suppress(OSError):
                if not (exchange and exchange.answering):
                    await (await error_response(http, error))(scope, receive, send)
                elif exchange.last_words and not isinstance(error, CallerLeft):
                    await send({"type": "http.response.body", "body": exchange.last_words(error)})

    async def _receive_body(self, call: Call, http: Request) -> bytes:
        check_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with call.receiving():
                async for piece in http.stream():
                    body += piece
                    check_size(len(body))
                    call.received(len(body))
                    self._connections.heard_from(http.scope["client"])
        except ClientDisconnect:
            raise CallerLeft from None
        return bytes(body)


def http_call(http: Request) -> HttpCall:
    """The same one, whoever asks."""
    if "jaxllm.call" not in http.scope:
        http.scope["jaxllm.call"] = HttpCall(http.method, http.scope["scheme"])
    return http.scope["jaxllm.call"]


async def error_response(http: Request, error: Exception) -> Response:
    headers = getattr(error, "headers", None)
    if isinstance(error, JaxllmError):
        status = statuses_of(error).http
    else:
        assert isinstance(error, HTTPException)
        hint = "POST to /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages, or GET /v1/models"
        status, error = error.status_code, InvalidArgument(f"{error.detail}; {hint}", code="no_such_route")
    shape = anthropic_error if speaks_anthropic(http) else openai_error
    headers = {**(headers or _ERROR_HEADERS.get(status, {})), **dict.fromkeys(ID_HEADERS, http_call(http).id)}
    return Response(json.dumps(shape(error, status)), status, headers, "application/json")


def speaks_anthropic(http: Request) -> bool:
    path = http.scope["path"]
    return path.startswith("/v1/messages") or (path.startswith("/v1/models") and "anthropic-version" in http.headers)
