"""A worker: a member that outlives its meshes, and its leader too.

JAX cannot leave one mesh and join another, so a worker computes in a child process, with a new one for each mesh. The
worker itself imports JAX but starts no back end and no thread. That makes it safe to fork, which saves seconds of each
recovery.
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
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from jaxllm.base.errors import Unavailable
from jaxllm.cluster.child import probe_hardware, run
from jaxllm.cluster.follower import exchange_heartbeats
from jaxllm.cluster.launch import die_with_parent
from jaxllm.cluster.messages import MISSED_HEARTBEATS, Hardware, Heartbeat, Offer, Signalled
from jaxllm.cluster.options import WorkerOptions
from jaxllm.mesh.net.channel import Channel
from jaxllm.mesh.net.handshake import connect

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
                offer = Offer(name, secrets.token_hex(8), interval, _measure(options), options.advertise_host)
            with contextlib.closing(connect(options.join, options.cluster_token or "", silence)) as channel:
                channel.send(offer)
                log.info("joined the leader at %s port %d: %s", host, port, offer.hardware)
                said = None
                _work_for(channel, options)
        except (OSError, UnicodeError) as error:
            if said != (said := str(error)):
                log.warning("no contact with a leader at %s port %d (%s); trying again", host, port, error)
            time.sleep(min(interval, 1))


def _work_for(channel: Channel, options: WorkerOptions) -> None:
    """A killed child may take long to give back its memory, so heartbeats do not wait for that."""
    child: _Child | None = None
    ended = None  # the ticket of the last child that ended

    def obey(ticket: str | None) -> Heartbeat:
        nonlocal child, ended
        if child and (child.ticket != ticket or child.is_frozen(MISSED_HEARTBEATS * options.heartbeat_interval)):
            child.process.kill()
        if child and not child.process.is_alive():
            if child.ticket == ticket:
                log.warning("the runner %s", "froze" if child.frozen else f"ended with status {child.process.exitcode}")
            ended, child = child.ticket, None
        if not child and ticket and ticket != ended:
            child = _Child(options, ticket)
        return Heartbeat(child.vitals.step_seconds if child else 0.0, ended)

    try:
        exchange_heartbeats(
            channel, options.heartbeat_interval, obey, lambda: [child.process.sentinel] if child else []
        )
    except (KeyboardInterrupt, SystemExit) as stop:
        with contextlib.suppress(OSError):  # before the child ends, or the leader would take that for a crash
            channel.send(Signalled(signal.SIGTERM if isinstance(stop, SystemExit) else signal.SIGINT))
        raise
    finally:
        if child:
            child.process.kill()
            child.process.join()


class _Vitals(ctypes.Structure):
    """In memory that a child shares with its worker."""

    _fields_ = (("beats", ctypes.c_int64), ("step_seconds", ctypes.c_double))


class _Child:
    def __init__(self, options: WorkerOptions, ticket: str) -> None:
        self.ticket, self.frozen = ticket, False
        self.vitals = _CONTEXT.RawValue(_Vitals)
        self.process = _start(_run, options, ticket, self.vitals)
        self._signs, self._changed = (0, 0.0), time.monotonic()

    def is_frozen(self, seconds: float) -> bool:
        """A native call may hold up its heartbeats, so CPU time is a sign of life too."""
        with contextlib.suppress(psutil.Error):
            signs = self.vitals.beats, sum(psutil.Process(self.process.pid).cpu_times()[:2])
            if signs != self._signs:
                self._signs, self._changed = signs, time.monotonic()
        self.frozen |= time.monotonic() - self._changed > seconds
        return self.frozen


def _run(options: WorkerOptions, ticket: str, vitals: _Vitals) -> None:
    def beat() -> None:
        while True:
            vitals.beats += 1
            time.sleep(options.heartbeat_interval / 2)

    def timed(seconds: float) -> None:
        vitals.step_seconds += (seconds - vitals.step_seconds) * (_SMOOTHING if vitals.step_seconds else 1)

    threading.Thread(target=beat, daemon=True).start()
    run(options, ticket, timed)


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
