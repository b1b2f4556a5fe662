"""Measures the network between the processes of a mesh, before they load anything."""

import os
import select
import statistics
import time
from typing import Annotated

from msgspec import Meta

from jaxllm.base.sizes import format_size
from jaxllm.mesh.net.channel import Channel, Message
from jaxllm.mesh.net.peers import Culprit, Peers

_PINGS = 100
_SIZES = (0, 1 << 16, 1 << 18, 1 << 20, 1 << 22)
_SPIN_SECONDS = 0.002
_ENOUGH_SECONDS = 0.03  # of pings, or of one transfer


class Link(Message, frozen=True):
    """The way between two hosts."""

    latency: Annotated[float, Meta(ge=0, le=1e3)]  # seconds, one way
    bandwidth: Annotated[float, Meta(ge=1, le=1e15)]  # bytes a second

    def __str__(self) -> str:
        return f"{1000 * self.latency:.3g} ms each way and {format_size(self.bandwidth)}/s"


def survey(peers: Peers, processes: tuple[int, ...]) -> dict[int, Link]:
    """This process's link to each other one. All of `processes` call it, and each is in one pair at a time."""
    index, links = processes.index(peers.process), {}
    for turn in range(1, 1 << (len(processes) - 1).bit_length()):
        if (partner := index ^ turn) < len(processes):
            channel = peers.open(other := processes[partner], "survey")
            try:
                links[other] = _measure(channel) if index < partner else _answer(channel)
            except OSError as error:
                raise peers.lost(Culprit(other, str(error)))  # noqa: B904 - it has its cause
            finally:
                channel.close()
    return links


def _measure(channel: Channel) -> Link:
    """Each probe is a byte that says its size, and then so many zeros. The answer is one byte. Neither is encrypted."""

    def round_trip(index: int = 0) -> float:
        probe, began = bytes([index]) + bytes(_SIZES[index]), time.perf_counter()
        channel.socket.sendall(probe)
        _next_byte(channel)
        return time.perf_counter() - began

    round_trip()  # the other side may still be with its previous partner
    trips = [round_trip() for _ in range(3)]
    while len(trips) < _PINGS and sum(trips) < _ENOUGH_SECONDS:
        trips.append(round_trip())
    trip, index = statistics.quantiles(trips, method="inclusive")[0], 1  # a busy host only ever adds time
    while round_trip(index) - trip < _ENOUGH_SECONDS and index + 1 < len(_SIZES):  # which also opens TCP's window
        index += 1
    seconds = min(round_trip(index) for _ in range(2))
    channel.socket.sendall(bytes([len(_SIZES)]))
    channel.send(link := Link(trip / 2, _SIZES[index] / max(seconds - trip, seconds / 2)))
    return link


def _answer(channel: Channel) -> Link:
    buffer = bytearray(_SIZES[-1])
    while (index := _next_byte(channel)) < len(_SIZES):
        left = _SIZES[index]
        while left and (count := channel.socket.recv_into(buffer, left)):
            left -= count
        channel.socket.sendall(b"\0")
    return channel.receive(Link)


def _next_byte(channel: Channel) -> int:
    """It spins first, as the links do: waking a thread can take longer than the network."""
    waiting, until = select.poll(), time.perf_counter() + _SPIN_SECONDS
    waiting.register(channel.socket, select.POLLIN)
    while not waiting.poll(0) and time.perf_counter() < until:
        os.sched_yield()
    if not (byte := channel.socket.recv(1)):
        raise ConnectionError("it closed the connection")
    return byte[0]
