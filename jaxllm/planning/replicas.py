"""Compares ways to use the same hosts: one mesh of them all, or several replicas that each hold the whole model.

Splitting a model can shorten one stream's wait for a token, at the price of exchanges between hosts. Replicas exchange
nothing, but each reads all the weights for only its part of the streams, and has less room for the KV cache.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.models.config import ModelConfig
from jaxllm.planning.capacity import Device, Placement, choose_mesh
from jaxllm.planning.speed import Cluster, decode_rate, quickest

MANY_STREAMS = 64  # over all replicas; by default one engine runs no more at once on CPUs
_HOSTS_EACH = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Replica:
    hosts: tuple[Hashable, ...]
    cluster: Cluster  # of its own devices, which `placement` indexes
    placement: Placement


@dataclass(frozen=True)
class Fleet:
    """A number of replicas on all the hosts. If any cannot hold the model, it has none, and no estimates."""

    count: int
    replicas: tuple[Replica, ...] = ()
    latency: float = float("inf")  # seconds for a token of a lone stream, on the slowest replica
    throughput: float = 0.0  # tokens a second, with MANY_STREAMS dealt out evenly

    @property
    def fits(self) -> bool:
        return bool(self.replicas)

    @property
    def roomy(self) -> bool:
        return self.fits and all(replica.placement.roomy for replica in self.replicas)


@dataclass(frozen=True)
class Comparison:
    fleets: tuple[Fleet, ...]  # fewest replicas first
    auto: int  # the most that are all roomy, or else 1

    @property
    def for_latency(self) -> Fleet:
        return min(self.fleets, key=lambda fleet: (not fleet.roomy, fleet.latency, -fleet.throughput))

    @property
    def for_throughput(self) -> Fleet:
        return min(self.fleets, key=lambda fleet: (not fleet.roomy, -fleet.throughput, fleet.latency))


def share_out(memories: dict[Hashable, int], count: int) -> list[tuple[Hashable, ...]]:
    """Hosts for `count` replicas. In each round, the largest host left goes to the one with the least memory."""
    hosts, order = sorted(memories, key=lambda host: -memories[host]), {host: n for n, host in enumerate(memories)}
    groups: list[list[Hashable]] = [[] for _ in range(count)]
    for first in range(0, len(hosts), count):
        poorest = sorted(groups, key=lambda group: sum(memories[host] for host in group))
        for group, host in zip(poorest, hosts[first : first + count], strict=False):
            group.append(host)
    return [tuple(sorted(group, key=order.__getitem__)) for group in groups]


def beside_draft(devices: Sequence[Device], draft_bytes: int) -> list[Device]:
    """What a draft model on the first device leaves."""
    return [replace(devices[0], memory=max(devices[0].memory - draft_bytes, 0)), *devices[1:]]


def compare_replicas(config: ModelConfig, options: Options, cluster: Cluster, draft_bytes: int = 0) -> Comparison:
    """The numbers of replicas worth a look, up to the first that does not fit. Each has its own draft model."""
    hosts: dict[Hashable, list[Device]] = {}
    for device in cluster.devices:
        hosts.setdefault(device.host, []).append(device)
    memories = {host: sum(device.memory for device in own) for host, own in hosts.items()}

    @cache
    def mesh_for(devices: tuple[Device, ...]) -> Placement | None:
        """Like a leader, this drops `stage_layers` where the devices cannot follow it."""
        spares = len({device.memory for device in devices}) > 1
        left = beside_draft(devices, draft_bytes)
        for layers in dict.fromkeys((options.stage_layers, None)):
            with contextlib.suppress(InvalidArgument):
                return choose_mesh(config, replace(options, stage_layers=layers), left, spares)
        return None

    def meshes(count: int) -> Iterator[tuple[tuple[Hashable, ...], Placement | None]]:
        for group in share_out(memories, count):  # hosts are renumbered, so that like groups are planned once
            yield group, mesh_for(tuple(replace(d, host=n) for n, host in enumerate(group) for d in hosts[host]))

    def fleet(count: int) -> Fleet:
        replicas = []
        for group, placement in meshes(count):
            if not placement:
                return Fleet(count)
            own = beside_draft([device for host in group for device in hosts[host]], draft_bytes)
            replicas.append(_replica(config, options, group, replace(cluster, devices=own), placement))
        return _estimate(config, options, replicas)

    auto = next((n for n in range(len(hosts), 1, -1) if all(mesh and mesh.roomy for _, mesh in meshes(n))), 1)
    fleets = []
    for count in sorted({1, min(2, len(hosts)), auto, *(len(hosts) // each for each in _HOSTS_EACH)} - {0}):
        fleets.append(fleet(count))
        if count >= auto and not fleets[-1].fits:
            break
    return Comparison(tuple(fleets), auto)


def _replica(
    config: ModelConfig, options: Options, hosts: tuple[Hashable, ...], cluster: Cluster, placement: Placement
) -> Replica:
    if len(hosts) > 1:
        if options.stage_layers and tuple(options.stage_layers) != placement.stage_layers:
            options = replace(options, stage_layers=None)
        return Replica(hosts, cluster, quickest(config, options, cluster, placement))
    if cluster.devices[0].platform == "cpu":  # a lone CPU host's mesh has all its cores, however few devices it uses
        gain = len(cluster.devices) / placement.shape.size
        cluster = replace(cluster, devices=[replace(device, speed=device.speed * gain) for device in cluster.devices])
    return Replica(hosts, cluster, placement)


def _estimate(config: ModelConfig, options: Options, replicas: Sequence[Replica]) -> Fleet:
    def rate(replica: Replica, streams: int) -> float:
        return decode_rate(config, options, replica.cluster, replica.placement, streams) if streams else 0.0

    each, more = divmod(MANY_STREAMS, len(replicas))
    total = sum(rate(replica, each + (index < more)) for index, replica in enumerate(replicas))
    return Fleet(len(replicas), tuple(replicas), 1 / min(rate(replica, 1) for replica in replicas), total)
