"""The loop that owns the scheduler and the runner. Other threads reach it through a queue."""

import contextlib
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from jaxllm.base.errors import Aborted, InvalidArgument, JaxllmError, Overloaded, Unavailable, as_jaxllm_error
from jaxllm.engine.adapters import AdapterSlots
from jaxllm.engine.batch import MicroBatch
from jaxllm.engine.drafts.speculator import Plan, Speculator
from jaxllm.engine.handover import Handover, Others
from jaxllm.engine.intake import Intake
from jaxllm.engine.relay import eviction, to_evict
from jaxllm.engine.request import Pinned, Request
from jaxllm.engine.scheduler import Scheduler
from jaxllm.engine.step import Limits, Runner, Step
from jaxllm.engine.suspects import MAX_CRASHES

log = logging.getLogger(__name__)
T = TypeVar("T")

_SWEEP_SECONDS = 0.1  # how often time-outs are checked
BLOCKED_TIMEOUT = 60.0  # seconds that a request with no time-out of its own waits for pages that sessions hold
_SESSION_LOST = "the mesh changed, and this session lost its KV cache; open a new session"


class MeshLost(Exception):
    """A runner raises this when it is gone and another will replace it."""

    def __init__(self, crashed: bool) -> None:
        self.crashed = crashed  # whether the steps in flight may be the cause


@dataclass(frozen=True)
class Load:
    """How busy the engine is now, then counts since it started."""

    running: int
    waiting: int
    kv_tokens: int
    kv_tokens_used: int
    kv_tokens_cached: int
    steps: int
    preemptions: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int


class Engine:
    """Call `start` to run it on a thread of its own, or drive it with `turn`."""

    def __init__(
        self,
        runner: Runner,
        intake: Intake,
        prefix_cache: bool = True,
        max_queue: int | None = None,
        queue_timeout: float | None = None,
        speculate: bool = True,
    ) -> None:
        self.runner = runner
        self.intake = intake
        self.stopped: Future[JaxllmError] = Future()  # resolves to the error that requests get from then on
        self.lost = False  # the runner is gone, and none has replaced it yet
        self.others: Others | None = None  # that go on with its requests then, or when it retires
        self.moved = 0  # requests that it has passed to them
        self._retiring = False
        self._speculate = speculate
        self._scheduler = Scheduler(runner.limits, prefix_cache, self._speculator(runner))
        self._max_queue, self._queue_timeout = max_queue, queue_timeout
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._handover = Handover(self._scheduler, prefix_cache, partial(self._inbox.put, lambda: None))
        self._in_flight: deque[MicroBatch] = deque()
        self._paused_for: deque[tuple[Callable[[], object], Future]] = deque()
        self._next_sweep = 0.0
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()  # guards the three below
        self.refusal: JaxllmError | None = None
        self._live: set[Request] = set()
        self._error: JaxllmError | None = None

    @property
    def busy(self) -> int:
        """How many requests it has, running or not."""
        return len(self._live)

    @property
    def places(self) -> int:
        """How many of them can run. A burst that free places will absorb at the next step does not count as queued."""
        scheduler = self._scheduler
        return len(scheduler.running) if scheduler.short_of_pages else scheduler.limits.max_running

    def start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="jaxllm-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue all of the requests, or none."""
        with self._lock:
            self._check_open()
            check_queue(requests, self.busy - self.places, self._max_queue)
            self._live.update(requests)
            self._inbox.put(lambda: self._add(requests))

    def adopt(self, requests: Sequence[Request]) -> None:
        """Go on with requests that another engine has given up. They had their room in the queue there."""
        with self._lock:
            if not (error := self._error or self.refusal):
                self._live.update(requests)
                return self._inbox.put(lambda: self._add(requests))
        for request in requests:
            request.done = True
            self._tell(request, error)

    def cached_pages(self, keys: Sequence[bytes]) -> int:
        """How long a prefix of these pages its cache has now."""
        with contextlib.suppress(KeyError):  # the engine's thread has just evicted one
            return len(self._scheduler.pool.lookup((key, 0) for key in keys))
        return 0

    def wait(self, results: "queue.SimpleQueue[T]", request: Request) -> T:
        """Take the next of `results`, which the sinks of `request` and its like fill."""
        return results.get()

    def cancel(self, request: Request) -> None:
        """End a request before the next step, if it has not ended. Its sink is not told."""
        if not request.done:
            request.cancelled = True
            self._inbox.put(lambda: self._end_if_here(request))

    def unpin(self, pinned: Pinned) -> None:
        """Close a session and free its pages."""
        self._inbox.put(lambda: self._unpin(pinned, Aborted("the session is closed")))

    def unpin_if_here(self, pinned: Pinned) -> None:
        def unpin() -> None:
            if pinned in self._scheduler.sessions:
                self._unpin(pinned, Aborted("the session is closed"))

        self._inbox.put(unpin)

    def between_steps(self, action: Callable[[], T]) -> Future[T]:
        """Run `action` on the engine's thread, with no step in flight."""
        future: Future[T] = Future()
        with self._lock:
            self._check_open()
            self._paused_for.append((action, future))
        self._inbox.put(lambda: None)
        return future

    def replace_runner(self, runner: Runner) -> None:
        """Go on with a runner that holds nothing yet. Running requests are recomputed, and sessions end."""

        def replace() -> None:
            self._start_over(runner)
            self.runner, self.lost, self._retiring = runner, False, False

        self._inbox.put(replace)

    def retire(self) -> None:
        """Pass the requests to the other engines with no pause, until it has a new runner. Sessions end."""
        self._inbox.put(partial(setattr, self, "_retiring", True))

    def refuse(self, error: JaxllmError | None) -> None:
        """Fail every request, and each new one until this is called with None."""
        with self._lock:
            self.refusal = error
            for request in self._live if error else ():
                self._inbox.put(partial(self._end_if_here, request, error))

    def forget_prefixes(self) -> None:
        """Empty the prefix cache, for new weights. Call it through `between_steps`."""
        self._scheduler.forget_prefixes()

    def forget_adapters(self) -> None:
        """For a runner that has made new slots for them. Call it through `between_steps`."""
        self._scheduler.limits, self._scheduler.slots = self.runner.limits, AdapterSlots(self.runner.limits.adapters)

    def load(self) -> Load:
        scheduler = self._scheduler
        pool, limits, running = scheduler.pool, scheduler.limits, len(scheduler.running)
        return Load(
            running=running,
            waiting=max(len(self._live) - running, 0),
            kv_tokens=limits.kv_tokens,
            kv_tokens_used=limits.tokens_in(pool.size - pool.free),
            kv_tokens_cached=limits.tokens_in(pool.cached),
            steps=scheduler.steps,
            preemptions=scheduler.preemptions,
            prompt_tokens=scheduler.prompt_tokens,
            cached_tokens=scheduler.cached_tokens,
            generated_tokens=scheduler.generated_tokens,
        )

    def close(self, error: JaxllmError | None = None) -> None:
        """Fail what is unfinished and free the devices."""
        with self._lock:
            self._error = self._error or error or Unavailable("the model was closed")
        self._inbox.put(lambda: None)
        if self._thread is None:
            self._shut_down()
        elif self._thread is not threading.current_thread():
            self._thread.join()

    def turn(self) -> bool:
        """Read the inbox, keep the runner fed, and collect one step. Says whether there is more to do."""
        while not self._inbox.empty():
            self._inbox.get()()
        self._sweep()
        while self._paused_for and not self._in_flight:
            action, future = self._paused_for.popleft()
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)
        if (self.lost or self._retiring) and self.others and self.others.any_serves():
            self._hand_over(self.others)
        try:
            return not (self.lost or self._error) and self._step()
        except MeshLost as loss:
            pieces = [piece for batch in self._in_flight for piece in batch.pieces] if loss.crashed else []
            if culprit := self._scheduler.suspects.accuse(pieces):
                log.error("a request crashed the runner %d times, and was dropped", MAX_CRASHES)
                blame = f"this request crashed the runner {MAX_CRASHES} times; do not repeat it"
                self._end(culprit, InvalidArgument(blame))  # the one kind of error that clients do not retry
            self._start_over(self.runner)
            self.lost = True
            return bool(self.others)

    def _step(self) -> bool:
        suspects = self._scheduler.suspects
        depth = 1 if suspects.alone else self.runner.limits.depth
        while not self._paused_for and len(self._in_flight) < depth:
            batch = self._scheduler.schedule()
            step = batch and self._gather(batch)
            failures = self._end_failed()
            if not batch or not step:
                if not self._in_flight and (batch or failures):
                    return True  # the others may run at the next turn
                break
            self._in_flight.append(batch)
            while unloaded := self._scheduler.slots.unloaded:
                slot, adapter = unloaded.popitem()
                self.runner.load_adapter(slot, adapter.factors)
            self.runner.submit(step)
        if not self._in_flight:
            return False
        result = self.runner.collect()
        if self._scheduler.speculator:
            self._scheduler.speculator.collected([*self._in_flight][: self.runner.limits.stages])
        batch = self._in_flight.popleft()
        self._scheduler.complete(batch, result)
        for piece in batch.pieces:
            suspects.passed(piece)
            if piece.request.done:
                self._forget(piece.request)
        self._end_failed()
        return True

    def _gather(self, batch: MicroBatch) -> Step | None:
        """If the pieces make no step, each gets one to itself, which shows whose fault it is."""
        try:
            return batch.step()
        except Exception as error:
            self._scheduler.take_back(batch)
            self._scheduler.suspects.isolate(batch.pieces)
            if len(batch.pieces) == 1:
                self._scheduler.failed[batch.pieces[0].request] = error
            return None

    def _end_failed(self) -> bool:
        failed, self._scheduler.failed = self._scheduler.failed, {}
        for request, error in failed.items():
            self._end(request)
            self._tell(request, as_jaxllm_error(error))
        return bool(failed)

    def _start_over(self, runner: Runner) -> None:
        for pinned in [pinned for pinned in self._scheduler.sessions if pinned.pages]:
            self._unpin(pinned, Aborted(_SESSION_LOST))
        self._in_flight.clear()
        self._scheduler.restart(runner.limits, self._speculator(runner))

    def _hand_over(self, others: Others) -> None:
        for pinned in list(self._scheduler.sessions):
            if pinned.pages:
                self._unpin(pinned, Aborted(_SESSION_LOST))
        self._scheduler.sessions.clear()  # the rest have nothing here
        requests, forerunners = self._handover.due()
        with self._lock:
            self._live.difference_update(requests)
        self.moved += len(requests)
        if requests or forerunners:
            others.take_over([*requests, *forerunners])

    def _speculator(self, runner: Runner) -> Speculator | None:
        return Speculator(runner, self._decide) if self._speculate else None

    def _decide(self, plan: Callable[[], Plan]) -> Plan:
        return plan()

    def _run(self) -> None:
        try:
            while self._error is None:
                if not self.turn():
                    self._wait()
        except Exception as error:
            log.error("the engine stopped: %s", error, exc_info=not isinstance(error, JaxllmError))
            self._error = Unavailable(f"the engine stopped: {error}")
        finally:
            self._shut_down()

    def _wait(self) -> None:
        try:
            command = self._inbox.get(timeout=_SWEEP_SECONDS if self._live or self._scheduler.sessions else None)
        except queue.Empty:
            return
        command()

    def _shut_down(self) -> None:
        if self.stopped.done():
            return
        with self._lock:
            error = self._error = self._error or Unavailable("the engine stopped")
        for request in list(self._live):
            self._end(request, error)
        for _, future in self._paused_for:
            future.set_exception(error)
        try:
            self.runner.close()
        finally:
            self.stopped.set_result(error)

    def _check_open(self) -> None:
        if error := self._error or self.refusal:
            raise error.copy()

    def _add(self, requests: Sequence[Request]) -> None:
        caller = object()
        for request in requests:
            request.caller = request.caller or caller
            if request.timeout is None:
                request.timeout = self._queue_timeout
            if request.pinned and (error := request.pinned.error or _too_long(request, self._scheduler.limits)):
                self._end(request, error)
            elif request.cancelled:  # perhaps on its way from another engine
                self._end(request)
            elif not request.done:
                self._scheduler.add(request)

    def _end_if_here(self, request: Request, error: JaxllmError | None = None) -> None:
        """It may have gone to another engine since this was asked for."""
        if request in self._live:
            self._end(request, error)

    def _end(self, request: Request, error: JaxllmError | None = None) -> None:
        if request.done:
            return
        request.done = True
        if request.pinned and request.started and not request.pinned.error:
            request.pinned.error = Aborted("a call of this session was interrupted; open a new session")
            self._scheduler.sessions.discard(request.pinned)
        self._scheduler.remove(request)
        self._forget(request)
        if error:
            self._tell(request, error)

    def _tell(self, request: Request, error: JaxllmError) -> None:
        try:
            request.sink(error)
        except Exception:
            log.exception("a request's caller could not be told of its end")

    def _forget(self, request: Request) -> None:
        self._scheduler.suspects.forget(request)
        if request.pinned:
            request.pinned.last_used = time.monotonic()
        with self._lock:
            self._live.discard(request)

    def _unpin(self, pinned: Pinned, error: JaxllmError) -> None:
        if pinned.error:
            return
        pinned.error = error
        self._scheduler.sessions.discard(pinned)
        users = [request for request in self._scheduler.requests() if request.pinned is pinned]
        for request in users:
            self._end(request, error)  # which frees the pages, once no step uses them
        if not users:
            self._scheduler.unpin(pinned)

    def _sweep(self) -> None:
        if (now := time.monotonic()) < self._next_sweep:
            return
        self._next_sweep = now + _SWEEP_SECONDS
        requests = self._scheduler.requests()
        for request in requests:
            request.resting = False
            if error := _overdue(request, now):
                self._end(request, error)
        if victim := to_evict(requests, self._scheduler.sessions, now):
            self._unpin(victim, eviction())
        for pinned in self._scheduler.sessions - {request.pinned for request in requests}:
            if pinned.idle_timeout is not None and now - pinned.last_used > pinned.idle_timeout:
                self._unpin(pinned, Aborted(f"the session was freed after {pinned.idle_timeout:g} s of idleness"))


def check_queue(requests: Sequence[Request], waiting: int, max_queue: int | None) -> None:
    """A chain's answer that has begun has had its turn in the queue."""
    begun = all(request.pinned and request.pinned.replayable and request.pinned.pages for request in requests)
    if max_queue is not None and waiting + len(requests) > max_queue and not begun:
        raise Overloaded(f"the queue is full (max_queue is {max_queue}); try again later")


def _too_long(request: Request, limits: Limits) -> InvalidArgument | None:
    """For a session, which may outgrow the pool before it reaches `max_context`."""
    if not request.uses_pages or (length := request.schedulable(False)) <= limits.kv_tokens:
        return None
    return InvalidArgument(
        f"with x, the session has {length} tokens, but kv_cache_tokens is {limits.kv_tokens}, and a session keeps "
        "all its tokens in every layer; shorten it or raise kv_cache_tokens"
    )


def _overdue(request: Request, now: float) -> Overloaded | None:
    unstarted = request.started is None and request.timeout is not None
    since = request.arrived if unstarted else request.blocked_since
    timeout = BLOCKED_TIMEOUT if request.timeout is None else request.timeout
    if since is None or now - since <= timeout:
        return None
    if request.blocked_since:
        return Overloaded(
            f"the request waited {timeout:g} s for KV pages that open sessions hold; "
            "try again later, close a session, or raise kv_cache_tokens"
        )
    return Overloaded(f"the request waited {timeout:g} s for its turn; try again later")
