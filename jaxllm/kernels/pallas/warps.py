"""What the fused kernels are written in: a few operations on tiles, and what each means in plain JAX.

A kernel is a function of one block of a grid. Its values are scalars, and *tiles* of 64 by 16, which lie in registers:
16 rows in each of the block's four warps. It uses no shared memory and no barrier, so it runs on every card from Ampere
on, and a warp never waits for another. `mosaic.py` has the same operations for a card.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.kernels.xla import einsum

WARPS, SIDE = 4, 16
TILE = WARPS * SIDE, SIDE
LOAD_BYTES = 16  # the most that a thread reads at once
BLOCKS = 512  # a few for each multiprocessor. A launch that would have fewer also splits what its blocks loop over

Index = Sequence[jax.Array | int]  # a scalar or a tile for each axis of an array


@dataclass(frozen=True)
class Write:
    """A tile for one of the kernel's outputs. What nothing writes is undefined."""

    output: int
    index: Index
    values: jax.Array
    wanted: jax.Array


Kernel = Callable[..., list[Write]]  # of the Warps, the block's place in the grid, and the inputs


class Warps:
    """Runs a kernel on any device, slowly, for tests."""

    def launch(
        self, kernel: Kernel, name: str, grid: tuple[int, ...], outputs: Sequence[Any], *inputs: jax.Array
    ) -> list[jax.Array]:
        def block(*place: jax.Array) -> list[tuple]:
            writes = kernel(self, place, *inputs)
            targets.extend(write.output for write in writes)
            return [tuple(jnp.broadcast_arrays(write.values, write.wanted, *write.index)) for write in writes]

        targets: list[int] = []
        written = jax.vmap(block)(*jnp.unravel_index(jnp.arange(math.prod(grid)), grid))
        results = [jnp.full(output.shape, jnp.nan, output.dtype) for output in outputs]
        for output, result in enumerate(results):
            own = [write for write, target in zip(written, targets, strict=True) if target == output]
            values, wanted, first, *rest = (jnp.stack(parts) for parts in zip(*own, strict=True))
            places = result.at[jnp.where(wanted, first, len(result)), *rest]
            results[output] = places.set(values.astype(result.dtype), mode="drop")
        return results

    def tile(self, x: jax.Array) -> jax.Array:
        """A scalar, or anything of a tile's shape, as a tile."""
        return jnp.broadcast_to(x, TILE)

    def iota(self, axis: int) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, TILE, axis)

    def load(self, array: Any, index: Index, run: int = 1) -> list[jax.Array]:
        """The tiles at `index`, and at each of the next `run - 1` places along the last axis, from one read.

        All must be in the array. The last index, and the length of that axis, must be multiples of `run`.
        """
        assert array.shape[-1] % run == 0
        *lead, last = (self.tile(jnp.asarray(part))[..., None] for part in index)
        places = last // run * run + jnp.arange(run)
        found = array.at[*lead, places].get(mode="fill", wrap_negative_indices=False)  # NaN, where a card would fault
        return list(jnp.moveaxis(found, -1, 0))

    def dot(self, total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """float32 `total` + a @ b.T, in each warp apart."""
        return total + einsum("wik,wjk->wij", *(x.reshape(WARPS, SIDE, SIDE) for x in (a, b))).reshape(TILE)

    # The rest is made of those.

    def full(self, value: float) -> jax.Array:
        return self.tile(jnp.float32(value))

    def across(self, reduce: Callable, x: jax.Array) -> jax.Array:
        """Each row's sum or largest, in all its columns."""
        return self.tile(lax.broadcast_in_dim(reduce(x, axis=1), TILE, (0,)))

    def warp_and_row(self) -> tuple[jax.Array, jax.Array]:
        rows = self.iota(0)
        return rows >> 4, rows & 15

    def runs(self) -> jax.Array:
        """The columns' numbers, in the order in which neighbouring threads hold them, so that those read side by side.

        A dot product is the same in any order, as long as both sides have it.
        """
        column = self.iota(1)
        return (column >> 1 & 3) | (column & 1) << 2 | (column & 8)


def run_length(longest: int, count: int, *lengths: int) -> int:
    """For a tile's side that covers `count` elements of axes of `lengths`: no longer than half of it can use."""
    return min(math.gcd(longest, count, *lengths), 1 << max((count - 1) // SIDE, 0).bit_length())


def warps_for(interpret: bool) -> Warps:
    if interpret:
        return Warps()
    from jaxllm.kernels.pallas.mosaic import MosaicWarps  # slow to import, and a failure is one kernel's

    return MosaicWarps()
