"""XLA's collectives on CPUs, which go through Gloo between processes, and everything that Gloo needs done for it.

In JAX 0.12.1, CPU processes hang in a collective unless their compiled programs are identical. So a program that
spans them holds no Python call stack, no setting of the kernels, and no division of work by the host's cores.
"""

import contextlib
import os
import re
import socket
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import xla_bridge
from jax._src.distributed import global_state
from jax._src.lib import _jax

from jaxllm.base.host import is_loopback
from jaxllm.base.mesh_shape import TENSOR
from jaxllm.mesh.distributed import own_address
from jaxllm.mesh.xla_links import XlaLinks

COMPILER_OPTIONS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}

_GATHER_BYTES = 1 << 17  # up to here one round of gathering beats the several of an all-reduce
_TRACEBACK_DEFAULT = 100


class GlooLinks(XlaLinks):
    @property
    def identical_programs(self) -> bool:
        return self.mesh.is_multi_process

    @property
    def compiler_options(self) -> dict[str, Any]:
        return COMPILER_OPTIONS if self.identical_programs else {}

    def _greet(self) -> None:
        with _quietly():
            super()._greet()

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


def listen_where_reachable(always: bool = False) -> None:
    """Gloo listens where the host's name points, which on Debian and Ubuntu is often 127.0.1.1. In that case, or
    `always`, give it this host's real address. JAX has no setting for that, and it is too late once its devices start.
    """
    if jax.config.jax_cpu_collectives_implementation != "gloo":  # type: ignore[attr-defined]
        return

    def make_client() -> Any:
        if not always and _name_is_reachable():
            return xla_bridge.make_cpu_client()
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(global_state.client, hostname=own_address()))

    with contextlib.suppress(RuntimeError):  # they have started
        xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def _name_is_reachable() -> bool:
    try:
        return not is_loopback(str(socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0]))
    except OSError:
        return False


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Gloo announces each connection on standard output, where results go; drop those lines."""
    stdout = os.dup(1)
    with tempfile.TemporaryFile() as held, open(stdout, "wb") as restored:
        os.dup2(held.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout, 1)
            held.seek(0)
            restored.writelines(line for line in held if not re.search(rb"\[Gloo\]|peer ranks|^\d*$", line))
