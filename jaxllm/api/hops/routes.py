"""Which server runs which layers. Nothing here talks to one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc.connection import Connection
from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.splits import check_layers

GivenRoute = list[tuple[str, range | None]]


@dataclass(frozen=True, eq=False)
class Peer:
    """One run of a server, as it was when it was asked. No later one at its address takes its calls."""

    address: str
    connection: Connection
    layers: range
    runtime: pb.Runtime
    max_context: int  # of a session
    hop_seconds: float = 0.0  # for one token through no layers: the round trip, and what any step costs
    layer_seconds: float = 0.0
    instance: str = ""


class Hop(NamedTuple):
    peer: Peer
    layers: range


def shown(layers: range) -> str:
    return f"{layers.start}:{layers.stop}"


def holds(held: range, layers: range) -> bool:
    """An empty range at 0 stands for the embedding, and one at the model's end for the head."""
    return held.start <= layers.start and layers.stop <= held.stop


def quickest(peers: Sequence[Peer], layers: range) -> list[Hop] | None:
    """For one token. Costs are linear, so a hop gains nothing by ending anywhere but at an end of some peer's range."""
    if not layers:
        hops = [Hop(peer, layers) for peer in peers if holds(peer.layers, layers)]
        return [min(hops, key=_seconds)] if hops else None
    ends = {end for peer in peers for end in (peer.layers.start, peer.layers.stop) if end in layers[1:]}
    best: dict[int, list[Hop]] = {layers.start: []}  # from the first layer up to each end
    for stop in sorted(ends | {layers.stop}):
        routes = [
            [*route, Hop(peer, range(start, stop))]
            for start, route in best.items()
            for peer in peers
            if holds(peer.layers, range(start, stop))
        ]
        if routes:
            best[stop] = min(routes, key=lambda route: (sum(map(_seconds, route)), len(route)))
    return best.get(layers.stop)


def gaps(held: Iterable[range], layers: range) -> str:
    covered = {layer for own in held for layer in own}
    wanted = layers or range(first := max(layers.start - 1, 0), first + 1)
    runs = [[*run] for there, run in groupby(wanted, covered.__contains__) if not there]
    return ", ".join(shown(range(run[0], run[-1] + 1)) for run in runs)


def read_route(route: Any, addresses: Sequence[str]) -> GivenRoute:
    expected = 'a list of addresses, or of pairs such as ("a:50051", "0:15")'
    if not isinstance(route, list | tuple) or not route:
        raise refuse("route", expected, route)
    given: GivenRoute = []
    for entry in route:
        if isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[0], str):
            given.append((entry[0], check_layers("the layers in a route", entry[1])))
        elif isinstance(entry, str):
            given.append((entry, None))
        else:
            raise refuse("route", expected, route)
        if given[-1][0] not in addresses:
            raise _wrong(f"has {given[-1][0]!r}, which is not among the chain's servers: {', '.join(addresses)}")
    return given


def follow(given: GivenRoute, peers: Mapping[str, Peer], layers: range) -> list[Hop]:
    """The part of a caller's route that has these layers.

    A server with no range given goes as far as it can, but leaves at least a layer to each that follows.
    """
    for address, own in given:
        if own and not holds(held := peers[address].layers, own):
            raise _wrong(f"gives layers {shown(own)} to {address}, which holds {shown(held)}")
    offers = [(peers[address], own or peers[address].layers, own is not None) for address, own in given]
    if not layers:
        hops = [Hop(peer, layers) for peer, own, _ in offers if holds(own, layers)][:1]
    else:
        offers = [offer for offer in offers if offer[1].start < layers.stop and layers.start < offer[1].stop]
        hops, stop = [], layers.stop
        for index, (peer, own, fixed) in reversed([*enumerate(offers)]):
            before = offers[index - 1] if index else None
            start = own.start if fixed or not before else before[1].stop if before[2] else min(before[1].stop, stop - 1)
            hops.insert(0, Hop(peer, range(max(start, own.start, layers.start), min(stop, own.stop))))
            stop = layers.stop if before and before[2] else hops[0].layers.start
    if (missing := gaps([own for _, own, _ in offers], layers)) and (layers or not hops):
        raise _wrong(f"has no server for layers {missing}")
    if [layer for hop in hops for layer in hop.layers] != [*layers] or (layers and not all(hop.layers for hop in hops)):
        raise _wrong(f"must run each of layers {shown(layers)} once, in order, and give each of its servers some")
    return hops


def _seconds(hop: Hop) -> float:
    return hop.peer.hop_seconds + len(hop.layers) * hop.peer.layer_seconds


def _wrong(problem: str) -> InvalidArgument:
    return InvalidArgument(f"route {problem}; Chain.route() gives one that works", param="route")
