"""What a leader and its members tell each other. The first message on a channel says which kind of channel it is.

control   Offer, then Heartbeat and Order in turn; Signalled from the member, or Dismissed from the leader
steps     Attach, (FreePort, Build,) Ready, then Step, Collect and Result; Failed from the member at any point
file      Read, then Results, or Failed
"""

from typing import Any

import numpy as np

from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.base.sizes import format_size
from jaxllm.cluster.channel import Message, Natural
from jaxllm.engine.step import Description, Limits
from jaxllm.mesh.hosts import Culprit, describe_error

MISSED_HEARTBEATS = 5  # in a row, after which a member, its child process or its leader counts as lost


def silent_for(heartbeat_interval: float) -> str:
    return f"sent no heartbeat for {MISSED_HEARTBEATS * heartbeat_interval:g} s"


class Failed(Message, frozen=True):
    reason: str
    invalid: bool = False  # the options or the model are wrong, so another try will not help
    culprit: Natural | None = None  # the process that it happened in, if not the sender
    unreachable: bool = False  # the processes could not reach each other


class Unreachable(JaxllmError):
    """A process could not join the others. It is raised from the error that says why."""


def failure(error: BaseException) -> Failed:
    """The report of an exception, for another process."""
    if unreachable := isinstance(error, Unreachable):
        error = error.__cause__ or error
    culprit = error.__cause__ if isinstance(error.__cause__, Culprit) else None
    reason = culprit.reason if culprit else describe_error(error)
    reason = reason.encode(errors="backslashreplace").decode()  # it may quote a path that is not UTF-8
    return Failed(reason, isinstance(error, InvalidArgument), culprit.process if culprit else None, unreachable)


class Hardware(Message, frozen=True):
    platform: str
    memories: tuple[int, ...]  # bytes, for each device
    speed: float  # bytes of weights that one device gets through in a second

    def __str__(self) -> str:
        memory, speed = format_size(sum(self.memories)), format_size(self.speed)
        return f"{len(self.memories)} {self.platform} devices with {memory}, each at {speed}/s"


class Offer(Message, frozen=True):
    """Opens a member's control channel."""

    name: str
    instance: str  # tells a member that reconnects from another of its name
    heartbeat_interval: float
    hardware: Hardware | None = None  # for the leader to choose a mesh by; a fixed mesh has no choice to make
    advertise_host: str | None = None


class Heartbeat(Message, frozen=True):
    step_seconds: float = 0.0
    ended: str | None = None  # the ticket of a runner that is gone


class Order(Message, frozen=True):
    """To a member: run one runner with this ticket, or none. It also answers each heartbeat."""

    ticket: str | None


class Signalled(Message, frozen=True):
    """From a member that got SIGINT or SIGTERM."""

    signal: int


class Dismissed(Message, frozen=True):
    """To a member: the server has stopped, so exit."""

    failed: Failed | None


class Attach(Message, frozen=True):
    """Opens a channel for steps. A ticket is good for one place in one mesh."""

    ticket: str


class FreePort(Message, frozen=True):
    """From a worker's child process: where it could run JAX's coordinator."""

    port: int


class SharedFolder(Message, frozen=True):
    """The files that a leader serves of one folder."""

    name: str
    files: dict[str, tuple[int, int]]  # size and time of change


class Build(Message, frozen=True):
    """To a worker's child process: the model, and its place in the mesh."""

    options: dict[str, Any]
    shared: dict[str, SharedFolder]  # by the option that names the folder
    coordinator: str
    address: str  # its own, as the others reach it
    index: int
    devices: tuple[int, ...]  # how many each process gives
    digest: str | None  # of the manifest that the leader saw at the model's URL
    seconds: float  # that are left for loading


class Ready(Message, frozen=True):
    limits: Limits
    description: Description


class Collect(Message, frozen=True):
    """To every runner: what the devices do depends on the order of `submit` and `collect`, so both are repeated."""

    reply: bool  # every process gets the same result, so only one sends it back


class Result(Message, frozen=True):
    array: np.ndarray


class Read(Message, frozen=True):
    """Opens a channel that is answered with the bytes, as `Result`s."""

    folder: str
    file: str
    span: range
