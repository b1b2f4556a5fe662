"""A gRPC channel to a server, which raises jaxllm's errors."""

import copy
import queue
import re
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor

from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc.options import CARRY_ARRAYS, MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES, PING_MS, ClientOptions
from jaxllm.api.rpc.outcomes import CODE_KEY, INSTANCE_KEY, PARAM_KEY, check_size, error_for
from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument, JaxllmError, Unavailable
from jaxllm.base.jsonfile import read_bytes
from jaxllm.base.progress import Advance, no_progress

INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"]
IN_FLIGHT = 256  # calls of one list: enough to fill a server's steps, and too few to fill its queue
_WATCHFUL = {
    "grpc.keepalive_time_ms": PING_MS,  # gRPC's own threads answer, however busy the server's Python is
    "grpc.keepalive_timeout_ms": 2 * PING_MS,
    "grpc.http2.ping_timeout_ms": 2 * PING_MS,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 200,
    "grpc.min_reconnect_backoff_ms": 3000,  # despite its name, the time that connecting may take
    "grpc.dns_min_time_between_resolutions_ms": 1000,  # a server may come back at another IP address
}

Duplex = tuple[Callable[[Any], Any], Callable[[], None]]  # from a request to its reply, and to hang up


class Connection:
    """Connects at the first call, and again after a break. Safe to share between threads.

    A `watchful` one notices within seconds that its server is frozen or cut off, and at once that it is back.
    """

    def __init__(self, address: str, options: ClientOptions, watchful: bool = False) -> None:
        match = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):(\d{1,5})", address) if isinstance(address, str) else None
        if not match or not 0 < int(match[2]) < 65536:
            raise refuse("address", "HOST:PORT of a server's gRPC port, such as localhost:50051", address)
        self._address, self._timeout, self._closed = address, options.timeout, threading.Event()
        self._metadata = [("authorization", f"Bearer {options.api_key}")] if options.api_key else []
        settings = {
            "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
            "grpc.keepalive_time_ms": 30_000,  # notices a server that vanishes in the middle of a call
            "grpc.http2.max_pings_without_data": 0,
            "grpc.max_reconnect_backoff_ms": 2000,
            "grpc.use_local_subchannel_pool": 1,  # or a new client would wait out the back-off of an old one
            "grpc.enable_http_proxy": int(match[1] not in ("localhost", "127.0.0.1", "[::1]")),
        } | (_WATCHFUL if watchful else {})
        pairs = [*settings.items()]
        if options.tls or options.ca_file:
            roots = read_bytes(Path(options.ca_file)) if options.ca_file else None
            if roots is not None and b"-----BEGIN" not in roots:
                raise InvalidArgument(f"ca_file {options.ca_file} holds no PEM certificate", param="ca_file")
            self._channel = grpc.secure_channel(f"dns:///{address}", grpc.ssl_channel_credentials(roots), pairs)
        else:
            self._channel = grpc.insecure_channel(f"dns:///{address}", pairs)
        self._rpcs = {method.name: _rpc(self._channel, method) for method in INFERENCE.methods}

    def only_to(self, instance: str) -> "Connection":
        """The same channel, for calls that only this run of the server takes."""
        twin = copy.copy(self)
        twin._metadata = [*self._metadata, (INSTANCE_KEY, instance)]
        return twin

    def call(self, method: str, request: Any) -> Any:
        return self.call_each(method, [request])[0]

    def call_all(self, method: str, request: Any) -> None:
        self.call(method, request)

    def call_each(self, method: str, requests: Iterable[Any], advance: Advance = no_progress) -> list[Any]:
        """Make the calls at the same time. If one fails, the others are cancelled."""
        replies: list[Any] = []
        calls: deque[grpc.Future] = deque()

        def take_oldest() -> None:
            replies.append(calls[0].result())
            calls.popleft()
            advance(1)

        try:
            with self.translating_errors():
                for request in requests:
                    calls.append(self.start(method, request, self._timeout))
                    if len(calls) == IN_FLIGHT:
                        take_oldest()
                while calls:
                    take_oldest()
                return replies
        finally:
            for call in calls:
                call.cancel()

    def stream(self, method: str, request: Any) -> Generator[Any, None, None]:
        with self.translating_errors():
            call = self.start(method, request, self._timeout)
            try:
                yield from call
            finally:
                call.cancel()

    def start_duplex(self, method: str, timeout: float | None = None) -> tuple[Any, "queue.SimpleQueue[Any]"]:
        """An iterator of the replies, and a queue for the requests, which None ends."""
        outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with self.translating_errors():
            return self._rpcs[method](iter(outbox.get, None), timeout=timeout, metadata=self._metadata), outbox

    def open_duplex(self, method: str, first: Any) -> Duplex:
        """Open a stream both ways, and wait for the reply to its first request."""
        call, outbox = self.start_duplex(method)
        timed_out = threading.Event()

        def hang_up() -> None:
            call.cancel()
            outbox.put(None)

        def give_up() -> None:
            timed_out.set()
            call.cancel()

        def ask(request: Any) -> Any:
            check_size(request.ByteSize(), MAX_MESSAGE_BYTES)
            timer = threading.Timer(self._timeout or 0, give_up)  # a gRPC deadline would limit the whole stream
            try:
                if self._timeout is not None:
                    timer.start()
                outbox.put(request)
                with self.translating_errors():
                    return next(call)
            except BaseException as error:
                hang_up()  # or the reply to an interrupted request would answer the next
                raise self._timeout_error() if timed_out.is_set() else error from None
            finally:
                timer.cancel()

        ask(first)
        return ask, hang_up

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def start(self, method: str, request: Any, timeout: float | None) -> Any:
        """A future of the reply, or an iterator of the replies. Start and read it within `translating_errors`."""
        check_size(request.ByteSize(), MAX_MESSAGE_BYTES if method in CARRY_ARRAYS else MAX_REQUEST_BYTES)
        rpc = self._rpcs[method] if INFERENCE.methods_by_name[method].server_streaming else self._rpcs[method].future
        return rpc(request, timeout=timeout, metadata=self._metadata)

    def _timeout_error(self, timeout: float | None = None) -> Unavailable:
        return Unavailable(f"{self._address} did not finish within the timeout of {timeout or self._timeout} s")

    @contextmanager
    def translating_errors(self, timeout: float | None = None) -> Iterator[None]:
        """`timeout` is for the message, if the call does not have the client's."""
        try:
            yield
        except (grpc.RpcError, grpc.FutureCancelledError, ValueError) as error:
            if self._closed.is_set():
                raise Unavailable("the client was closed") from None
            if not isinstance(error, grpc.Call):
                raise
            status, details = error.code(), error.details()
            if status == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise self._timeout_error(timeout) from None
            if status in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                if "failed to connect" in details:
                    details += "; check that a server has this gRPC port, and whether it uses TLS"
                raise Unavailable(f"{self._address} is unavailable: {details}") from None
            trailers = dict(error.trailing_metadata() or ())
            raise error_for(status, details, trailers.get(PARAM_KEY), trailers.get(CODE_KEY)) from None


def _rpc(channel: grpc.Channel, method: MethodDescriptor) -> Any:
    kind = "_".join("stream" if many else "unary" for many in (method.client_streaming, method.server_streaming))
    request, reply = getattr(pb, method.input_type.name), getattr(pb, method.output_type.name)
    return getattr(channel, kind)(f"/{INFERENCE.full_name}/{method.name}", request.SerializeToString, reply.FromString)


def call_all(connections: Mapping[str, Connection], method: str, request: Any) -> None:
    """On every server, even if some fail."""
    failures = {}
    for address, connection in connections.items():
        try:
            connection.call(method, request)
        except JaxllmError as error:
            failures[address] = error
    if failures:
        first, reasons = next(iter(failures.values())), "; ".join(f"{at}: {why}" for at, why in failures.items())
        count = f"{len(failures)} of {len(connections)} servers"
        raise type(first)(f"{method} failed on {count}: {reasons}", param=first.param, code=first.code)
