"""The runner that a leader's engine uses: it repeats each call on every process of one mesh.

Each mesh has its own tickets and channels, so no result can cross from one to the next. A thread reads each channel
and queues what it hears for whoever waits: the policy while the mesh loads, and then the engine. The first loss, from
any thread, closes all the channels and makes every wait and every later call raise MeshLost.

Where the leader's own process has devices in the mesh, the engine's thread calls that runner directly. A channel to
itself would add two hand-overs of the GIL to every step.
"""

import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.cluster.members import Member
from jaxllm.cluster.messages import (
    Attach,
    Collect,
    Compiling,
    Draft,
    Failed,
    FreePort,
    LoadAdapter,
    Ready,
    Result,
    Surveyed,
    check_result,
)
from jaxllm.engine.engine import MeshLost
from jaxllm.engine.step import Description, Factors, Limits, Runner, Step
from jaxllm.mesh.net.channel import BadMessage, Channel, encode

T = TypeVar("T")


@dataclass(frozen=True)
class Loss:
    """Why a mesh ended."""

    reason: str
    culprit: Member | None = None
    crash: bool = True  # a request may have caused it
    failed: Failed | None = None  # the report of a member, if there was one


CLOSED = Loss("the server stopped", crash=False)

_COLLECT, _COLLECT_AND_REPLY = encode(Collect(reply=False)), encode(Collect(reply=True))
_CAUSE_SECONDS = 2.0  # that a failed collective waits to hear which loss caused it
# Added to the time for loading. From here, a process that is late and those that wait for it look the same, so it gets
# this long to report itself.
_REPORT_SECONDS = 2.0


class RemoteRunner:
    limits: Limits
    description: Description

    def __init__(self, members: Sequence[Member], load_timeout: float | None, step_timeout: float | None) -> None:
        """`members` are in the order of JAX's process index."""
        self.members = list(members)
        self.tickets = [secrets.token_hex(16) for _ in members]
        self.pids = [0] * len(members)
        self.compiling: set[int] = set()  # the processes that are ready, but lack some programs
        self.loss: Loss | None = None
        self.ended: Future[Loss] = Future()
        self._began, self._load_timeout, self._step_timeout = time.monotonic(), load_timeout, step_timeout
        self._heard: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()  # messages, each with its process
        self._lock = threading.Lock()  # guards `loss` and `_channels`
        self._channels: dict[int, Channel] = {}
        self._local: Runner | None = None
        self._compiled_at = 0.0
        self._in_flight: deque[Step] = deque()
        self._interrupted = False  # whether a crash met a step in flight

    def await_ready(self, local: Runner | None = None) -> None:
        """Wait until every process has loaded. With `local`, this process is the first of them, and has."""
        if local:
            self._local = local
            self._heard.put((0, Ready(local.limits, local.description)))
        ready = self.hear_all(Ready)[0]
        self.limits, self.description = ready.limits, ready.description

    def hear_all(self, kind: type[T]) -> list[T]:
        """One message from each process, within the time for loading."""
        heard: dict[int, T] = {}
        while late := [member for index, member in enumerate(self.members) if index not in heard]:
            left = self._load_timeout and max(self._began + self._load_timeout + _REPORT_SECONDS - time.monotonic(), 0)
            if not (news := self._next(kind, left)):
                names = ", ".join(repr(member.name) for member in late)
                reason = f"{names} did not finish loading within --load-timeout, which is {self._load_timeout:g} s"
                raise self._abandon(Loss(reason, late[0] if len(late) == 1 else None))
            heard[news[0]] = news[1]
        return [heard[index] for index in sorted(heard)]

    def send(self, index: int, message: Any) -> None:
        try:
            self._channels[index].send(message)
        except OSError:
            raise self._abandon(runner_lost(self.members[index])) from None

    def locally(self, call: Callable[..., T], *arguments: Any) -> T:
        """Make a call that uses the collectives. A lost member makes it fail too, and then the loss is the cause."""
        try:
            return call(*arguments)
        except Exception as error:
            if not isinstance(error, InvalidArgument) and wait([self.ended], _CAUSE_SECONDS).done:
                raise MeshLost(self._interrupted) from None
            raise

    def submit(self, step: Step) -> None:
        self._in_flight.append(step)
        frame = encode(step)
        for index in self._channels:
            self.send(index, frame)
        if self._local:
            self.locally(self._local.submit, step)

    def collect(self) -> np.ndarray:
        for index in self._channels:
            self.send(index, _COLLECT if index else _COLLECT_AND_REPLY)
        array = self.locally(self._local.collect) if self._local else self._result_of(self._in_flight[0])
        self._in_flight.popleft()
        return array

    def draft(self, step: Step) -> np.ndarray:
        if self._local:
            return self.locally(self._local.draft, step)
        self.send(0, Draft(step))
        return self._result_of(step)

    def load_adapter(self, slot: int, factors: Factors) -> None:
        frame = encode(LoadAdapter(slot, factors))
        for index in self._channels:
            self.send(index, frame)
        if self._local:
            self.locally(self._local.load_adapter, slot, factors)

    def close(self) -> None:
        """A local runner is left open: its process is about to exit, and a step in flight may never end."""
        self.lose(CLOSED)

    def read_from(self, channel: Channel, attach: Attach) -> None:
        """Read one process's channel until the mesh ends."""
        index = self.tickets.index(attach.ticket)
        with self._lock:
            if self.loss or self._channels.setdefault(index, channel) is not channel:
                return
        self.pids[index] = attach.pid
        channel.socket.settimeout(None)
        try:
            kinds = Result, FreePort, Surveyed, Ready, Compiling, Failed
            while not isinstance(message := channel.receive(*kinds), Failed):
                if not isinstance(message, Compiling):
                    self._heard.put((index, message))
                elif message.still:
                    self.compiling.add(index)
                else:
                    self._compiled_at = time.monotonic()
                    self.compiling.discard(index)
            member = self.members[
                index if message.culprit is None or message.culprit >= len(self.members) else message.culprit
            ]
            self.lose(Loss(f"{member} failed: {message.reason}", member, failed=message))
        except BadMessage as error:
            self.lose(_broke_protocol(self.members[index], error))
        except OSError:
            self.lose(runner_lost(self.members[index]))

    def lose(self, loss: Loss) -> None:
        """End the mesh. Any thread may, and the first reason counts."""
        with self._lock:
            if self.loss:
                return
            self._interrupted = loss.crash and bool(self._in_flight)
            self.loss = loss
            for channel in self._channels.values():
                channel.close()
        self._heard.put((0, None))  # wakes whoever waits
        self.ended.set_result(loss)

    def _result_of(self, step: Step) -> np.ndarray:
        """Compiling belongs to loading, and has its time limit."""
        while True:
            asked = time.monotonic()
            news = self._next(Result, self._step_timeout)
            loading = self._load_timeout and asked < self._began + self._load_timeout
            if news or not (loading and (self.compiling or self._compiled_at > asked)):
                break
        if not news:
            reason = f"the runners gave no result within --step-timeout, which is {self._step_timeout:g} s"
            raise self._abandon(Loss(reason))
        index, array = news[0], news[1].array
        try:
            check_result(self._channels[index], step, array)
        except BadMessage as error:
            raise self._abandon(_broke_protocol(self.members[index], error)) from None
        return array

    def _next(self, kind: type[T], timeout: float | None) -> tuple[int, T] | None:
        """The next message with its process, or None if the time ran out."""
        try:
            index, message = (0, None) if self.loss else self._heard.get(timeout=timeout)
        except queue.Empty:
            return None
        if not isinstance(message, kind):  # which is None once the mesh has ended, and that reason stands
            raise self._abandon(Loss(f"{self.members[index]} sent a message out of turn", self.members[index]))
        return index, message

    def _abandon(self, loss: Loss) -> MeshLost:
        self.lose(loss)
        return MeshLost(self._interrupted)


def runner_lost(member: Member) -> Loss:
    return Loss(f"{member} lost its runner", member)


def _broke_protocol(member: Member, error: BadMessage) -> Loss:
    return Loss(f"{member} broke the protocol: {error}", member)
