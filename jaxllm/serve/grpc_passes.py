"""The RPCs that carry arrays: Forward, Backward and Session."""

import asyncio
import math
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractContextManager

import numpy as np

from jaxllm.api.methods import SESSION_IDLE_TIMEOUT, SESSION_TIMEOUT, session_seconds
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc import wire_arrays
from jaxllm.api.rpc.options import MAX_MESSAGE_BYTES
from jaxllm.api.rpc.outcomes import TooLarge, statuses_of
from jaxllm.base.errors import Aborted, InvalidArgument, Overloaded
from jaxllm.engine.passes import Pass
from jaxllm.engine.request import Pinned
from jaxllm.models.config import ModelConfig
from jaxllm.serve.call import Call

_MAX_REPLY_BYTES = MAX_MESSAGE_BYTES - 2**16  # of the arrays alone


async def forward(
    call: Call, request: pb.ForwardRequest, pinned: Pinned | None = None, timeout: float | None = None
) -> pb.ForwardResponse:
    outputs = await _run(call, wire_arrays.unpack_forward(request), pinned, timeout)
    return pb.ForwardResponse(request_id=call.id, outputs=outputs)


async def backward(call: Call, request: pb.BackwardRequest) -> pb.BackwardResponse:
    (grad,) = await _run(call, wire_arrays.unpack_backward(request))
    return pb.BackwardResponse(request_id=call.id, grad=grad)


async def session(
    new_call: Callable[[], AbstractContextManager[Call]], read: Callable[[], Awaitable[pb.SessionRequest | None]]
) -> AsyncGenerator[pb.SessionResponse]:
    """Each message is a call of its own, so an open session does not hold up a server that is draining."""
    with new_call() as call:
        engine = call.engine
    timeout, pinned = SESSION_TIMEOUT, Pinned(SESSION_IDLE_TIMEOUT)
    try:
        while (request := await _next(read, pinned)) is not None:
            reply = pb.SessionResponse()
            try:
                with new_call() as call:
                    if request.HasField("timeout"):
                        timeout = session_seconds("timeout", request.timeout)
                    if request.HasField("idle_timeout"):
                        pinned.idle_timeout = session_seconds("idle_timeout", request.idle_timeout)
                    if request.HasField("forward"):
                        reply.forward.CopyFrom(await forward(call, request.forward, pinned, timeout))
            except (InvalidArgument, Overloaded) as error:  # these leave the session as it was
                reply.error_code, reply.error = statuses_of(error).grpc.value[0], str(error)
                reply.param, reply.code = error.param or "", error.code
            yield reply
    finally:
        engine.unpin(pinned)


async def _next(read: Callable[[], Awaitable[pb.SessionRequest | None]], pinned: Pinned) -> pb.SessionRequest | None:
    try:
        return await asyncio.wait_for(read(), pinned.idle_timeout)
    except TimeoutError:
        raise Aborted(f"the session was freed after {pinned.idle_timeout:g} s of idleness") from None


async def _run(call: Call, one: Pass, pinned: Pinned | None = None, timeout: float | None = None) -> list[pb.Tensor]:
    intake = call.engine.intake
    dtype = np.dtype(np.float32) if one.head or one.x.dtype.kind in "iu" else one.x.dtype
    _check_reply_size(intake.config, one, dtype)
    request = await asyncio.to_thread(one.request, intake, pinned)
    request.timeout = timeout
    ((arrays,),) = [new[0] async for new in call.results([request])]
    return await asyncio.to_thread(lambda: [wire_arrays.pack_tensor(array.astype(dtype)) for array in arrays])


def _check_reply_size(config: ModelConfig, one: Pass, dtype: np.dtype) -> None:
    """Before any work is done, or memory taken."""
    width = config.vocab_size if one.head else config.hidden_size
    if one.all_layers:
        width *= 1 + len(range(config.num_hidden_layers)[: None if one.layers is None else len(one.layers)])
    if (size := math.prod(one.x.shape[:1]) * width * dtype.itemsize) > _MAX_REPLY_BYTES:
        raise TooLarge(
            f"the reply would have {size} bytes, and the limit is {_MAX_REPLY_BYTES}; "
            "ask for fewer layers at a time, or send the tokens in pieces through a session"
        )
