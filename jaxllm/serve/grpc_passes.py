"""The RPCs that carry arrays: Forward, Backward and Session."""

import asyncio
import math
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from jaxllm.api.methods import SESSION_IDLE_TIMEOUT, SESSION_TIMEOUT, session_seconds
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc import wire_arrays
from jaxllm.api.rpc.options import MAX_MESSAGE_BYTES
from jaxllm.api.rpc.outcomes import TooLarge, statuses_of
from jaxllm.base.arrays import narrowed
from jaxllm.base.errors import Aborted, InvalidArgument, Overloaded
from jaxllm.engine.intake import Intake
from jaxllm.engine.passes import Pass
from jaxllm.engine.request import Pinned
from jaxllm.serve.call import Call, forget_frames
from jaxllm.serve.grpc_relay import Ending, open_relay
from jaxllm.serve.resources import LARGE_BYTES, SMALL_ARRAY_BYTES, is_small

MAX_SESSIONS = 1024
_BYTES_PER_VALUE = 12  # as a message, as an array, and as float32
_MAX_REPLY_BYTES = MAX_MESSAGE_BYTES - 2**16  # of the arrays alone


async def admit(call: Call, request: pb.ForwardRequest | pb.BackwardRequest) -> Pass:
    """Unpack a request, and wait for the memory that it and its reply take."""
    unpack: Any = wire_arrays.unpack_forward if isinstance(request, pb.ForwardRequest) else wire_arrays.unpack_backward
    intake, size = call.engine.intake, math.prod(request.x.shape[:2])
    small = isinstance(request, pb.ForwardRequest) and 0 < 4 * size < SMALL_ARRAY_BYTES
    one = await call.work(partial(unpack, request), size=size, small=small)
    values = size + (0 if one.grad is None else one.grad.size) + _check_reply_size(intake, one)
    await call.hold(_BYTES_PER_VALUE * values)
    return one


async def forward(
    call: Call, one: Pass, pinned: Pinned | None = None, timeout: float | None = None
) -> pb.ForwardResponse:
    return pb.ForwardResponse(request_id=call.id, outputs=await _run(call, one, pinned, timeout))


async def backward(call: Call, one: Pass) -> pb.BackwardResponse:
    (grad,) = await _run(call, one)
    return pb.BackwardResponse(request_id=call.id, grad=grad)


class Sessions:
    def __init__(self) -> None:
        self._open = 0

    async def run(
        self,
        new_call: Callable[[], AbstractContextManager[Call]],
        read: Callable[[], Awaitable[bytes | None]],
        parse: Callable[[Call, bytes], Awaitable[pb.SessionRequest]],
    ) -> AsyncGenerator[pb.SessionResponse]:
        """Each message is a call of its own, so an open session does not hold up a server that is draining."""
        with new_call() as call:
            engine = call.engine
            if self._open >= MAX_SESSIONS:
                raise Overloaded(f"{MAX_SESSIONS} sessions are open, which is the limit; try again later")
        timeout: float | None = SESSION_TIMEOUT
        pinned, ending = Pinned(SESSION_IDLE_TIMEOUT), None
        self._open += 1
        try:
            while (data := await _next(read, pinned)) is not None:
                reply: Any = pb.SessionResponse()
                try:
                    with new_call() as call:
                        request = await parse(call, data)
                        call.routine = pinned.replayable
                        if request.HasField("relay"):
                            ending, timeout = await open_relay(call, request.relay, pinned), None
                            if ending and not request.HasField("forward"):
                                reply.prompt_token_ids.extend(ending.prompt)
                        if request.HasField("timeout"):
                            timeout = session_seconds("timeout", request.timeout)
                        if request.HasField("idle_timeout"):
                            pinned.idle_timeout = session_seconds("idle_timeout", request.idle_timeout)
                        if request.HasField("forward"):
                            reply = await _continue(call, await admit(call, request.forward), pinned, timeout, ending)
                        if reply.ByteSize() >= LARGE_BYTES:  # it counts as held until the caller has taken it
                            yield reply
                            data = request = reply = None  # type: ignore[assignment]
                            continue
                except (InvalidArgument, Overloaded) as error:  # these leave the session as it was
                    reply.error_code, reply.error = statuses_of(error).grpc.value[0], str(error)
                    reply.param, reply.code = error.param or "", error.code
                    forget_frames(error)
                yield reply
                data = request = reply = None  # type: ignore[assignment]  # an idle session holds only its pages
        finally:
            self._open -= 1
            engine.unpin(pinned)


async def _continue(
    call: Call, one: Pass, pinned: Pinned, timeout: float | None, ending: Ending | None
) -> pb.SessionResponse:
    if ending:
        return await ending.feed(call, one, pinned, timeout)
    return pb.SessionResponse(forward=await forward(call, one, pinned, timeout))


async def _next(read: Callable[[], Awaitable[bytes | None]], pinned: Pinned) -> bytes | None:
    try:
        async with asyncio.timeout(pinned.idle_timeout):
            return await read()
    except TimeoutError:
        raise Aborted(f"the session was freed after {pinned.idle_timeout:g} s of idleness") from None


async def _run(call: Call, one: Pass, pinned: Pinned | None = None, timeout: float | None = None) -> list[pb.Tensor]:
    request = await call.work(partial(one.request, call.engine.intake, pinned), small=is_small(one.x, one.grad))
    request.timeout, request.priority = timeout, pinned.priority if pinned else 0
    ((arrays,),) = [new[0] async for new in call.results([request])]
    dtype = _reply_dtype(one)
    return await call.work(
        lambda: [wire_arrays.pack_tensor(narrowed(x, dtype)) for x in arrays], small=is_small(*arrays)
    )


def _reply_dtype(one: Pass) -> np.dtype:
    return np.dtype(np.float32) if one.head or one.x.dtype.kind in "iu" else one.x.dtype


def _check_reply_size(intake: Intake, one: Pass) -> int:
    """Before any work is done, or memory taken. Returns how many values the reply has."""
    width = intake.config.vocab_size if one.head else intake.config.hidden_size
    if one.all_layers:
        width *= 1 + len(intake.held[: None if one.layers is None else len(one.layers)])
    if (size := len(one.x) * width * _reply_dtype(one).itemsize) > _MAX_REPLY_BYTES:
        raise TooLarge(
            f"the reply would have {size} bytes, and the limit is {_MAX_REPLY_BYTES}; "
            "ask for fewer layers at a time, or send the tokens in pieces through a session"
        )
    return len(one.x) * width
