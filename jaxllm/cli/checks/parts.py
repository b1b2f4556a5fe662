"""Runs tasks in other processes, so that a crash or a hang costs one row.

A *part* is a list of tasks that share a process, and with it JAX's start and a loaded model. After a failure the rest
get a new one, as a card may refuse all further work. The caller never starts JAX, which would take the card's memory.
"""

import contextlib
import json
import math
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # for processes that use a card together
_GRACE = 3  # seconds, for a process that is out of time to say where it is


@dataclass(frozen=True)
class Task:
    name: str
    function: str  # "module:name". It returns the figures of its row, among which may be `status` and `detail`
    arguments: dict[str, Any] = field(default_factory=dict)
    seconds: float = 180  # its time limit


@dataclass(frozen=True)
class Row:
    name: str
    status: Literal["ok", "failed", "skipped"] = "ok"
    detail: str = ""  # why it is not ok: one line, and then any traceback
    figures: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # of its process so far, such as that a kernel gave way
    seconds: float = 0


class Child:
    """A process that runs tasks. It finds the modules that this one does, and its temporary files go when it does."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="jaxllm-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        own = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "TMPDIR": self._folder.name}
        with self._log.open("wb") as log:
            self._process: Any = subprocess.Popen(
                [sys.executable, "-P", "-m", "jaxllm.cli.checks.child"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **own, **variables},
            )

    def run(self, task: Task, seconds: float = math.inf) -> Row:
        began, logged, limit = time.monotonic(), self._log.stat().st_size, min(task.seconds, seconds)
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), json.dumps([task.function, task.arguments, limit]).encode() + b"\n")
        answered = select.select([self._process.stdout], [], [], limit + _GRACE)[0]
        if answered and (line := self._process.stdout.readline()).endswith(b"\n"):
            return Row(task.name, **json.loads(line), seconds=time.monotonic() - began)
        took, status = time.monotonic() - began, self._end(_GRACE if answered else 0)
        fault = f"crashed: {signal.strsignal(-status)}" if status < 0 else f"ended with status {status}"
        said = self._log.read_bytes()[logged:].decode(errors="replace")
        fault = f"did not end within {limit:.0f} s" if took >= limit else fault
        return Row(task.name, "failed", f"{fault}\n{_ends_of(said)}".strip(), seconds=took)

    def close(self) -> None:
        """Returns once the card's memory is free again."""
        self._end(0)
        self._process.stdin.close()
        self._process.stdout.close()
        self._folder.cleanup()

    def _end(self, patience: float) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(patience)
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it is stuck in a driver
            return self._process.wait(20)
        return -signal.SIGKILL


def run_parts(
    parts: Sequence[Sequence[Task]],
    record: Callable[[Row], None],
    at_once: int = 1,
    deadline: float = math.inf,
    variables: Mapping[str, str] = SHARING,
    last_start: float = math.inf,
) -> None:
    """`record` gets each row as it ends. A task that the `deadline`, a time.monotonic(), cuts short has no row.

    None begins after `last_start`.
    """
    stopped, turn = threading.Event(), threading.Lock()

    def may_start() -> bool:
        return not stopped.is_set() and time.monotonic() < min(last_start, deadline)

    def run(part: Sequence[Task]) -> None:
        left = list(part)
        while left and may_start():
            with contextlib.closing(Child(variables)) as child:
                while left and may_start():
                    row = child.run(left.pop(0), max(deadline - time.monotonic(), 0.01))
                    if row.status == "failed" and (stopped.is_set() or time.monotonic() >= deadline):
                        return
                    with turn:
                        record(row)
                    if row.status == "failed":
                        break

    with ThreadPoolExecutor(at_once) as pool:
        try:
            list(pool.map(run, parts))
        finally:
            stopped.set()


def _ends_of(text: str) -> str:
    lines = [line[:300] for line in text.splitlines() if line.strip() and not line.startswith("Extension modules")]
    return "\n".join(lines if len(lines) <= 40 else [*lines[:25], "...", *lines[-15:]])
