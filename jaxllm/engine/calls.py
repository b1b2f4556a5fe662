"""Blocking calls on an engine."""

import queue
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

from jaxllm.base.errors import JaxllmError
from jaxllm.base.progress import Advance, no_progress
from jaxllm.engine.request import Request
from jaxllm.engine.router import Served


def run_all(engine: Served, requests: Sequence[Request], advance: Advance = no_progress) -> list[list[Any]]:
    """Run requests together, and return all that each one's sink got. An interruption cancels them."""
    results: list[list[Any]] = [[] for _ in requests]
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def keep(request: Request, kept: list[Any], result: Any) -> None:
        kept.append(result)
        if request.done:  # waking the caller for each token would take time from the kernels
            ended.put(result)

    for request, kept in zip(requests, results, strict=True):
        request.sink = partial(keep, request, kept)
    try:
        engine.submit(requests)
        for request in requests:
            _checked(engine.wait(ended, request))
            advance(1)
    finally:
        for request in requests:
            engine.cancel(request)
    return results


def run_streaming(engine: Served, request: Request) -> Generator[Any, None, None]:
    """Yield a request's results as they come. It starts at the first `next`, and closing cancels it."""
    results: queue.SimpleQueue[tuple[Any, bool]] = queue.SimpleQueue()
    request.sink = lambda result: results.put((result, request.done))
    try:
        engine.submit([request])
        done = False
        while not done:
            result, done = engine.wait(results, request)
            yield _checked(result)
    finally:
        engine.cancel(request)


def _checked(result: Any) -> Any:
    if isinstance(result, JaxllmError):
        raise result.copy()
    return result
