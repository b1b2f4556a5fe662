"""The slots for adapters on the devices."""

from itertools import chain
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxllm.engine.step import Factors, Limits
from jaxllm.kernels.formats import BFLOAT16
from jaxllm.runner.network import Network
from jaxllm.weights.factors import factor_format
from jaxllm.weights.lowrank import Stacks, abstract_stacks, arrange


def abstract_adapters(network: Network, limits: Limits) -> Stacks:
    """Nothing, for a model with no room for adapters. Its programs are then as if there were no such thing."""
    if not limits.adapters:
        return {}
    weights = chain.from_iterable(network.loader.formats.values() if network.loader else ())
    format = factor_format(weights, network.exact)
    dtype = np.uint16 if format == BFLOAT16 and network.platform == "cpu" else format.dtype
    return abstract_stacks(network.model, network.plan, network.mesh, limits.adapters, limits.adapter_rank, dtype)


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
