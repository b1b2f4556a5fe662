"""Weights under their Hugging Face names, and the way between those and the mesh's stacks, which JAX can differentiate.

A stack has padding, and may hold a value several times: a KV head that devices share, or a tied embedding on two
stages. A named tensor holds each value once, so its gradient is the sum over the copies.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxllm.base.mesh_shape import AXES, STAGE
from jaxllm.mesh.plan import ShardPlan
from jaxllm.mesh.rules import Axis, mesh_axes
from jaxllm.models.declarations import Declaration
from jaxllm.models.decoder import Decoder
from jaxllm.weights.declared import DeclaredTensor, declared_tensors
from jaxllm.weights.slicing import slot_count, slot_cuts, slots_of

Named = dict[str, jax.Array]


class Arrangement:
    """Of one parameter. Its tensors are fused and stacked whole, and then each axis is picked from.

    A named matrix is spread over the devices along an axis that the rules leave whole, so the picking is local.
    """

    def __init__(
        self, declaration: Declaration, declared: Mapping[str, DeclaredTensor], plan: ShardPlan, mesh: Mesh
    ) -> None:
        stages = [[tuple(t.name for t in s) for s in slots_of(declaration, plan, n)] for n in range(plan.shape.stages)]
        fused = list(dict.fromkeys(names for stage in stages for names in stage))
        self._fused = [[declared[name] for name in names] for names in fused]
        self._experts = plan.splits["experts"].size if declaration.experts else 1
        self._sources = [
            _slot_sources(declaration, plan, [[fused.index(names) for names in stage] for stage in stages]),
            row_sources(declaration, plan),
            *([axis_sources(declaration.columns, plan)] if declaration.columns else []),
        ]
        # Axes are counted in [stages, slots, rows, columns]. The mesh axes that are `_moving` divide the `_whole` one
        # in a named tensor, and the `_held` one in a stack.
        self._mesh, self._whole = mesh, 2 if plan.rules.get(declaration.columns or "") else 3
        held = [(), *(mesh_axes(axis, plan.rules) for axis in declaration.axes)]
        self._held = {name: index for index, axes in enumerate(held) for name in axes} | {STAGE: 0}
        self._moving: list[str] = []
        if declaration.columns:
            size = math.gcd(*(t.shape[1] if self._whole == 3 else t.shape[0] // self._experts for t in self._fused[0]))
            for name in filter(self._held.__contains__, AXES):
                if (devices := mesh.shape[name]) > 1 and size % devices == 0:
                    self._moving.append(name)
                    size //= devices
        self._spread = [tuple(self._moving) or None if axis == self._whole else None for axis in range(2, len(held))]

        def shape(tensor: DeclaredTensor) -> Any:
            spec = PartitionSpec(*[None] * bool(tensor.experts), *self._spread[:: -1 if tensor.transposed else 1])
            return jax.ShapeDtypeStruct(tensor.saved_shape, np.float32, sharding=NamedSharding(mesh, spec))

        self.shapes = {tensor.saved_name: shape(tensor) for tensors in self._fused for tensor in tensors}

    def to_stack(self, named: Named) -> jax.Array:
        def by_expert(tensor: DeclaredTensor) -> jax.Array:
            array = jnp.asarray(named[tensor.saved_name], jnp.float32)
            array = lax.with_sharding_constraint(array, self.shapes[tensor.saved_name].sharding)  # its gradient too
            array = array if tensor.experts else array[None]
            return array.swapaxes(1, 2) if tensor.transposed else array

        stack = jnp.concatenate([jnp.concatenate(list(map(by_expert, tensors)), axis=1) for tensors in self._fused])
        for axis, sources in enumerate(self._sources):
            stack = pick(jnp, stack, sources, axis)
        return self._exchange(stack, to_held=True)

    def to_whole(self, stack: jax.Array) -> jax.Array:
        """Each value once, sharded as the named tensors are."""
        stack = self._exchange(stack, to_held=False)
        for axis, sources in enumerate(self._sources):
            found, places = np.unique(sources, return_index=True)
            stack = pick(jnp, stack, places[found >= 0], axis)
        return lax.with_sharding_constraint(stack, NamedSharding(self._mesh, PartitionSpec(None, *self._spread)))

    def to_named(self, whole: jax.Array) -> Named:
        """With one small program for all layers. One that had each tensor as a result would take long to compile."""
        alike = self._fused[0]
        edges = np.cumsum([tensor.shape[0] // self._experts for tensor in alike])[:-1]

        @partial(jax.jit, out_shardings=[self.shapes[tensor.saved_name].sharding for tensor in alike])
        def cut(whole: jax.Array, index: jax.Array) -> list[jax.Array]:
            parts = jnp.split(lax.dynamic_slice_in_dim(whole, index * self._experts, self._experts), edges, axis=1)
            parts = [part.swapaxes(1, 2) if t.transposed else part for t, part in zip(alike, parts, strict=True)]
            return [part if tensor.experts else part[0] for tensor, part in zip(alike, parts, strict=True)]

        return {
            tensor.saved_name: array
            for index, tensors in enumerate(self._fused)
            for tensor, array in zip(tensors, cut(whole, index), strict=True)
        }

    def _exchange(self, stack: jax.Array, to_held: bool) -> jax.Array:
        """Between the named tensors' sharding and the engine's. Left to itself, XLA would gather the whole stack."""

        def spec(moved: list[str]) -> PartitionSpec:
            places = self._held | dict.fromkeys(moved, self._whole)
            return PartitionSpec(*(tuple(n for n in AXES if places.get(n) == axis) or None for axis in range(4)))

        def exchange(part: jax.Array) -> jax.Array:
            for name in self._moving[:: -1 if to_held else 1]:
                split, joined = (self._held[name], self._whole)[:: 1 if to_held else -1]
                part = lax.all_to_all(part, name, split, joined, tiled=True)
            return part

        if not self._moving:
            return stack
        source, target = (spec(self._moving), spec([]))[:: 1 if to_held else -1]
        mapped = jax.shard_map(exchange, mesh=self._mesh, in_specs=source, out_specs=target, check_vma=False)
        return mapped(stack.reshape(self._mesh.shape[STAGE], -1, *stack.shape[1:])).reshape(stack.shape)


def arrangements(model: Decoder, plan: ShardPlan, mesh: Mesh) -> dict[str, Arrangement]:
    """By each parameter's path."""
    declared = declared_tensors(model)
    return {path: Arrangement(each, declared, plan, mesh) for path, each in model.declarations().items()}


def axis_sources(axis: str, plan: ShardPlan) -> np.ndarray:
    """For each device's part of an axis in turn, which of the whole axis's entries it has. Padding is -1."""
    split = plan.splits[axis]
    return np.array([[*split.ranges[d], *[-1] * split.width][: split.width] for d in _devices(axis, plan)]).ravel()


def row_sources(declaration: Declaration, plan: ShardPlan) -> np.ndarray:
    """The same for a slot's rows, which are counted through the fused tensors."""
    tensors, firsts, total = declaration.tensors[: 1 if declaration.place == "ends" else None], {}, 0
    for tensor in tensors:
        firsts[tensor.name], total = total, total + sum(plan.splits[axis].size for axis in tensor.axes)
    devices = _devices(declaration.rows, plan)
    sources = np.full((len(devices), sum(plan.splits[axis].width for axis in declaration.rows)), -1)
    for device in devices:
        for cut in slot_cuts(list(tensors), plan, device, None):
            for row, picked in cut.moves:
                rows = firsts[cut.part.name] + np.array(cut.part.rows)[picked]
                sources[device, row : row + len(rows)] = rows
    return sources.ravel()


def pick(xp: Any, array: Any, sources: np.ndarray, axis: int) -> Any:
    """The entries `sources` along an axis, with zeros for -1. `xp` is NumPy or jax.numpy."""
    if np.array_equal(sources, range(array.shape[axis])):
        return array
    padding = np.expand_dims(sources < 0, tuple(range(1, array.ndim - axis)))
    return xp.where(padding, 0, xp.take(array, np.maximum(sources, 0), axis=axis, mode="clip"))


def _slot_sources(declaration: Declaration, plan: ShardPlan, stages: list[list[int]]) -> np.ndarray:
    """`stages` numbers what each stage holds. Such a one fills a slot, or a slot for each expert."""
    count, experts, held = slot_count(declaration, plan), 1, np.zeros((1, 1), int)
    if declaration.experts:
        split = plan.splits["experts"]
        experts, held = split.size, axis_sources("experts", plan).reshape(-1, split.width)
    slots = [[n * experts + e if e >= 0 else -1 for n in stage for e in own] for stage in stages for own in held]
    return np.array([own + [-1] * (count - len(own)) for own in slots]).ravel()


def _devices(axis: Axis, plan: ShardPlan) -> range:
    """Those of a stage that hold different parts of an axis."""
    return range(plan.shape.tensor if mesh_axes(axis, plan.rules) else 1)
