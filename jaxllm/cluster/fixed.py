"""Serving on a fixed set of processes. Process 0 has the engine, and sends each `Step` to the others.

Each of those has two channels to it: one for steps, and one for heartbeats and for agreeing on the end.
"""

import contextlib
import logging
import queue
import secrets
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from jaxllm.base.errors import InvalidArgument, JaxllmError, Unavailable
from jaxllm.base.options import Options, Serving
from jaxllm.cluster.channel import Channel, encode
from jaxllm.cluster.handshake import Listener, connect
from jaxllm.cluster.join import Member
from jaxllm.cluster.messages import Failed, Heartbeat, Leaving
from jaxllm.cluster.relay import COLLECT, failure, follow
from jaxllm.engine.engine import Engine
from jaxllm.engine.step import Runner, Step
from jaxllm.mesh.hosts import all_hosts
from jaxllm.runner.startup import load_model, make_engine

log = logging.getLogger(__name__)

SILENCE_SECONDS = 30.0  # after which a process counts as lost
_BEAT_SECONDS = 1.0
_CAUSE_SECONDS = 2.0  # that a failed collective waits to hear what caused it
_EXIT_SECONDS = 5.0  # that process 0 waits for the others to exit


@dataclass(frozen=True)
class Hello:
    process: int
    steps: bool


class Followers:
    """Process 0's side."""

    def __init__(self, member: Member) -> None:
        self.lost: Future[JaxllmError] = Future()
        self.signalled: Future[int] = Future()  # by the first signal that another process got
        self.hurried: Future[None] = Future()  # by its Ctrl-C, or its second signal
        self._count = member.num_processes - 1
        self._steps: queue.SimpleQueue[Channel] = queue.SimpleQueue()
        self._controls: dict[Channel, Future[None]] = {}  # with the end of each
        self._heard = threading.Semaphore(0)
        secret = secrets.token_hex(16)
        listener = all_hosts().together(lambda: Listener(member.address, 0, secret, self._answer))
        all_hosts().gather([listener.host, listener.port, secret])
        all_hosts().together(lambda: None)  # in which they connect
        for _ in range(self._count):  # or a failure right away could be told to nobody
            self._heard.acquire(timeout=SILENCE_SECONDS)

    def start(self, options: Options, serving: Serving) -> Engine:
        runner, intake = self._explained(load_model, options, True)
        channels = [self._steps.get() for _ in range(self._count)]
        return make_engine(options, _Relay(runner, channels, self._explained), intake, serving)

    def dismiss(self, error: Exception | None) -> None:
        """Have them exit, and wait for that: JAX aborts a process that outlives process 0."""
        for channel in list(self._controls):
            with contextlib.suppress(OSError):
                channel.send(failure(error) if error else Leaving())
        wait(list(self._controls.values()), _EXIT_SECONDS)

    def _explained(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except InvalidArgument:
            raise
        except Exception:
            if wait([self.lost], _CAUSE_SECONDS).done:
                raise self.lost.result() from None
            raise

    def _answer(self, channel: Channel) -> None:
        hello = channel.receive(Hello)
        if hello.steps:
            channel.socket.settimeout(None)
            self._steps.put(channel)
            threading.Event().wait()
        ended = self._controls[channel] = Future()
        self._heard.release()
        _beat(channel)
        signals = 0
        try:
            while True:
                if isinstance(message := channel.receive(Heartbeat, Leaving, Failed), Leaving):
                    signals += 1
                    if signals > 1 or message.signal == signal.SIGINT:
                        _settle(self.hurried, None)
                    _settle(self.signalled, message.signal)
                elif isinstance(message, Failed):
                    _settle(self.lost, Unavailable(f"process {hello.process} failed: {message.reason}"))
        except OSError as error:
            _settle(self.lost, _loss(hello.process, error))
            ended.set_result(None)


class _Relay:
    """A runner whose calls are repeated on every process."""

    def __init__(self, runner: Runner, channels: list[Channel], explained: Callable[..., Any]) -> None:
        self.limits, self.description = runner.limits, runner.description
        self._runner, self._channels, self._explained = runner, channels, explained

    def submit(self, step: Step) -> None:
        self._explained(self._everywhere, encode(step), self._runner.submit, step)

    def collect(self) -> np.ndarray:
        return self._explained(self._everywhere, COLLECT, self._runner.collect)

    def close(self) -> None:
        """The processes are about to exit, and a step in flight may never end."""

    def _everywhere(self, frame: bytes, call: Callable[..., Any], *arguments: Any) -> Any:
        for channel in self._channels:
            channel.send(frame)
        return call(*arguments)


def follow_process_0(member: Member, options: Options) -> int:
    """Another process's side. Returns the exit status when process 0 stops, and raises if it failed or was lost."""
    hosts = all_hosts()
    hosts.together(lambda: None)  # in which it listens
    host, port, secret = hosts.gather(None)[0]

    def call(steps: bool) -> Channel:
        channel = connect((host, port), secret)
        channel.send(Hello(member.process_id, steps))
        channel.socket.settimeout(None)
        return channel

    control, steps = hosts.together(lambda: (call(False), call(True)))
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: _pass_on(control, number, signals))
    _beat(control)
    threading.Thread(target=_compute, args=(options, steps, control), daemon=True).start()
    try:
        while isinstance(message := control.receive(Heartbeat, Leaving, Failed), Heartbeat):
            pass
    except OSError as error:
        raise _loss(0, error) from None
    if isinstance(message, Failed):
        raise (InvalidArgument if message.invalid else Unavailable)(f"process 0 stopped: {message.reason}")
    log.info("stopped")
    return 130 if signal.SIGINT in signals else 0


def _compute(options: Options, steps: Channel, control: Channel) -> None:
    try:
        runner, _ = load_model(options, True)
        log.info("ready: process 0 serves")
        follow(runner, steps, reply=False)
    except Exception as error:
        time.sleep(_CAUSE_SECONDS / 2)
        with contextlib.suppress(OSError):
            control.send(failure(error))


def _pass_on(control: Channel, number: int, signals: list[int]) -> None:
    """A signal to any process is one to the server."""
    signals.append(number)
    with contextlib.suppress(OSError):
        control.send(Leaving(number))


def _beat(channel: Channel) -> None:
    def run() -> NoReturn:
        while True:
            with contextlib.suppress(OSError):
                channel.send(Heartbeat())
            time.sleep(_BEAT_SECONDS)

    channel.socket.settimeout(SILENCE_SECONDS)
    threading.Thread(target=run, daemon=True).start()


def _loss(process: int, error: OSError) -> Unavailable:
    how = f"sent no heartbeat for {SILENCE_SECONDS:g} s" if isinstance(error, TimeoutError) else "ended"
    return Unavailable(f"process {process} was lost (it {how}), and a fixed mesh needs all of them; restart them all")


def _settle(future: Future, value: Any) -> None:
    with contextlib.suppress(InvalidStateError):  # the first one counts
        future.set_result(value)
