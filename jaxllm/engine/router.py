"""Several engines of one model behind the calls of one. Each has its own mesh, queue and prefix cache.

A request goes where most of its prompt is cached, unless that engine is much busier than another. An engine that has
lost its mesh, or retires, passes its requests back, and they go on elsewhere from their tokens.
"""

import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import astuple, replace
from typing import TypeVar
from weakref import WeakKeyDictionary

from jaxllm.base.errors import JaxllmError, Unavailable
from jaxllm.engine.engine import Engine, Load, check_queue
from jaxllm.engine.generation import Generation
from jaxllm.engine.intake import Intake
from jaxllm.engine.request import Pinned, Request
from jaxllm.engine.step import PAGE_SIZE, Runner

T = TypeVar("T")

# A request follows its prefix to an engine that has up to this many more requests than the least busy, and this share.
MARGIN, MARGIN_SHARE = 4, 0.25


class Router:
    """Any thread may call it."""

    def __init__(self, intake: Intake, max_queue: int | None = None) -> None:
        self.intake = intake
        self.stopped: Future[JaxllmError] = Future()
        self.refusal: JaxllmError | None = None
        self._max_queue = max_queue
        self._lock = threading.RLock()
        self._engines: dict[Engine, bool] = {}  # whether each takes requests. It is replaced, never changed
        self._homes: WeakKeyDictionary[Pinned, Engine] = WeakKeyDictionary()  # of sessions
        self._closing = False

    @property
    def runner(self) -> Runner:
        """For status pages: that of the first engine that serves."""
        return self._candidates()[0].runner

    @property
    def engines(self) -> list[Engine]:
        return list(self._engines)

    def offer(self, engine: Engine, serving: bool) -> None:
        """Say whether an engine takes requests."""
        with self._lock:
            new, self._engines = engine not in self._engines, self._engines | {engine: serving}
            if new:
                engine.others = self
                engine.stopped.add_done_callback(lambda stopped: self.close(stopped.result()))
        if self._closing:
            engine.close()

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue all of the requests, or none."""
        with self._lock:
            if self.refusal:
                raise self.refusal.copy()
            places = sum(engine.places for engine in self._candidates())
            check_queue(requests, sum(engine.busy for engine in self._engines) - places, self._max_queue)
            for engine, own in self._route(requests).items():
                engine.submit(own)

    def wait(self, results: "queue.SimpleQueue[T]", request: Request) -> T:
        return results.get()

    def cancel(self, request: Request) -> None:
        for engine in self._engines:
            engine.cancel(request)

    def unpin(self, pinned: Pinned) -> None:
        for engine in self._engines:
            engine.unpin_if_here(pinned)

    def any_serves(self) -> bool:
        return bool(self._serving())

    def take_over(self, requests: Sequence[Request]) -> None:
        """From an engine that has lost its mesh, or retires."""
        with self._lock:
            for pinned in filter(None, (request.pinned for request in requests)):
                self._homes.pop(pinned, None)
            for engine, own in self._route(requests).items():
                engine.adopt(own)

    def refuse(self, error: JaxllmError | None) -> None:
        """Fail every request, and each new one until this is called with None."""
        with self._lock:
            self.refusal = error
            for engine in self._engines:
                engine.refuse(error)

    def load(self) -> Load:
        return total_load(list(self._engines), self._candidates())

    def close(self, error: JaxllmError | None = None) -> None:
        with self._lock:
            closing, self._closing = self._closing, True
        if not closing:
            for engine in self._engines:
                engine.close(error)
            self.stopped.set_result(error or Unavailable("the model was closed"))

    def _serving(self) -> list[Engine]:
        return [engine for engine, serving in self._engines.items() if serving and not engine.lost]

    def _candidates(self) -> list[Engine]:
        """With no mesh anywhere, requests wait in one queue, and the first engine that gets a mesh takes them over."""
        return self._serving() or [max(self._engines, key=self._engines.__getitem__)]

    def _route(self, requests: Sequence[Request]) -> dict[Engine, list[Request]]:
        busy = {engine: engine.busy for engine in self._candidates()}
        routes: dict[Engine, list[Request]] = {}
        prefixes: dict[int, dict[Engine, int]] = {}  # the choices of one prompt share its list
        for request in requests:
            cached: dict[Engine, int] = {}
            if len(busy) > 1 and isinstance(request, Generation):
                if id(request.tokens) not in prefixes:
                    prefixes[id(request.tokens)] = _cached_pages(request, list(busy))
                cached = prefixes[id(request.tokens)]
            most = min(busy.values()) * (1 + MARGIN_SHARE) + MARGIN
            engine = min((e for e in busy if busy[e] <= most), key=lambda e: (-cached.get(e, 0), busy[e]))
            busy[engine] += 1
            if request.pinned:
                engine = self._homes.setdefault(request.pinned, engine)
            routes.setdefault(engine, []).append(request)
        return routes


Served = Engine | Router  # what a server takes its requests to


def total_load(engines: Sequence[Engine], serving: Sequence[Engine]) -> Load:
    """Only those that serve have a KV cache."""
    no_cache = {"kv_tokens": 0, "kv_tokens_used": 0, "kv_tokens_cached": 0}
    loads = (replace(engine.load(), **{} if engine in serving else no_cache) for engine in engines)
    return Load(*map(sum, zip(*map(astuple, loads), strict=True)))


def _cached_pages(request: Generation, engines: list[Engine]) -> dict[Engine, int]:
    """Keys cost time, and this may be the event loop's. So it makes at most twice as many as some engine knows."""
    request.choose_rope(engines[0].runner.limits.short_length)
    count, most = 1, request.reusable // PAGE_SIZE
    while True:
        keys = request.page_keys(min(count, most))
        cached = {engine: engine.cached_pages(keys) for engine in engines}
        if count >= most or max(cached.values()) < count:
            return cached
        count *= 2
