"""The slots for adapters on the devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.engine.step import Factors, Limits
from jaxllm.kernels.formats import BFLOAT16, FLOAT32
from jaxllm.kernels.interface import RANK_STEP
from jaxllm.runner.network import Network
from jaxllm.weights.lowrank import Stacks, abstract_stacks, arrange


def abstract_adapters(network: Network, limits: Limits) -> Stacks:
    """Nothing, for a model with no room for adapters. Its programs are then as if there were no such thing."""
    if not limits.adapters:
        return {}
    dtype = np.float32 if _in_float32(network) else np.uint16 if network.platform == "cpu" else jnp.bfloat16
    rank = limits.adapter_rank + -limits.adapter_rank % RANK_STEP
    return abstract_stacks(network.model, network.plan, network.mesh, limits.adapters, rank, dtype)


def fill_slot(stacks: Stacks, one: Stacks, slot: jax.Array) -> Stacks:
    return jax.tree.map(lambda all_, own: lax.dynamic_update_slice_in_dim(all_, own, slot, axis=1), stacks, one)


def on_devices(network: Network, factors: Factors, like: Stacks) -> Stacks:
    """One adapter, as `fill_slot` takes it."""

    def place(values: np.ndarray, stack: Any) -> jax.Array:
        if stack.dtype.itemsize == 2:
            values = BFLOAT16.encode(values).view(stack.dtype)
        return jax.make_array_from_callback(values.shape, stack.sharding, values.__getitem__)

    rank = next(iter(like.values())).up.shape[2]
    return jax.tree.map(place, arrange(network.model, network.plan, factors, rank), like)


def _in_float32(network: Network) -> bool:
    """As the model's own matrices are. Else they are bfloat16, since a step reads every adapter that it uses."""
    stacks = [stack for own in network.loader.formats.values() for stack in own] if network.loader else []
    return network.exact or any(stack.format == FLOAT32 and stack.declaration.role for stack in stacks)
