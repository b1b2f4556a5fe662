"""The HTTP front end: its routes, and the server that they run in."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

import uvicorn
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from uvicorn.protocols.http.h11_impl import H11Protocol

from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.serve.connections import Connections
from jaxllm.serve.dialects.dialect import check_model
from jaxllm.serve.http_exchange import ID_HEADERS, Post, error_response, http_call, speaks_anthropic
from jaxllm.serve.http_methods import HANDLERS
from jaxllm.serve.options import ServerOptions
from jaxllm.serve.origins import Origins
from jaxllm.serve.page import page_routes
from jaxllm.serve.service import Service


def _models(service: Service, anthropic: bool) -> dict[str, dict[str, Any]]:
    """The model and then its adapters, by name."""
    status, models = service.status(), {}
    for name in [service.model, *(adapter["name"] for adapter in status.get("adapters", ()))]:
        model = models[name] = {"id": name, "object": "model", "created": int(service.started), "owned_by": "jaxllm"}
        if runtime := status.get("runtime"):
            model["max_model_len"] = runtime["max_context"]
        if name != service.model:
            model["parent"] = service.model
        if anthropic:
            started = datetime.fromtimestamp(service.started, UTC).isoformat(timespec="seconds")
            model |= {"type": "model", "display_name": name, "created_at": started, "lifecycle": "active"}
    return models


def _application(service: Service, connections: Connections) -> Starlette:
    async def models(http: Request) -> Response:
        with service.call("/v1/models", http.headers, http_call(http)) as call:
            headers = dict.fromkeys(ID_HEADERS, call.id)
            listed = _models(service, speaks_anthropic(http))
            if name := http.path_params.get("name"):
                check_model(name, service.model, listed.keys() - {service.model})
                return JSONResponse(listed[name], headers=headers)
            listing: dict[str, Any] = {"object": "list", "data": list(listed.values())}
            if speaks_anthropic(http):
                listing |= {"has_more": False, "first_id": service.model, "last_id": [*listed][-1]}
            return JSONResponse(listing, headers=headers)

    async def health(http: Request) -> Response:
        return JSONResponse({"status": service.state}, 200 if service.state == "serving" else 503)

    async def live(http: Request) -> Response:
        return JSONResponse({"status": service.state if service.live else "stopped"}, 200 if service.live else 503)

    async def ready(http: Request) -> Response:
        return JSONResponse({"status": service.state if service.live else "stopped"}, 200 if service.ready else 503)

    async def no_route(http: Request, error: Exception) -> Response:
        service.turn_away(http.headers, http_call(http), InvalidArgument)
        return await error_response(http, error)

    async def status(http: Request) -> Response:
        service.authenticate(http.headers)  # the page asks every second, so this is neither logged nor counted
        return JSONResponse(service.status(), headers={"cache-control": "no-store"})

    async def metrics(http: Request) -> Response:
        encode, content_type = choose_encoder(http.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"content-type": content_type})

    routes = [
        *(Route(path, Post(service, connections, path, one), methods=["POST"]) for path, one in HANDLERS.items()),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/health", health),
        Route("/livez", live),
        Route("/readyz", ready),
        Route("/status", status),
        Route("/metrics", metrics),
        *page_routes(),
    ]
    return Starlette(routes=routes, exception_handlers={JaxllmError: error_response, HTTPException: no_route})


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
        on_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        config = uvicorn.Config(
            Origins(_application(service, connections), service, options.cors_origin, on_loopback),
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
