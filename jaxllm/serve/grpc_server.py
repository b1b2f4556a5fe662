"""The gRPC front end: jaxllm.v1.Inference, health and reflection."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc.connection import INFERENCE
from jaxllm.api.rpc.options import CARRY_ARRAYS, PING_MS
from jaxllm.api.rpc.outcomes import CODE_KEY, PARAM_KEY, CallerLeft, check_size, statuses_of
from jaxllm.base.errors import InvalidArgument, JaxllmError, Unavailable
from jaxllm.serve import grpc_passes
from jaxllm.serve.call import Call, forget_frames
from jaxllm.serve.grpc_methods import Inference
from jaxllm.serve.options import ServerOptions
from jaxllm.serve.proto_limits import MAX_FIELDS, check_request
from jaxllm.serve.resources import SMALL_ARRAY_BYTES, STALL_SECONDS, Door
from jaxllm.serve.service import Service

_SMALL_MESSAGE_BYTES = 2**11  # quicker to parse than to hand to a thread
_FEW_FIELDS = 32  # likewise, if the rest is a small array
_GRPC_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server would share the port without a word
    "grpc.server_handshake_timeout_ms": 5000,  # a connection that says nothing must not keep its place
    "grpc.max_connection_idle_ms": 300_000,  # a client connects again at its next call
    "grpc.keepalive_time_ms": 60_000,  # frees the requests of a client that vanished
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": PING_MS // 2,
    "grpc.server.max_pending_requests": 65536,  # a burst should meet the engine's queue, which says why it refuses
    "grpc.server.max_pending_requests_hard_limit": 65536,
}


def _handler(service: Service, method: MethodDescriptor, answer: Any, door: Door) -> grpc.RpcMethodHandler:
    """On the wire a single message is a stream of one, so every method is handled as two streams of bytes.

    That way the key is checked before a request is read, its size before it is parsed, and a reply counts as held
    until the caller has taken it.
    """

    async def handle(_: Any, context: grpc.aio.ServicerContext) -> None:
        new_call = partial(service.call, method.name, dict(context.invocation_metadata()))

        async def read_next() -> bytes | None:
            return None if (data := await context.read()) is grpc.aio.EOF else data

        try:
            if method.client_streaming:
                return await _write(answer(new_call, read_next, partial(_parse, method)), context)
            with new_call() as call:
                async with AsyncExitStack() as at_door:
                    async with call.receiving():
                        lease = await at_door.enter_async_context(door.place())
                        data = await read_next()
                    lease.cancel()
                    request = await _parse(method, call, data)
                    if isinstance(request, pb.ForwardRequest | pb.BackwardRequest):
                        request = await grpc_passes.admit(call, request)  # while it waits for memory, others stay out
                    del data
                if method.server_streaming:
                    return await _write(answer(call, request), context)
                return await _send(await answer(call, request), context)
        except CallerLeft:
            raise asyncio.CancelledError from None
        except JaxllmError as error:
            context.set_code(statuses_of(error).grpc)
            trailers = {CODE_KEY: error.code, PARAM_KEY: error.param}
            context.set_trailing_metadata([(key, value) for key, value in trailers.items() if value])
            context.set_details(str(error).encode(errors="backslashreplace")[:2000].decode(errors="ignore"))
            forget_frames(error)

    return grpc.stream_stream_rpc_method_handler(handle)


async def _write(replies: AsyncGenerator[Any], context: grpc.aio.ServicerContext) -> None:
    async with aclosing(replies):
        async for reply in replies:
            await _send(reply, context)


async def _send(reply: Any, context: grpc.aio.ServicerContext) -> None:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            await context.write(reply.SerializeToString())
    except (grpc.aio.BaseError, TimeoutError):
        raise CallerLeft from None


async def _parse(method: MethodDescriptor, call: Call, data: bytes | None) -> Any:
    def parse(fields: int = MAX_FIELDS) -> Any:
        with suppress(DecodeError):
            if data is not None:
                check_request(data, method.input_type, fields)
                return getattr(pb, method.input_type.name).FromString(data)
        raise InvalidArgument(f"the request is not a valid {method.input_type.full_name}")

    size = len(data or b"")
    if method.name not in CARRY_ARRAYS:
        check_size(size)
        call.received(size)
    elif size < SMALL_ARRAY_BYTES:
        with suppress(InvalidArgument):
            return parse(_FEW_FIELDS)
    return parse() if size < _SMALL_MESSAGE_BYTES else await call.work(parse, size=size)


class GrpcServer:
    def __init__(self, service: Service, host: str, options: ServerOptions) -> None:
        limits = {
            "grpc.max_receive_message_length": options.max_message_mib * 2**20,
            "grpc.max_allowed_incoming_connections": options.max_connections,
        }
        self._server = server = grpc.aio.server(options=[*(_GRPC_OPTIONS | limits).items()])
        inference, for_text, for_arrays = Inference(service), Door(8, 0.25), Door(4, 2.0)
        handlers = {
            rpc.name: _handler(
                service, rpc, getattr(inference, rpc.name), for_arrays if rpc.name in CARRY_ARRAYS else for_text
            )
            for rpc in INFERENCE.methods
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(INFERENCE.full_name, handlers)])
        self._service = service
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = (INFERENCE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, server)
        address = f"{host}:{options.port}"
        try:
            if options.tls_cert and options.tls_key:
                pair = Path(options.tls_key).read_bytes(), Path(options.tls_cert).read_bytes()
                port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                port = server.add_insecure_port(address)
        except RuntimeError:
            raise Unavailable(f"gRPC cannot listen on {address}; choose another --port") from None
        self.address = f"{host}:{port}"

    async def start(self) -> None:
        await self.report(serving=False)
        await self._server.start()

    async def report(self, serving: bool) -> None:
        """For the health service, whose "liveness" and "readiness" are the probes of those names."""
        answers = dict.fromkeys((health.OVERALL_HEALTH, INFERENCE.full_name, "readiness"), serving)
        statuses = health_pb2.HealthCheckResponse
        for name, good in (answers | {"liveness": self._service.live}).items():
            await self._health.set(name, statuses.SERVING if good else statuses.NOT_SERVING)

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)
