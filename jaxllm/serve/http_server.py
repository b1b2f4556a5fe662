"""The HTTP front end: OpenAI's routes, /health and /metrics."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Iterator
from functools import partial
from typing import Any

import uvicorn
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from jaxllm.api.rpc.outcomes import CallerLeft, check_size, statuses_of
from jaxllm.base.errors import JaxllmError
from jaxllm.engine.generation import Generation
from jaxllm.serve.call import Call, forget_frames, is_long
from jaxllm.serve.connections import Connections
from jaxllm.serve.openai_reply import Reply, event
from jaxllm.serve.openai_request import ChatBody, CompletionBody, OpenAIBody, check_model, read_request
from jaxllm.serve.options import ServerOptions
from jaxllm.serve.page import page_routes
from jaxllm.serve.resources import STALL_SECONDS
from jaxllm.serve.service import Service

_BODIES: dict[str, Any] = {"/v1/completions": CompletionBody, "/v1/chat/completions": ChatBody}
_PIECE_BYTES = 2**16
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class _Completions:
    """A route that generates, written in plain ASGI.

    Starlette's streaming response sends its status before the first item, so a request that the engine then refused
    would already be a 200. Here the status waits for the first token. Only an error after that becomes an event.
    """

    def __init__(self, service: Service, connections: Connections, path: str, kind: type[OpenAIBody]) -> None:
        self._service, self._connections, self._path, self._kind = service, connections, path, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        try:
            with self._service.call(self._path, http.headers) as call:
                read = partial(read_request, kind=self._kind, model=self._service.model, intake=call.engine.intake)
                data = await self._receive_body(call, http)
                hang_up = asyncio.ensure_future(receive())  # after the body, the only message is the disconnect
                hang_up.add_done_callback(lambda _: call.fail(CallerLeft()))
                try:
                    with self._connections.busy(scope["client"]):
                        body, generations, size = await call.work(partial(read, data), chat=self._kind is ChatBody)
                        del data
                        await call.hold(size)
                        reply = Reply(body, generations, call.id, self._service.model, call.engine.intake.tokenizer)
                        await (_stream if body.stream else _answer)(
                            call, generations, reply, _Writer(call, scope, send)
                        )
                finally:
                    hang_up.cancel()
        except JaxllmError as error:
            forget_frames(error)
            with contextlib.suppress(OSError):
                if not scope.get("answering"):
                    await (await _error_response(http, error))(scope, receive, send)
                elif not isinstance(error, CallerLeft):
                    await send({"type": "http.response.body", "body": event(_error_body(error)[1])})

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


class _Writer:
    """Sends in pieces, each once the caller has taken the last. So a reply counts as held until it has been read."""

    def __init__(self, call: Call, scope: Scope, send: Send) -> None:
        self._call, self._scope, self._send = call, scope, send

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        """Only the first time counts."""
        if not self._scope.get("answering"):
            self._scope["answering"] = True
            headers = [*headers, (b"x-request-id", self._call.id.encode())]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, data: bytes, last: bool = False) -> None:
        try:
            for start in range(0, len(data), _PIECE_BYTES):
                piece, more = data[start : start + _PIECE_BYTES], not last or start + _PIECE_BYTES < len(data)
                async with asyncio.timeout(STALL_SECONDS):
                    await self._send({"type": "http.response.body", "body": piece, "more_body": more})
                if start:
                    await asyncio.sleep(0)  # a quick reader would never make this wait
        except OSError:
            raise CallerLeft from None


async def _answer(call: Call, generations: list[Generation], reply: Reply, writer: _Writer) -> None:
    data = await call.work(partial(reply.whole, await call.completions(generations)))
    await writer.start([(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))])
    await writer.write(data, last=True)


async def _stream(call: Call, generations: list[Generation], reply: Reply, writer: _Writer) -> None:
    async for index, chunk in call.chunks(generations):
        await writer.start(_STREAM_HEADERS)
        write = partial(reply.event, index, chunk)
        await writer.write(await call.work(write) if is_long(chunk) else write())
    await writer.write(reply.end(), last=True)


def _error_body(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status, and the error in OpenAI's shape."""
    if isinstance(error, JaxllmError):
        status, message, param, code = statuses_of(error).http, str(error), error.param, error.code
    else:
        assert isinstance(error, HTTPException)
        status, param, code = error.status_code, None, "no_such_route"
        message = f"{error.detail}; POST to /v1/completions or /v1/chat/completions, or GET /v1/models"
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


async def _error_response(http: Request, error: Exception) -> Response:
    status, body = _error_body(error)
    headers = getattr(error, "headers", None) or _ERROR_HEADERS.get(status)
    return Response(json.dumps(body), status, headers, "application/json")


def _application(service: Service, connections: Connections) -> Starlette:
    async def models(http: Request) -> Response:
        with service.call("/v1/models", http.headers):
            model = {"id": service.model, "object": "model", "created": int(service.started), "owned_by": "jaxllm"}
            if runtime := service.status().get("runtime"):
                model["max_model_len"] = runtime["max_context"]
            if not (name := http.path_params.get("name")):
                return JSONResponse({"object": "list", "data": [model]})
            check_model(name, service.model)
            return JSONResponse(model)

    async def health(http: Request) -> Response:
        return JSONResponse({"status": service.state}, 200 if service.state == "serving" else 503)

    async def status(http: Request) -> Response:
        service.authenticate(http.headers)  # the page asks every second, so this is neither logged nor counted
        return JSONResponse(service.status(), headers={"cache-control": "no-store"})

    async def metrics(http: Request) -> Response:
        encode, content_type = choose_encoder(http.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"content-type": content_type})

    routes = [
        *(
            Route(path, _Completions(service, connections, path, kind), methods=["POST"])
            for path, kind in _BODIES.items()
        ),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/health", health),
        Route("/status", status),
        Route("/metrics", metrics),
        *page_routes(),
    ]
    return Starlette(routes=routes, exception_handlers={JaxllmError: _error_response, HTTPException: _error_response})


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are handled in one place, for both protocols."""
        yield


class HttpServer:
    """Starts on a socket that is already listening."""

    def __init__(self, service: Service, listener: socket.socket, host: str, options: ServerOptions) -> None:
        self.url = f"{'https' if options.tls_cert else 'http'}://{host}:{listener.getsockname()[1]}"
        connections = Connections(listener, options.max_connections)
        config = uvicorn.Config(
            _application(service, connections),
            http="h11",  # which limits the size of the headers
            proxy_headers=False,  # or a header could change which connection a request seems to come from
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_keep_alive=75,  # longer than clients and proxies keep a connection, so that they close it first
            ssl_certfile=options.tls_cert,
            ssl_keyfile=options.tls_key,
        )
        config.load()
        self._server = _Uvicorn(config)
        self._task = asyncio.create_task(self._server.serve([]))  # uvicorn would accept connections without limit
        protocol = partial(H11Protocol, config, self._server.server_state, {})
        self._accepting = asyncio.create_task(connections.accept(protocol, config.ssl))

    async def stop(self, grace: float) -> None:
        self._accepting.cancel()
        self._server.should_exit = True
        await asyncio.wait([self._task], timeout=grace)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([self._task], timeout=grace)
