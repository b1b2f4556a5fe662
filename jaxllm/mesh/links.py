"""How activations move between devices. Models and programs see this protocol; each transport implements it."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

_INT8_GROUP = 32


class Links(Protocol):
    """The methods that take arrays are traced inside `shard_map`, and every device of the mesh calls them alike."""

    @property
    def identical_programs(self) -> bool:
        """Whether every process must compile the very same program, with no setting of its own host in it."""

    @property
    def compiler_options(self) -> dict[str, Any]:
        """For any program that uses these links."""

    def connect(self, barrier: Callable[[], object]) -> None:
        """Every process calls it once, before the first step. `barrier` waits for all of them."""

    def differentiable(self) -> "Links":
        """Links between the same devices that JAX can differentiate: they round nothing."""

    def all_reduce(self, x: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """Add the float32 partial results [tokens, width] of a stage's devices. Each gets the very same sum.

        `dtype` is that of the activations, in which they travel unless `sync_dtype` names another.
        """

    def all_gather(self, x: jax.Array) -> jax.Array:
        """Put the columns [tokens, width] of a stage's devices side by side."""

    def to_next_stage(self, x: jax.Array) -> jax.Array:
        """Send activations to the next stage, and return those of the previous one. The first stage gets zeros."""

    def from_last_stage(self, x: jax.Array) -> jax.Array:
        """The last stage's x, on every stage."""

    def from_last_device(self, x: jax.Array) -> jax.Array:
        """The x of the mesh's last device, bit for bit, on every device."""


def send_as(x: jax.Array, wire: str, collective: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Apply a collective that only moves data to x in the form `wire`, and return float32."""
    if wire == "float32":
        return collective(x.astype(jnp.float32))
    if wire == "bfloat16":  # as integers, or XLA:CPU would widen it again
        bits = collective(lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16))
        return lax.bitcast_convert_type(bits, jnp.bfloat16).astype(jnp.float32)
    tokens, width = x.shape
    groups = jnp.pad(x.astype(jnp.float32), ((0, 0), (0, -width % _INT8_GROUP))).reshape(tokens, -1, _INT8_GROUP)
    scales = (jnp.abs(groups).max(axis=-1) / 126).astype(jnp.bfloat16)  # 126 leaves room for the scale's rounding
    scales = jnp.where(jnp.isfinite(groups).all(axis=-1), scales, jnp.nan)  # on a CPU, a large max skips NaN
    codes = jnp.round(groups / jnp.maximum(scales.astype(jnp.float32), 1e-30)[..., None]).astype(jnp.int8)
    packet = collective(jnp.concatenate([codes, lax.bitcast_convert_type(scales, jnp.int8)], axis=-1))
    scales = lax.bitcast_convert_type(packet[..., _INT8_GROUP:], jnp.bfloat16).astype(jnp.float32)
    values = packet[..., :_INT8_GROUP].astype(jnp.float32) * scales[..., None]
    return values.reshape(*values.shape[:-2], -1)[..., :width]
