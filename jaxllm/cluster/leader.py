"""A server's leader: it admits members, answers their heartbeats, and ends the mesh when one of its members is lost.

Which members make a mesh, and what follows a loss, is left to a policy (`elastic.py` or `fixed.py`). Each channel has
a thread here that records what it hears and notifies `changed`. The policy holds `changed` while it looks at the
members and starts a mesh of them, so none can be lost unnoticed in between.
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
    Heartbeat,
    Offer,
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
        self.changed = threading.Condition()  # guards the members and the mesh
        self.shared: dict[str, SharedFolder] = {}  # the folders that members may read
        self._title, self._on_signal = title, on_signal
        self._members: dict[str, Member] = {}
        self._mesh: RemoteRunner | None = None
        self._dismissing = False

    def listen(self, host: str, port: int, token: str) -> Listener:
        return Listener(host, port, token, self._answer)

    def connected(self) -> list[Member]:
        return [member for member in self._members.values() if member.channel]

    def status(self) -> list[dict[str, Any]]:
        return [member.status() for _, member in sorted(self._members.copy().items())]

    def start_mesh(
        self, members: Sequence[Member], load_timeout: float | None = None, step_timeout: float | None = None
    ) -> RemoteRunner:
        """Order each of them to start a runner. Call it while holding `changed`."""
        mesh = self._mesh = RemoteRunner(members, load_timeout, step_timeout)
        mesh.ended.add_done_callback(lambda _: self._notify())
        for member, ticket in zip(members, mesh.tickets, strict=True):
            member.order(ticket)
        return mesh

    def dismiss(self, error: Exception | None) -> None:
        """Tell the members to exit, with the error that stopped the server, and wait until they have."""
        with self.changed:
            self._dismissing = True
            for member in self.connected():
                member.send(Dismissed(failure(error) if error else None))
            self.changed.wait_for(lambda: not self.connected(), _EXIT_SECONDS)

    def _notify(self) -> None:
        with self.changed:
            self.changed.notify_all()

    # The rest runs on the threads of the channels.

    def _answer(self, channel: Channel) -> None:
        channel.max_bytes = CONTROL_BYTES
        message = channel.receive(Offer, Attach, Read)
        if isinstance(message, Offer):
            self._exchange_heartbeats(channel, message)
        elif isinstance(message, Read):
            send_bytes(channel, message, self.shared)
        elif (mesh := self._mesh) and message.ticket in mesh.tickets:
            channel.max_bytes = MAX_BYTES
            mesh.read_from(channel, message.ticket)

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
            if self._mesh and member.ticket and beat.ended == member.ticket:
                self._mesh.lose(runner_lost(member))
            member.order(member.ticket)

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
            member.offer, member.channel, member.ends, member.links = offer, channel, ends, {}
            member.since, member.unreachable, member.gone = time.monotonic(), False, ""
            for gone in [other for other in self._members.values() if not other.channel][:-MAX_OFFLINE]:
                del self._members[gone.name]
            log.info("%s joined from %s%s", member, ends[1], f": {offer.hardware}" if offer.hardware else "")
            self.changed.notify_all()
        return member

    def _drop(self, member: Member, channel: Channel, reason: str, crash: bool = True) -> None:
        with self.changed:
            if member.channel is not channel:
                return
            channel.close()
            if not self._dismissing:
                log.warning("%s is offline: it %s", member, reason)
            member.gone = reason
            if self._mesh and member.ticket:
                self._mesh.lose(Loss(f"{member} {reason}", member, crash))
            member.channel = member.ticket = None
            member.stand_down(fault=True)
            self.changed.notify_all()
