"""The shape of each parameter on the mesh, known before any weight is read."""

import math
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxllm.kernels.formats import Format
from jaxllm.kernels.interface import Kernels, Matrix
from jaxllm.mesh.plan import ShardPlan
from jaxllm.mesh.rules import RULES, Axis, Rules, mesh_axes, partition_spec
from jaxllm.models.declarations import Declaration
from jaxllm.weights.slicing import slot_count, slot_layout

Params = dict[str, Any]  # by dotted path in the model: a stack of vectors, or a Matrix


def on_mesh(mesh: Mesh, local: tuple[int, ...], dtype: Any, *axes: Axis, rules: Rules = RULES) -> jax.ShapeDtypeStruct:
    """The array of which each device holds a block of the shape `local`, whose leading dimensions are `axes`."""
    shape = [
        size * math.prod(mesh.shape[name] for name in mesh_axes(axis, rules))
        for size, axis in zip(local, axes, strict=False)
    ]
    sharding = NamedSharding(mesh, partition_spec(*axes, rules=rules))
    return jax.ShapeDtypeStruct((*shape, *local[len(axes) :]), dtype, sharding=sharding)


def abstract_params(
    declarations: Mapping[str, Declaration],
    formats: Mapping[str, Format],
    plan: ShardPlan,
    kernels: Kernels,
    mesh: Mesh,
) -> Params:
    params: Params = {}
    for path, declaration in declarations.items():
        slots, layout = slot_count(declaration, plan), slot_layout(declaration, plan, formats[path])
        if declaration.columns is None:
            params[path] = on_mesh(mesh, (slots, layout.rows), layout.format.dtype, *declaration.axes, rules=plan.rules)
        else:
            parts = [
                on_mesh(mesh, (slots, *p.shape), p.dtype, *declaration.axes, rules=plan.rules)
                for p in kernels.packed(layout)
            ]
            params[path] = Matrix(tuple(parts), layout)  # type: ignore[arg-type]
    return params
