"""The gRPC front end: jaxllm.v1.Inference, health and reflection."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc import wire
from jaxllm.api.rpc.connection import INFERENCE
from jaxllm.api.rpc.options import MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES
from jaxllm.api.rpc.outcomes import CODE_KEY, PARAM_KEY, CallerLeft, check_size, statuses_of
from jaxllm.base.errors import InvalidArgument, JaxllmError, Unavailable
from jaxllm.engine.generation import Generation
from jaxllm.engine.intake import SCORING, Intake
from jaxllm.engine.outputs import to_score
from jaxllm.serve import grpc_passes
from jaxllm.serve.call import Call
from jaxllm.serve.options import ServerOptions
from jaxllm.serve.service import Service

_CARRY_ARRAYS = ("Forward", "Backward", "Session")
_GRPC_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server would share the port without a word
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.keepalive_time_ms": 60_000,  # frees the requests of a client that vanished
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 5000,
    "grpc.server.max_pending_requests": 65536,  # a burst should meet the engine's queue, which says why it refuses
    "grpc.server.max_pending_requests_hard_limit": 65536,
}


class Inference:
    """A method for each RPC. Work that grows with the request runs in a thread, so that streams keep moving."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, call: Call, request: pb.GenerateRequest) -> pb.GenerateResponse:
        (completion,) = await call.completions([await asyncio.to_thread(_generation, call.engine.intake, request)])
        return wire.pack_output(completion, call.id)

    async def GenerateStream(self, call: Call, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse]:
        async for _, chunk in call.chunks([await asyncio.to_thread(_generation, call.engine.intake, request)]):
            yield wire.pack_output(chunk, call.id)

    async def Score(self, call: Call, request: pb.ScoreRequest) -> pb.ScoreResponse:
        intake = call.engine.intake
        generation = await asyncio.to_thread(lambda: intake.generation(_prompt(intake, request), SCORING))
        (completion,) = await call.completions([generation])
        return pb.ScoreResponse(request_id=call.id, **vars(to_score(completion)))

    async def Tokenize(self, call: Call, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        if request.messages and request.HasField("text"):
            raise InvalidArgument("the request has text and messages; give one of them", param="messages")
        intake, special = call.engine.intake, request.add_special_tokens or not request.HasField("add_special_tokens")
        ids = await asyncio.to_thread(
            lambda: intake.tokenize(wire.unpack_messages(request.messages) or request.text, special)
        )
        return pb.TokenizeResponse(token_ids=ids)

    async def Detokenize(self, call: Call, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        intake = call.engine.intake
        return pb.DetokenizeResponse(text=await asyncio.to_thread(lambda: intake.detokenize(list(request.token_ids))))

    Forward = staticmethod(grpc_passes.forward)
    Backward = staticmethod(grpc_passes.backward)
    Session = staticmethod(grpc_passes.session)

    async def Status(self, call: Call, request: pb.StatusRequest) -> pb.StatusResponse:
        return pb.StatusResponse(**self._service.status())


def _generation(intake: Intake, request: pb.GenerateRequest) -> Generation:
    sampling = wire.unpack_sampling(request.sampling)
    template_kwargs = wire.unpack_json(request.template_kwargs_json, "template_kwargs_json")
    return intake.generation(_prompt(intake, request), sampling, template_kwargs)


def _prompt(intake: Intake, request: pb.GenerateRequest | pb.ScoreRequest) -> Any:
    if request.token_ids:
        intake.check_length(len(request.token_ids), "prompt")
    return wire.unpack_prompt(request)


def _handler(service: Service, method: MethodDescriptor, answer: Callable[..., Any]) -> grpc.RpcMethodHandler:
    """Takes the request as bytes, so that the key and the size are checked before it is parsed."""

    async def handle(data: Any, context: grpc.aio.ServicerContext) -> bytes | None:
        authorization = next((value for key, value in context.invocation_metadata() if key == "authorization"), "")
        new_call = partial(service.call, method.name, authorization)

        async def read() -> Any:
            message = await context.read()
            return None if message is grpc.aio.EOF else _parse(method, message)

        try:
            if method.client_streaming:
                return await _write(answer(new_call, read), context)
            with new_call() as call:
                request = _parse(method, data)
                if method.server_streaming:
                    return await _write(answer(call, request), context)
                return (await answer(call, request)).SerializeToString()
        except CallerLeft:
            raise asyncio.CancelledError from None
        except JaxllmError as error:
            context.set_code(statuses_of(error).grpc)
            trailers = {CODE_KEY: error.code, PARAM_KEY: error.param}
            context.set_trailing_metadata([(key, value) for key, value in trailers.items() if value])
            context.set_details(str(error).encode(errors="backslashreplace")[:2000].decode(errors="ignore"))
        return None

    if method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(handle)
    kind = grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
    return kind(handle)


async def _write(replies: AsyncGenerator[Any], context: grpc.aio.ServicerContext) -> Any:
    async with aclosing(replies):
        async for reply in replies:
            try:
                await context.write(reply.SerializeToString())
            except grpc.aio.BaseError:
                raise CallerLeft from None


def _parse(method: MethodDescriptor, data: bytes) -> Any:
    check_size(len(data or b""), MAX_MESSAGE_BYTES if method.name in _CARRY_ARRAYS else MAX_REQUEST_BYTES)
    try:
        return getattr(pb, method.input_type.name).FromString(data)
    except (DecodeError, TypeError):
        raise InvalidArgument(f"the request is not a valid {method.input_type.full_name}") from None


class GrpcServer:
    def __init__(self, service: Service, host: str, options: ServerOptions) -> None:
        self._server = server = grpc.aio.server(options=[*_GRPC_OPTIONS.items()])
        inference = Inference(service)
        handlers = {rpc.name: _handler(service, rpc, getattr(inference, rpc.name)) for rpc in INFERENCE.methods}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(INFERENCE.full_name, handlers)])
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
        status = health_pb2.HealthCheckResponse.SERVING if serving else health_pb2.HealthCheckResponse.NOT_SERVING
        for name in (health.OVERALL_HEALTH, INFERENCE.full_name):
            await self._health.set(name, status)

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)
