"""The arrays of a new adapter, ready to be trained."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxllm.base.adapter_options import MAX_ADAPTER_RANK
from jaxllm.base.declare import integer, refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.models.decoder import Decoder
from jaxllm.weights.factors import adaptable, adaptable_shapes


def fresh_adapter(
    model: Decoder, mesh: Mesh, rank: int, targets: Sequence[str] | None, seed: int
) -> dict[str, jax.Array]:
    """Whole on each device. A is uniform within one over the root of its columns, as peft has it."""
    rank, random = (
        integer(1, MAX_ADAPTER_RANK)("rank", rank),
        np.random.default_rng(integer(0, 2**63 - 1)("seed", seed)),
    )
    shapes, factors = adaptable_shapes(model), {}
    for name in _targeted(model, list(shapes), targets):
        (rows, columns), module = shapes[name], _module(model, name)
        factors[f"{module}.lora_A.weight"] = (random.uniform(-1, 1, (rank, columns)) / columns**0.5).astype(np.float32)
        factors[f"{module}.lora_B.weight"] = np.zeros((rows, rank), np.float32)
    whole = NamedSharding(mesh, PartitionSpec())
    return {name: jax.make_array_from_callback(a.shape, whole, a.__getitem__) for name, a in factors.items()}


def _targeted(model: Decoder, names: list[str], targets: Sequence[str] | None) -> list[str]:
    if targets is None:
        layers = range(model.config.num_hidden_layers)
        routers = {d.name.format(layer) for d in adaptable(model) if not d.role for layer in layers}
        return [name for name in names if name not in routers]
    listed = [targets] if isinstance(targets, str) else targets
    if not isinstance(listed, list | tuple | set) or not listed or not all(isinstance(one, str) for one in listed):
        raise refuse("targets", 'a list of the names of linear layers, such as ["q_proj", "v_proj"]', targets)
    found = {one: {name for name in names if f".{_module(model, name)}".endswith(f".{one}")} for one in listed}
    if unknown := [one for one in found if not found[one]]:
        known = dict.fromkeys(_module(model, name).rpartition(".")[2] for name in names)
        raise InvalidArgument(
            f"targets has {unknown[0]!r:.200}, which is no linear layer of a block; choose from {', '.join(known)}",
            param="targets",
        )
    return [name for name in names if any(name in own for own in found.values())]


def _module(model: Decoder, name: str) -> str:
    return model.prefix + name.removesuffix(".weight")
