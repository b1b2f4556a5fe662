"""A worker's child processes: one for each mesh that it is in, and one in reserve.

JAX cannot leave one mesh and join another, so each mesh gets a new process. The worker itself imports JAX but starts no
back end and no thread. That makes it safe to fork, which saves seconds of each recovery.
"""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection
from typing import Any

import psutil

from jaxllm.base.errors import Unavailable
from jaxllm.cluster.child import HEAD_START, probe_hardware, run, warm_up
from jaxllm.cluster.launch import die_with_parent
from jaxllm.cluster.messages import MISSED_HEARTBEATS, Hardware
from jaxllm.cluster.options import WorkerOptions

log = logging.getLogger(__name__)

_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
_SMOOTHING = 0.1  # the weight of the newest step in the step time


class Children:
    """Nothing here waits for a killed child, which may take long to give back its memory."""

    def __init__(self, options: WorkerOptions, hardware: Hardware) -> None:
        self.running: dict[str, _Child] = {}  # by ticket
        self.ended: tuple[str, ...] = ()  # tickets that are still wanted, but whose child is gone
        self._options, self._hardware = options, hardware
        self._dying: list[_Child] = []
        self._reserve: _Child | None = _Child(options, hardware)
        self._used_at = 0.0

    @property
    def step_seconds(self) -> float:
        """A child that does not serve yet has none."""
        return max((child.vitals.step_seconds for child in self.running.values()), default=0.0)

    def sentinels(self) -> list[int]:
        return [child.process.sentinel for child in (*self.running.values(), *self._dying)]

    def keep(self, tickets: Collection[str], leader: tuple[str, int]) -> None:
        """See to it that a child has run once for each of these tickets, and that no other runs."""
        self.ended = tuple(ticket for ticket in self.ended if ticket in tickets)
        for ticket, child in list(self.running.items()):
            frozen = child.is_frozen(MISSED_HEARTBEATS * self._options.heartbeat_interval)
            if ticket in tickets and (frozen or not child.process.is_alive()):
                log.warning("the runner %s", "froze" if frozen else f"ended with status {child.process.exitcode}")
                self.ended += (ticket,)
            if ticket not in tickets or ticket in self.ended:
                self._dying.append(self.running.pop(ticket))
                child.process.kill()
        self._dying = [child for child in self._dying if child.process.is_alive()]
        if self._reserve and not self._reserve.process.is_alive():
            self._reserve, self._used_at = None, time.monotonic()
        for ticket in tickets:
            free = self._hardware.platform == "cpu" or not (self.running or self._dying)  # one takes an accelerator
            if free and ticket not in self.running and ticket not in self.ended:
                self.running[ticket] = self._reserve or _Child(self._options, self._hardware)
                self.running[ticket].begin(leader, ticket)
                self._reserve, self._used_at = None, time.monotonic()
        if not self._reserve and time.monotonic() - self._used_at > HEAD_START * self._options.heartbeat_interval:
            self._reserve = _Child(self._options, self._hardware)

    def close(self) -> None:
        """All are killed first, as another signal may cut the waiting short."""
        children = [*self.running.values(), *self._dying, *filter(None, [self._reserve])]
        for child in children:
            child.process.kill()
        for child in children:
            child.process.join()


class _Vitals(ctypes.Structure):
    """In memory that a child shares with its worker."""

    _fields_ = (("beats", ctypes.c_int64), ("step_seconds", ctypes.c_double))


class _Child:
    def __init__(self, options: WorkerOptions, hardware: Hardware) -> None:
        self.vitals = _CONTEXT.RawValue(_Vitals)
        receiving, self._orders = _CONTEXT.Pipe(duplex=False)
        with receiving:
            self.process = _start(_run, options, hardware, receiving, self.vitals)

    def begin(self, leader: tuple[str, int], ticket: str) -> None:
        self._signs, self._changed = (0, 0.0), time.monotonic()
        with self._orders, contextlib.suppress(OSError):  # it has just died, which will show
            self._orders.send((leader, ticket))

    def is_frozen(self, seconds: float) -> bool:
        """A native call may hold up its heartbeats, so CPU time is a sign of life too."""
        with contextlib.suppress(psutil.Error):
            signs = self.vitals.beats, sum(psutil.Process(self.process.pid).cpu_times()[:2])
            if signs != self._signs:
                self._signs, self._changed = signs, time.monotonic()
        return time.monotonic() - self._changed > seconds


def _run(options: WorkerOptions, hardware: Hardware, orders: Connection, vitals: _Vitals) -> None:
    def beat() -> None:
        while True:
            vitals.beats += 1
            time.sleep(options.heartbeat_interval / 2)

    def timed(seconds: float) -> None:
        vitals.step_seconds += (seconds - vitals.step_seconds) * (_SMOOTHING if vitals.step_seconds else 1)

    threading.Thread(target=beat, daemon=True).start()
    warm_up(options)
    with contextlib.suppress(EOFError):
        leader, ticket = orders.recv()
        run(options, hardware, leader, ticket, timed)


def measure(options: WorkerOptions) -> Hardware:
    receiving, sending = _CONTEXT.Pipe(duplex=False)
    with sending:
        process = _start(_report, options, sending)
    try:
        return receiving.recv()
    except EOFError:
        raise Unavailable("JAX cannot use this host's devices; its own message is above") from None
    finally:
        process.kill()
        process.join()


def _report(options: WorkerOptions, sending: Connection) -> None:
    sending.send(probe_hardware(options))


def _start(target: Callable[..., None], *arguments: Any) -> Any:
    process = _CONTEXT.Process(target=_as_child, args=(os.getpid(), target, arguments))
    process.start()
    return process


def _as_child(parent: int, target: Callable[..., None], arguments: tuple) -> None:
    """A child ignores signals to the process group. It ends when the worker kills it, or when the worker dies."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    die_with_parent()
    if os.getppid() == parent:
        target(*arguments)
    os._exit(0)  # JAX would wait for the other processes
