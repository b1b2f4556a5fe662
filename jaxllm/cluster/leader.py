"""A server's leader: it admits members, answers their heartbeats, and ends a mesh when one of its members is lost.

Which members make a mesh, and what follows a loss, is left to a policy (`elastic.py` or `fixed.py`). Each channel has
a thread here that records what it hears and notifies `changed`. A member may be in several meshes at once: one
that serves, and one that is being made ready.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from jaxllm.cluster.files import send_bytes
from jaxllm.cluster.members import Member
from jaxllm.cluster.messages import (
    MISSED_HEARTBEATS,
    Attach,
    Dismissed,
    Following,
    Heartbeat,
    Inquiry,
    Offer,
    Order,
    Read,
    SharedFolder,
    Signalled,
    failure,
    silent_for,
)
from jaxllm.cluster.remote import Loss, RemoteRunner, runner_lost
from jaxllm.mesh.net.channel import MAX_BYTES, BadMessage, Channel
from jaxllm.mesh.net.handshake import Listener

log = logging.getLogger(__name__)

CONTROL_BYTES = 1 << 16  # of a member's message, unless it has shown a ticket
MAX_OFFLINE = 100  # members that status still lists
_EXIT_SECONDS = 5.0  # for dismissed members to exit


class Leader:
    def __init__(self, title: str, on_signal: Callable[[Member, int], None] | None = None) -> None:
        """`title` formats a member's name for logs and errors. Without `on_signal`, a signalled member has left."""
        self.changed = threading.Condition()  # guards the members and the meshes
        self.news = threading.Event()  # set with each change, for a policy that thinks without the lock
        self.shared: dict[str, SharedFolder] = {}  # the folders that members may read
        self._title, self._on_signal = title, on_signal
        self._members: dict[str, Member] = {}
        self._meshes: list[RemoteRunner] = []
        self._dismissing = False

    def listen(self, host: str, port: int, token: str) -> Listener:
        return Listener(host, port, token, self._answer)

    def connected(self) -> list[Member]:
        return [member for member in self._members.copy().values() if member.channel]

    def status(self) -> list[dict[str, Any]]:
        return [member.status() for _, member in sorted(self._members.copy().items())]

    def start_mesh(
        self, members: Sequence[Member], load_timeout: float | None = None, step_timeout: float | None = None
    ) -> RemoteRunner:
        """Order each of them to start a runner. If one has gone meanwhile, the mesh has ended already."""
        mesh = RemoteRunner(members, load_timeout, step_timeout)
        mesh.ended.add_done_callback(lambda _: self.notify())
        with self.changed:
            self._meshes.append(mesh)
            for member, ticket in zip(members, mesh.tickets, strict=True):
                if member.gone:
                    mesh.lose(Loss(f"{member} {member.gone}", member, crash=False))
                member.tickets += (ticket,)
                self._order(member)
        return mesh

    def end_mesh(self, mesh: RemoteRunner, reason: str) -> Loss:
        """Stop its runners. Returns why it ended, which is `reason` unless it had ended before."""
        mesh.lose(Loss(reason, crash=False))
        with self.changed:
            self._meshes.remove(mesh)
            for member in mesh.members:
                member.tickets = tuple(ticket for ticket in member.tickets if ticket not in mesh.tickets)
                self._order(member)
        return mesh.ended.result()

    def dismiss(self, error: Exception | None) -> None:
        """Tell the members to exit, with the error that stopped the server, and wait until they have."""
        with self.changed:
            self._dismissing = True
            for member in self.connected():
                member.send(Dismissed(failure(error) if error else None))
            self.changed.wait_for(lambda: not self.connected(), _EXIT_SECONDS)

    def notify(self) -> None:
        self.news.set()
        with self.changed:
            self.changed.notify_all()

    def _order(self, member: Member) -> None:
        links = {name: link for name, link in member.links.items() if name in self._members}
        member.send(Order(member.tickets, len(self.connected()), links))

    # The rest runs on the threads of the channels.

    def _answer(self, channel: Channel) -> None:
        channel.max_bytes = CONTROL_BYTES
        message = channel.receive(Offer, Attach, Read, Inquiry)
        if isinstance(message, Offer):
            self._exchange_heartbeats(channel, message)
        elif isinstance(message, Read):
            send_bytes(channel, message, self.shared)
        elif isinstance(message, Inquiry):
            channel.send(Following(len(self.connected())))
        elif mesh := next((mesh for mesh in self._meshes.copy() if message.ticket in mesh.tickets), None):
            channel.max_bytes = MAX_BYTES
            mesh.read_from(channel, message)

    def _exchange_heartbeats(self, channel: Channel, offer: Offer) -> None:
        channel.socket.settimeout(MISSED_HEARTBEATS * offer.heartbeat_interval)
        member = self._admit(channel, offer)
        try:
            while True:
                if isinstance(message := channel.receive(Heartbeat, Signalled), Heartbeat):
                    self._hear(member, message)
                elif self._on_signal:
                    self._on_signal(member, message.signal)
                else:
                    return self._drop(member, channel, "left", crash=False)
        except TimeoutError:
            self._drop(member, channel, silent_for(offer.heartbeat_interval))
        except BadMessage as error:
            self._drop(member, channel, f"broke the protocol: {error}")
        finally:
            self._drop(member, channel, "lost its connection")

    def _hear(self, member: Member, beat: Heartbeat) -> None:
        with self.changed:
            member.step_seconds = beat.step_seconds if member.layers else 0.0
            for mesh in self._meshes:
                if member in mesh.members and mesh.tickets[mesh.members.index(member)] in beat.ended:
                    mesh.lose(runner_lost(member))
            if beat.draining and not member.draining:
                log.info("%s is draining", member)
                member.draining = True
                self.notify()
            self._order(member)

    def _admit(self, channel: Channel, offer: Offer) -> Member:
        ends = channel.socket.getsockname()[0].removeprefix("::ffff:"), channel.peer
        with self.changed:
            for old in self.connected():
                if old.channel and old.offer.instance == offer.instance:
                    self._drop(old, old.channel, "has reconnected")
            taken = {member.name for member in self.connected()}
            names = itertools.chain([offer.name], (f"{offer.name}-{number}" for number in itertools.count(2)))
            name = next(name for name in names if name not in taken)
            member = self._members.setdefault(name, Member(name, self._title.format(name), offer))
            # A worker that was restarted keeps its links. They would now be measured beside a mesh that serves.
            member.links = (member.links if member.ends[1] == ends[1] else {}) | offer.links
            member.offer, member.channel, member.ends = offer, channel, ends
            member.since, member.unreachable, member.gone = time.monotonic(), False, ""
            member.tickets, member.draining = (), False
            for gone in [other for other in self._members.values() if not other.channel][:-MAX_OFFLINE]:
                del self._members[gone.name]
            log.info("%s joined from %s%s", member, ends[1], f": {offer.hardware}" if offer.hardware else "")
            self.notify()
        return member

    def _drop(self, member: Member, channel: Channel, reason: str, crash: bool = True) -> None:
        with self.changed:
            if member.channel is not channel:
                return
            channel.close()
            if not self._dismissing:
                log.warning("%s is offline: it %s", member, reason)
            member.gone = reason
            member.channel, member.tickets = None, ()
            for mesh in self._meshes:
                if member in mesh.members:
                    mesh.lose(Loss(f"{member} {reason}", member, crash))
            member.stand_down(fault=not member.draining)
            self.notify()
