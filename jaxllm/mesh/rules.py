"""A model's table of partition rules. Every PartitionSpec, and the shard plan, derive from it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from jaxllm.base.mesh_shape import TENSOR
from jaxllm.base.splits import RULES, Rules, settled

if TYPE_CHECKING:
    from jax.sharding import PartitionSpec

Chosen = Iterable[tuple[str, str | None]] | None  # a user's own rules, as `Options.partition_rules` has them
Axis = str | tuple[str, ...]  # of an array: one logical axis, or several that are flattened or fused into it


def rules_for(chosen: Chosen, whole_experts: bool) -> Rules:
    """The table with a user's rules over it.

    Devices hold whole experts or a slice of each, so a rule for one of those two axes settles the other.
    `whole_experts` decides if there is none.
    """
    given = dict(chosen or ())
    if "experts" in given:
        whole_experts = given["experts"] is not None
    elif "expert_mlp" in given:
        whole_experts = given["expert_mlp"] is None
    return settled({"experts" if whole_experts else "expert_mlp": TENSOR, **given})


def mesh_axes(axis: Axis, rules: Rules = RULES) -> tuple[str, ...]:
    """Those that divide an array's axis."""
    return tuple(dict.fromkeys(filter(None, map(rules.get, (axis,) if isinstance(axis, str) else axis))))


def partition_spec(*axes: Axis, rules: Rules = RULES) -> "PartitionSpec":
    from jax.sharding import PartitionSpec  # planning reads the table without JAX

    return PartitionSpec(*(mesh_axes(axis, rules) or None for axis in axes))
