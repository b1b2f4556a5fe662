"""What the processes of a cluster tell each other, besides `Step`s."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxllm.base.sizes import format_size
from jaxllm.engine.step import Description, Limits

MISSED_HEARTBEATS = 5  # in a row, after which a worker, its runner or its leader counts as lost


@dataclass(frozen=True)
class Collect:
    """To every runner: what the devices do depends on the order of `submit` and `collect`, so both are repeated."""


@dataclass(frozen=True)
class Result:
    array: np.ndarray


@dataclass(frozen=True)
class Failed:
    reason: str
    invalid: bool = False  # the options or the model are wrong, so another try will not help
    culprit: int | None = None  # the process that it happened in, if not the sender
    apart: bool = False  # the processes could not reach each other


@dataclass(frozen=True)
class Leaving:
    signal: int = 0  # that the sender got


@dataclass(frozen=True)
class Hardware:
    platform: str
    memories: tuple[int, ...]  # bytes, for each device
    speed: float  # bytes of weights that one device gets through in a second

    def __str__(self) -> str:
        memory, speed = format_size(sum(self.memories)), format_size(self.speed)
        return f"{len(self.memories)} {self.platform} devices with {memory}, each at {speed}/s"


@dataclass(frozen=True)
class Offer:
    """Opens a worker's channel."""

    name: str
    instance: str  # tells a worker that reconnects from another of its name
    hardware: Hardware
    heartbeat_interval: float
    advertise_host: str | None


@dataclass(frozen=True)
class Heartbeat:
    step_seconds: float = 0.0
    ended: str | None = None  # the ticket of a runner that is gone


@dataclass(frozen=True)
class Order:
    """To a worker: run one runner with this ticket, or none. It also answers each heartbeat."""

    ticket: str | None


@dataclass(frozen=True)
class Attach:
    """Opens a runner's channel. A ticket is good for one place in one mesh."""

    ticket: str
    free_port: int


@dataclass(frozen=True)
class SharedFolder:
    """The files that a leader serves of one folder."""

    name: str
    files: dict[str, tuple[int, ...]]  # size and time of change


@dataclass(frozen=True)
class Build:
    """To a runner: its place in the mesh."""

    options: dict[str, Any]
    shared: dict[str, SharedFolder]  # by the option that names the folder
    coordinator: str
    address: str  # its own, as the others reach it
    index: int
    devices: tuple[int, ...]  # how many each process gives
    digest: str | None  # of the manifest that the leader saw at the model's URL
    seconds: float  # that are left for loading


@dataclass(frozen=True)
class Ready:
    limits: Limits
    description: Description


@dataclass(frozen=True)
class Read:
    """Opens a channel that is answered with the bytes, as `Result`s."""

    folder: str
    file: str
    span: range
