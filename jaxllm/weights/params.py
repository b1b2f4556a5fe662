"""The shape of each parameter on the mesh, known before any weight is read."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxllm.kernels.interface import Kernels, Matrix, Mixed
from jaxllm.mesh.plan import ShardPlan
from jaxllm.mesh.rules import RULES, Axis, Rules, mesh_axes, partition_spec
from jaxllm.weights.formats import Formats, Stack
from jaxllm.weights.slicing import slot_count, slot_layout

Params = dict[str, Any]  # by dotted path in the model: a stack of vectors, a Matrix or a Mixed


def on_mesh(mesh: Mesh, local: tuple[int, ...], dtype: Any, *axes: Axis, rules: Rules = RULES) -> jax.ShapeDtypeStruct:
    """The array of which each device holds a block of the shape `local`, whose leading dimensions are `axes`."""
    shape = [
        size * math.prod(mesh.shape[name] for name in mesh_axes(axis, rules))
        for size, axis in zip(local, axes, strict=False)
    ]
    sharding = NamedSharding(mesh, partition_spec(*axes, rules=rules))
    return jax.ShapeDtypeStruct((*shape, *local[len(axes) :]), dtype, sharding=sharding)


def abstract_params(formats: Formats, plan: ShardPlan, kernels: Kernels, mesh: Mesh) -> Params:
    return {
        path: parameter(stacks, [abstract_stack(stack, plan, kernels, mesh) for stack in stacks])
        for path, stacks in formats.items()
    }


def parameter(stacks: Sequence[Stack], values: Sequence[Any]) -> Any:
    return values[0] if len(stacks) == 1 else Mixed(tuple(values), tuple(each.declaration.layers for each in stacks))


def abstract_stack(stack: Stack, plan: ShardPlan, kernels: Kernels, mesh: Mesh) -> Any:
    declaration = stack.declaration
    slots, layout = slot_count(declaration, plan), slot_layout(declaration, plan, stack.format)

    def stacked(shape: tuple[int, ...], dtype: Any) -> Any:
        return on_mesh(mesh, (slots, *shape), dtype, *declaration.axes, rules=plan.rules)

    if declaration.columns is None:
        return stacked((layout.rows,), layout.format.dtype)
    return Matrix(tuple(stacked(part.shape, part.dtype) for part in kernels.packed(layout)), layout)
