"""The factors of an adapter that is kept apart from the weights: their names, shapes and bytes. Imports no JAX."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import BFLOAT16, FLOAT32, RANK_STEP, Format
from jaxllm.mesh.plan import ShardPlan
from jaxllm.models.declarations import Declaration
from jaxllm.weights.declared import declared_tensors
from jaxllm.weights.formats import Stack

if TYPE_CHECKING:
    from jaxllm.models.decoder import Decoder

# By the name of the tensor that they change: A [rank, columns] and B [rows, rank]. The change is B @ A.
Factors = Mapping[str, tuple[Any, Any]]

_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+?)\.lora_(?P<factor>[AB])(?:\.\w+)?\.weight")


def adaptable(model: "Decoder") -> list[Declaration]:
    """The linear layers within the blocks, but for experts."""
    return [d for d in model.declarations().values() if d.columns and d.place == "layers" and not d.experts]


def adaptable_shapes(model: "Decoder") -> dict[str, tuple[int, ...]]:
    """[rows, columns] of each tensor of those."""
    declared, layers = declared_tensors(model), range(model.config.num_hidden_layers)
    names = (t.name.format(layer) for d in adaptable(model) for layer in d.among(layers) for t in d.tensors)
    return {name: declared[name].shape for name in names}


def match_factors(model: "Decoder", arrays: Mapping[str, Any]) -> Factors:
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
    widths, columns = fused_widths(declaration, plan), plan.splits[declaration.columns or ""].width
    return adapters * ((len(widths) * columns + sum(widths)) * stepped(rank) * dtype.itemsize + 4 * len(widths))


def stepped(rank: int) -> int:
    return rank + -rank % RANK_STEP


def fused_widths(declaration: Declaration, plan: ShardPlan) -> tuple[int, ...]:
    return tuple(sum(plan.splits[axis].width for axis in tensor.axes) for tensor in declaration.tensors)
