"""Moves an engine's requests to other engines of the same model.

One that is not running goes at once, and is computed there from its tokens. A stream that still runs here must not wait
for that. So a *forerunner* takes its tokens into another engine's prefix cache, and the stream follows after it.
Streams go one at a time, or one that has arrived would wait behind the forerunners of the rest.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from jaxllm.engine.generation import Generation
from jaxllm.engine.request import Request
from jaxllm.engine.scheduler import Scheduler
from jaxllm.engine.step import PAGE_SIZE


class Others(Protocol):
    def any_serves(self) -> bool: ...

    def take_over(self, requests: Sequence[Request]) -> None: ...


class Handover:
    def __init__(self, scheduler: Scheduler, prefix_cache: bool, wake: Callable[[], None]) -> None:
        """`wake` has the engine's thread call `due` again. Another thread calls it."""
        self._scheduler, self._prefix_cache, self._wake = scheduler, prefix_cache, wake
        self._next: tuple[Request, Request] | None = None  # a stream and its forerunner

    def due(self) -> tuple[list[Request], list[Request]]:
        """Take the requests that can go now out of the scheduler. Returns those, and any new forerunner."""
        scheduler, running = self._scheduler, self._scheduler.running
        if self._next and self._next[1].done:  # well or not
            if self._next[0] in running:
                self._next[0].leaving = True
            self._next = None
        for request in running:
            request.leaving |= isinstance(request, Generation) and not self._worth_announcing(request)
        ready = [request for request in running if request.leaving and not request.steps_in_flight]
        requests = scheduler.give_up([*ready, *scheduler.waiting, *scheduler.set_aside])
        streams = [request for request in running if isinstance(request, Generation)]
        if self._next or not streams or any(stream.leaving for stream in streams):
            return requests, []
        self._next = streams[0], (forerunner := streams[0].forerunner())
        forerunner.sink = lambda result: self._wake()
        return requests, [forerunner]

    def _worth_announcing(self, request: Generation) -> bool:
        return self._prefix_cache and request.cacheable and request.counted and len(request.tokens) > PAGE_SIZE
