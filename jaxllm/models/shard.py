"""One device's view of a step. Padding, packing and collectives stop here, out of the models' sight."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.base.mesh_shape import TENSOR
from jaxllm.kernels.interface import Kernels, Matrix
from jaxllm.mesh.links import Links
from jaxllm.mesh.plan import ALIGNMENT, ShardPlan
from jaxllm.mesh.rules import RULES


@dataclass(frozen=True)
class Shard:
    plan: ShardPlan
    kernels: Kernels
    links: Links
    dtype: jnp.dtype  # of activations
    live: jax.Array  # how many rows are not padding
    slot: jax.Array  # the running layer's place in this stage's stacks; 0 outside the layers
    layer: jax.Array  # its number in the whole model

    def own(self, values: Sequence) -> jax.Array:
        """This device's entry of a table that has one for each device of a stage."""
        return jnp.asarray(np.asarray(values))[lax.axis_index(TENSOR)]

    def linear(self, x: jax.Array, matrix: Matrix, columns: str) -> jax.Array:
        """float32 x @ matrix.T, summed over the stage if the axis `columns` is divided."""
        split = self.plan.splits[columns]
        if matrix.layout.format.quantized and not split.aligned:
            # The matrix was widened to whole groups, so x moves under its own columns and the others get zeros.
            x = jnp.where(jnp.arange(split.width)[None] < self.own([len(r) for r in split.ranges]), x, 0)
            shift = self.own([r.start % ALIGNMENT if r else 0 for r in split.ranges])
            x = lax.dynamic_update_slice_in_dim(jnp.zeros((len(x), matrix.layout.columns), x.dtype), x, shift, 1)

        def product(x: jax.Array, live: jax.Array) -> jax.Array:
            return self.kernels.linear(x, matrix, self.slot, live)

        return self.links.all_reduce(product, x, self.live, self.dtype) if RULES.get(columns) else product(x, self.live)

    def unfuse(self, y: jax.Array, axes: Sequence[str]) -> list[jax.Array]:
        return jnp.split(y, list(accumulate(self.plan.splits[axis].width for axis in axes[:-1])), axis=-1)

    def lookup(self, matrix: Matrix, rows: str, ids: jax.Array) -> jax.Array:
        """The rows `ids` of a table whose axis `rows` may be divided."""
        split = self.plan.splits[rows]
        if not RULES.get(rows) or self.plan.shape.tensor == 1:
            return self.kernels.take(matrix, self.slot, ids)
        local = ids - self.own([r.start for r in split.ranges])
        held = (local >= 0) & (local < self.own([len(r) for r in split.ranges]))
        found = self.kernels.take(matrix, self.slot, jnp.where(held, local, 0))
        return self.links.all_reduce(lambda rows, _: rows, jnp.where(held[:, None], found, 0), self.live, found.dtype)

    def logits(self, x: jax.Array, matrix: Matrix) -> jax.Array:
        """float32 [tokens, vocab] from the last matrix of the stack, without the padding."""
        head = jnp.int32(len(matrix.parts[0]) - 1)
        padded = self.links.all_gather(self.kernels.linear(x, matrix, head, self.live), self.live)
        return padded[:, : self.plan.splits["vocab"].size]
