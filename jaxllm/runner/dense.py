"""Linear and attention in forms that JAX can differentiate, with no KV cache."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.kernels.groups import TILE, Product, by_group, inputs_of, sort_choices
from jaxllm.kernels.interface import Kernels, LowRank, Matrix, Scoring
from jaxllm.kernels.xla import XlaKernels, capped

ROW_BLOCK = 2048  # rows of a matrix that are unpacked at once
QUERY_BLOCK = 128  # queries whose scores are held at once


class DifferentiableKernels:
    """A kernel set whose products have a gradient with respect to x. The weights stay frozen and packed."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        twin = XlaKernels("cpu")  # whose own work on rows is the same on every platform
        self.normalize, self.swiglu, self.route, self.mix = twin.normalize, twin.swiglu, twin.route, twin.mix

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def linear(self, x: jax.Array, weight: Matrix, layer: jax.Array, live: jax.Array) -> jax.Array:
        dtype = x.dtype

        @jax.custom_vjp
        def linear(x: jax.Array, *frozen: Any) -> jax.Array:
            return self._kernels.linear(x, *frozen)

        def backward(frozen: tuple, grad: jax.Array) -> tuple:
            return self._transposed(grad.astype(dtype), *frozen[:2]).astype(dtype), None, None, None

        linear.defvjp(lambda x, *frozen: (linear(x, *frozen), frozen), backward)
        return linear(x, weight, layer, live)

    def grouped(self, x: jax.Array, weight: Matrix, chosen: jax.Array, most: int) -> jax.Array:
        dtype, shared = x.dtype, x.ndim == 2

        @jax.custom_vjp
        def grouped(x: jax.Array, weight: Matrix, chosen: jax.Array) -> jax.Array:
            return self._kernels.grouped(x, weight, chosen, most)

        def backward(frozen: tuple, grad: jax.Array) -> tuple:
            weight, chosen = frozen

            def product_with(index: jax.Array) -> Product:
                values = self._kernels.take(weight, index, jnp.arange(weight.layout.rows))
                return lambda rows: _einsum("tr,rc->tc", rows, values)

            found = by_group(grad.astype(dtype), chosen, most, weight.layout.columns, product_with)
            return (found.sum(axis=1) if shared else found).astype(dtype), None, None

        grouped.defvjp(lambda x, *frozen: (grouped(x, *frozen), frozen), backward)
        return grouped(x, weight, chosen)

    def low_rank(self, y: jax.Array, x: jax.Array, stack: LowRank, layer: jax.Array, chosen: jax.Array) -> jax.Array:
        """`stack` has the running layer alone."""
        return XlaKernels("cpu").low_rank(y, x, stack, jnp.int32(0), chosen)

    def _transposed(self, grad: jax.Array, weight: Matrix, layer: jax.Array) -> jax.Array:
        """grad @ the layer's matrix."""
        rows = weight.layout.rows
        blocks = -(-rows // ROW_BLOCK)
        size = -(-rows // blocks)
        grad = jnp.pad(grad, ((0, 0), (0, blocks * size - rows)))

        def add(index: Any, total: jax.Array) -> jax.Array:
            block = self._kernels.take(weight, layer, jnp.minimum(index * size + jnp.arange(size), rows - 1))
            return total + _einsum("tr,rc->tc", lax.dynamic_slice_in_dim(grad, index * size, size, 1), block)

        zeros = jnp.zeros((len(grad), weight.layout.columns), jnp.float32)
        return add(0, zeros) if blocks == 1 else lax.fori_loop(0, blocks, add, zeros)


class PlainKernels(DifferentiableKernels):
    """For matrices that are plain float32 [slots, rows, columns], and get a gradient too."""

    def linear(self, x: jax.Array, weight: Matrix, layer: jax.Array, live: jax.Array) -> jax.Array:
        return _einsum("tc,rc->tr", x, weight.parts[0][layer])

    def take(self, weight: Matrix, layer: jax.Array, ids: jax.Array) -> jax.Array:
        return weight.parts[0][layer, ids]

    def grouped(self, x: jax.Array, weight: Matrix, chosen: jax.Array, most: int) -> jax.Array:
        def products(spec: str, x: jax.Array, stack: jax.Array, chosen: jax.Array, width: int) -> jax.Array:
            return by_group(x, chosen, most, width, lambda index: lambda rows: _einsum(spec, rows, stack[index]))

        @jax.custom_vjp
        def grouped(x: jax.Array, stack: jax.Array, chosen: jax.Array) -> jax.Array:
            return products("tc,rc->tr", x, stack, chosen, weight.layout.rows)

        def backward(operands: tuple, grad: jax.Array) -> tuple:
            (x, stack, chosen), grad = operands, grad.astype(operands[0].dtype)
            found = products("tr,rc->tc", grad, stack, chosen, weight.layout.columns)
            found = found.sum(axis=1) if x.ndim == 2 else found
            return found.astype(x.dtype), _outer_by_group(grad, x, chosen, len(stack)), None

        grouped.defvjp(lambda *operands: (grouped(*operands), operands), backward)
        return grouped(x, weight.parts[0], chosen)


def _outer_by_group(grad: jax.Array, x: jax.Array, chosen: jax.Array, count: int) -> jax.Array:
    """The gradient of the `count` matrices of a grouped product. Each costs only the tokens that chose it."""
    groups, k, size = sort_choices(chosen, count), chosen.shape[1], min(len(chosen), TILE)
    blank = jnp.zeros((grad.shape[-1], x.shape[-1]), jnp.float32)

    def group(index: jax.Array, totals: jax.Array) -> jax.Array:
        start, stop = groups.starts[index], groups.starts[index + 1]

        def tile(turn: jax.Array, total: jax.Array) -> jax.Array:
            places = start + turn * size + jnp.arange(size)
            own = (jnp.where((places < stop)[:, None], inputs_of(a, groups.order[places], k), 0) for a in (grad, x))
            return total + _einsum("tr,tc->rc", *own)

        return totals.at[groups.matrices[index]].set(lax.fori_loop(0, -((start - stop) // size), tile, blank))

    return lax.fori_loop(0, (jnp.diff(groups.starts) > 0).sum(), group, jnp.broadcast_to(blank, (count, *blank.shape)))


def attention(q: jax.Array, k: jax.Array, v: jax.Array, length: int, scoring: Scoring) -> jax.Array:
    """`Kernels.attention` for whole sequences of one `length`, laid end to end and already rotated."""
    _, kv_heads, head_dim = k.shape
    k, v = (x.reshape(-1, length, kv_heads, head_dim) for x in (k, v))
    keys, slopes, window = jnp.arange(length), scoring.slopes.reshape(kv_heads, -1, 1), scoring.window

    @jax.checkpoint
    def attend(query: tuple[jax.Array, jax.Array]) -> jax.Array:
        distance = query[1] - keys
        scores = capped(_einsum("bhgd,bkhd->bhgk", query[0], k) * head_dim**-0.5, scoring.cap) - slopes * distance
        seen = (distance >= 0) & ((window == 0) | (distance < window))
        scores = jnp.where(seen, scores, -jnp.inf)
        if scoring.sinks is not None:
            sinks = jnp.broadcast_to(scoring.sinks.reshape(kv_heads, -1, 1), (*scores.shape[:3], 1))
            scores = jnp.concatenate([scores, sinks], axis=-1)
        weights = jax.nn.softmax(scores)[..., :length]
        return _einsum("bhgk,bkhd->bhgd", weights.astype(v.dtype), v)

    queries = q.reshape(len(k), length, kv_heads, -1, head_dim).swapaxes(0, 1)
    out = lax.map(attend, (queries, keys), batch_size=min(QUERY_BLOCK, length))
    return out.swapaxes(0, 1).reshape(q.shape).astype(q.dtype)


def _einsum(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(spec, a, b.astype(a.dtype), precision="highest", preferred_element_type=jnp.float32)
