"""How the XLA and Pallas kernels hold one token's key and value in each format of the KV cache.

In int8, each head's key and value have a bfloat16 scale of their own. Keys have a few channels that are far larger than
the rest, which would make that scale coarse for all the others. So keys and queries are first multiplied by one
orthogonal matrix, which spreads those channels over the head and leaves every score as it was.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.kernels.kv_formats import SCALE_BYTES, format_of

_SMALLEST_SCALE, _LARGEST_INT8 = 2.0**-100, 2.0**127  # neither a scale nor a code times one leaves float32's range


def spread(x: jax.Array) -> jax.Array:
    """The Hadamard transform of the last axis, in runs of the largest power of two that divides it."""
    run = x.shape[-1] & -x.shape[-1]
    signs: np.ndarray = np.eye(x.shape[-1] // run)
    while len(signs) < x.shape[-1]:
        signs = np.kron(signs, [[1, 1], [1, -1]])
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.dot(x, signs.astype(x.dtype), precision=precision, preferred_element_type=jnp.float32) * run**-0.5


def encode(k: jax.Array, v: jax.Array, cache: Any) -> jax.Array:
    """[tokens, kv_heads, head_dim] twice -> [tokens, kv_heads, entry_size], as `cache` holds them.

    A head that is not finite, or too large for the cache, becomes a NaN key with a zero value. The token and all that
    see it then turn NaN, which fails their request. The tokens before it stay right, since masking drops a key's
    score, whereas a NaN value would survive a weight of 0. So a page always holds what its own prefix gives.
    """
    format, kv = format_of(cache), jnp.stack([k, v], axis=2).astype(jnp.float32)
    largest = _LARGEST_INT8 if format == "int8" else float(jnp.finfo(format).max)
    fits = (jnp.abs(kv) <= largest).all(axis=(2, 3), keepdims=True)
    unfit = np.array([np.nan, 0], np.float32).reshape(1, 1, 2, 1)
    if format != "int8":
        entries = jnp.where(fits, kv, unfit).astype(format).reshape(*k.shape[:2], -1)
        return lax.bitcast_convert_type(entries, cache.dtype)
    scales = jnp.maximum(jnp.abs(kv).max(axis=3, keepdims=True) * (1 / 127), _SMALLEST_SCALE)
    bits = lax.bitcast_convert_type(jnp.where(fits, scales, unfit).astype(jnp.bfloat16), jnp.int16)
    low, high = bits.astype(jnp.int8), (bits >> 8).astype(jnp.int8)
    codes = jnp.where(fits, jnp.round(kv / _scale(low, high)), 0).astype(jnp.int8)
    parts = codes, jnp.concatenate([low, high], axis=3)
    return jnp.concatenate([part.reshape(*k.shape[:2], -1) for part in parts], axis=2)


def decode(entries: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """[..., entry_size] -> the keys and the values, each [..., head_dim]."""
    if entries.dtype != jnp.int8:
        k, v = jnp.split(floats(entries, dtype), 2, axis=-1)
        return k, v
    k, v = jnp.split(entries[..., :-SCALE_BYTES], 2, axis=-1)
    scales = jnp.split(entries[..., -SCALE_BYTES:], SCALE_BYTES, axis=-1)
    return floats(k, dtype, *scales[:2]), floats(v, dtype, *scales[2:])


def floats(held: jax.Array, dtype: Any, *scale_bytes: jax.Array) -> jax.Array:
    """Elements of a pool as numbers. Those of int8 come with the two bytes of their scale."""
    if scale_bytes:
        return (held.astype(jnp.float32) * _scale(*scale_bytes)).astype(dtype)
    return lax.bitcast_convert_type(held, jnp.dtype(format_of(held))).astype(dtype)


def _scale(low: jax.Array, high: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(high.astype(jnp.int32) << 24 | (low.astype(jnp.int32) & 255) << 16, jnp.float32)
