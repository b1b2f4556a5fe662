"""Shows the progress of long work: as a bar on a terminal, and otherwise as a line in the log now and then."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

log = logging.getLogger(__name__)

LOG_SECONDS = 10.0

Advance = Callable[[float], None]


def progress(label: str, total: float | None = None) -> AbstractContextManager[Advance]:
    """For a block, which gets a function that advances it. With no `total`, it shows only that the work goes on."""
    return _bar(label, total) if sys.stderr is not None and sys.stderr.isatty() else _lines(label, total)


@contextmanager
def _bar(label: str, total: float | None) -> Iterator[Advance]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(label), total=total)
        yield lambda amount: bar.advance(task, amount)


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
