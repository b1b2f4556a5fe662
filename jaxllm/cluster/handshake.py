"""Opens channels. Each side proves that it has the token, without sending it, and the versions must be equal."""

import functools
import hmac
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.version import VERSION
from jaxllm.cluster.channel import MAX_BYTES, Channel

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 30.0
_STRANGER_BYTES = 4096  # of a message from a side that has proved nothing yet


@dataclass(frozen=True)
class Greeting:
    version: str
    challenge: str


@dataclass(frozen=True)
class Proof:
    digest: str


def connect(address: tuple[str, int], token: str, timeout: float = HANDSHAKE_SECONDS) -> Channel:
    """Raises OSError where another try may help, and InvalidArgument for a wrong token or version."""
    return _shake_hands(socket.create_connection(address, timeout), token, "caller", "listener")


class Listener:
    """Calls `handle` on a thread of its own for each channel. To keep the channel open, it must not return."""

    def __init__(self, host: str, port: int, token: str, handle: Callable[[Channel], None]) -> None:
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            self._socket = socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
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
                self._handle(_shake_hands(connection, self._token, "listener", "caller"))
            except InvalidArgument as error:
                log.warning("refused %s: %s", peer, error)
            except OSError as error:
                log.debug("dropped %s: %s", peer, error)


@functools.cache
def _version() -> str:
    return f"jaxllm {VERSION} with jax {version('jax')}"


def _shake_hands(connection: socket.socket, token: str, own_role: str, other_role: str) -> Channel:
    def digest(role: str, *challenges: str) -> str:
        return hmac.new(token.encode(), ascii((role, challenges)).encode(), "sha256").hexdigest()

    try:
        channel, own = Channel(connection, _STRANGER_BYTES), Greeting(_version(), secrets.token_hex(16))
        channel.send(own)
        other = channel.receive(Greeting)
        channel.send(Proof(digest(own_role, own.challenge, other.challenge)))
        proof = channel.receive(Proof)
        if not hmac.compare_digest(ascii(proof.digest), ascii(digest(other_role, other.challenge, own.challenge))):
            raise InvalidArgument("the cluster token is wrong; give the leader and its workers one --cluster-token")
        if other.version != own.version:
            raise InvalidArgument(
                f"the other side runs version {other.version!r}, and this one {own.version!r}; install the same on both"
            )
    except BaseException:
        connection.close()
        raise
    channel.max_bytes = MAX_BYTES
    return channel
