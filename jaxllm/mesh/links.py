"""How activations move between devices, inside `shard_map`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxllm.base.mesh_shape import AXES, STAGE, TENSOR, MeshShape
from jaxllm.mesh.hosts import Hosts, connecting

_INT8_GROUP = 32
_GATHER_BYTES = 1 << 17  # up to here one round of gathering beats the several of an all-reduce on CPUs


@dataclass(frozen=True)
class Links:
    shape: MeshShape
    platform: str
    sync_dtype: str | None = None  # None sends the activations' own

    def sum(self, x: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """Add the float32 partial results [tokens, width] of a stage's devices. Each gets the very same sum."""
        if self.shape.tensor == 1:
            return x
        wire = self.sync_dtype or jnp.dtype(dtype).name
        if self.platform != "cpu" and wire != "int8":
            return lax.psum(x.astype(wire), TENSOR).astype(jnp.float32)
        if wire == "float32" and x.nbytes * (self.shape.tensor - 2) > _GATHER_BYTES:
            return lax.psum(x, TENSOR)
        return _send(x, wire, self._gather).sum(axis=0)

    def join(self, x: jax.Array) -> jax.Array:
        """Put the columns of a stage's devices side by side."""
        if self.shape.tensor == 1:
            return x
        return jnp.concatenate(list(_send(x, self.sync_dtype or "float32", self._gather)), axis=1)

    def hand_on(self, x: jax.Array) -> jax.Array:
        """Pass activations to the next stage. The first gets zeros."""
        pairs = [(stage, stage + 1) for stage in range(self.shape.stages - 1)]
        wire = self.sync_dtype or x.dtype.name
        return _send(x, wire, lambda packet: lax.ppermute(packet, STAGE, pairs)).astype(x.dtype)

    def agree(self, x: jax.Array) -> jax.Array:
        """The last device's x, on every device. Unlike processors could round their way to different draws."""
        return x if self.shape.size == 1 else self._gather(x, AXES)[-1]

    def from_last_stage(self, x: jax.Array) -> jax.Array:
        if self.shape.stages == 1:
            return x
        return lax.psum(jnp.where(lax.axis_index(STAGE) == self.shape.stages - 1, x, 0), STAGE)

    def _gather(self, x: jax.Array, axes: str | tuple[str, ...] = TENSOR) -> jax.Array:
        if self.platform != "cpu":
            return lax.all_gather(x, axes)
        # Gloo's all_gather goes round a ring in half-size pieces. This sends one message straight to each device.
        return lax.all_to_all(jnp.broadcast_to(x, (lax.axis_size(axes), *x.shape)), axes, 0, 0)


def connect_links(mesh: Mesh, hosts: Hosts) -> None:
    """Use each group of devices once, right after a barrier. A group's first collective gives up on a process that
    is 30 s late, as one that is still compiling may be; later ones wait.
    """

    def greet(x: jax.Array) -> jax.Array:
        x = lax.psum(lax.psum(lax.psum(x, TENSOR), STAGE), AXES)
        return lax.ppermute(x, STAGE, [(stage, (stage + 1) % len(mesh.devices)) for stage in range(len(mesh.devices))])

    whole, x = PartitionSpec(), np.zeros(1, np.float32)
    with jax.set_mesh(mesh):
        program = jax.jit(jax.shard_map(greet, in_specs=whole, out_specs=whole, check_vma=False)).lower(x).compile()
        hosts.gather(None)
        with connecting():
            jax.block_until_ready(program(x))


def _send(x: jax.Array, wire: str, collective: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Apply a collective that only moves data to x in the form `wire`, and return float32."""
    if wire == "float32":
        return collective(x.astype(jnp.float32))
    if wire == "bfloat16":  # as integers, or XLA:CPU would widen it again
        bits = collective(lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16))
        return lax.bitcast_convert_type(bits, jnp.bfloat16).astype(jnp.float32)
    tokens, width = x.shape
    groups = jnp.pad(x.astype(jnp.float32), ((0, 0), (0, -width % _INT8_GROUP))).reshape(tokens, -1, _INT8_GROUP)
    scales = (jnp.abs(groups).max(axis=-1) / 126).astype(jnp.bfloat16)  # 126 leaves room for the scale's rounding
    codes = jnp.round(groups / jnp.maximum(scales.astype(jnp.float32), 1e-30)[..., None]).astype(jnp.int8)
    packet = collective(jnp.concatenate([codes, lax.bitcast_convert_type(scales, jnp.int8)], axis=-1))
    scales = lax.bitcast_convert_type(packet[..., _INT8_GROUP:], jnp.bfloat16).astype(jnp.float32)
    values = packet[..., :_INT8_GROUP].astype(jnp.float32) * scales[..., None]
    return values.reshape(*values.shape[:-2], -1)[..., :width]
