"""Opens channels between processes that share a token and a version.

The token is never sent. Each side sends a random challenge, and proves that it has the token with an HMAC of both
challenges. A proof lets whoever holds it test guesses of the token offline, so the caller goes first: a stranger who
connects gets a challenge and a refusal, and nothing that depends on the token.
"""

import contextlib
import functools
import hmac
import logging
import os
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from importlib.metadata import version

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.version import VERSION
from jaxllm.mesh.net.channel import MAX_BYTES, STRANGER_BYTES, Channel, Message, OtherFraming, listen
from jaxllm.mesh.net.lobby import Lobby

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 30.0
LOGGED_REFUSALS = 20  # in a minute, so that strangers cannot fill the log


class Challenge(Message, frozen=True):
    nonce: str


class Proof(Message, frozen=True):
    digest: bytes
    version: str


_REFUSAL = Proof(b"", "")


def connect(address: tuple[str, int], token: str, timeout: float = HANDSHAKE_SECONDS) -> Channel:
    """Raises OSError where another try may help, and InvalidArgument for a wrong token or version."""
    with contextlib.ExitStack() as unless_proved:
        channel = Channel(unless_proved.enter_context(socket.create_connection(address, timeout)), STRANGER_BYTES)
        try:
            with channel.within(timeout):
                _shake_hands(channel, token, listening=False)
        except InvalidArgument as error:
            raise InvalidArgument(f"cannot join {address[0]} port {address[1]}: {error}") from None
        unless_proved.pop_all()
    return channel


class Listener:
    """Calls `handle` on a thread of its own for each channel. To keep the channel open, it must not return."""

    def __init__(self, host: str, port: int, token: str, handle: Callable[[Channel], None]) -> None:
        try:
            self._socket = listen(host, port)
        except (OSError, UnicodeError) as error:
            code = getattr(error, "errno", None) or 0
            reason = os.strerror(code) if code > 0 else error
            raise Unavailable(
                f"cannot listen for the cluster on {host} port {port}: {reason}; choose another"
            ) from None
        self.host, self.port = self._socket.getsockname()[:2]
        self._token, self._handle = token, handle
        self._refusals = deque([-60.0] * LOGGED_REFUSALS, LOGGED_REFUSALS)  # when the last ones were logged
        threading.Thread(target=self._accept, name="jaxllm-listener", daemon=True).start()

    def _accept(self) -> None:
        lobby = Lobby(HANDSHAKE_SECONDS, self._identify, self._serve)
        while True:
            try:
                lobby.accept(self._socket)
            except OSError:  # out of file descriptors, or the caller has gone
                time.sleep(0.1)

    def _identify(self, channel: Channel) -> None:
        try:
            _shake_hands(channel, self._token, listening=True)
        except InvalidArgument as error:
            if (now := time.monotonic()) - self._refusals[0] >= 60:
                self._refusals.append(now)
                log.warning("refused %s: %s", channel.peer, error)
            raise ConnectionRefusedError(f"{channel.peer}: {error}") from None

    def _serve(self, channel: Channel, _: None) -> None:
        with channel.socket:
            try:
                self._handle(channel)
            except OSError as error:
                log.debug("dropped %s: %s", channel.peer, error)


def _shake_hands(channel: Channel, token: str, listening: bool) -> None:
    def digest(*facts: object) -> bytes:
        return hmac.digest(token.encode(), ascii(facts).encode(), "sha256")

    channel.send(Challenge(ours := secrets.token_hex(16)))
    try:
        theirs = channel.receive(Challenge).nonce
    except OtherFraming as error:
        raise InvalidArgument(f"{error}, and this one {_version()!r}; install the same on both") from None
    own = Proof(digest(listening, ours, theirs), _version())  # with its role, so that it cannot be sent back
    if not listening:
        channel.send(own)
    other = channel.receive(Proof)
    proved = hmac.compare_digest(other.digest, digest(not listening, theirs, ours))
    if listening:
        channel.send(own if proved else _REFUSAL)
    if not proved:
        raise InvalidArgument("the cluster token is wrong; give the leader and its workers one --cluster-token")
    if other.version != own.version:
        raise InvalidArgument(
            f"the other side runs version {other.version!r}, and this one {own.version!r}; install the same on both"
        )
    channel.max_bytes = MAX_BYTES


@functools.cache
def _version() -> str:
    return f"jaxllm {VERSION} with jax {version('jax')}"
