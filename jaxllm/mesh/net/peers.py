"""One process's connections to the others of its mesh.

Each pair has a control channel, which carries small values and heartbeats. It is what tells a lost peer from a slow
one: a process that loads or compiles for an hour still sends heartbeats, so the others wait for it. More channels
between the two are opened by name, for the devices' links and for measuring.
"""

import contextlib
import ctypes
import secrets
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.mesh.net.channel import BadMessage, Channel, Message, Natural
from jaxllm.mesh.net.handshake import Listener, connect

BEATS = 20  # that are sent in the time after which a silent peer counts as lost

_CONTROL = "control"
_NEWS_SECONDS = 0.5  # for a control channel to show the loss that another channel has just shown


class Culprit(Exception):
    """Which process is to blame, and for what. An error that the other processes raise has it as its `__cause__`."""

    def __init__(self, process: int, reason: str) -> None:
        super().__init__(process, reason)
        self.process, self.reason = process, reason


class Card(Message, frozen=True):
    """How to call a process."""

    host: str
    port: int
    secret: str


class Hello(Message, frozen=True):
    process: Natural
    name: str  # of the channel


class Value(Message, frozen=True):
    data: bytes | None  # None is a heartbeat


@dataclass
class _Peer:
    channel: Channel
    values: deque[bytes] = field(default_factory=deque)  # that it has sent
    outbox: deque[bytes] = field(default_factory=deque)  # a value leaves it once the system has taken it
    heard: float = field(default_factory=time.monotonic)
    missed: int = 0  # heartbeats since then. Unlike a clock, the count pauses when this process does
    ended: str = ""  # how its channel did


class Peers:
    def __init__(self, process: int, address: str, patience: float, token: str = "") -> None:
        """Listens at `address`. A caller must know the `card`, and the `token`, which is on no card.

        With a token, every channel is encrypted.
        """
        self.process, self.patience, self._interval = process, patience, patience / BEATS
        self.alarm = ctypes.c_int(0)  # set while a peer counts as lost, for native code that waits
        self.encrypted = bool(token)
        self._token, secret = token, secrets.token_hex(16)
        self._changed = threading.Condition()
        self._cards: Mapping[int, Card] = {}
        self._peers: dict[int, _Peer] = {}
        self._arrived: dict[Hello, Channel] = {}
        self._failure: Culprit | None = None
        self.card = Card(address, Listener(address, 0, token, self._admit, secret=secret).port, secret)

    def meet(self, cards: Mapping[int, Card]) -> None:
        """Every process calls it once, at about the same time, with the cards of all."""
        self._cards = cards
        threading.Thread(target=self._watch, name="jaxllm-peers", daemon=True).start()
        for other in sorted(cards.keys() - {self.process}):
            peer = _Peer(self.open(other, _CONTROL))
            peer.channel.socket.settimeout(None)
            with self._changed:
                self._peers[other] = peer
            for work in (self._read, self._write):
                threading.Thread(target=work, args=(peer,), name="jaxllm-peer", daemon=True).start()

    def open(self, other: int, name: str) -> Channel:
        """A new channel, whose other end `other` gets by the same call. It times out when a peer would be lost."""
        if other > self.process:
            with self._changed:
                if not self._changed.wait_for(lambda: Hello(other, name) in self._arrived, self.patience):
                    raise self.lost(Culprit(other, f"it did not call {self.card.host} within {self.patience:g} s"))
                channel = self._arrived.pop(Hello(other, name))
        else:
            card = self._cards[other]
            try:
                channel = connect((card.host, card.port), self._token, self.patience, secret=card.secret)
                channel.send(Hello(self.process, name))
            except (OSError, InvalidArgument) as error:
                reason = f"it cannot be reached at {card.host} port {card.port}: {error}"
                raise self.lost(Culprit(other, reason))  # noqa: B904 - it has its cause
        channel.socket.settimeout(self.patience)
        return channel

    def gather(self, data: bytes) -> dict[int, bytes]:
        """Each process's data. It waits for as long as the others live."""
        with self._changed:
            for peer in self._peers.values():
                peer.outbox.append(data)
            self._changed.notify_all()
            self._changed.wait_for(self._gathered)
            if self._failure or not all(peer.values for peer in self._peers.values()):
                raise self.lost()
            return {self.process: data} | {other: peer.values.popleft() for other, peer in self._peers.items()}

    def culprit(self) -> Culprit | None:
        """After a failure: the peer that was first to end or fall silent, if any has."""
        with self._changed:
            return self._failure or self._changed.wait_for(self._first_gone, _NEWS_SECONDS)

    def lost(self, suspect: Culprit | None = None) -> Unavailable:
        """The error for a failure, which later calls of `gather` raise too.

        A process that loses one peer hangs up on the rest, so the `suspect` is blamed only if all peers are there.
        """
        with self._changed:
            self._failure = culprit = self.culprit() or suspect
        who = f"process {culprit.process}" if culprit else "a process"
        error = Unavailable(f"{who} was lost: {culprit.reason if culprit else 'it stopped answering for a while'}")
        error.__cause__ = culprit
        return error

    def _gathered(self) -> bool:
        """Whether there is no more to wait for."""
        late = [other for other, peer in self._peers.items() if peer.outbox or not peer.values]
        return bool(self._failure) or not late or any(map(self._loss, late))

    def _loss(self, other: int, beats: int = BEATS) -> str:
        peer = self._peers[other]
        return peer.ended or (f"it sent no heartbeat for {self.patience:g} s" if peer.missed >= beats else "")

    def _first_gone(self) -> Culprit | None:
        """Another process may have run out of patience a little sooner than this one."""
        gone = [other for other in self._peers if self._loss(other, BEATS - 2)]
        first = min(gone, key=lambda other: self._peers[other].heard, default=None)
        return None if first is None else Culprit(first, self._loss(first, 0))

    def _admit(self, channel: Channel) -> None:
        hello = channel.receive(Hello)
        with self._changed:
            self._arrived[hello] = channel.moved()  # the listener closes the first
            self._changed.notify_all()

    def _read(self, peer: _Peer) -> None:
        while not peer.ended:
            try:
                data, ended = peer.channel.receive(Value).data, ""
            except OSError as error:
                data, ended = None, str(error) if isinstance(error, BadMessage) else "it ended"
            with self._changed:
                peer.heard, peer.missed, peer.ended = time.monotonic(), 0, ended
                if data is not None:
                    peer.values.append(data)
                self._changed.notify_all()

    def _write(self, peer: _Peer) -> None:
        """On a thread of its own, since sending to a frozen peer may never return."""
        with contextlib.suppress(OSError):  # the reader will notice
            while True:
                with self._changed:
                    data = peer.outbox[0] if self._changed.wait_for(lambda: peer.outbox, self._interval) else None
                peer.channel.send(Value(data))
                if data is not None:
                    with self._changed:
                        peer.outbox.popleft()
                        self._changed.notify_all()

    def _watch(self) -> None:
        while True:
            time.sleep(self._interval)
            with self._changed:
                for peer in self._peers.values():
                    peer.missed += 1
                self.alarm.value = any(map(self._loss, self._peers))
                self._changed.notify_all()
