"""Lets long work on a thread end once nobody waits for it."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from jaxllm.base.errors import Unavailable

T = TypeVar("T")

_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


def run_until(abandoned: threading.Event, work: Callable[[], T]) -> T:
    """Within `work`, `check_abandoned` raises once the event is set."""
    earlier = _abandoned.set(abandoned)
    try:
        check_abandoned()
        return work()
    finally:
        _abandoned.reset(earlier)


def check_abandoned() -> None:
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise Unavailable("the request has ended")
