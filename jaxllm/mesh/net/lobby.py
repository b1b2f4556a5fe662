"""Holds a port's callers until they have said who they are, and bounds what they can cost until then.

Each caller has a thread, a few kilobytes for each message, and one deadline for all that it says. When the lobby is
full, a newcomer takes the place of whoever has waited longest. A real peer needs a round trip or two, so idle
connections can delay it, but cannot keep it out.
"""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from jaxllm.mesh.net.channel import STRANGER_BYTES, Channel

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_WAITING = 128
GRACE_SECONDS = 1.0  # in which a caller keeps its place, so that a crowd of real peers only queues


class Lobby(Generic[T]):
    def __init__(self, seconds: float, identify: Callable[[Channel], T], admit: Callable[[Channel, T], object]) -> None:
        """Both run on the caller's thread. `identify` has `seconds`, and turns a caller away by raising OSError.

        `admit` gets what it returned, and owns the channel from then on.
        """
        self._seconds, self._identify, self._admit = seconds, identify, admit
        self._changed = threading.Condition()
        self._waiting: dict[Channel, float] = {}  # with the time of its coming, oldest first

    def accept(self, listener: socket.socket) -> None:
        """Take one caller. The others stay in the system's queue meanwhile, where they cost this process nothing."""
        connection, _ = listener.accept()
        try:
            channel = Channel(connection, STRANGER_BYTES)
        except OSError:  # it has gone already
            return connection.close()
        with self._changed:
            if len(self._waiting) >= MAX_WAITING:
                oldest, came = next(iter(self._waiting.items()))
                grace = came + GRACE_SECONDS - time.monotonic()
                if not self._changed.wait_for(lambda: len(self._waiting) < MAX_WAITING, grace):
                    self._turn_away(oldest)
            self._waiting[channel] = time.monotonic()
        threading.Thread(target=self._attend, args=(channel,), daemon=True).start()

    def clear(self) -> None:
        with self._changed:
            for channel in list(self._waiting):
                self._turn_away(channel)

    def _attend(self, channel: Channel) -> None:
        with contextlib.ExitStack() as unless_admitted:
            unless_admitted.callback(channel.close)
            unless_admitted.callback(self._leave, channel)
            try:
                with channel.within(self._seconds):
                    identity = self._identify(channel)
            except OSError as error:
                return log.debug("dropped a caller: %s", error)
            if not self._leave(channel):
                return
            unless_admitted.pop_all()
        self._admit(channel, identity)

    def _turn_away(self, channel: Channel) -> None:
        """This wakes its thread, which closes the socket."""
        self._leave(channel)
        with contextlib.suppress(OSError):
            channel.socket.shutdown(socket.SHUT_RDWR)

    def _leave(self, channel: Channel) -> bool:
        """Returns whether it still had its place."""
        with self._changed:
            self._changed.notify()
            return self._waiting.pop(channel, None) is not None
