"""Sorts a step's choices of experts into groups, so that each expert's matrix is read once for all its tokens."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

TILE = 128  # rows that one product takes, at most
_NONE = 2**31 - 1  # sorts after every matrix

Product = Callable[[jax.Array], jax.Array]  # of some rows with one matrix


class Groups(NamedTuple):
    """There is room for as many groups as there could be. The empty ones come last."""

    order: jax.Array  # the flattened choices, by their matrix, with those of -1 last
    matrices: jax.Array  # of each group
    starts: jax.Array  # [groups + 1]: in `order`


def sort_choices(chosen: jax.Array, most: int) -> Groups:
    """Into at `most` so many groups."""
    keys = jnp.where(chosen < 0, _NONE, chosen).ravel()
    keys, order = lax.sort_key_val(keys, jnp.arange(len(keys)))
    first = (jnp.diff(keys, prepend=-1) > 0) & (keys < _NONE)
    (starts,) = jnp.nonzero(first, size=min(len(keys), most) + 1, fill_value=(keys < _NONE).sum())
    return Groups(order, jnp.where(jnp.diff(starts) > 0, keys[starts[:-1]], 0), starts)


def inputs_of(x: jax.Array, choices: jax.Array, k: int) -> jax.Array:
    """The rows of x, as `Kernels.grouped` takes it, for some of the flattened choices."""
    return x[choices // k] if x.ndim == 2 else x.reshape(-1, x.shape[2])[choices]


def by_group(
    x: jax.Array, chosen: jax.Array, most: int, width: int, product_with: Callable[[jax.Array], Product]
) -> jax.Array:
    """float32 [tokens, k, width]. `product_with(index)` is called once for each matrix that was chosen."""
    (tokens, k), groups = chosen.shape, sort_choices(chosen, most)
    size = min(tokens, max(tokens // 8, 16), TILE)

    def group(index: jax.Array, out: jax.Array) -> jax.Array:
        start, stop, product = groups.starts[index], groups.starts[index + 1], product_with(groups.matrices[index])

        def tile(count: jax.Array | int, out: jax.Array) -> jax.Array:
            places = start + count * size + jnp.arange(size)
            choices = groups.order[places]
            return out.at[jnp.where(places < stop, choices, len(out))].set(
                product(inputs_of(x, choices, k)), mode="drop"
            )

        # A token chooses a matrix only once. With no inner loop, a compiler can fuse unpacking into the product.
        return tile(0, out) if size == tokens else lax.fori_loop(0, -((start - stop) // size), tile, out)

    out = jnp.zeros((tokens * k, width), jnp.float32)
    return lax.fori_loop(0, (jnp.diff(groups.starts) > 0).sum(), group, out).reshape(tokens, k, width)
