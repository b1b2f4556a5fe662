"""Accepts the HTTP port's connections, up to a limit. At the limit, the one that has been idle longest makes room."""

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import Callable, Iterator

from jaxllm.base.errors import Overloaded

_SPARE = 16  # connections that may not be busy, so that a newcomer can always be told why it is refused
_GRACE_SECONDS = 0.25  # that a connection gets to make its request
_HANDSHAKE_SECONDS = 10.0

Peer = tuple[str, int]


class Connections:
    """A connection is idle whenever the server waits for its caller, which includes an upload that has stalled."""

    def __init__(self, listener: socket.socket, limit: int) -> None:
        self._listener, self._limit = listener, limit
        self._sockets: dict[Peer, socket.socket] = {}  # the closed ones are cleared out at the limit
        self._idle_since: dict[Peer, float] = {}  # in that order
        self._busy: set[Peer] = set()
        self._starting: set[asyncio.Task[None]] = set()

    async def accept(self, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None) -> None:
        """Runs until it is cancelled."""

        async def start(accepted: socket.socket) -> None:
            with contextlib.suppress(OSError):
                seconds = _HANDSHAKE_SECONDS if tls else None
                await loop.connect_accepted_socket(protocol, accepted, ssl=tls, ssl_handshake_timeout=seconds)

        loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        with self._listener:
            while True:
                try:
                    accepted, address = await loop.sock_accept(self._listener)
                except OSError:  # the caller has gone, or the process is out of descriptors
                    await asyncio.sleep(0.01)
                    continue
                await self._make_room()
                self._sockets[address[:2]] = accepted
                self.heard_from(address[:2])
                self._starting.add(task := loop.create_task(start(accepted)))
                task.add_done_callback(self._starting.discard)
                await asyncio.sleep(0)  # in a flood, accepting never has to wait

    def heard_from(self, peer: Peer) -> None:
        self._idle_since.pop(peer, None)
        if peer in self._sockets:
            self._idle_since[peer] = time.monotonic()

    @contextlib.contextmanager
    def busy(self, peer: Peer) -> Iterator[None]:
        if len(self._busy) >= self._limit - _SPARE:
            raise Overloaded(f"{len(self._busy)} HTTP requests are in progress, which is the limit; try again later")
        self._idle_since.pop(peer, None)
        self._busy.add(peer)
        try:
            yield
        finally:
            self._busy.discard(peer)
            self.heard_from(peer)

    async def _make_room(self) -> None:
        while len(self._sockets) >= self._limit:
            if closed := [peer for peer, held in self._sockets.items() if held.fileno() < 0]:
                for peer in closed:
                    self._drop(peer)
                continue
            peer, since = next(iter(self._idle_since.items()))
            if (left := since + _GRACE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(left)
            else:
                with contextlib.suppress(OSError):
                    self._drop(peer).shutdown(socket.SHUT_RDWR)  # its transport sees the end, and closes it

    def _drop(self, peer: Peer) -> socket.socket:
        self._idle_since.pop(peer, None)
        return self._sockets.pop(peer)
