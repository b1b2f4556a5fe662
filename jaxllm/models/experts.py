"""A mixture of experts: a router scores gated MLPs for each token, and the results of the best few are added up.

Every token gets the experts that it chose, however many others chose them. A device computes the choices that it holds,
or its slice of each, and one sum over the stage follows, as it does for a plain MLP.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.base.jsonfile import Settings
from jaxllm.kernels.interface import Matrix
from jaxllm.models.config import Mixture, ModelConfig
from jaxllm.models.declarations import Declaration, Stored
from jaxllm.models.layers import Linear, Weight, gate
from jaxllm.models.settings import spelling
from jaxllm.models.shard import Shard

MAX_EXPERTS = 4096


def read_mixture(settings: Settings, experts: int, chosen: int, size: int, **fields: Any) -> Mixture:
    """`experts` and `chosen` are the architecture's defaults."""
    experts = settings.size(spelling(settings, "num_local_experts", "num_experts"), experts, most=MAX_EXPERTS)
    return Mixture(experts, settings.size("num_experts_per_tok", chosen, most=experts), size, **fields)


class _Stack(nnx.Module):
    """One Linear for each expert."""

    def __init__(self, tensor: Stored, columns: str, role: str, bias: bool, layers: tuple[int, ...] | None) -> None:
        matrices = Declaration((tensor,), columns, role, layers=layers, experts=True)
        biases = Declaration((replace(tensor, name=f"{tensor.name}_bias", pieces=()),), layers=layers, experts=True)
        self.weight = Weight(None, declaration=matrices)
        self.bias = Weight(None, declaration=biases) if bias else None

    def __call__(self, x: jax.Array, chosen: jax.Array, shard: Shard) -> jax.Array:
        def product(x: jax.Array, matrix: Matrix, shard: Shard) -> jax.Array:
            return shard.kernels.grouped(x, matrix, shard.slots_of_experts(chosen), shard.plan.splits["experts"].width)

        shard = shard.only_in(self.weight.declaration.layers)
        y = shard.through(x, self.weight.get_value(), product)
        if self.bias is None:
            return y
        slots = shard.slots_of_experts(chosen)
        bias = jnp.where(slots[..., None] < 0, 0, self.bias.get_value()[slots])
        return y + shard.once(bias, self.weight.declaration.columns or "")


class Experts(nnx.Module):
    """The tensors are `name`.gate_up_proj and `name`.down_proj, each with a first axis for the experts.

    Files may instead have a matrix for each expert and projection. `apart` has their names: gate, up and down.
    """

    transposed = interleaved = bias = False

    def __init__(self, config: ModelConfig, router: str, name: str, apart: tuple[str, ...] = ()) -> None:
        assert config.mixture
        self.mixture, self.activation, layers = config.mixture, config.activation, config.mixture.layers
        pieces = tuple(f"{name}.{{expert}}.{piece}.weight" for piece in apart)
        gate_up = Stored(f"{name}.gate_up_proj", ("expert_mlp",) * 2, self.transposed, self.interleaved, pieces[:2])
        down = Stored(f"{name}.down_proj", "hidden", self.transposed, pieces=pieces[2:])
        # The router is never quantized: it is small, and an error in it changes which experts run.
        self.router = Linear(Stored(router, "router"), columns="hidden", role=None, bias=self.bias, layers=layers)
        self.gate_up = _Stack(gate_up, "hidden", "up", self.bias, layers)
        self.down = _Stack(down, "expert_mlp", "down", self.bias, layers)

    def __call__(self, x: jax.Array, shard: Shard) -> jax.Array:
        if self.router.weight.get_value() is None:
            return jnp.zeros_like(x, shard.dtype)
        kernels, k = shard.kernels, self.mixture.chosen
        chosen, weights = kernels.route(self.router.unrounded(x, shard), k, self.mixture.renormalize, shard.live)
        both = self.gate_up(x, chosen, shard).astype(shard.dtype)
        inner = self.gated(both.reshape(len(x) * k, -1), replace(shard, live=shard.live * k))
        y = kernels.mix(self.down(inner.reshape(len(x), k, -1), chosen, shard), weights, shard.live)
        return shard.add_up(y, "experts", "expert_mlp").astype(shard.dtype)

    def gated(self, x: jax.Array, shard: Shard) -> jax.Array:
        """[rows, 2 * width], the gate and then the other projection, -> [rows, width]."""
        return gate(x, self.activation, shard.kernels, shard.live)
