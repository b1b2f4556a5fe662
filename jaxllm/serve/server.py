"""The life of a server: listen, load, serve, drain, stop."""

import asyncio
import gc
import ipaddress
import logging
import os
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from jaxllm.base.errors import InvalidArgument, JaxllmError, Unavailable
from jaxllm.base.jsonfile import read_bytes
from jaxllm.base.options import public_name
from jaxllm.cluster.shutdown import Shutdown
from jaxllm.engine.router import Served
from jaxllm.serve.call import call_from_thread
from jaxllm.serve.grpc_server import GrpcServer
from jaxllm.serve.http_server import HttpServer
from jaxllm.serve.options import ServerOptions
from jaxllm.serve.resources import connection_limit
from jaxllm.serve.service import ClusterStatus, Service

log = logging.getLogger(__name__)
T = TypeVar("T")

_FLUSH_SECONDS = 1.0  # for last replies to reach their callers
_CLOSE_SECONDS = 5.0  # for the engine's step in flight
_EXPORT_SECONDS = 5.0  # for the last spans to reach their collector
_HEALTH_SECONDS = 0.5  # a leader's health changes with its workers
_ANY = asyncio.FIRST_COMPLETED
_SHUTTING_DOWN = "the server is shutting down"


def serve(
    start: Callable[[], Served],
    model: str,
    options: ServerOptions,
    cluster: ClusterStatus = dict,
    shutdown: Shutdown | None = None,
) -> int:
    """Serve the engine that `start` returns, until a signal comes. Returns the exit status.

    `start` runs in a thread, once the ports are open. If it fails, or the engine stops, that error is raised.
    Other processes stop the server through `shutdown`. Threads may then be left in a collective, so a caller that
    gives one must end with `exit_now`.
    """
    status, idle = asyncio.run(_serve(start, public_name(model), options, cluster, shutdown or Shutdown()))
    return status if idle or shutdown else exit_now(status)


async def _serve(
    start: Callable[[], Served], model: str, options: ServerOptions, cluster: ClusterStatus, shutdown: Shutdown
) -> tuple[int, bool]:
    """The exit status, and whether loading and the engine have ended."""
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, shutdown.signal, "this process", number)
    signalled, urgent, failed = _awaitable(shutdown.signalled), _awaitable(shutdown.urgent), _awaitable(shutdown.failed)
    service = Service(model, options, cluster)
    grpc, http = _open_ports(service, options)
    await grpc.start()
    addresses = f"gRPC on {grpc.address}" + (f", HTTP on {http.url}" if http else "")
    log.info("loading %s; %s", model, addresses)
    work: asyncio.Future[Any] = _in_thread(
        partial(_load, start, service)
    )  # what the process would have to wait for, before it exits
    try:
        await _first(work, signalled, failed)
        if failed.done() and not work.done():
            raise failed.result()
        if work.done():
            engine = service.engine = work.result()
            stopped = asyncio.create_task(_first(failed, _awaitable(engine.stopped)))
            gc.freeze()  # a full collection over what loading left behind would pause every stream
            await grpc.report(serving=True)
            log.info("ready: %s", addresses)
            while not (await asyncio.wait([stopped, signalled], timeout=_HEALTH_SECONDS, return_when=_ANY))[0]:
                await grpc.report(serving=service.ready)
            reason = str(stopped.result()) if stopped.done() else _SHUTTING_DOWN
            service.refuse(reason)
            await grpc.report(serving=False)
            if not stopped.done() and not urgent.done():
                log.info("draining for up to %g s", options.grace_period)
                await _first(asyncio.create_task(service.idle(options.grace_period)), stopped, urgent)
            service.fail(str(stopped.result()) if stopped.done() else reason)
            await grpc.report(serving=False)  # the engine may have stopped meanwhile
            await service.idle(_FLUSH_SECONDS)
            if stopped.done():
                raise stopped.result()
            work = _in_thread(engine.close)
            await asyncio.wait([work], timeout=_CLOSE_SECONDS)
    finally:
        await asyncio.gather(*(server.stop(_FLUSH_SECONDS) for server in (grpc, http) if server))
        if service.spans:
            await asyncio.wait([_in_thread(service.spans.close)], timeout=_EXPORT_SECONDS)
    log.info("stopped")
    return 130 if signalled.result() == signal.SIGINT else 0, work.done()


def _load(start: Callable[[], Served], service: Service) -> Served:
    engine = start()
    try:
        service.identity = engine.intake.identity()  # now, since the files may be replaced
    except (JaxllmError, OSError) as error:
        log.warning("no Chain can use this server, which cannot tell what its model is: %s", error)
    if compiler := engine.intake.compiler:
        with suppress(Exception):  # a vocabulary that grammars cannot use fails only the requests that have one
            compiler.prepare()
    return engine


async def _first(*futures: asyncio.Future[Any]) -> Any:
    """Wait for any of them, and return its result unless it failed."""
    await asyncio.wait(futures, return_when=_ANY)
    return next((future.result() for future in futures if future.done() and not future.exception()), None)


def _awaitable(future: Future[T]) -> asyncio.Future[T]:
    """Unlike `asyncio.wrap_future`, it prints no traceback if the future ends after the loop has."""
    loop = asyncio.get_running_loop()
    twin: asyncio.Future[T] = loop.create_future()

    def copy() -> None:
        twin.set_exception(error) if (error := future.exception()) else twin.set_result(future.result())

    future.add_done_callback(lambda _: call_from_thread(loop, copy))
    return twin


def _in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike the loop's executor, this thread is not waited for at exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return _awaitable(future)


def exit_now(status: int) -> NoReturn:
    """A download, a compile or a stuck step cannot be interrupted, and Python cannot shut down safely around one."""
    if sys.stderr.isatty():
        print("\x1b[?25h", file=sys.stderr, flush=True)  # a progress bar may have hidden the cursor
    os._exit(status)


def _open_ports(service: Service, options: ServerOptions) -> tuple[GrpcServer, HttpServer | None]:
    if options.tls_cert and options.tls_key:
        _check_certificate(options.tls_cert, options.tls_key)
    address = _resolve(options.host)
    if not ipaddress.ip_address(address).is_loopback and not options.api_key:
        log.warning("anyone who can reach %s may use this server; set --api-key to prevent that", address)
    host = f"[{address}]" if ":" in address else address
    _listen(address, options.port, "--port").close()  # gRPC would not say why it cannot have the port
    if (limit := connection_limit(options.max_connections)) < options.max_connections:
        log.warning("each port takes at most %d connections; raise `ulimit -n` for more", limit)
        options = replace(options, max_connections=limit)
    grpc = GrpcServer(service, host, options)
    if not options.http:
        return grpc, None
    return grpc, HttpServer(service, _listen(address, options.http_port, "--http-port"), host, options)


def _resolve(host: str) -> str:
    """One address for both ports, IPv4 if the name has one."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidArgument(f"host {host!r} is not an address of this machine ({error}); try 127.0.0.1") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def _listen(address: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family, backlog=2048, dualstack_ipv6=address == "::")
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise Unavailable(
            f"cannot listen on {address} port {port}: {reason}; choose another {flag} or --host"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, and tokens go out at once
    return listener


def _check_certificate(certificate: str, key: str) -> None:
    for path in (certificate, key):
        read_bytes(Path(path))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise InvalidArgument(
            f"--tls-cert {certificate} and --tls-key {key} must be a PEM certificate and its unencrypted private key "
            f"({error.reason or 'cannot parse them'})"
        ) from None
