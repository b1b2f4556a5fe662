"""The layers that architectures are made of. Each declares its parameters, and hides how they are split and held."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.base.splits import RULES
from jaxllm.kernels.interface import Kernels
from jaxllm.models.declarations import Declaration, Place, Stored
from jaxllm.models.shard import Shard

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


def gate(x: jax.Array, activation: str, kernels: Kernels, live: jax.Array) -> jax.Array:
    """[tokens, 2 * width] -> the activation of the first half, times the second."""
    if activation == "silu":
        return kernels.swiglu(x, live)
    first, second = jnp.split(x, 2, axis=1)
    return ACTIVATIONS[activation](first) * second


class Weight(nnx.Param):
    """Holds None until `Decoder.bind` gives it a stack of vectors, a Matrix or a Mixed.

    It stays None on a mesh that holds only layers that have no use for it. Code that reads it may be traced there, but
    its result is never used, so any values of the right shape will do.
    """

    declaration: Declaration


def _weight(tensors: tuple[Stored, ...], suffix: str, **fields: Any) -> Weight:
    named = tuple(replace(tensor, name=f"{tensor.name}.{suffix}") for tensor in tensors)
    return Weight(None, declaration=Declaration(named, **fields))


class Vector(nnx.Module):
    """A parameter with one value for each entry of an axis, in each layer. `name` is its whole name."""

    def __init__(self, name: str, axis: str) -> None:
        self.values = Weight(None, declaration=Declaration((Stored(name, axis),)))

    def __call__(self, shard: Shard) -> jax.Array:
        return self.values.get_value()[shard.slot]


class Linear(nnx.Module):
    """One projection, or several of the same input, which are fused into one matrix."""

    def __init__(
        self,
        *tensors: Stored,
        columns: str,
        role: str | None,
        bias: bool = False,
        place: Place = "layers",
        layers: tuple[int, ...] | None = None,
    ) -> None:
        self.weight = _weight(tensors, "weight", columns=columns, role=role, place=place, layers=layers)
        self.bias = _weight(tensors, "bias", place=place, layers=layers) if bias else None

    def __call__(self, x: jax.Array, shard: Shard) -> jax.Array:
        return self.unrounded(x, shard).astype(shard.dtype)

    def unrounded(self, x: jax.Array, shard: Shard) -> jax.Array:
        """The output as float32."""
        declaration = self.weight.declaration
        if self.weight.get_value() is None:
            return shard.zeros(len(x), *declaration.rows)
        shard = shard.only_in(declaration.layers)
        y = shard.linear(x, self.weight.get_value(), declaration.columns or "", declaration.name)
        return y if self.bias is None else y + self.bias.get_value()[shard.slot][None]

    def split(self, x: jax.Array, shard: Shard) -> list[jax.Array]:
        """The output of each projection."""
        return shard.unfuse(self(x, shard), self.weight.declaration.rows)

    def gated(self, x: jax.Array, activation: str, shard: Shard) -> jax.Array:
        """Of two projections of one size: the activation of the first, times the second."""
        return gate(self(x, shard), activation, shard.kernels, shard.live)


class RMSNorm(nnx.Module):
    """Over x's last dimension, which is the logical `axis`."""

    centred = False
    offset = 0  # added to the stored weights

    def __init__(
        self, name: str, eps: float, axis: str = "hidden", place: Place = "layers", bias: bool = False
    ) -> None:
        assert not RULES.get(axis), f"{name}: a norm needs its whole axis on each device, and {axis} is split"
        self.eps = eps
        self.weight = _weight((Stored(name, axis),), "weight", place=place)
        self.bias = _weight((Stored(name, axis),), "bias", place=place) if bias else None

    def __call__(self, x: jax.Array, shard: Shard) -> jax.Array:
        if self.weight.get_value() is None:
            return x.astype(shard.dtype)
        weight = self.weight.get_value()[shard.slot]
        x = shard.kernels.normalize(x, self.eps, self.centred, shard.live) * (
            weight + self.offset if self.offset else weight
        )
        return (x if self.bias is None else x + self.bias.get_value()[shard.slot]).astype(shard.dtype)


class LayerNorm(RMSNorm):
    centred = True

    def __init__(self, name: str, eps: float, axis: str = "hidden", place: Place = "layers", bias: bool = True) -> None:
        super().__init__(name, eps, axis, place, bias)


class Positions(nnx.Module):
    """A learned embedding of each position."""

    def __init__(self, name: str) -> None:
        self.weight = _weight((Stored(name, "positions"),), "weight", columns="hidden", place="first")

    def __call__(self, positions: jax.Array, shard: Shard) -> jax.Array:
        if self.weight.get_value() is None:
            return shard.zeros(len(positions), "hidden").astype(shard.dtype)
        return shard.lookup(self.weight.get_value(), "positions", positions).astype(shard.dtype)


class Vocabulary(nnx.Module):
    """The embedding and the output head. They share one array: the first stage holds one, and the last the other.

    Checkpoints name the `head` without the model's prefix. `scale` multiplies the embeddings.
    """

    def __init__(self, embedding: str, tied: bool, head: str = "lm_head", scale: float = 1.0) -> None:
        self.scale = scale
        self.embedding_name, self.head_name = f"{embedding}.weight", f"{head}.weight"
        tensors = Stored(embedding, "vocab"), Stored(embedding if tied else head, "vocab")
        self.weight = _weight(tensors, "weight", columns="embedding", role="vocab", place="ends")

    def embed(self, ids: jax.Array, shard: Shard) -> jax.Array:
        return (shard.lookup(self.weight.get_value(), "vocab", ids) * self.scale).astype(shard.dtype)

    def logits(self, x: jax.Array, shard: Shard) -> jax.Array:
        if not shard.plan.has_head:
            return jnp.zeros((len(x), shard.plan.splits["vocab"].size), jnp.float32)
        return shard.logits(x, self.weight.get_value())
