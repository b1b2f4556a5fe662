"""How activations move between devices. Models and programs see this protocol; each transport implements it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# What one device's exchanges came to in one program. The times are in microseconds.
LEDGER = np.dtype([(name, "<u4") for name in ("device", "calls", "sent", "received", "inside", "between")])

Partial = Callable[[jax.Array, jax.Array], jax.Array]  # (some rows of x, how many are live) -> their partial results

_INT8_GROUP = 32


class Links(Protocol):
    """The methods that take arrays are traced inside `shard_map`, and every device of the mesh calls them alike.

    Their arrays are [rows, width]. Only the first `live` rows need to travel, and the rest of a result is padding.
    """

    @property
    def name(self) -> str:
        """As in the option `links`."""

    @property
    def identical_programs(self) -> bool:
        """Whether every process must compile the very same program, with no setting of its own host in it."""

    @property
    def compiler_options(self) -> dict[str, Any]:
        """For any program that uses these links."""

    def connect(self) -> None:
        """Every process calls it before the first program that uses these links. Later calls do nothing."""

    def close(self) -> None: ...

    def naming_losses(self) -> AbstractContextManager[None]:
        """Around running a program: if another process is lost, the error is an Unavailable that names it."""

    def differentiable(self) -> "Links":
        """XLA's own links between the same devices, which JAX can differentiate: they round nothing."""

    def begin(self) -> "Links":
        """The links for one program. It calls this first."""

    def ledger(self) -> jax.Array | None:
        """A LEDGER of the program so far, as uint32 [1, fields], if these links keep one."""

    def all_reduce(self, partial: Partial, x: jax.Array, live: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """Add the float32 `partial(x, live)` of a stage's devices. Each gets the very same sum.

        `dtype` is that of the activations, in which they travel unless `sync_dtype` names another. `partial` may be
        given x in pieces, so that one travels while the next is computed.
        """

    def all_gather(self, x: jax.Array, live: jax.Array) -> jax.Array:
        """Put the columns of a stage's devices side by side."""

    def to_next_stage(self, x: jax.Array, live: jax.Array, arriving: jax.Array) -> Callable[[], jax.Array]:
        """Start to send activations to the next stage. `arriving` is the previous stage's `live`.

        The function that it returns waits for that stage's activations, or gives the first stage zeros. It may be left
        uncalled only if `arriving` is 0 on every stage.
        """

    def from_last_stage(self, x: jax.Array, live: jax.Array) -> jax.Array:
        """The last stage's x, on every stage."""

    def from_last_device(self, x: jax.Array, live: jax.Array) -> jax.Array:
        """The x of the mesh's last device, bit for bit, on every device."""


def encode(x: jax.Array, wire: str) -> jax.Array:
    """[rows, width] in the form `wire`, with its rows still first."""
    if wire == "float32":
        return x.astype(jnp.float32)
    if wire == "bfloat16":  # as integers, or XLA:CPU would widen it again
        return lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16)
    tokens, width = x.shape
    groups = jnp.pad(x.astype(jnp.float32), ((0, 0), (0, -width % _INT8_GROUP))).reshape(tokens, -1, _INT8_GROUP)
    scales = (jnp.abs(groups).max(axis=-1) / 126).astype(jnp.bfloat16)  # 126 leaves room for the scale's rounding
    scales = jnp.where(jnp.isfinite(groups).all(axis=-1), scales, jnp.nan)  # on a CPU, a large max skips NaN
    codes = jnp.round(groups / jnp.maximum(scales.astype(jnp.float32), 1e-30)[..., None]).astype(jnp.int8)
    return jnp.concatenate([codes, lax.bitcast_convert_type(scales, jnp.int8)], axis=-1)


def decode(packet: jax.Array, wire: str, width: int) -> jax.Array:
    """float32 [..., width], from packets that may have gained axes before those of a row."""
    if wire == "float32":
        return packet
    if wire == "bfloat16":
        return lax.bitcast_convert_type(packet, jnp.bfloat16).astype(jnp.float32)
    scales = lax.bitcast_convert_type(packet[..., _INT8_GROUP:], jnp.bfloat16).astype(jnp.float32)
    values = packet[..., :_INT8_GROUP].astype(jnp.float32) * scales[..., None]
    return values.reshape(*values.shape[:-2], -1)[..., :width]
