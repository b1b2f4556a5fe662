"""A request as the scheduler sees it."""

import abc
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.engine.adapters import Adapter
from jaxllm.engine.batch import Kind, MicroBatch
from jaxllm.engine.tables import PageTables


@dataclass(eq=False)
class Pinned:
    """Pages that a session keeps between its requests. They are never preempted or shared, and no window slides."""

    idle_timeout: float | None = None
    pages: PageTables = field(default_factory=PageTables)
    length: int = 0  # the position at which its current request starts
    seen: Counter[int] = field(default_factory=Counter)  # how many tokens each layer has run
    last_used: float = field(default_factory=time.monotonic)
    error: JaxllmError | None = None  # why it can no longer be used
    adapters: dict[str, Adapter] = field(default_factory=dict)  # as they were when it first named them
    expected: int = 0  # tokens that are known to come, perhaps over several requests
    replayable: bool = False  # its caller can send all the input again, so it may be evicted
    patience: float = 0.0  # seconds for which it may then be idle while another needs its pages; 0 is no limit
    priority: int = 0
    opened: float = field(default_factory=time.monotonic)


class Request(abc.ABC):
    """A sequence of positions for the scheduler to cut into pieces. There are generations, and there are passes.

    Only the engine's thread touches a request once it is submitted. Set `sink` first. It is called on that thread, so
    it must not block. It gets the request's results, and nothing after the last one or after a JaxllmError. `done` is
    already set when it gets either. An exception from one of these methods, or from the sink, ends this request alone.
    """

    pinned: Pinned | None = None
    adapter: Adapter | None = None
    uses_pages = True
    generated = 0  # tokens that its last result added to an answer that is not its own

    def __init__(self, kind: Kind, priority: int = 0) -> None:
        self.sink: Callable[[Any], None] = lambda result: None
        self.kind = kind
        self.priority = priority
        self.arrived = time.monotonic()
        self.started: float | None = None
        self.timeout: float | None = None  # seconds that it may wait to start
        self.blocked_since: float | None = None  # while it needs pages that sessions hold
        self.caller: object = None  # the same for requests that were submitted together
        self.resting = False  # it waits for something outside the engine, and gets no step until the next sweep
        self.leaving = False  # for another engine, once its steps are collected
        self.done = False
        self.cancelled = False  # any thread may set it
        self.crashes, self.crashed_before = 0, 0  # that it was in flight for, and the position that it was to reach
        self.pages = PageTables()
        self.scheduled = 0  # positions given to the runner
        self.steps_in_flight = 0
        self.last_step = -1
        self.long = False  # its keys have LongRoPE's long factors

    def choose_rope(self, short_length: int) -> None:
        """Before its first position is scheduled. The length of the whole sequence decides, not that of a piece."""
        self.long = 0 < short_length < max(self.schedulable(False), self.pinned.expected if self.pinned else 0)

    @abc.abstractmethod
    def schedulable(self, runs_ahead: bool) -> int:
        """The position up to which input can be scheduled now."""

    @abc.abstractmethod
    def add_to(self, batch: MicroBatch, stop: int) -> None:
        """Add the positions from `scheduled` to `stop`, or as many of them as fit, which may be none."""

    @abc.abstractmethod
    def receive(self, start: int, stop: int, output: np.ndarray) -> None:
        """Take this request's part of a step's result."""


def not_finite(what: str, position: int) -> InvalidArgument:
    return InvalidArgument(
        f"the {what} at token {position} are not finite (NaN or infinity): either a weight that the tokens use is not, "
        "or an activation is too large for a float16 KV cache, which kv_dtype='bfloat16' (--kv-dtype bfloat16) avoids, "
        "as does dtype='float32'",
        code="not_finite",
    )
