"""What a leader and its members tell each other. The first message on a channel says which kind of channel it is.

control   Offer, then Heartbeat and Order in turn; Signalled from the member, or Dismissed from the leader
steps     Attach, (FreePort, Build, (Surveyed, Build,)) Ready, then the calls of a Runner and Results; or Failed
inquiry   Inquiry, then Following
file      Read, then Results, or Failed

A field's annotation holds the values that its reader can act on, and a channel refuses any other.
"""

from dataclasses import astuple
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.base.sizes import format_size
from jaxllm.engine.step import ARRAYS, SAMPLE, Compiled, Description, Factors, Limits, Output, Step
from jaxllm.mesh.hosts import describe_error
from jaxllm.mesh.net.channel import Channel, Message, Natural
from jaxllm.mesh.net.peers import Culprit
from jaxllm.mesh.net.survey import Link

MISSED_HEARTBEATS = 5  # in a row, after which a member, its child process or its leader counts as lost

Name = Annotated[str, Meta(min_length=1, max_length=253)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]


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
    memories: tuple[Annotated[int, Meta(ge=0, le=2**60)], ...]  # bytes, for each device
    speed: Annotated[float, Meta(ge=1e-3, le=1e18)]  # bytes of weights that one device gets through in a second
    multiply: Annotated[float, Meta(ge=1e-3, le=1e18)]  # weights times tokens, likewise
    disk: Annotated[int, Meta(ge=0, le=2**60)] = 0  # bytes of packed slices that it may keep

    def __str__(self) -> str:
        memory, speed = format_size(sum(self.memories)), format_size(self.speed)
        return f"{len(self.memories)} {self.platform} devices with {memory}, each at {speed}/s"


class Offer(Message, frozen=True):
    """Opens a member's control channel."""

    name: Name
    instance: str  # tells a member that reconnects from another of its name
    heartbeat_interval: Annotated[float, Meta(ge=0.05, le=600)]
    hardware: Hardware | None = None  # for the leader to choose a mesh by; a fixed mesh has no choice to make
    advertise_host: Name | None = None
    # What its last leader knew, so that the next need not wait or measure.
    fellows: Natural = 0  # that leader's workers, who may come here too
    links: dict[str, Link] = {}  # noqa: RUF012 - msgspec copies it


class Heartbeat(Message, frozen=True):
    step_seconds: Seconds = 0.0
    ended: tuple[str, ...] = ()  # the tickets of runners that are gone
    draining: bool = False  # it will exit once it is ordered to run none


class Order(Message, frozen=True):
    """To a member: run a runner for each of these tickets, and no other. It also answers each heartbeat."""

    tickets: tuple[str, ...] = ()
    workers: Natural = 0  # that the leader has
    links: dict[str, Link] = {}  # noqa: RUF012 - of this member, by the others' names


class Inquiry(Message, frozen=True):
    """Opens a channel on which a worker asks one of its leaders how many follow it."""


class Following(Message, frozen=True):
    workers: Natural


class Signalled(Message, frozen=True):
    """From a member that got SIGINT or SIGTERM."""

    signal: Annotated[int, Meta(ge=1, le=64)]


class Dismissed(Message, frozen=True):
    """To a member: the server has stopped, so exit."""

    failed: Failed | None


class Attach(Message, frozen=True):
    """Opens a channel for steps. A ticket is good for one place in one mesh."""

    ticket: str
    pid: Annotated[int, Meta(ge=0, lt=2**31)] = 0


class FreePort(Message, frozen=True):
    """From a worker's child process: where it could run JAX's coordinator."""

    port: Annotated[int, Meta(ge=1, le=65535)]


class SharedFolder(Message, frozen=True):
    """The files that a leader serves of one folder."""

    name: str
    files: dict[str, tuple[Natural, int]]  # size and time of change
    gguf: str | None = None  # the first of them, if the model is a GGUF one


class Build(Message, frozen=True):
    """To a worker's child process: the model, and its place in the mesh."""

    options: dict[str, Any]
    shared: dict[str, SharedFolder]  # by the option that names the folder
    coordinator: str
    address: str  # its own, as the others reach it
    index: Natural
    devices: tuple[Annotated[int, Meta(ge=1)], ...]  # how many each process gives
    digest: str | None  # of the manifest that the leader saw at the model's URL
    seconds: Seconds  # that are left for loading
    survey: bool = False  # only join and measure the links; another Build will follow
    # "hurry": requests wait, so compile what they need as they need it. "rehearse": only fill the disk's caches.
    purpose: Literal["serve", "hurry", "rehearse"] = "serve"
    code_checksum: str = ""  # of the leader's architecture, unless that is built in. No code or module is ever sent

    def __post_init__(self) -> None:
        if self.index >= len(self.devices):
            raise ValueError(f"there is no process {self.index} among {len(self.devices)}")


class Surveyed(Message, frozen=True):
    """From a worker's child process: its link to each other process."""

    links: dict[int, Link]


class Ready(Message, frozen=True):
    limits: Limits
    description: Description

    def __post_init__(self) -> None:
        limits, layout = self.limits, self.limits.layout
        sizes = limits.pages, limits.max_context, limits.max_running, limits.max_step_tokens, limits.stages
        optional = limits.draft_context, limits.short_length, limits.adapters, limits.adapter_rank, *astuple(layout)
        in_range = min(sizes) > 0 and min(optional) >= 0 and max(*sizes, *optional) < 2**31
        tables = 0 < layout.tables <= limits.pages and (layout.full or not limits.draft_context)
        if not (in_range and tables and bool(layout.window) == bool(layout.sliding)):
            raise ValueError(f"no runner has {self.limits}")


class Compiling(Message, frozen=True):
    """From a worker's child process that is Ready before it has all its programs, and again once it has them."""

    still: bool


class Collect(Message, frozen=True):
    """To every runner: what the devices do depends on the order of `submit` and `collect`, so both are repeated."""

    reply: bool  # every process gets the same result, so only one sends it back


class Draft(Message, frozen=True):
    """To the first runner alone, which answers at once."""

    step: Step


class LoadAdapter(Message, frozen=True):
    slot: Natural
    factors: Factors


class Result(Message, frozen=True):
    array: np.ndarray


class Read(Message, frozen=True):
    """Opens a channel that is answered with the bytes, as `Result`s."""

    folder: str
    file: str
    span: range


def check_step(channel: Channel, step: Step) -> None:
    """A runner takes the arrays' bytes as they are, so another dtype would give wrong numbers and no error."""
    for name, spec in ARRAYS.items():
        array = getattr(step, name)
        if array.dtype != spec.dtype or array.ndim != len(spec.axes):
            raise channel.refuse(f"a step with {_describe(array)} as its {name}")


def check_result(channel: Channel, step: Step, array: np.ndarray) -> None:
    """It must be what the step's `output` names."""
    if step.output == Output.SAMPLES:
        answers = array.dtype == SAMPLE and array.shape == step.rows.shape
    elif step.output == Output.COMPILED:
        answers = array.dtype == np.int32 and array.shape == (1,) and array[0] in tuple(Compiled)
    else:
        answers = array.dtype == np.float32 and array.shape[:-1] == step.tokens.shape
    if not answers:
        raise channel.refuse(f"{_describe(array)}, which does not answer its step")


def check_piece(channel: Channel, array: np.ndarray, left: int) -> None:
    """Of a file, of which `left` bytes are still to come."""
    if array.dtype != np.uint8 or array.ndim != 1 or not 0 < len(array) <= left:
        raise channel.refuse(f"{_describe(array)} where up to {left} bytes were due")


def _describe(array: np.ndarray) -> str:
    return f"an array of {array.dtype.name} {list(array.shape)}"
