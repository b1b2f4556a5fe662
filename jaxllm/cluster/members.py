"""What a leader knows of its members, and the mesh that it would make of workers.

A new mesh recomputes every request and has an empty prefix cache, so a worker has to earn it. It is *settled* once it
has been connected for a few heartbeats, and only then may it change a running mesh. Each fault doubles that wait, and
steady service clears the record. A worker that keeps failing is not *trusted*: until it settles, it is used only if the
model needs it.
"""

import contextlib
import ipaddress
import itertools
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.cluster.messages import Hardware, Offer
from jaxllm.mesh.net.channel import Channel, Message
from jaxllm.mesh.net.survey import Link
from jaxllm.models.config import ModelConfig
from jaxllm.planning.capacity import Device, Share, choose_mesh
from jaxllm.planning.speed import Cluster, Pace, quickest

# In heartbeats of the worker.
SETTLE = 3  # before a new worker may interrupt a running mesh; each fault doubles it
STEADY = 30  # of service since its last fault, after which its faults are forgotten

MAX_DOUBLINGS = 8
SAME_SPEED = 0.75  # of the fastest; a smaller difference may be noise, and equal stages waste no memory


@dataclass(eq=False)
class Member:
    """A worker, or a process of a fixed mesh."""

    name: str
    title: str  # in logs and errors
    offer: Offer
    channel: Channel | None = None  # for control; None is offline
    gone: str = ""  # why it is offline
    tickets: tuple[str, ...] = ()  # of its runners
    draining: bool = False
    pid: int = 0  # of the runner that has the layers
    layers: range = range(0)
    step_seconds: float = 0.0
    since: float = 0.0  # when it joined, or had its last fault
    serving_since: float | None = None
    faults: int = 0
    unreachable: bool = False  # it could not meet the others, which another try is unlikely to change
    served: float = 0.0  # seconds, in the meshes that have ended since its last fault
    ends: tuple[str, str] = ("", "")  # the addresses of its channel: the leader's, then its own
    links: dict[str, Link] = field(default_factory=dict)  # to other workers, by their names

    def __str__(self) -> str:
        return self.title

    @property
    def hardware(self) -> Hardware:
        return self.offer.hardware or Hardware("none", (), 0.0, 0.0)

    @property
    def settled(self) -> bool:
        doublings = MAX_DOUBLINGS if self.unreachable else min(self.faults, MAX_DOUBLINGS)
        wait = SETTLE * self.offer.heartbeat_interval * 2**doublings
        return self.serving_since is not None or time.monotonic() - self.since >= wait

    @property
    def trusted(self) -> bool:
        return self.settled or (self.faults < 2 and not self.unreachable)

    def send(self, message: Message) -> None:
        if self.channel:
            with contextlib.suppress(OSError):  # the channel's own thread will notice
                self.channel.send(message)

    def stand_down(self, fault: bool) -> None:
        """Record that it is no longer in a mesh, and whether that was its fault."""
        now = time.monotonic()
        self.served += 0 if self.serving_since is None else now - self.serving_since
        if self.served > STEADY * self.offer.heartbeat_interval:
            self.faults = 0
        self.layers, self.pid, self.step_seconds, self.serving_since = range(0), 0, 0.0, None
        if fault and now - self.since > self.offer.heartbeat_interval:  # a death shows on both channels
            self.faults, self.since, self.served = self.faults + 1, now, 0.0

    def status(self) -> dict[str, Any]:
        """The fields of a Worker message. A spare is online, with no layers."""
        joining = self.serving_since is None and (self.layers or not self.settled)
        state = "draining" if self.draining else "joining" if joining else "online"
        return {
            "name": self.name,
            "state": state if self.channel else "offline",
            "devices": len(self.hardware.memories),
            "first_layer": self.layers.start,
            "layer_count": len(self.layers),
            "memory_bytes": sum(self.hardware.memories),
            "step_seconds": self.step_seconds,
            "runner_pid": self.pid,
        }


@dataclass(frozen=True)
class Seat:
    """A worker's part of a mesh."""

    member: Member
    devices: int
    layers: range
    address: str
    weights: int  # bytes, over those devices
    kv_per_token: int


@dataclass(frozen=True)
class Assignment:
    options: Options  # with the mesh and the layers of each stage
    seats: tuple[Seat, ...]  # in the order of the mesh
    cost: tuple[int, ...]  # lower is better. It says which workers to use, and so leaves their links out
    offered: tuple[Member, ...]  # the workers that the seats were chosen from
    unsurveyed: bool  # with more known of the links, the same seats may get another mesh
    ample: bool  # it is the mesh that was asked for, if any was, and has room for a fair KV cache
    kv_tokens: int  # that the planner sees room for

    @property
    def members(self) -> list[Member]:
        return [seat.member for seat in self.seats]

    @property
    def seating(self) -> list[tuple[Member, int]]:
        """What processes cannot change once they have joined jax.distributed."""
        return [(seat.member, seat.devices) for seat in self.seats]


def assign(config: ModelConfig, options: Options, members: Sequence[Member], draft_bytes: int = 0) -> Assignment:
    """The best mesh of these workers, or InvalidArgument. `mesh` and `stage_layers` are preferences.

    Any of them may come to be the mesh's first, so each keeps room for the draft model.
    """
    error = InvalidArgument("no worker is connected")
    # A mesh has devices of one platform, and any accelerator beats CPUs.
    for platform in sorted({member.hardware.platform for member in members}, key=lambda name: name == "cpu"):
        alike = [member for member in members if member.hardware.platform == platform]
        for layers in dict.fromkeys((options.stage_layers, None)):
            try:
                return _assign(config, options, replace(options, stage_layers=layers), alike, draft_bytes)
            except InvalidArgument as refusal:
                error = refusal
    raise error


def _assign(
    config: ModelConfig, wanted: Options, options: Options, members: Sequence[Member], draft_bytes: int
) -> Assignment:
    pace = max((member.hardware for member in members), key=lambda hardware: hardware.speed)
    fastest = pace.speed
    devices, owners = [], []
    for member in sorted(members, key=lambda member: member.name):  # the same workers get the same slices again
        hardware = member.hardware
        speed = 1.0 if hardware.speed >= SAME_SPEED * fastest else hardware.speed / fastest
        memories = [max(memory - draft_bytes * (index == 0), 0) for index, memory in enumerate(hardware.memories)]
        devices += [Device(memory, member.name, hardware.platform, speed) for memory in memories]
        owners += [member] * len(hardware.memories)
    placement = choose_mesh(config, options, devices, spares=True)
    cost = (devices[0].platform == "cpu", str(placement.shape) != wanted.mesh, options != wanted, *placement.rank)
    seated: dict[Hashable, Member] = {owners[index].name: owners[index] for index in placement.devices}
    known = all(b.name in a.links for a, b in itertools.permutations(seated.values(), 2))
    # What a socket shows says little of NCCL's links, and Gloo adds much of its own to each exchange.
    weighed = devices[0].platform == "cpu" and options.links != "xla"
    if weighed and known:
        cluster = Cluster(devices, Pace(fastest, pace.multiply), lambda a, b: seated[a].links[seated[b].name])
        placement = quickest(config, options, cluster, placement)
    held: dict[Member, list[Share]] = {}
    for index, share in zip(placement.devices, placement.shares, strict=True):
        held.setdefault(owners[index], []).append(share)
    seats = tuple(_seat(member, shares, _address(member, members)) for member, shares in held.items())
    ample = placement.roomy and (wanted.mesh is None or not cost[1])
    options = replace(options, mesh=str(placement.shape), stage_layers=placement.stage_layers)
    return Assignment(options, seats, cost, tuple(members), weighed and not known, ample, placement.kv_tokens)


def _seat(member: Member, shares: list[Share], address: str) -> Seat:
    layers = range(shares[0].layers.start, shares[-1].layers.stop)
    weights, kv = sum(share.weights for share in shares), sum(share.kv_per_token for share in shares)
    return Seat(member, len(shares), layers, address, weights, kv)


def _address(member: Member, members: Sequence[Member]) -> str:
    """A worker that joined over loopback is on the leader's host, so the others reach it as they reach the leader."""
    if member.offer.advertise_host:
        return member.offer.advertise_host
    choices = (member.ends[1], *(other.ends[0] for other in members))
    return next((address for address in choices if not ipaddress.ip_address(address).is_loopback), choices[0])
