"""A worker keeps in touch with the leader, and supervises one runner process at a time.

It imports JAX but never starts it, and has no threads. So it can fork a runner, which saves seconds of each recovery.
"""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import psutil

from jaxllm.base.errors import Unavailable
from jaxllm.cluster import runner
from jaxllm.cluster.channel import Channel
from jaxllm.cluster.handshake import connect
from jaxllm.cluster.launch import die_with_parent
from jaxllm.cluster.messages import MISSED_HEARTBEATS, Hardware, Heartbeat, Leaving, Offer, Order
from jaxllm.cluster.options import WorkerOptions

log = logging.getLogger(__name__)

_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
_SMOOTHING = 0.1  # the weight of the newest step in the step time


def work(options: WorkerOptions) -> NoReturn:
    """Runs until a signal comes, or the leader refuses it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    interval, (host, port) = options.heartbeat_interval, options.join
    silence = MISSED_HEARTBEATS * interval
    name = options.name or socket.gethostname()
    offer, said = None, None
    while True:
        try:
            if offer is None:
                connect(options.join, options.cluster_token or "", silence).close()  # a refusal should come at once
                offer = Offer(name, secrets.token_hex(8), _measure(options), interval, options.advertise_host)
            with contextlib.closing(connect(options.join, options.cluster_token or "", silence)) as channel:
                channel.send(offer)
                log.info("joined the leader at %s port %d: %s", host, port, offer.hardware)
                said = None
                _attend(channel, options)
        except (OSError, UnicodeError) as error:
            if said != (said := str(error)):
                log.warning("no contact with a leader at %s port %d (%s); trying again", host, port, error)
            time.sleep(min(interval, 1))


def _attend(channel: Channel, options: WorkerOptions) -> NoReturn:
    """Heartbeats go on whatever the runner is doing, also while a killed one gives back its memory."""
    interval = options.heartbeat_interval
    child: _Runner | None = None
    wanted = ended = None  # tickets
    heard = due = time.monotonic()
    try:
        while True:
            if child and child.ticket != wanted:
                child.process.kill()
            if child and not child.process.is_alive():
                if child.ticket == wanted:
                    log.warning("the runner ended with status %d", child.process.exitcode)
                ended, child, due = child.ticket, None, 0
            if not child and wanted and wanted != ended:
                child = _Runner(options, wanted)
            if time.monotonic() >= due:
                if child and child.frozen_for() > MISSED_HEARTBEATS * interval:
                    log.warning("the runner is frozen")
                    child.process.kill()
                channel.send(Heartbeat(child.vitals.step_seconds if child else 0.0, ended))
                due = time.monotonic() + interval
            watched = [channel.socket, *([child.process.sentinel] if child else [])]
            if channel.socket in wait(watched, max(due - time.monotonic(), 0)):
                wanted, heard = channel.receive(Order).ticket, time.monotonic()
            elif time.monotonic() - heard > MISSED_HEARTBEATS * interval:
                raise TimeoutError("it has stopped answering")
    except (KeyboardInterrupt, SystemExit):
        with contextlib.suppress(OSError):
            channel.send(Leaving())
        raise
    finally:
        if child:
            child.process.kill()
            child.process.join()


class _Vitals(ctypes.Structure):
    _fields_ = (("beats", ctypes.c_int64), ("step_seconds", ctypes.c_double))


class _Runner:
    def __init__(self, options: WorkerOptions, ticket: str) -> None:
        self.ticket = ticket
        self.vitals = _CONTEXT.RawValue(_Vitals)
        self.process = _start(_run, options, ticket, self.vitals)
        self._signs, self._changed = (0, 0.0), time.monotonic()

    def frozen_for(self) -> float:
        """A native call may hold up its heartbeats, so CPU time is a sign of life too."""
        with contextlib.suppress(psutil.Error):
            signs = self.vitals.beats, sum(psutil.Process(self.process.pid).cpu_times()[:2])
            if signs != self._signs:
                self._signs, self._changed = signs, time.monotonic()
        return time.monotonic() - self._changed


def _run(options: WorkerOptions, ticket: str, vitals: _Vitals) -> None:
    def beat() -> None:
        while True:
            vitals.beats += 1
            time.sleep(options.heartbeat_interval / 2)

    def timed(seconds: float) -> None:
        vitals.step_seconds += (seconds - vitals.step_seconds) * (_SMOOTHING if vitals.step_seconds else 1)

    threading.Thread(target=beat, daemon=True).start()
    runner.run(options, ticket, timed)


def _measure(options: WorkerOptions) -> Hardware:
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
    sending.send(runner.measure(options))


def _start(target: Callable[..., None], *arguments: Any) -> Any:
    process = _CONTEXT.Process(target=_as_child, args=(os.getpid(), target, arguments))
    process.start()
    return process


def _as_child(parent: int, target: Callable[..., None], arguments: tuple) -> None:
    """Only the worker ends a child, and its own death does."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    die_with_parent()
    if os.getppid() == parent:
        target(*arguments)
    os._exit(0)  # JAX would wait for the other processes
