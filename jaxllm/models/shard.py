"""One device's view of a step. Padding, packing and collectives stop here, out of the models' sight."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.base.mesh_shape import TENSOR
from jaxllm.kernels.interface import SMALL_STEP, Kernels, LowRank, Matrix, Mixed
from jaxllm.mesh.links import Links
from jaxllm.mesh.plan import ALIGNMENT, ShardPlan

Layers = tuple[int, ...] | None


@dataclass(frozen=True)
class Adapted:
    stacks: Mapping[str, LowRank]  # by the name of the parameter that each changes
    chosen: jax.Array  # int32 [tokens]: each one's adapter, or -1


@dataclass(frozen=True)
class Shard:
    plan: ShardPlan
    kernels: Kernels
    links: Links
    dtype: jnp.dtype  # of activations
    live: jax.Array  # how many rows are not padding
    slot: jax.Array  # the running layer's place in this stage's stacks; 0 outside the layers
    layer: jax.Array  # its number in the whole model
    first: jax.Array | None = None  # the stage's first layer, where `slot` no longer tells
    adapted: Adapted | None = None
    among: frozenset[int] | None = None  # in a program that avoids branches: the layers that it may be, on any stage

    def own(self, values: Sequence) -> jax.Array:
        """This device's entry of a table that has one for each device of a stage."""
        return jnp.asarray(np.asarray(values))[lax.axis_index(TENSOR)]

    def zeros(self, tokens: int, *axes: str) -> jax.Array:
        """float32, as wide as this device's parts of some axes, end to end."""
        return jnp.zeros((tokens, sum(self.plan.splits[axis].width for axis in axes)), jnp.float32)

    def only_in(self, layers: Sequence[int] | None) -> "Shard":
        """For a parameter that only some layers have, whose stack has no slots for the others."""
        if layers is None:
            return self
        before = jnp.asarray(np.searchsorted(layers, range(self.plan.layers[-1].stop + 1)), jnp.int32)
        first = self.layer - self.slot if self.first is None else self.first
        return replace(self, slot=before[self.layer] - before[first], first=first)

    def through(
        self, x: jax.Array, weight: Matrix | Mixed, product: Callable[[jax.Array, Matrix, "Shard"], jax.Array]
    ) -> jax.Array:
        """The outputs of `product` for the stacks that hold the running layer's matrix, end to end."""
        if isinstance(weight, Matrix):
            return product(x, weight, self)

        def of_kind(kind: Layers, x: jax.Array, shard: Shard) -> jax.Array:
            own = [matrix for matrix, layers in zip(weight.matrices, weight.layers, strict=True) if layers == kind]
            return jnp.concatenate([product(x, matrix, shard.only_in(kind)) for matrix in own], axis=-1)

        return self.by_layer({kind: partial(of_kind, kind) for kind in weight.layers}, x, _switch)

    def by_layer(
        self,
        branches: Mapping[Layers, Callable[[jax.Array, "Shard"], jax.Array]],
        x: jax.Array,
        switch: Callable[..., jax.Array] = lax.switch,
    ) -> jax.Array:
        """Run the branch whose key, the `layers` of some parameter, has the running layer."""
        if self.among is not None:
            possible = {kind: branch for kind, branch in branches.items() if self.among.intersection(kind or ())}
            branches = possible or dict([next(iter(branches.items()))])  # with none, the result is not used
            if len(branches) == 1:
                return next(iter(branches.values()))(x, self)
        kind_of_layer = np.zeros(self.plan.layers[-1].stop, np.int32)
        for index, kind in enumerate(branches):
            kind_of_layer[[layer for layer in kind or () if layer < len(kind_of_layer)]] = index
        running = jnp.asarray(kind_of_layer)[self.layer]
        if self.among is None or len(x) > SMALL_STEP:  # a large product costs as much when no row is live
            return switch(running, [lambda x, branch=branch: branch(x, self) for branch in branches.values()], x)
        shards = (replace(self, live=jnp.where(running == index, self.live, 0)) for index in range(len(branches)))
        return lax.select_n(running, *(branch(x, own) for branch, own in zip(branches.values(), shards, strict=True)))

    def linear(self, x: jax.Array, weight: Matrix | Mixed, columns: str, name: str = "") -> jax.Array:
        """float32 x @ weight.T with any adapters' term, summed over the stage if the axis `columns` is divided."""

        def product(x: jax.Array, live: jax.Array) -> jax.Array:
            return replace(self, live=live).through(x, weight, lambda x, matrix, own: own._product(x, matrix, columns))

        if self.adapted and (stack := self.adapted.stacks.get(name)):
            y = self.kernels.low_rank(product(x, self.live), x, stack, self.slot, self.adapted.chosen)
            return self.add_up(y, columns)
        return (
            self.links.all_reduce(product, x, self.live, self.dtype)
            if self.plan.rules.get(columns)
            else product(x, self.live)
        )

    def _product(self, x: jax.Array, matrix: Matrix, columns: str) -> jax.Array:
        split = self.plan.splits[columns]
        if matrix.layout.format.quantized and not split.aligned:
            # The matrix was widened to whole groups, so x moves under its own columns and the others get zeros.
            x = jnp.where(jnp.arange(split.width)[None] < self.own([len(r) for r in split.ranges]), x, 0)
            shift = self.own([r.start % ALIGNMENT if r else 0 for r in split.ranges])
            x = lax.dynamic_update_slice_in_dim(jnp.zeros((len(x), matrix.layout.columns), x.dtype), x, shift, 1)
        return self.kernels.linear(x, matrix, self.slot, self.live)

    def slots_of_experts(self, chosen: jax.Array) -> jax.Array:
        """Where the running layer's `chosen` experts lie in this device's stacks: -1 for another's, and for padding."""
        split = self.plan.splits["experts"]
        local = chosen - self.own([r.start for r in split.ranges])
        held = (local >= 0) & (local < self.own([len(r) for r in split.ranges]))
        return jnp.where(held & (jnp.arange(len(chosen))[:, None] < self.live), self.slot * split.width + local, -1)

    def add_up(self, x: jax.Array, *axes: str) -> jax.Array:
        """The float32 sum of x over the stage, if that divides any of `axes`."""
        divided = any(map(self.plan.rules.get, axes))
        return self.links.all_reduce(lambda rows, _: rows, x, self.live, self.dtype) if divided else x

    def once(self, x: jax.Array, axis: str) -> jax.Array:
        """For a term that all devices have, in a sum over `axis`."""
        return jnp.where(lax.axis_index(TENSOR) == 0, x, 0) if self.plan.rules.get(axis) else x

    def normalize_whole(self, xs: Sequence[jax.Array], axes: Sequence[str], eps: float) -> list[jax.Array]:
        """Each x over the root mean square of its whole axis, of which this device has a part, in one exchange."""
        if self.plan.shape.tensor == 1 or not any(map(self.plan.rules.get, axes)):
            return [self.kernels.normalize(x, eps, False, self.live) for x in xs]
        parts = []
        for x, split in zip(xs, (self.plan.splits[axis] for axis in axes), strict=True):
            copies = self.own([split.ranges.count(r) for r in split.ranges])  # devices may share a KV head
            parts.append(jnp.square(x.astype(jnp.float32)).sum(axis=1) / (copies * split.size))
        apart = jnp.repeat(jnp.stack(parts, axis=1), ALIGNMENT, axis=1)  # so that as int8 each has a scale of its own
        squares = self.links.all_reduce(lambda rows, _: rows, apart, self.live, jnp.dtype(jnp.float32))[:, ::ALIGNMENT]
        return [x * lax.rsqrt(squares[:, index, None] + eps) for index, x in enumerate(xs)]

    def own_heads(self, x: jax.Array) -> jax.Array:
        """Of keys or values [tokens, kv_heads, head_dim], those that this device's queries read."""
        cached, dim = self.plan.cached, x.shape[2]
        if cached == self.plan.splits["kv_heads"]:
            return x
        heads = self.own([r.start // dim for r in cached.ranges]) + jnp.arange(cached.width // dim)
        return jnp.take(x, heads, axis=1, mode="fill", fill_value=0)

    def unfuse(self, y: jax.Array, axes: Sequence[str]) -> list[jax.Array]:
        return jnp.split(y, list(accumulate(self.plan.splits[axis].width for axis in axes[:-1])), axis=-1)

    def lookup(self, weight: Matrix | Mixed, rows: str, ids: jax.Array) -> jax.Array:
        """The rows `ids` of a table whose axis `rows` may be divided."""
        split, matrix = self.plan.splits[rows], weight.matrices[0] if isinstance(weight, Mixed) else weight
        if not self.plan.rules.get(rows) or self.plan.shape.tensor == 1:
            return self.kernels.take(matrix, self.slot, ids)
        local = ids - self.own([r.start for r in split.ranges])
        held = (local >= 0) & (local < self.own([len(r) for r in split.ranges]))
        found = self.kernels.take(matrix, self.slot, jnp.where(held, local, 0))
        return self.links.all_reduce(lambda rows, _: rows, jnp.where(held[:, None], found, 0), self.live, found.dtype)

    def logits(self, x: jax.Array, weight: Matrix | Mixed) -> jax.Array:
        """float32 [tokens, vocab] from the last matrix of the stack, without the padding."""
        matrix = weight.matrices[-1] if isinstance(weight, Mixed) else weight
        head = jnp.int32(len(matrix.parts[0]) - 1)
        own = self.kernels.linear(x, matrix, head, self.live)
        padded = self.links.all_gather(own, self.live) if self.plan.rules["vocab"] else own
        return padded[:, : self.plan.splits["vocab"].size]


def _switch(index: jax.Array, branches: Sequence[Callable[[jax.Array], jax.Array]], x: jax.Array) -> jax.Array:
    """With its own gradient: JAX's would have each branch return its stack of weights for later, and so copy it."""

    @jax.custom_vjp
    def switch(x: jax.Array) -> jax.Array:
        return lax.switch(index, branches, x)

    def backward(x: jax.Array, grad: jax.Array) -> tuple:
        return lax.switch(index, [lambda branch=branch: jax.vjp(branch, x)[1](grad) for branch in branches])

    switch.defvjp(lambda x: (switch(x), x), backward)
    return switch(x)
