"""What jaxllm takes from jax.distributed: this host's address, and a place for the processes to find each other.

JAX has no public way to the coordinator's key-value store, so its private state is read here and in gloo.py only.
"""

import contextlib
import functools
import hashlib
import os
import socket
from dataclasses import dataclass

import jax
import msgspec
import psutil
from jax._src.distributed import global_state

from jaxllm.base.declare import real
from jaxllm.base.errors import Unavailable
from jaxllm.base.host import is_loopback
from jaxllm.mesh.net.peers import Card, Culprit, Peers

PATIENCE_VARIABLE = "JAXLLM_PEER_TIMEOUT"
TOKEN_VARIABLE = "JAXLLM_MESH_TOKEN"

_FOREVER_MS = 2**31 - 1  # a process may come to its first model long after the others, and JAX notices one that dies


@dataclass
class Settings:
    """A command that joins jax.distributed itself sets these first."""

    address: str | None = None  # at which the others reach this host
    token: str = ""  # a secret that the processes share already. By default, that in TOKEN_VARIABLE
    patience: float = 60.0  # seconds of silence after which a peer is lost. JAX ends the process after 100


settings = Settings()


@functools.cache
def own_address() -> str:
    """The address from which this host reaches the coordinator. Its name may well resolve to loopback."""
    if settings.address:
        return settings.address
    host, _, port = str(global_state.coordinator_address).rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_DGRAM)
        family, kind, _, _, coordinator = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family, kind) as route:
            route.connect(coordinator)  # sends nothing
            address = route.getsockname()[0]
    except OSError as error:
        raise Unavailable(f"cannot find this host's way to the coordinator {host}: {error}") from None
    if is_loopback(address):  # it is this host: see where the others called it
        with contextlib.suppress(psutil.AccessDenied):
            ends = [each.laddr for each in psutil.net_connections("tcp") if each.raddr]
            called = {end[0].removeprefix("::ffff:") for end in ends if end and end[1] == int(port)}
            return min((each for each in called if not is_loopback(each)), default=address)
    return address


@functools.cache
def peers_of(processes: tuple[int, ...]) -> Peers:
    """All of `processes` call it. Their cards stay in the store only until they have met."""
    store, own = global_state.client, jax.process_index()
    assert store
    patience = settings.patience
    if told := os.environ.get(PATIENCE_VARIABLE):
        with contextlib.suppress(ValueError):
            told = float(told)  # type: ignore[assignment]
        patience = real(1, 1e7)(PATIENCE_VARIABLE, told)
    group = hashlib.sha256(repr(processes).encode()).hexdigest()[:16]
    token = settings.token or os.environ.get(TOKEN_VARIABLE, "").strip()
    peers, cards = Peers(own, own_address(), patience, token), {}
    store.key_value_set_bytes(f"jaxllm/{group}/{own}", msgspec.json.encode(peers.card))
    for process in processes:
        try:
            text = store.blocking_key_value_get_bytes(f"jaxllm/{group}/{process}", _FOREVER_MS)
            cards[process] = msgspec.json.decode(text, type=Card)
        except (jax.errors.JaxRuntimeError, msgspec.DecodeError) as error:
            reason = f"the coordinator does not have its address ({error})"
            raise Unavailable(f"cannot meet process {process}: {reason}") from Culprit(process, reason)
    peers.meet(cards)
    peers.gather(b"")  # so all have read the cards
    store.key_value_delete(f"jaxllm/{group}/{own}")
    return peers
