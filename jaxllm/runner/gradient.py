"""Gradients through the model: the pipeline forward, keeping each layer's input, and then in reverse."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxllm.base.mesh_shape import AXES, STAGE
from jaxllm.kernels.xla import rotate
from jaxllm.planning.sizing import short_length
from jaxllm.runner.attention import AttentionSettings
from jaxllm.runner.dense import attention
from jaxllm.runner.network import Network
from jaxllm.runner.program import trace
from jaxllm.runner.trainable import Floats, Weights
from jaxllm.weights.lowrank import Stacks
from jaxllm.weights.params import Params

Shares = tuple[jax.Array, Floats]  # of the gradients of some activations, and of the weights that are wanted


def after(values: Any, earlier: Any) -> Any:
    """The same values, which XLA cannot have until it has computed `earlier`.

    On CPUs, a collective that does not depend on a loop may run amid the loop's, at a different place on each device,
    and is then paired with the wrong one. XLA orders operations only by their data, so this reads a value of each
    array, and compares it with a NaN that no arithmetic makes.
    """
    firsts = [array[(0,) * array.ndim].astype(jnp.float32) for array in jax.tree.leaves(earlier)]
    never = (jnp.array(firsts, jnp.float32).view(jnp.int32) == -2).any()
    return jax.tree.map(lambda value: jnp.where(never, 0, value), values)


class Sweep:
    """One device's part in a pass over x, [tokens, width] or ids: whole sequences of one `length`, laid end to end.

    `live` is that length without its padding.

    Every device of a stage has the same activations, but only a share of their gradient: the shares add up to it.
    That is the convention under which JAX transposes psum and all_gather when check_vma is off. A weight that several
    devices hold likewise gets a share on each.
    """

    def __init__(self, weights: Weights, x: jax.Array, length: int, live: Any, layers: Any) -> None:
        self.network = network = weights.network
        self.weights, self.x, self.length, self.layers = weights, x, length, layers
        self.positions = jnp.arange(len(x)) % length
        self.settings = AttentionSettings(network, self.positions, live > short_length(network.model.config))
        self.first, stop = network.stage_layers()
        self.own = jnp.maximum(layers[0], self.first), jnp.minimum(layers[1], stop)

    def forward(self) -> tuple[jax.Array, jax.Array]:
        """The output, on the last stage, and the input of each of this stage's layers."""

        def layer(index: jax.Array, carried: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            x, inputs = carried
            return self._block(index, x, self.weights.of_layer(index)), inputs.at[index - self.first].set(x)

        def tick(stage: jax.Array, carried: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            y, inputs = lax.fori_loop(*self._work(stage), layer, (carried[0], carried[2]))
            return self.network.links.to_next_stage(y, rows, rows)(), y, inputs

        x, rows = self._enter(self.x, self.weights.of_ends()), jnp.int32(len(self.x))
        inputs = jnp.zeros((self.network.plan.slots, *x.shape), x.dtype)
        return lax.fori_loop(0, self.network.plan.shape.stages, tick, (x, x, inputs))[1:]

    def backward(self, inputs: jax.Array, share: jax.Array, of_head: Floats) -> tuple[jax.Array | None, Floats]:
        """From the last stage's shares of the output's gradient to the whole gradient of x, and the weights' shares."""
        stages, weights = self.network.plan.shape.stages, self.weights

        def layer(count: jax.Array, carried: Shares) -> Shares:
            index = sum(self.own) - 1 - count
            x, values = inputs[index - self.first], weights.of_layer(index)
            share, found = self._pull_back(partial(self._block, index), x, values, carried[0])
            return share, weights.add(carried[1], found, index)

        def tick(count: jax.Array, carried: tuple) -> tuple:
            share, totals = lax.fori_loop(*self._work(stages - 1 - count), layer, (carried[0], carried[2]))
            return lax.ppermute(share, STAGE, [(stage, stage - 1) for stage in range(1, stages)]), share, totals

        _, share, totals = lax.fori_loop(0, stages, tick, (share, share, weights.no_gradients()))
        share = jnp.where(lax.axis_index(STAGE) == 0, share, 0)
        of_head = after(of_head, share)
        share, found = self._pull_back(self._enter, after(self.x, share), weights.of_ends(), share)
        totals |= {key: found[key] + of_head[key] for key in found}
        return lax.psum(share, AXES) if self.x.ndim == 2 else None, totals

    def logits(self, y: jax.Array) -> jax.Array:
        """On every device."""
        network, ends = self.network, self.weights.of_ends()
        blank = partial(jnp.zeros, (len(y), network.model.config.vocab_size))
        return network.links.from_last_stage(
            network.on_stage(-1, lambda: self._head(y, ends), blank), jnp.int32(len(y))
        )

    def before_head(self, y: jax.Array, grad: jax.Array) -> Shares:
        """From the gradient of the logits."""
        ends = self.weights.of_ends()
        work: Any = partial(self._pull_back, self._head, y, ends, self.share(grad))
        blank = partial(jax.tree.map, jnp.zeros_like, (y, self._wanted(ends)))
        return self.network.on_stage(-1, work, blank)  # type: ignore[return-value]

    def share(self, grad: jax.Array) -> jax.Array:
        return grad / self.network.plan.shape.tensor

    def _wanted(self, values: Floats) -> Floats:
        return {key: value for key, value in values.items() if key in self.weights.wanted}

    def _pull_back(self, function: Callable, x: jax.Array, values: Floats, share: jax.Array) -> Shares:
        return jax.vjp(lambda x, wanted: function(x, values | wanted), x, self._wanted(values))[1](share)

    def _work(self, stage: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The layers to run while it is the turn of `stage`."""
        return self.own[0], jnp.where(lax.axis_index(STAGE) == stage, self.own[1], 0)

    def _enter(self, x: jax.Array, ends: Floats) -> jax.Array:
        model, shard = self.weights.bind(ends, len(x))
        config = model.config
        if x.ndim == 1:
            ids = jnp.clip(x, 0, config.vocab_size - 1)
            x = self.network.widen(jnp.where((ids == x)[:, None], model.vocabulary.embed(ids, shard), jnp.nan))
        x = x.astype(shard.dtype)
        positions = jnp.minimum(self.positions, config.max_position_embeddings - 1)  # padding may pass a table's end
        entered = model.enter(x[:, : config.embedding_size], positions, shard)
        return jnp.where(self.layers[0] == 0, entered, x[:, : config.hidden_size])

    def _block(self, index: jax.Array, x: jax.Array, values: Floats) -> jax.Array:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None = None) -> jax.Array:
            k, v = shard.own_heads(k), shard.own_heads(v)
            if (rotation := self.settings.rotation(index)) is not None:
                q, k = rotate(q, rotation), rotate(k, rotation)
            return attention(q, k, v, self.length, self.settings.scoring(index, sinks)).reshape(len(q), -1)

        model, shard = self.weights.bind(values, len(x), index)
        return model.block(x, attend, shard)

    def _head(self, y: jax.Array, ends: Floats) -> jax.Array:
        model, shard = self.weights.bind(ends, len(y))
        return model.head(y, shard)


def trace_backward(network: Network, params: Params, adapters: Stacks, tokens: int) -> jax.stages.Traced:
    """(params, adapters, x, the gradient of the output, [first layer, stop, live tokens, adapter]) -> that of x.

    x and both gradients are [tokens, width]. The adapter is its slot, counted from 1, or 0 for none.
    """

    def backward(params: Params, adapters: Stacks, x: jax.Array, grad: jax.Array, numbers: jax.Array) -> jax.Array:
        first, stop, live, slot = numbers
        own = jax.tree.map(lambda stack: jnp.where(slot > 0, stack[:, slot - 1, None], 0), adapters)
        sweep = Sweep(Weights(network, params, own), x, tokens, live, (first, stop))
        y, inputs = sweep.forward()
        result: Any = sweep.backward(inputs, sweep.share(grad[:, : y.shape[1]]).astype(y.dtype), {})[0]
        return jnp.where(first < stop, result, grad)

    x = network.everywhere(jnp.float32, tokens, network.width)
    return trace(network, backward, (params, adapters, x, x, network.everywhere(jnp.int32, 4)), PartitionSpec())
