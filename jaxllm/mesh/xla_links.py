"""Links made of XLA's collectives, which are NCCL's on GPUs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxllm.base.mesh_shape import AXES, STAGE, TENSOR
from jaxllm.mesh.hosts import Hosts
from jaxllm.mesh.links import Partial, decode, encode

_connected: set[Mesh] = set()


@dataclass(frozen=True)
class XlaLinks:
    """Shapes are fixed, so the padding travels too."""

    mesh: Mesh
    sync_dtype: str | None = None  # None sends the activations' own
    hosts: Hosts = Hosts()
    name: ClassVar[str] = "xla"

    @property
    def identical_programs(self) -> bool:
        return False

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {}

    def connect(self) -> None:
        if self.hosts.count > 1 and self.mesh not in _connected:
            with self.naming_losses():
                self._greet()
            _connected.add(self.mesh)

    def close(self) -> None:
        """XLA keeps its connections for the next model."""

    @contextmanager
    def naming_losses(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError):
            if self.hosts.count > 1 and self.hosts.peers.culprit():
                raise self.hosts.peers.lost()  # noqa: B904 - it has its cause
            raise

    def differentiable(self) -> Self:
        return replace(self, sync_dtype="float32")

    def begin(self) -> Self:
        return self

    def ledger(self) -> None:
        return None

    def all_reduce(self, partial: Partial, x: jax.Array, live: jax.Array, dtype: jnp.dtype) -> jax.Array:
        x = partial(x, live)
        if self.mesh.shape[TENSOR] == 1:
            return x
        wire = self.sync_dtype or jnp.dtype(dtype).name
        if self._sums_by_gathering(x, wire):
            return _send_as(x, wire, self._gather).sum(axis=0)
        return lax.psum(x.astype(wire), TENSOR).astype(jnp.float32)

    def all_gather(self, x: jax.Array, live: jax.Array) -> jax.Array:
        if self.mesh.shape[TENSOR] == 1:
            return x
        return jnp.concatenate(list(_send_as(x, self.sync_dtype or "float32", self._gather)), axis=1)

    def to_next_stage(self, x: jax.Array, live: jax.Array, arriving: jax.Array) -> Callable[[], jax.Array]:
        pairs = [(stage, stage + 1) for stage in range(self.mesh.shape[STAGE] - 1)]
        wire = self.sync_dtype or x.dtype.name
        return lambda: _send_as(x, wire, lambda packet: lax.ppermute(packet, STAGE, pairs)).astype(x.dtype)

    def from_last_stage(self, x: jax.Array, live: jax.Array) -> jax.Array:
        last = self.mesh.shape[STAGE] - 1
        return lax.psum(jnp.where(lax.axis_index(STAGE) == last, x, 0), STAGE) if last else x

    def from_last_device(self, x: jax.Array, live: jax.Array) -> jax.Array:
        return x if self.mesh.size == 1 else self._gather(x, AXES)[-1]

    def _greet(self) -> None:
        """Use each group of devices once, right after a barrier. A group's first collective gives up on a process that
        is 30 s late, as one that is still compiling may be; later ones wait.
        """
        stages = self.mesh.shape[STAGE]

        def greet(x: jax.Array) -> jax.Array:
            x = lax.psum(lax.psum(lax.psum(x, TENSOR), STAGE), AXES)
            return lax.ppermute(x, STAGE, [(stage, (stage + 1) % stages) for stage in range(stages)])

        whole, x = PartitionSpec(), np.zeros(1, np.float32)
        with jax.set_mesh(self.mesh):
            program = jax.jit(jax.shard_map(greet, in_specs=whole, out_specs=whole, check_vma=False)).lower(x).compile()
            self.hosts.gather(None)
            jax.block_until_ready(program(x))

    def _sums_by_gathering(self, x: jax.Array, wire: str) -> bool:
        return wire == "int8"  # codes with different scales cannot be added on the way

    def _gather(self, x: jax.Array, axes: str | tuple[str, ...] = TENSOR) -> jax.Array:
        return lax.all_gather(x, axes)


def _send_as(x: jax.Array, wire: str, collective: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Apply a collective that only moves data to x in the form `wire`, and return float32."""
    return decode(collective(encode(x, wire)), wire, x.shape[1])
