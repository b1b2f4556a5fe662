"""Opens channels between processes that share a token and a version. With a token, they are encrypted.

The token is never sent. Each side's challenge is a new X25519 public key. HKDF turns their shared value, the token and
both challenges into keys: one for each side's proof, and one for each direction of the channel and of a native link.
The private keys are then forgotten, so a token that leaks later opens no recording.

A proof lets the other end of the key exchange test guesses of the token offline, so the caller goes first: a stranger
who connects gets a challenge and a refusal, and nothing that depends on the token.
"""

import contextlib
import functools
import hmac
import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from msgspec import Meta

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.version import VERSION
from jaxllm.mesh.net.channel import MAX_BYTES, STRANGER_BYTES, Channel, Message, OtherFraming, listen
from jaxllm.mesh.net.cipher import KEY_BYTES
from jaxllm.mesh.net.lobby import Lobby

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 30.0
LOGGED_REFUSALS = 20  # in a minute, so that strangers cannot fill the log


class Challenge(Message, frozen=True):
    key: Annotated[bytes, Meta(min_length=32, max_length=32)]


class Proof(Message, frozen=True):
    digest: bytes
    version: str


class _Keys(NamedTuple):
    """For what one side sends."""

    proof: bytes
    channel: bytes
    link: bytes

    def digest(self, version: str) -> bytes:
        return hmac.digest(self.proof, version.encode(), "sha256")


_REFUSAL = Proof(b"", "")


def connect(address: tuple[str, int], token: str, timeout: float = HANDSHAKE_SECONDS, *, secret: str = "") -> Channel:
    """Raises OSError where another try may help, and InvalidArgument for a wrong token or version.

    A `secret` is proved with the token, but does not itself make the channel an encrypted one.
    """
    with contextlib.ExitStack() as unless_proved:
        channel = Channel(unless_proved.enter_context(socket.create_connection(address, timeout)), STRANGER_BYTES)
        try:
            with channel.within(timeout):
                _shake_hands(channel, token, secret, listening=False)
        except InvalidArgument as error:
            raise InvalidArgument(f"cannot join {address[0]} port {address[1]}: {error}") from None
        unless_proved.pop_all()
    return channel


class Listener:
    """Calls `handle` on a thread of its own for each channel. To keep the channel open, it must not return."""

    def __init__(
        self, host: str, port: int, token: str, handle: Callable[[Channel], None], *, secret: str = ""
    ) -> None:
        try:
            self._socket = listen(host, port)
        except (OSError, UnicodeError) as error:
            code = getattr(error, "errno", None) or 0
            reason = os.strerror(code) if code > 0 else error
            raise Unavailable(
                f"cannot listen for the cluster on {host} port {port}: {reason}; choose another"
            ) from None
        self.host, self.port = self._socket.getsockname()[:2]
        self._token, self._secret, self._handle = token, secret, handle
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
            _shake_hands(channel, self._token, self._secret, listening=True)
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


def _shake_hands(channel: Channel, token: str, secret: str = "", *, listening: bool) -> None:
    ours, theirs = _agree_on_keys(channel, ascii((token, secret)).encode(), listening)
    own_version = _version()
    own = Proof(ours.digest(own_version), own_version)
    if not listening:
        channel.send(own)
    other = channel.receive(Proof)
    proved = hmac.compare_digest(other.digest, theirs.digest(other.version))
    if listening:
        channel.send(own if proved else _REFUSAL)
    if not proved:
        raise InvalidArgument(
            "the cluster token is wrong; give every host one --cluster-token ($JAXLLM_MESH_TOKEN in a fixed mesh)"
        )
    if other.version != own.version:
        raise InvalidArgument(
            f"the other side runs version {other.version!r}, and this one {own.version!r}; install the same on both"
        )
    if token:
        channel.encrypt((ours.channel, theirs.channel), (ours.link, theirs.link))
    channel.max_bytes = MAX_BYTES


def _agree_on_keys(channel: Channel, known: bytes, listening: bool) -> tuple[_Keys, _Keys]:
    """This side's and the other's. They differ by role, so nothing can be sent back to its sender."""
    private = X25519PrivateKey.generate()
    channel.send(Challenge(ours := private.public_key().public_bytes_raw()))
    try:
        theirs = channel.receive(Challenge).key
    except OtherFraming as error:
        raise InvalidArgument(f"{error}, and this one {_version()!r}; install the same on both") from None
    try:
        shared = private.exchange(X25519PublicKey.from_public_bytes(theirs))
    except ValueError:  # one of the few that give the same value with every private key
        raise channel.refuse("a weak key") from None
    challenges = ours + theirs if listening else theirs + ours

    def keys(listener: bool) -> _Keys:
        labels = (f"jaxllm {'listener' if listener else 'caller'} {use}".encode() for use in _Keys._fields)
        return _Keys(*(HKDF(SHA256(), KEY_BYTES, challenges, label).derive(shared + known) for label in labels))

    return keys(listening), keys(not listening)


@functools.cache
def _version() -> str:
    return f"jaxllm {VERSION} with jax {version('jax')}"
