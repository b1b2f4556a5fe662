"""What tells a server to stop: a signal to any of its processes, or a loss that it cannot outlive."""

import contextlib
import signal
from collections.abc import Hashable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from jaxllm.base.errors import JaxllmError


class Shutdown:
    """Any thread may report to it. Each future keeps the first value that it is given."""

    def __init__(self) -> None:
        self.signalled: Future[int] = Future()
        self.urgent: Future[None] = Future()  # requests get no time to finish
        self.failed: Future[JaxllmError] = Future()
        self._processes: set[Hashable] = set()  # that have had a signal

    def signal(self, process: Hashable, number: int) -> None:
        """SIGTERM asks for a drain, even if every process gets one. Ctrl-C, or a process's second signal, is urgent."""
        if number == signal.SIGINT or process in self._processes:
            _settle(self.urgent, None)
        self._processes.add(process)
        _settle(self.signalled, number)

    def fail(self, error: JaxllmError) -> None:
        _settle(self.failed, error)


def _settle(future: Future, value: Any) -> None:
    with contextlib.suppress(InvalidStateError):
        future.set_result(value)
