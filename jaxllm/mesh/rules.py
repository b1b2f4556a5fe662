"""The one table of partition rules. Every PartitionSpec, and the shard plan, derive from it."""

from typing import TYPE_CHECKING

from jaxllm.base.mesh_shape import STAGE, TENSOR

if TYPE_CHECKING:
    from jax.sharding import PartitionSpec

# Logical axis -> the mesh axis that divides it. An axis that is not listed is whole on every device.
RULES: dict[str, str | None] = {
    "layers": STAGE,
    "ends": STAGE,  # what the first stage holds before the layers, and the last stage after them
    "heads": TENSOR,
    "kv_heads": TENSOR,
    "mlp": TENSOR,
    "vocab": TENSOR,
    "hidden": None,
    "embedding": None,
    "head_dim": None,
    "positions": None,
    "pages": None,
}


def partition_spec(*axes: str) -> "PartitionSpec":
    from jax.sharding import PartitionSpec  # planning reads the table without JAX

    return PartitionSpec(*(RULES.get(axis) for axis in axes))
