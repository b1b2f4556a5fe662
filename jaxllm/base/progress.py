"""Shows the progress of long work: as a bar on a terminal, and otherwise as a line in the log now and then."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

from jaxllm.base.declare import boolean

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger(__name__)

LOG_SECONDS = 10.0
LONG_SECONDS = 2.0  # after which a call gets a bar

Advance = Callable[[float], None]

_drawing = threading.Lock()


def progress(label: str, total: float | None = None) -> AbstractContextManager[Advance]:
    """For a block, which gets a function that advances it. With no `total`, it shows only that the work goes on."""
    return _bar(label, total) if _on_a_terminal() else _lines(label, total)


def call_progress(label: str, total: int, wanted: bool | None) -> AbstractContextManager[Advance]:
    """For a call in a script, by its `progress` argument. By default only a long one shows, and only on a terminal."""
    if wanted is None and _on_a_terminal():
        return _bar(label, total, LONG_SECONDS)
    return progress(label, total) if wanted is not None and boolean("progress", wanted) else nullcontext(no_progress)


def no_progress(amount: float) -> None:
    """Stands in where nothing is shown."""


def _on_a_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@cache
def _bars() -> "Progress":
    """One display for all, since work in several threads would draw over each other's."""
    from rich.console import Console
    from rich.progress import Progress

    return Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)


@contextmanager
def _bar(label: str, total: float | None, delay: float = 0) -> Iterator[Advance]:
    from rich.markup import escape

    def show() -> None:
        with _drawing:
            if task in bars.task_ids:
                bars.start()
                bars.update(task, visible=True, refresh=True)

    with _drawing:
        bars = _bars()
    task, timer = bars.add_task(escape(label), total=total, visible=False), threading.Timer(delay, show)
    try:
        timer.start() if delay else show()
        yield lambda amount: bars.advance(task, amount)
    finally:
        timer.cancel()
        with _drawing:
            bars.remove_task(task)
            if not any(other.visible for other in bars.tasks):
                bars.live.stop()


@contextmanager
def _lines(label: str, total: float | None) -> Iterator[Advance]:
    began, done, ended = time.monotonic(), 0.0, threading.Event()

    def advance(amount: float) -> None:
        nonlocal done
        done += amount

    def report() -> None:
        while not ended.wait(LOG_SECONDS):
            share = f"{done:,.0f} of {total:,.0f} ({done / total:.0%}) " if total else ""
            log.info("%s: %safter %.0f s", label, share, time.monotonic() - began)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield advance
    finally:
        ended.set()
