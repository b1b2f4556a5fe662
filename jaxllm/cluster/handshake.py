"""Opens channels between processes that share a token and a version.

The token is never sent. Each side sends a random challenge, and proves that it has the token with an HMAC of both
challenges. A proof lets whoever holds it test guesses of the token offline, so the caller goes first: a stranger who
connects gets a challenge and a refusal, and nothing that depends on the token.
"""

import functools
import hmac
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from importlib.metadata import version

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.version import VERSION
from jaxllm.cluster.channel import MAX_BYTES, STRANGER_BYTES, Channel, Message, OtherFraming, listen

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 30.0


class Challenge(Message, frozen=True):
    nonce: str


class Proof(Message, frozen=True):
    digest: bytes
    version: str


_REFUSAL = Proof(b"", "")


def connect(address: tuple[str, int], token: str, timeout: float = HANDSHAKE_SECONDS) -> Channel:
    """Raises OSError where another try may help, and InvalidArgument for a wrong token or version."""
    return _shake_hands(socket.create_connection(address, timeout), token, listening=False)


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
        threading.Thread(target=self._accept, name="jaxllm-listener", daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                connection, peer = self._socket.accept()
            except OSError:  # out of file descriptors, or the caller has gone
                time.sleep(0.1)
            else:
                threading.Thread(target=self._serve, args=(connection, peer[0]), daemon=True).start()

    def _serve(self, connection: socket.socket, peer: str) -> None:
        with connection:
            try:
                connection.settimeout(HANDSHAKE_SECONDS)
                self._handle(_shake_hands(connection, self._token, listening=True))
            except InvalidArgument as error:
                log.warning("refused %s: %s", peer, error)
            except OSError as error:
                log.debug("dropped %s: %s", peer, error)


def _shake_hands(connection: socket.socket, token: str, listening: bool) -> Channel:
    def digest(*facts: object) -> bytes:
        return hmac.digest(token.encode(), ascii(facts).encode(), "sha256")

    try:
        channel, ours = Channel(connection, STRANGER_BYTES), secrets.token_hex(16)
        channel.send(Challenge(ours))
        theirs = channel.receive(Challenge).nonce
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
    except BaseException as error:
        connection.close()
        if isinstance(error, OtherFraming):
            raise InvalidArgument(f"{error}, and this one {_version()!r}; install the same on both") from None
        raise
    channel.max_bytes = MAX_BYTES
    return channel


@functools.cache
def _version() -> str:
    return f"jaxllm {VERSION} with jax {version('jax')}"
