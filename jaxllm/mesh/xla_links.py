"""Links made of XLA's collectives, which are NCCL's on GPUs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxllm.base.mesh_shape import AXES, STAGE, TENSOR
from jaxllm.mesh.links import send_as


@dataclass(frozen=True)
class XlaLinks:
    mesh: Mesh
    sync_dtype: str | None = None  # None sends the activations' own

    @property
    def identical_programs(self) -> bool:
        return False

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {}

    def connect(self, barrier: Callable[[], object]) -> None:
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
            barrier()
            jax.block_until_ready(program(x))

    def differentiable(self) -> Self:
        return replace(self, sync_dtype="float32")

    def all_reduce(self, x: jax.Array, dtype: jnp.dtype) -> jax.Array:
        if self.mesh.shape[TENSOR] == 1:
            return x
        wire = self.sync_dtype or jnp.dtype(dtype).name
        if self._sums_by_gathering(x, wire):
            return send_as(x, wire, self._gather).sum(axis=0)
        return lax.psum(x.astype(wire), TENSOR).astype(jnp.float32)

    def all_gather(self, x: jax.Array) -> jax.Array:
        if self.mesh.shape[TENSOR] == 1:
            return x
        return jnp.concatenate(list(send_as(x, self.sync_dtype or "float32", self._gather)), axis=1)

    def to_next_stage(self, x: jax.Array) -> jax.Array:
        pairs = [(stage, stage + 1) for stage in range(self.mesh.shape[STAGE] - 1)]
        wire = self.sync_dtype or x.dtype.name
        return send_as(x, wire, lambda packet: lax.ppermute(packet, STAGE, pairs)).astype(x.dtype)

    def from_last_stage(self, x: jax.Array) -> jax.Array:
        last = self.mesh.shape[STAGE] - 1
        return lax.psum(jnp.where(lax.axis_index(STAGE) == last, x, 0), STAGE) if last else x

    def from_last_device(self, x: jax.Array) -> jax.Array:
        return x if self.mesh.size == 1 else self._gather(x, AXES)[-1]

    def _sums_by_gathering(self, x: jax.Array, wire: str) -> bool:
        return wire == "int8"  # codes with different scales cannot be added on the way

    def _gather(self, x: jax.Array, axes: str | tuple[str, ...] = TENSOR) -> jax.Array:
        return lax.all_gather(x, axes)
