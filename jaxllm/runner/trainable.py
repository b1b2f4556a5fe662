"""What a pass computes with: the engine's frozen weights, and stacks of floats that may get a gradient."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.kernels.formats import FLOAT32, Format, Layout
from jaxllm.kernels.interface import Matrix
from jaxllm.models.decoder import Decoder
from jaxllm.models.shard import Adapted, Shard
from jaxllm.runner.dense import DifferentiableKernels, PlainKernels
from jaxllm.runner.network import Network
from jaxllm.weights.params import Params

# A parameter's stack by its path, or an adapter's LowRank by the name of the parameter that it changes.
Floats = dict[str, Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rounded:
    """A stack in the 16 bits that the engine would hold. They are integers, or XLA:CPU would widen them all at once."""

    bits: jax.Array
    format: Format = field(metadata={"static": True})


def rounded(stack: jax.Array, format: Format) -> jax.Array | Rounded:
    return stack if format == FLOAT32 else Rounded(stack.astype(format.dtype).view(jnp.uint16), format)


class Weights:
    """One device's. `frozen` has all the parameters, or else `floats` has.

    A layer gets its own slots of `floats`, cut out of the stacks. A gradient with respect to a whole stack would cost
    the whole stack in every layer.
    """

    def __init__(self, network: Network, frozen: Params, floats: Floats, wanted: Collection[str] = ()) -> None:
        kernels = (DifferentiableKernels if frozen else PlainKernels)(network.kernels)
        self.network = replace(network, kernels=kernels, links=network.links.differentiable())
        self._frozen, self._floats, self.wanted = frozen, floats, wanted
        self._parameters = network.model.declarations()
        self._declarations = self._parameters | {each.name: each for each in self._parameters.values()}
        self._in_layers = [key for key in floats if self._declarations[key].place == "layers"]

    def of_ends(self) -> Floats:
        return {key: _widened(stack) for key, stack in self._floats.items() if key not in self._in_layers}

    def of_layer(self, layer: jax.Array) -> Floats:
        def own(key: str) -> Any:
            return jax.tree.map(lambda s: lax.dynamic_slice_in_dim(s, *self._slots(key, layer)), self._floats[key])

        return {key: _widened(own(key)) for key in self._in_layers}

    def no_gradients(self) -> Floats:
        """Zeros for the layers' stacks that are wanted."""
        wanted = [key for key in self._in_layers if key in self.wanted]
        return {key: jax.tree.map(jnp.zeros_like, _widened(self._floats[key])) for key in wanted}

    def add(self, totals: Floats, gradients: Floats, layer: jax.Array) -> Floats:
        """A layer that lacks a parameter adds zeros to another's slots."""

        def add(key: str) -> Any:
            start, count = self._slots(key, layer)
            return jax.tree.map(
                lambda s, g: lax.dynamic_update_slice_in_dim(
                    s, lax.dynamic_slice_in_dim(s, start, count) + g, start, 0
                ),
                totals[key],
                gradients[key],
            )

        return {key: add(key) for key in totals}

    def bind(self, values: Floats, tokens: int, layer: jax.Array | None = None) -> tuple[Decoder, Shard]:
        """`values` are those of the ends, or of that layer."""
        params = self._frozen or {path: _parameter(values.get(path)) for path in self._parameters}
        network, adapters = self.network, {key: value for key, value in values.items() if key not in self._parameters}
        if layer is None:
            return network.model.bind(params), network.shard(tokens)
        shard = network.shard(tokens, layer - network.stage_layers()[0] if self._frozen else 0, layer)
        return network.model.bind(params), replace(shard, adapted=Adapted(adapters, jnp.zeros(tokens, jnp.int32)))

    def _slots(self, key: str, layer: jax.Array) -> tuple[jax.Array, int]:
        """The first that the layer has in a stack, and their number."""
        network, declaration = self.network, self._declarations[key]
        count = network.plan.splits["experts"].width if declaration.experts else 1
        return network.shard(0, layer - network.stage_layers()[0], layer).only_in(
            declaration.layers
        ).slot * count, count


def _widened(stack: Any) -> Any:
    return stack.bits.view(stack.format.dtype).astype(jnp.float32) if isinstance(stack, Rounded) else stack


def _parameter(stack: jax.Array | None) -> Any:
    return stack if stack is None or stack.ndim == 2 else Matrix((stack,), Layout(FLOAT32, *stack.shape[1:]))
