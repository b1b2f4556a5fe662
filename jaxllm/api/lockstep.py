"""The engine of a script that runs as several processes.

Each process has its own, with no thread. Given the same calls, they schedule the same steps, so little has to be sent:
a digest of each call's arguments, and the drafts, which the first process chooses by its clock. Nothing is launched
while the script runs its own code.
"""

import dataclasses
import functools
import hashlib
import inspect
import itertools
import numbers
import os
import queue
import random
import reprlib
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from jaxllm.base.errors import InvalidArgument, JaxllmError, Overloaded, Unavailable
from jaxllm.base.options import Options
from jaxllm.engine.drafts.speculator import Plan
from jaxllm.engine.embedding import Embedding
from jaxllm.engine.engine import Engine
from jaxllm.engine.generation import Generation
from jaxllm.engine.intake import Intake
from jaxllm.engine.passes import Backward
from jaxllm.engine.request import Pinned, Request
from jaxllm.engine.step import Runner
from jaxllm.mesh.hosts import Hosts
from jaxllm.mesh.net.peers import Culprit

T = TypeVar("T")
F = TypeVar("F", bound=Callable)

_calling = threading.Lock()
_inside = threading.local()


class Collective:
    """What runs an LLM's requests, where several processes must make each call."""

    stopped: Future[JaxllmError]

    def join(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self.identity = hosts.gather(secrets.randbits(64))[0]


class Lockstep(Engine, Collective):
    def __init__(self, hosts: Hosts, runner: Runner, intake: Intake, options: Options) -> None:
        self.join(hosts)
        intake = dataclasses.replace(intake, seeds=random.Random(self.identity))
        super().__init__(runner, intake, options.prefix_cache, speculate=options.speculate)
        self._count = itertools.count()
        self._numbers: weakref.WeakKeyDictionary[Request | Pinned, int] = weakref.WeakKeyDictionary()
        self._dropped: list[int] = []

    def submit(self, requests: Sequence[Request]) -> None:
        with collective_call(self.hosts, "the first chunk of a stream", {"being open": not self.stopped.done()}):
            # Garbage is collected at different times, so what any process has dropped is dropped here by all.
            dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
            prompts = [str(request.tokens) for request in requests if isinstance(request, Generation | Embedding)]
            inputs = _digest([prompts, [r.pinned and self._numbers.get(r.pinned) for r in requests]])
            digests, gone = zip(*self.hosts.gather([inputs, dropped]), strict=True)
            self._drop({number for own in gone for number in own})
            if len(set(digests)) > 1:
                raise InvalidArgument("the processes disagree on this call's tokens or session; check their tokenizers")
            for request in requests:
                self._numbers[request] = next(self._count)
                if isinstance(request, Backward):
                    request.stop_asking()  # the processes would finish compiling at different times
                if request.pinned:
                    self._numbers.setdefault(request.pinned, next(self._count))
            super().submit(requests)

    def wait(self, results: "queue.SimpleQueue[T]", request: Request) -> T:
        state = {"stream": (self, self._numbers[request]), "being open": not self.stopped.done()}
        with collective_call(self.hosts, "the next chunk of a stream", state):
            self._turn_until(lambda: not results.empty())
        return results.get()

    def between_steps(self, action: Callable[[], T]) -> Future[T]:
        future = super().between_steps(action)
        self._turn_until(future.done)
        return future

    def cancel(self, request: Request) -> None:
        if not request.done and request in self._numbers:
            self._dropped.append(self._numbers[request])

    def unpin(self, pinned: Pinned) -> None:
        if pinned in self._numbers:
            self._dropped.append(self._numbers[pinned])

    def _drop(self, numbers: set[int]) -> None:
        for _, held in sorted((number, held) for held, number in self._numbers.items() if number in numbers):
            super().unpin(held) if isinstance(held, Pinned) else super().cancel(held)

    def _turn_until(self, done: Callable[[], bool]) -> None:
        if not done():
            self._check_open()
        try:
            while not done() and self.turn():
                pass
        except BaseException as error:  # Ctrl-C too: the others have gone on, and there is no catching up
            if isinstance(error.__cause__, Culprit):
                self.close(Unavailable(str(error)))
                raise
            reason = Unavailable(f"this process fell out of step with the others ({error!r}); start them all again")
            self.close(reason)
            if isinstance(error, Exception):
                raise reason from error
            raise
        if not done():
            raise Overloaded(
                "open sessions hold the KV pages that this call needs; close one, or raise kv_cache_tokens"
            )

    def _decide(self, plan: Callable[[], Plan]) -> Plan:
        return self.hosts.gather(None if self.hosts.index else plan())[0]

    def _sweep(self) -> None:
        """Clocks differ, so nothing times out."""


def collective(method: F) -> F:
    """For a method whose object's `_engine` may be a Collective: every process must then call it alike."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(engine := getattr(self, "_engine", None), Collective):
            return method(self, *args, **kwargs)
        bound = signature.bind(engine, *args, **kwargs)
        bound.apply_defaults()
        arguments = {"LLM": bound.arguments.pop("self"), **bound.arguments.pop("options", {}), **bound.arguments}
        arguments.pop("progress", None)  # a script may show it in one process
        arguments["being open"] = self._close.alive and not engine.stopped.done()
        with collective_call(engine.hosts, method.__qualname__.replace("Methods", "LLM"), arguments):
            return method(self, *args, **kwargs)

    return call  # type: ignore[return-value]


@contextmanager
def collective_call(hosts: Hosts, name: str, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Check that every process is making this call. It comes before any check of the arguments themselves."""
    if hosts.count == 1 or getattr(_inside, "call", False):
        yield
        return
    if not _calling.acquire(blocking=False):
        raise InvalidArgument("another thread is in a call; across processes, make one call at a time, with a list")
    _inside.call = True
    try:
        digests = {key: _digest(value) for key, value in arguments.items()}
        if len(set(hosts.gather(_digest([name, digests])))) > 1:
            shown = {key: f"{reprlib.repr(arguments[key])} (checksum {digest})" for key, digest in digests.items()}
            # Equal values can print differently, so only those that differ are shown.
            first, *others = hosts.gather(digests)
            shown = {key: text for key, text in shown.items() if any(o.get(key) != first.get(key) for o in others)}
            hosts.check_same(
                {"the call": name, **shown}, "every process must make the same calls with the same arguments"
            )
        yield
    finally:
        _inside.call = False
        _calling.release()


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(_plain(value, 16)).encode()).hexdigest()[:12]


def _plain(value: Any, depth: int) -> Any:
    """A form that prints alike in every process for equal values. It takes anything, as nothing is checked yet."""
    if value is None or isinstance(value, str | bytes | bool | range):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Collective):
        return value.identity
    if isinstance(value, type) and hasattr(value, "model_json_schema"):  # a pydantic model
        return value.__qualname__
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if depth and dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(vars(value), depth - 1)
    if depth and isinstance(value, Mapping | Set):
        return sorted(
            repr(_plain(item, depth - 1)) for item in (value.items() if isinstance(value, Mapping) else value)
        )
    if depth and isinstance(value, Sequence):
        return [_plain(item, depth - 1) for item in value]
    if hasattr(value, "shape"):
        try:
            array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
        except (TypeError, RuntimeError):  # it lies on several hosts, and so is one array already
            return tuple(value.shape)
        if array.dtype != object:
            return array.shape, str(array.dtype), hashlib.sha256(array.tobytes()).hexdigest()
    return type(value).__name__
