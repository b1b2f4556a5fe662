"""Carries a caller's work between the event loop and the engine's thread."""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxllm.base.errors import JaxllmError
from jaxllm.engine.engine import Engine
from jaxllm.engine.outputs import Chunk, Completion, Timing, Usage, join_chunks
from jaxllm.engine.request import Request

_PAUSE_PER_STREAM = 0.004  # seconds between rounds, for each stream of the last
_LONGEST_PAUSE = 0.1


def call_from_thread(loop: asyncio.AbstractEventLoop, *call: Any) -> None:
    with contextlib.suppress(RuntimeError):  # a step can end after the server has, with nobody left to tell
        loop.call_soon_threadsafe(*call)


class Waker:
    """Lets the engine's thread wake the calls that wait on the event loop.

    Sending a message costs far more than the token in it, and the event loop takes that time from the engine, with
    which it shares the interpreter. So streams are not woken for each token, but together, in rounds. The more streams
    a round wakes, the longer the pause before the next, and the more tokens each message then carries. A lone stream
    hardly waits, and many streams cost little more than a few.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[asyncio.Event] = deque()
        self._scheduled = False
        self._next_round_at = 0.0

    def wake(self, event: asyncio.Event) -> None:
        call_from_thread(self._loop, event.set)

    def wake_next_round(self, event: asyncio.Event) -> None:
        self._events.append(event)
        if not self._scheduled:
            self._scheduled = True
            call_from_thread(self._loop, self._loop.call_at, self._next_round_at, self._round)

    def _round(self) -> None:
        self._scheduled = False
        events = {self._events.popleft() for _ in range(len(self._events))}
        self._next_round_at = self._loop.time() + min(len(events) * _PAUSE_PER_STREAM, _LONGEST_PAUSE)
        for event in events:
            event.set()


class Call:
    """One RPC or HTTP request, which may run several requests of the engine. `Service.call` makes it.

    While the server takes no requests, it is given an error in place of the engine, and raises that when the engine is
    first needed. So a call that needs none, such as Status, is still answered.
    """

    def __init__(self, engine: Engine | JaxllmError, waker: Waker) -> None:
        self.id = secrets.token_hex(12)
        self.finished: list[tuple[Usage, Timing]] = []  # for each generation that ran to its end
        self._engine = engine
        self._waker = waker
        self._requests: Sequence[Request] = ()
        self._results: deque[tuple[int, Any]] = deque()
        self._arrived = asyncio.Event()
        self._sent_first = False  # the first result and the last never wait for a round
        self._error: JaxllmError | None = None

    @property
    def engine(self) -> Engine:
        if isinstance(self._engine, JaxllmError):
            raise self._engine
        return self._engine

    async def results(
        self, requests: Sequence[Request], streaming: bool = False
    ) -> AsyncIterator[dict[int, list[Any]]]:
        """Run the requests, and yield what their sinks got since the last time, by index.

        That is whenever one of them ends, or if `streaming`, at each round too. The engine never waits for this.
        """
        for index, request in enumerate(requests):
            request.sink = partial(self._receive, index, streaming)
        self._requests = requests
        self.engine.submit(requests)
        unfinished = len(requests)
        while unfinished:
            await self._arrived.wait()
            self._arrived.clear()
            new: dict[int, list[Any]] = {}
            while self._results:
                index, result = self._results.popleft()
                if result is None:
                    unfinished -= 1
                else:
                    new.setdefault(index, []).append(result)
            if new:
                yield new
            if self._error and unfinished:
                raise self._error

    async def chunks(self, generations: Sequence[Request], streaming: bool = True) -> AsyncIterator[tuple[int, Chunk]]:
        """Chunks that piled up behind a slow reader come as one."""
        async for new in self.results(generations, streaming):
            for index, chunks in new.items():
                chunk = _merge(chunks)
                if chunk.usage and chunk.timing:
                    self.finished.append((chunk.usage, chunk.timing))
                yield index, chunk

    async def completions(self, generations: Sequence[Request]) -> list[Completion]:
        parts: list[list[Chunk]] = [[] for _ in generations]
        async for index, chunk in self.chunks(generations, streaming=False):
            parts[index].append(chunk)
        return [join_chunks(chunks) for chunks in parts]

    def fail(self, error: JaxllmError) -> None:
        """Make the wait for results raise `error`."""
        self._error = self._error or error
        self._waker.wake(self._arrived)

    def close(self) -> None:
        for request in self._requests:
            self.engine.cancel(request)

    def _receive(self, index: int, streaming: bool, result: Any) -> None:
        """Runs on the engine's thread. A None follows a request's last result."""
        if isinstance(result, JaxllmError):
            return self.fail(result.copy())
        self._results.append((index, result))
        if done := self._requests[index].done:
            self._results.append((index, None))
        if done or (streaming and not self._sent_first):
            self._sent_first = True
            self._waker.wake(self._arrived)
        elif streaming:
            self._waker.wake_next_round(self._arrived)


def _merge(chunks: list[Chunk]) -> Chunk:
    first, last = chunks[0], chunks[-1]
    if first is last:
        return first
    lists = ("token_ids",) if first.logprobs is None else ("token_ids", "logprobs", "top_logprobs")
    joined: dict[str, Any] = {name: [item for chunk in chunks for item in getattr(chunk, name)] for name in lists}
    text = "".join(chunk.text for chunk in chunks)
    return replace(first, text=text, finish_reason=last.finish_reason, usage=last.usage, timing=last.timing, **joined)
