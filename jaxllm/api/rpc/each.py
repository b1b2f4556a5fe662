"""Runs the requests of a list at the same time, where each may go round several servers."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, Protocol, TypeVar

from jaxllm.api.rpc.connection import IN_FLIGHT
from jaxllm.base.progress import Advance


class Cancellable(Protocol):
    def cancel(self) -> None: ...


T = TypeVar("T")
E = TypeVar("E", bound=Cancellable)


def run_each(
    run: Callable[[Any, E], T],
    requests: Iterable[Any],
    new_errand: Callable[[], E],
    advance: Advance,
    threads: int = IN_FLIGHT,
) -> list[T]:
    """Each request has a thread, and fails over by itself. If one fails for good, the others are cancelled."""
    rest = iter(requests)
    if len(head := [*islice(rest, 2)]) == 1:
        result = run(head[0], new_errand())
        advance(1)
        return [result]
    results: list[T] = []
    running: deque[tuple[Future[T], E]] = deque()
    pool = ThreadPoolExecutor(threads, "jaxllm-client")

    def take_oldest() -> None:
        results.append(running[0][0].result())
        running.popleft()
        advance(1)

    try:
        for request in chain(head, rest):
            errand = new_errand()
            running.append((pool.submit(run, request, errand), errand))
            if len(running) == IN_FLIGHT:
                take_oldest()
        while running:
            take_oldest()
        return results
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for _, errand in running:
            errand.cancel()
