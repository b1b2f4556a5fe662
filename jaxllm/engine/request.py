"""A request as the scheduler sees it."""

import abc
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxllm.base.errors import JaxllmError
from jaxllm.engine.pages import page_key, pages_for
from jaxllm.engine.step import ADJUSTMENT, PAGE_SIZE, Output

NO_ADJUSTMENTS = np.empty(0, ADJUSTMENT)


@dataclass(frozen=True)
class Kind:
    """Requests of one kind can share a step."""

    layers: range
    output: Output = Output.SAMPLES
    hidden_input: bool = False


@dataclass(eq=False)
class Pinned:
    """Pages that a session keeps between its requests. They are never preempted or shared."""

    idle_timeout: float | None = None
    pages: list[int] = field(default_factory=list)
    length: int = 0  # the position at which its current request starts
    seen: Counter[int] = field(default_factory=Counter)  # how many tokens each layer has run
    last_used: float = field(default_factory=time.monotonic)
    error: JaxllmError | None = None  # why it can no longer be used


class Request(abc.ABC):
    """Only the engine's thread touches a request once it is submitted.

    Set `sink` first. It is called on that thread, so it must not block. It gets the request's results, and
    nothing after the last one or after a JaxllmError. `done` is already set when it gets either.
    """

    pinned: Pinned | None = None
    cacheable = False  # whether its pages may enter the prefix cache

    def __init__(self, kind: Kind, tokens: list[int], priority: int = 0) -> None:
        self.sink: Callable[[Any], None] = lambda result: None
        self.kind = kind
        self.tokens = tokens
        self.priority = priority
        self.arrived = time.monotonic()
        self.started: float | None = None
        self.timeout: float | None = None  # seconds that it may wait to start
        self.done = False
        self.pages: list[int] = []
        self.scheduled = 0  # positions given to the runner
        self.steps_in_flight = 0
        self.last_step = -1
        self.cached_tokens = 0
        self.remembered = 0  # pages offered to the prefix cache
        self._keys: list[bytes] = []

    @property
    def reusable(self) -> int:
        """How many leading positions need no output, and so may come from the prefix cache."""
        return 0

    @abc.abstractmethod
    def available(self, runs_ahead: bool) -> int:
        """The position up to which input can be scheduled now."""

    @abc.abstractmethod
    def receive(self, start: int, stop: int, output: np.ndarray) -> None:
        """Take this request's part of a step's result."""

    def pages_for(self, length: int) -> int:
        """How many pages it needs to reach `length`."""
        return pages_for(length)

    def inputs(self, start: int, stop: int) -> list[int] | np.ndarray:
        return self.tokens[start:stop]

    def fit(self, start: int, stop: int, rows: int) -> int:
        """Shorten a piece so that it needs at most `rows` rows of logits, and return its new end."""
        return stop

    def rows(self, start: int, stop: int, index: int, row: int) -> list[tuple]:
        """The ROWs of a piece that is placed at token `index` and row `row` of a step."""
        return []

    def adjustments(self, stop: int) -> np.ndarray:
        """The ADJUSTMENTs for the last row of a piece."""
        return NO_ADJUSTMENTS

    def rewind(self) -> None:
        """Forget all progress on the device: the pages are gone."""
        self.pages, self.scheduled, self.remembered, self.steps_in_flight = [], 0, 0, 0

    def page_keys(self, count: int) -> list[bytes]:
        while (page := len(self._keys)) < count:
            tokens = self.tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]
            self._keys.append(page_key(self._keys[-1] if page else b"", tokens))
        return self._keys[:count]
