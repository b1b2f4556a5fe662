"""What callers share, and so must not use up: threads, memory and file descriptors. It all lives on the event loop."""

import asyncio
import contextlib
import resource
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

import numpy as np

from jaxllm.api.rpc.outcomes import TooLarge
from jaxllm.base.errors import InvalidArgument, JaxllmError, Overloaded
from jaxllm.engine.embedding import Embedding
from jaxllm.engine.generation import Generation
from jaxllm.engine.intake import MAX_CHARS_PER_TOKEN, Intake

T = TypeVar("T")

MAX_UPLOAD_BYTES = 64 * 2**20  # of all text requests that are arriving or being checked
MAX_HELD_BYTES = 2**30  # of the prompts, arrays and replies of all requests that were taken
MAX_PROMPT_TOKENS = 2**22  # over the choices of one request
MAX_SCORES = 2**22  # log-probabilities, likewise
MAX_TOKENIZE_BYTES = 2**22  # unless the context is longer; tokenizing takes 160 times as much memory
UPLOAD_SECONDS = 300.0
STALL_SECONDS = 600.0  # that a caller may leave its reply unread

LARGE_BYTES = 2**18  # from here on, a request queues for threads and memory with the other large ones
SMALL_ARRAY_BYTES = 2**16  # such as one token's hidden state: quicker to copy and check than to hand to a thread
_TOKEN_BYTES, _SCORE_BYTES, _EMBEDDED_BYTES = 24, 150, 56  # the last for each number of a vector
_LONGEST_ANSWER = 1024  # tokens that an answer is counted at, since most end long before max_tokens
_OWN_FILES = 256  # descriptors that are kept from callers


class Holder(Protocol):
    def fail(self, error: JaxllmError) -> None: ...


class Lane:
    """Threads for one kind of work, so that a jam of it leaves the other kinds moving."""

    def __init__(self, name: str, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, f"jaxllm-{name}")
        self._free = asyncio.Semaphore(threads)  # the pool's own queue would keep cancelled work, and its request

    async def run(self, work: Callable[[], T]) -> T:
        async with self._free:
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)


class Resources:
    def __init__(self, queue_timeout: float) -> None:
        self.queue_timeout = queue_timeout
        self._small, self._chats, self._large = Lane("small", 16), Lane("chat", 64), Lane("large", 2)
        self._uploads: dict[Holder, int] = {}
        self._held: dict[Holder, int] = {}
        self._uploaded_bytes = self._held_bytes = 0
        self._freed = asyncio.Event()

    def lane(self, size: int, chat: bool) -> Lane:
        return self._large if size >= LARGE_BYTES else self._chats if chat else self._small

    def upload(self, holder: Holder, size: int) -> None:
        """Count the bytes that have arrived. Past the limit the largest request fails, so small ones always pass."""
        self._uploaded_bytes += size - self._uploads.get(holder, 0)
        self._uploads[holder] = size
        while self._uploaded_bytes > MAX_UPLOAD_BYTES:
            largest = max(self._uploads, key=self._uploads.__getitem__)
            self._uploaded_bytes -= self._uploads.pop(largest)
            largest.fail(Overloaded(f"over {MAX_UPLOAD_BYTES} bytes of requests are arriving; try again later"))

    async def hold(self, holder: Holder, size: int) -> None:
        """Wait for room for a request that has been checked."""
        while size >= LARGE_BYTES and self._held and self._held_bytes + size > MAX_HELD_BYTES:
            await self._freed.wait()
        self.release(holder)
        self._held[holder] = size
        self._held_bytes += size

    def release(self, holder: Holder) -> None:
        self._uploaded_bytes -= self._uploads.pop(holder, 0)
        if holder in self._held:
            self._held_bytes -= self._held.pop(holder)
            self._freed.set()
            self._freed.clear()


class Door:
    """Lets a few gRPC messages in at a time, since the size of one is known only once all of it is in memory.

    A caller who stalls must not block the door. So a place is lent only briefly, and the newest caller goes first.
    """

    def __init__(self, places: int, seconds: float) -> None:
        self._places, self._seconds = places, seconds
        self._inside: set[asyncio.Future[None]] = set()
        self._waiting: dict[asyncio.Future[None], None] = {}

    @contextlib.asynccontextmanager
    async def place(self) -> AsyncIterator[asyncio.TimerHandle]:
        """Cancel what this yields to keep the place until the block ends."""
        loop = asyncio.get_running_loop()
        self._waiting[turn := loop.create_future()] = None
        try:
            self._admit()
            await turn
            lease = loop.call_later(self._seconds, self._leave, turn)
            try:
                yield lease
            finally:
                lease.cancel()
        finally:
            self._leave(turn)

    def _leave(self, turn: asyncio.Future[None]) -> None:
        self._waiting.pop(turn, None)
        self._inside.discard(turn)
        self._admit()

    def _admit(self) -> None:
        while self._waiting and len(self._inside) < self._places:
            if not (turn := self._waiting.popitem()[0]).done():
                self._inside.add(turn)
                turn.set_result(None)


def weigh(generations: Iterable[Generation]) -> tuple[list[Generation], int]:
    """A request's generations, and about how many bytes they and the reply will take. It stops at a limit."""
    taken, tokens, scores = [], 0, 0
    for generation in generations:
        taken.append(generation)
        sampling, length = generation.sampling, generation.prompt_length
        if (tokens := tokens + length) > MAX_PROMPT_TOKENS:
            problem = f"the choices have over {MAX_PROMPT_TOKENS} prompt tokens; send fewer prompts, or lower n"
            raise InvalidArgument(problem, param="prompt")
        if sampling.logprobs is not None:
            scored = length * sampling.echo + min(generation.max_length - length, _LONGEST_ANSWER)
            if (scores := scores + scored * (1 + sampling.logprobs)) > MAX_SCORES:
                problem = f"the reply would have over {MAX_SCORES} log-probabilities; lower logprobs, or send less"
                raise InvalidArgument(problem, param="logprobs")
    return taken, tokens * _TOKEN_BYTES + scores * _SCORE_BYTES


def weigh_embeddings(embeddings: Iterable[Embedding], intake: Intake) -> tuple[list[Embedding], int]:
    taken, tokens = [], 0
    for embedding in embeddings:
        taken.append(embedding)
        if (tokens := tokens + len(embedding.tokens)) > MAX_PROMPT_TOKENS:
            raise InvalidArgument(f"input has over {MAX_PROMPT_TOKENS} tokens; send less at a time", param="input")
    return taken, tokens * _TOKEN_BYTES + len(taken) * intake.config.hidden_size * _EMBEDDED_BYTES


def is_small(*arrays: np.ndarray | None) -> bool:
    return sum(array.nbytes for array in arrays if array is not None) < SMALL_ARRAY_BYTES


def check_tokenizable(size: int, name: str, intake: Intake) -> None:
    """For a request that is only tokenized, and so need not fit the context."""
    if size > (limit := max(MAX_TOKENIZE_BYTES, MAX_CHARS_PER_TOKEN * intake.max_context)):
        raise TooLarge(
            f"{name} has {size} bytes, and Tokenize takes {limit}; send less at a time",
            param=name if name.isidentifier() else None,
        )


def connection_limit(wanted: int) -> int:
    """For each of the two ports. It raises this process's limit on open files as far as it needs and may."""
    needed = 2 * wanted + _OWN_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < needed:  # -1 is no limit
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised := needed if hard < 0 else min(needed, hard), hard))
            soft = raised
        return max((soft - _OWN_FILES) // 2, 32)
    return wanted
