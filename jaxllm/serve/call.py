"""Carries a caller's work between the event loop and the engine's thread."""

import asyncio
import contextlib
import secrets
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from jaxllm.api.rpc.outcomes import TooSlow
from jaxllm.base.abandon import run_until
from jaxllm.base.errors import JaxllmError, Overloaded
from jaxllm.engine.outputs import Chunk, Completion, Timing, Usage, join_chunks, merge_chunks
from jaxllm.engine.request import Request
from jaxllm.engine.router import Served
from jaxllm.serve.resources import LARGE_BYTES, UPLOAD_SECONDS, Resources

T = TypeVar("T")

_PAUSE_PER_STREAM = 0.004  # seconds between rounds, for each stream of the last
_LONGEST_PAUSE = 0.1
_EMBEDDED_AT_ONCE = 64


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

    def __init__(self, engine: Served | JaxllmError, waker: Waker, resources: Resources) -> None:
        self.id = secrets.token_hex(12)
        self.finished: list[tuple[Usage, Timing]] = []  # for each generation that ran to its end
        self.endings: dict[int, tuple[str, Timing]] = {}  # of the same, by index, with the finish reason
        self.routine = False  # one of a chain's many for an answer, which gets no line in the log if all goes well
        self._engine = engine
        self._waker = waker
        self._requests: Sequence[Request] = ()
        self._results: deque[tuple[int, Any]] = deque()
        self._arrived = asyncio.Event()
        self._sent_first = False  # the first result and the last never wait for a round
        self._error: JaxllmError | None = None
        self._resources = resources
        self._size = 0  # in bytes: of the request, and later of all that it holds
        self._ended = threading.Event()
        self._wait: asyncio.Timeout | None = None

    @property
    def engine(self) -> Served:
        return self.check_open()

    @property
    def requests(self) -> Sequence[Request]:
        """The last that it gave the engine, until it is closed."""
        return self._requests

    def check_open(self) -> Served:
        if isinstance(self._engine, JaxllmError):
            raise self._engine
        return self._engine

    def receiving(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Read the request in this block."""
        return self._waiting(UPLOAD_SECONDS, TooSlow(f"the request did not arrive within {UPLOAD_SECONDS:g} s"))

    def received(self, size: int) -> None:
        """So many bytes of a text request are in memory."""
        if not self._error:
            self._size = size
            self._resources.upload(self, size)

    async def hold(self, size: int) -> None:
        """Wait until the server has memory for a request that was checked, and for its reply."""
        seconds, self._size = self._resources.queue_timeout, size
        if size < LARGE_BYTES and not self._error:  # it never waits, and a timer would cost more than the rest
            return await self._resources.hold(self, size)
        async with self._waiting(seconds, Overloaded(f"the request waited {seconds:g} s for memory; try again later")):
            await self._resources.hold(self, size)

    async def work(self, work: Callable[[], T], chat: bool = False, size: int | None = None, small: bool = False) -> T:
        """Run on a thread whatever grows with the request, so that streams keep moving. It ends with the call."""
        if small:
            return work()
        lane = self._resources.lane(self._size if size is None else size, chat)
        async with self._waiting():
            return await lane.run(partial(run_until, self._ended, work))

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
                chunk = merge_chunks(chunks)
                if chunk.usage and chunk.timing:
                    self.finished.append((chunk.usage, chunk.timing))
                    self.endings[index] = chunk.finish_reason or "", chunk.timing
                yield index, chunk

    async def completions(self, generations: Sequence[Request]) -> list[Completion]:
        parts: list[list[Chunk]] = [[] for _ in generations]
        async for index, chunk in self.chunks(generations, streaming=False):
            parts[index].append(chunk)
        return [join_chunks(chunks) for chunks in parts]

    async def vectors(self, embeddings: Sequence[Request]) -> list[np.ndarray]:
        """Some at a time, since one request may have more than the queue has room for."""
        vectors: list[np.ndarray] = []
        for start in range(0, len(embeddings), _EMBEDDED_AT_ONCE):
            part = embeddings[start : start + _EMBEDDED_AT_ONCE]
            results = {index: vector async for new in self.results(part) for index, (vector,) in new.items()}
            vectors += (results[index] for index in range(len(part)))
        return vectors

    def fail(self, error: JaxllmError) -> None:
        """Make whatever the call waits for raise `error`."""
        self._error = self._error or error
        self._arrived.set()
        if self._wait and not self._wait.expired():
            self._wait.reschedule(0)

    def close(self) -> None:
        self._ended.set()
        self._resources.release(self)
        for request in self._requests:
            self.engine.cancel(request)
        self._requests = ()  # they point back here, and would wait for the garbage collector

    @contextlib.asynccontextmanager
    async def _waiting(self, seconds: float | None = None, late: JaxllmError | None = None) -> AsyncIterator[None]:
        if self._error:
            raise self._error
        try:
            async with asyncio.timeout(seconds) as self._wait:
                yield
        except TimeoutError as error:
            raise self._error or late or error from None
        finally:
            self._wait = None

    def _receive(self, index: int, streaming: bool, result: Any) -> None:
        """Runs on the engine's thread. A None follows a request's last result."""
        if not (requests := self._requests):
            return None
        if isinstance(result, JaxllmError):
            self._error = self._error or result.copy()
            return self._waker.wake(self._arrived)
        self._results.append((index, result))
        if done := requests[index].done:
            self._results.append((index, None))
        if done or (streaming and not self._sent_first):
            self._sent_first = True
            self._waker.wake(self._arrived)
        elif streaming:
            self._waker.wake_next_round(self._arrived)


def is_long(output: Chunk | Completion) -> bool:
    """Whether writing it out on the event loop would hold up the other streams."""
    return len(output.logprobs or ()) + len(output.prompt_logprobs or ()) > 32


def forget_frames(error: BaseException) -> None:
    """An error that has been answered points to frames that point to it, and that may hold megabytes of a request."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
