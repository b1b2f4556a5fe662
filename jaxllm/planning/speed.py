"""Predicts how fast a mesh decodes, from the pace of its devices and the latency and bandwidth between its hosts.

A device's part of a step takes the time to read its weights once, less the experts that no token chose, and to
multiply them with each further token. Each exchange adds one latency, and the time that its bytes need. Attention is
left out, so this holds for short contexts.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from jaxllm.base.options import Options
from jaxllm.mesh.net.survey import Link
from jaxllm.models.config import ModelConfig
from jaxllm.planning.capacity import Device, Placement, place, possible_shapes
from jaxllm.planning.footprint import Footprint

STREAMS = (1, 16)  # a mesh is judged by the geometric mean of its rates with so many
WITHIN_HOST = Link(5e-6, 2e10)
GFLOPS = 5e8  # as a `Pace.multiply`: a weight times a token is two operations


@dataclass(frozen=True)
class Pace:
    """What a device of speed 1 gets through in a second."""

    read: float  # bytes of weights
    multiply: float  # weights times tokens


@dataclass(frozen=True)
class Cluster:
    devices: Sequence[Device]
    pace: Pace
    link: Callable[[Hashable, Hashable], Link]  # between two hosts

    def worst_link(self, pairs: Iterable[tuple[Device, Device]]) -> Link:
        links = [WITHIN_HOST, *(self.link(a.host, b.host) for a, b in pairs if a.host != b.host)]
        return Link(max(link.latency for link in links), min(link.bandwidth for link in links))


def decode_rate(config: ModelConfig, options: Options, cluster: Cluster, placement: Placement, streams: int) -> float:
    """Tokens a second, over all streams. A pipeline divides them into a micro-batch for each stage."""
    shape, used = placement.shape, [cluster.devices[index] for index in placement.devices]
    stages = [used[first : first + shape.tensor] for first in range(0, shape.size, shape.tensor)]
    cost, last = Footprint(config, options, placement.plan, used[0].platform == "cpu"), shape.stages - 1
    batches = min(streams, shape.stages)
    tokens = streams / batches
    read, used_by_each = cost.experts_chosen(tokens), cost.experts_chosen(rank=0)
    busy, hops = [], 0.0
    for index, stage in enumerate(stages):
        # The first token to use a matrix is multiplied while it is read.
        further = max(tokens * cost.multiplied(index, used_by_each) - cost.multiplied(index, read), 0)
        seconds = cost.read(index, read) / cluster.pace.read + further / cluster.pace.multiply
        seconds /= min(device.speed for device in stage)
        if shape.tensor > 1:
            link = cluster.worst_link(itertools.combinations(stage, 2))
            seconds += cost.exchanges(index) * link.latency + tokens * cost.within_stage(index) / link.bandwidth
        if last:  # activations go to the next stage, and tokens from the last to the first
            link = cluster.worst_link(zip(stage, stages[(index + 1) % shape.stages], strict=True))
            hops += link.latency + (index < last) * tokens * cost.wire(config.hidden_size) / link.bandwidth
        busy.append(seconds)
    return streams / (hops + max(sum(busy), batches * max(busy)))


def quickest(config: ModelConfig, options: Options, cluster: Cluster, placement: Placement) -> Placement:
    """`placement`, or a mesh of the same devices whose stages span hosts, if it has as much room and is faster."""
    if options.mesh == str(placement.shape):
        return placement
    shapes = possible_shapes(config, options, placement.shape.size)
    others = [place(config, options, cluster.devices, shape, placement.devices) for shape in shapes]
    rivals = [other for other in others if other.crosses_hosts and other.fits and other.roomy >= placement.roomy]
    return max(
        [placement, *rivals],
        key=lambda mesh: math.prod(decode_rate(config, options, cluster, mesh, streams) for streams in STREAMS),
    )
