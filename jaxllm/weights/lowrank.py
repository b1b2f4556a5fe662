"""Adapters' factors as the stacks that the kernel takes, divided over the mesh."""

from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxllm.kernels.interface import LowRank
from jaxllm.mesh.plan import ShardPlan
from jaxllm.mesh.rules import Axis
from jaxllm.models.declarations import Declaration
from jaxllm.models.decoder import Decoder
from jaxllm.weights.factors import Factors, adaptable, fused_widths, stepped
from jaxllm.weights.named import axis_sources, pick, row_sources
from jaxllm.weights.params import on_mesh
from jaxllm.weights.slicing import slot_count

Stacks = dict[str, LowRank]  # by `Declaration.name`


def abstract_stacks(model: Decoder, plan: ShardPlan, mesh: Mesh, adapters: int, rank: int, dtype: Any) -> Stacks:
    """Room for so many adapters. Factors are divided as their matrices are, so they need no exchange of their own."""

    def stack(declaration: Declaration) -> LowRank:
        def array(dtype: Any, *shape: int, last: Axis = ()) -> Any:
            axes: list[Axis] = ["layers", *[()] * len(shape), last]
            return on_mesh(mesh, (slot_count(declaration, plan), adapters, *shape), dtype, *axes, rules=plan.rules)

        widths, columns = fused_widths(declaration, plan), declaration.columns or ""
        down = array(dtype, len(widths), stepped(rank), plan.splits[columns].width, last=columns)
        up = array(dtype, stepped(rank), sum(widths), last=declaration.rows)
        return LowRank(down, up, array(np.int32, len(widths)), widths)

    return {declaration.name: stack(declaration) for declaration in _held(model, plan)}


def arrange(model: Decoder, plan: ShardPlan, factors: Factors, rank: int, xp: Any = np) -> Stacks:
    """The whole float32 arrays of `abstract_stacks` for one adapter. With jax.numpy as `xp`, it is differentiable."""
    sizes = model.axis_sizes()

    def stack(declaration: Declaration) -> LowRank:
        slots, columns = slot_count(declaration, plan), declaration.columns or ""
        layers = [layer for own in plan.layers for layer in [*declaration.among(own), *[None] * slots][:slots]]
        downs, ups, ranks = [], [], []
        for tensor in declaration.tensors:
            blank = np.zeros((0, sizes[columns])), np.zeros((sum(sizes[axis] for axis in tensor.axes), 0))
            pairs = [factors.get(tensor.name.format(layer), blank) for layer in layers]
            downs.append(xp.stack([_padded(xp, a, rank) for a, _ in pairs]))
            ups.append(xp.stack([_padded(xp, b.T, rank) for _, b in pairs]))
            ranks.append([len(a) for a, _ in pairs])
        down = pick(xp, xp.stack(downs, axis=1), axis_sources(columns, plan), 3)
        up = pick(xp, xp.concatenate(ups, axis=2), row_sources(declaration, plan), 2)
        used: Any = np.array(ranks, np.int32).T
        return LowRank(down[:, None], up[:, None], used[:, None], fused_widths(declaration, plan))

    return {declaration.name: stack(declaration) for declaration in _held(model, plan)}


def _held(model: Decoder, plan: ShardPlan) -> list[Declaration]:
    return [declaration for declaration in adaptable(model) if slot_count(declaration, plan)]


def _padded(xp: Any, factor: Any, rank: int) -> Any:
    factor = xp.asarray(factor, np.float32)
    return factor if len(factor) == rank else xp.pad(factor, ((0, rank - len(factor)), (0, 0)))
