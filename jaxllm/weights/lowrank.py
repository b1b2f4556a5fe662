"""An adapter that is kept apart from the weights: its factors by name, and as the stacks that the kernel takes."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import BFLOAT16, FLOAT32, Format
from jaxllm.kernels.interface import RANK_STEP, LowRank
from jaxllm.mesh.plan import ShardPlan
from jaxllm.mesh.rules import Axis
from jaxllm.models.declarations import Declaration
from jaxllm.models.decoder import Decoder
from jaxllm.weights.declared import declared_tensors
from jaxllm.weights.formats import Stack
from jaxllm.weights.named import axis_sources, pick, row_sources
from jaxllm.weights.params import on_mesh
from jaxllm.weights.slicing import slot_count

# By the name of the tensor that they change: A [rank, columns] and B [rows, rank]. The change is B @ A.
Factors = Mapping[str, tuple[Any, Any]]
Stacks = dict[str, LowRank]  # by `Declaration.name`

_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+?)\.lora_(?P<factor>[AB])(?:\.\w+)?\.weight")


def adaptable(model: Decoder) -> list[Declaration]:
    """The linear layers within the blocks, but for experts."""
    return [d for d in model.declarations().values() if d.columns and d.place == "layers" and not d.experts]


def adaptable_shapes(model: Decoder) -> dict[str, tuple[int, ...]]:
    """[rows, columns] of each tensor of those."""
    declared, layers = declared_tensors(model), range(model.config.num_hidden_layers)
    names = (t.name.format(layer) for d in adaptable(model) for layer in d.among(layers) for t in d.tensors)
    return {name: declared[name].shape for name in names}


def match_factors(model: Decoder, arrays: Mapping[str, Any]) -> Factors:
    """Pair arrays that have peft's names, and check their shapes. Their values are not read, so they may be traced."""
    if not isinstance(arrays, Mapping) or not arrays or not all(isinstance(name, str) for name in arrays):
        raise refuse(
            "an adapter's arrays", "a mapping from peft's names, which end in lora_A.weight, to arrays", arrays
        )
    shapes, found = adaptable_shapes(model), dict[str, dict[str, tuple[str, Any]]]()
    for key, array in arrays.items():
        if not (match := _NAME.fullmatch(key)):
            raise InvalidArgument(
                f"the adapter has {key:.200}, and each name must end in lora_A.weight or lora_B.weight"
            )
        if (name := model.declared_name(match["module"] + ".weight")) is None:
            continue
        if name not in shapes:
            close = difflib.get_close_matches(name[:200], shapes, n=1, cutoff=0)[0].removesuffix(".weight")
            raise InvalidArgument(
                f"the adapter has {key:.200}, which is no linear layer of a block; the nearest is {model.prefix}{close}"
            )
        if (other := found.setdefault(name, {}).setdefault(match["factor"], (key, array))[0]) != key:
            raise InvalidArgument(f"the adapter has both {other} and {key}; give the arrays of one adapter")
    for name, pair in found.items():
        if len(pair) < 2:
            raise InvalidArgument(f"the adapter has {next(iter(pair.values()))[0]} without its other factor; add it")
        (rows, columns), rank = shapes[name], np.shape(pair["A"][1])[:1]
        for (key, array), wanted in ((pair["A"], (*rank, columns)), (pair["B"], (rows, *rank))):
            if (shape := tuple(np.shape(array))) != wanted or len(shape) != 2 or 0 in shape:
                raise InvalidArgument(
                    f"{key} has the shape {list(shape)}, but for this model lora_A must be [rank, {columns}] and "
                    f"lora_B [{rows}, rank], with one rank"
                )
    return {name: (pair["A"][1], pair["B"][1]) for name, pair in found.items()}


def factor_format(weights: Iterable[Stack], exact: bool) -> Format:
    """float32 where the model's own matrices are. Else it is small, since a step reads every adapter that it uses."""
    return FLOAT32 if exact or any(each.format == FLOAT32 and each.declaration.role for each in weights) else BFLOAT16


def stack_bytes(declaration: Declaration, plan: ShardPlan, adapters: int, rank: int, dtype: np.dtype) -> int:
    """Of one layer on one device."""
    widths, columns = _widths(declaration, plan), plan.splits[declaration.columns or ""].width
    return adapters * ((len(widths) * columns + sum(widths)) * _stepped(rank) * dtype.itemsize + 4 * len(widths))


def abstract_stacks(model: Decoder, plan: ShardPlan, mesh: Mesh, adapters: int, rank: int, dtype: Any) -> Stacks:
    """Room for so many adapters. Factors are divided as their matrices are, so they need no exchange of their own."""

    def stack(declaration: Declaration) -> LowRank:
        def array(dtype: Any, *shape: int, last: Axis = ()) -> Any:
            axes: list[Axis] = ["layers", *[()] * len(shape), last]
            return on_mesh(mesh, (slot_count(declaration, plan), adapters, *shape), dtype, *axes, rules=plan.rules)

        widths, columns = _widths(declaration, plan), declaration.columns or ""
        down = array(dtype, len(widths), _stepped(rank), plan.splits[columns].width, last=columns)
        up = array(dtype, _stepped(rank), sum(widths), last=declaration.rows)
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
        return LowRank(down[:, None], up[:, None], np.array(ranks, np.int32).T[:, None], _widths(declaration, plan))  # type: ignore[arg-type]

    return {declaration.name: stack(declaration) for declaration in _held(model, plan)}


def _stepped(rank: int) -> int:
    return rank + -rank % RANK_STEP


def _held(model: Decoder, plan: ShardPlan) -> list[Declaration]:
    return [declaration for declaration in adaptable(model) if slot_count(declaration, plan)]


def _widths(declaration: Declaration, plan: ShardPlan) -> tuple[int, ...]:
    return tuple(sum(plan.splits[axis].width for axis in tensor.axes) for tensor in declaration.tensors)


def _padded(xp: Any, factor: Any, rank: int) -> Any:
    factor = xp.asarray(factor, np.float32)
    return factor if len(factor) == rank else xp.pad(factor, ((0, rank - len(factor)), (0, 0)))
