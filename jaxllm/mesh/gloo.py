"""XLA's collectives on CPUs, which go through Gloo between processes, and everything that Gloo needs done for it.

In JAX 0.12.1, CPU processes hang in a collective unless their compiled programs are identical. So a program that
spans them holds no Python call stack, no setting of the kernels, and no division of work by the host's cores.
"""

import contextlib
import ctypes
import logging
import os
import re
import socket
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import multihost_utils

from jaxllm.base.host import is_loopback
from jaxllm.base.mesh_shape import TENSOR
from jaxllm.mesh.xla_links import XlaLinks

log = logging.getLogger(__name__)

COMPILER_OPTIONS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
ADDRESS_ADVICE = (
    "On CPUs, Gloo listens where a host name resolves, often a loopback address, unless the process has "
    "CAP_SYS_ADMIN; give each host's name its real address in /etc/hosts"
)

_GATHER_BYTES = 1 << 17  # up to here one round of gathering beats the several of an all-reduce
_TRACEBACK_DEFAULT = 100
_CLONE_NEWUTS = 0x04000000


class GlooLinks(XlaLinks):
    @property
    def identical_programs(self) -> bool:
        return self.mesh.is_multi_process

    @property
    def compiler_options(self) -> dict[str, Any]:
        return COMPILER_OPTIONS if self.identical_programs else {}

    def connect(self, barrier: Callable[[], object]) -> None:
        with connecting():
            super().connect(barrier)

    def _sums_by_gathering(self, x: jax.Array, wire: str) -> bool:
        return wire != "float32" or x.nbytes * (self.mesh.shape[TENSOR] - 2) <= _GATHER_BYTES

    def _gather(self, x: jax.Array, axes: str | tuple[str, ...] = TENSOR) -> jax.Array:
        """Gloo's all_gather goes round a ring in half-size pieces. This sends one message straight to each device."""
        return lax.all_to_all(jnp.broadcast_to(x, (lax.axis_size(axes), *x.shape)), axes, 0, 0)


def prepare_process() -> None:
    """For a process that shares a mesh of CPUs with others, before it compiles anything for that mesh."""
    if jax.config.jax_traceback_in_locations_limit == _TRACEBACK_DEFAULT:  # type: ignore[attr-defined]
        jax.config.update("jax_traceback_in_locations_limit", 0)
    # Gloo's threads spin on each other's locks. Unless a woken one waits its turn, an exchange costs a time slice.
    with contextlib.suppress(AttributeError, OSError):  # not Linux
        for thread in map(int, os.listdir("/proc/self/task")):
            with contextlib.suppress(OSError):  # it has ended
                if os.sched_getscheduler(thread) == os.SCHED_OTHER:
                    os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def connecting(everyone: bool = False) -> Iterator[None]:
    """Around a first collective. Gloo announces each connection on standard output, where results go; drop those lines.

    Gloo also gives up on a first connection after 30 s. If `everyone` in jax.distributed takes part, they first meet
    at the coordinator's barrier, which waits.
    """
    if everyone:
        with multihost_utils.live_devices(jax.devices()):
            pass
    stdout = os.dup(1)
    with tempfile.TemporaryFile() as held, open(stdout, "wb") as restored:
        os.dup2(held.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout, 1)
            held.seek(0)
            restored.writelines(line for line in held if not re.search(rb"\[Gloo\]|peer ranks|^\d*$", line))


def start_listening(address: str | None, start_devices: Callable[[], object]) -> str:
    """Start JAX's devices with Gloo at `address` if it can be done, and warn if not. Returns this host's address."""
    with _host_named(address):
        start_devices()
        listening = _own_address()
    address = address or listening
    if jax.default_backend() == "cpu" and jax.process_count() > 1:
        if is_loopback(listening) and not is_loopback(address):
            log.warning(
                "CPU collectives listen where this host's name points, and %r points to %s, which other hosts cannot "
                "reach; give it the address %s in /etc/hosts",
                *(socket.gethostname(), listening, address),
            )
        elif is_loopback(address) and not is_loopback(listening):
            log.warning("CPU collectives listen at %s, where this host's name points, and take any caller", listening)
    return address


def _own_address() -> str:
    try:
        return str(socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return "127.0.0.1"


@contextlib.contextmanager
def _host_named(address: str | None) -> Iterator[None]:
    """Gloo listens where the host's name points, and JAX has no setting for it. So, given the privilege, this thread
    takes a namespace in which only it sees the name change.
    """
    name, unshare = socket.gethostname(), getattr(ctypes.CDLL(None), "unshare", None)
    if address is None or unshare is None or unshare(_CLONE_NEWUTS) != 0:
        yield
        return
    socket.sethostname(address)
    try:
        yield
    finally:
        socket.sethostname(name)
