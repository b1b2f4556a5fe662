"""Gradients through the frozen model: the pipeline forward, keeping each layer's input, and then in reverse."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.sharding import PartitionSpec

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.mesh_shape import AXES, STAGE
from jaxllm.kernels.xla import rotate
from jaxllm.planning.sizing import short_length
from jaxllm.runner.attention import AttentionSettings
from jaxllm.runner.dense import DifferentiableKernels, attention
from jaxllm.runner.network import Network
from jaxllm.runner.program import own_settings, specs_of, trace
from jaxllm.weights.params import Params


class _Sweep:
    """One device's part in a pass over x [tokens, width]: whole sequences of one `length`, laid end to end.

    `live` is that length without its padding.

    Every device of a stage has the same activations, but only a share of their gradient: the shares add up to it.
    That is the convention under which JAX transposes psum and all_gather when check_vma is off.
    """

    def __init__(self, network: Network, params: Params, x: jax.Array, length: int, live: Any, layers: Any) -> None:
        links = network.links.differentiable()
        self.network = network = replace(network, kernels=DifferentiableKernels(network.kernels), links=links)
        self.model, self.x, self.length, self.layers = network.model.bind(params), x, length, layers
        self.positions = jnp.arange(len(x)) % length
        self.settings = AttentionSettings(network, self.positions, live > short_length(network.model.config))
        self.first, stop = network.stage_layers()
        self.own = jnp.maximum(layers[0], self.first), jnp.minimum(layers[1], stop)

    def forward(self) -> tuple[jax.Array, jax.Array]:
        """The output, on the last stage, and the input of each of this stage's layers."""

        def layer(index: jax.Array, carried: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            x, inputs = carried
            return self._block(index, x), inputs.at[index - self.first].set(x)

        def tick(stage: jax.Array, carried: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            y, inputs = lax.fori_loop(*self._work(stage), layer, (carried[0], carried[2]))
            return self.network.links.to_next_stage(y, rows, rows)(), y, inputs

        x, rows = self._enter(self.x), jnp.int32(len(self.x))
        inputs = jnp.zeros((self.network.plan.slots, *x.shape), x.dtype)
        return lax.fori_loop(0, self.network.plan.shape.stages, tick, (x, x, inputs))[1:]

    def backward(self, inputs: jax.Array, share: jax.Array) -> jax.Array:
        """From the last stage's shares of the output's gradient to the whole gradient of x, on every device."""
        stages = self.network.plan.shape.stages

        def layer(count: jax.Array, share: jax.Array) -> jax.Array:
            index = sum(self.own) - 1 - count
            return jax.vjp(lambda x: self._block(index, x), inputs[index - self.first])[1](share)[0]

        def tick(count: jax.Array, carried: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            share = lax.fori_loop(*self._work(stages - 1 - count), layer, carried[0])
            return lax.ppermute(share, STAGE, [(stage, stage - 1) for stage in range(1, stages)]), share

        _, share = lax.fori_loop(0, stages, tick, (share, share))
        (share,) = jax.vjp(self._enter, self.x)[1](share)
        return lax.psum(jnp.where(lax.axis_index(STAGE) == 0, share, 0), AXES)

    def head(self, y: jax.Array) -> jax.Array:
        return self.model.head(y, self.network.shard(len(y)))

    def share(self, grad: jax.Array) -> jax.Array:
        return grad / self.network.plan.shape.tensor

    def _work(self, stage: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The layers to run while it is the turn of `stage`."""
        return self.own[0], jnp.where(lax.axis_index(STAGE) == stage, self.own[1], 0)

    def _enter(self, x: jax.Array) -> jax.Array:
        config, shard = self.model.config, self.network.shard(len(x))
        x = x.astype(shard.dtype)
        positions = jnp.minimum(self.positions, config.max_position_embeddings - 1)  # padding may pass a table's end
        entered = self.model.enter(x[:, : config.embedding_size], positions, shard)
        return jnp.where(self.layers[0] == 0, entered, x[:, : config.hidden_size])

    def _block(self, index: jax.Array, x: jax.Array) -> jax.Array:
        network = self.network

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None = None) -> jax.Array:
            if (rotation := self.settings.rotation(index)) is not None:
                q, k = rotate(q, rotation), rotate(k, rotation)
            return attention(q, k, v, self.length, self.settings.scoring(index, sinks)).reshape(len(q), -1)

        return self.model.block(x, attend, network.shard(len(x), index - self.first, index))


def trace_backward(network: Network, params: Params, tokens: int) -> jax.stages.Traced:
    """(params, x, the gradient of the output, [first layer, stop], live tokens) -> the gradient of x.

    x and both gradients are [tokens, width].
    """

    def backward(params: Params, x: jax.Array, grad: jax.Array, layers: jax.Array, live: jax.Array) -> jax.Array:
        sweep = _Sweep(network, params, x, tokens, live, layers)
        y, inputs = sweep.forward()
        result = sweep.backward(inputs, sweep.share(grad[:, : y.shape[1]]).astype(y.dtype))
        return jnp.where(layers[0] < layers[1], result, grad)

    x = network.everywhere(jnp.float32, tokens, network.width)
    layers, live = network.everywhere(jnp.int32, 2), network.everywhere(jnp.int32)
    return trace(network, backward, (params, x, x, layers, live), PartitionSpec())


def differentiable(network: Network, params: Params, max_context: int) -> Callable[[Params, Any], jax.Array]:
    """apply(params, embeddings [batch, tokens, width]) -> float32 logits [batch, tokens, vocab]."""
    config, specs = network.model.config, specs_of(params)
    network.links.differentiable().connect()
    whole, by_stage = PartitionSpec(), PartitionSpec(STAGE)

    def sweep_of(params: Params, x: jax.Array) -> _Sweep:
        flat = network.widen(x.reshape(-1, x.shape[2]))
        return _Sweep(network, params, flat, x.shape[1], x.shape[1], (0, config.num_hidden_layers))

    def mapped(function: Callable, in_specs: tuple, out_specs: Any) -> Callable:
        options = {"mesh": network.mesh, "in_specs": (specs, *in_specs), "out_specs": out_specs}
        return own_settings()(jax.shard_map(function, check_vma=False, **options))

    def forward(params: Params, x: jax.Array) -> tuple[jax.Array, ...]:
        sweep = sweep_of(params, x)
        y, inputs = sweep.forward()
        logits = network.on_stage(-1, lambda: sweep.head(y), lambda: jnp.zeros((len(y), config.vocab_size)))
        return sweep.network.links.from_last_stage(logits, jnp.int32(len(y))).reshape(*x.shape[:2], -1), y, inputs

    def backward(params: Params, x: jax.Array, y: jax.Array, inputs: jax.Array, grad: jax.Array) -> jax.Array:
        sweep, grad = sweep_of(params, x), grad.reshape(len(y), -1)
        share = network.on_stage(-1, lambda: jax.vjp(sweep.head, y)[1](sweep.share(grad))[0], lambda: y * 0)
        return sweep.backward(inputs, share)[:, : x.shape[2]].reshape(x.shape)

    def keeping(params: Params, x: jax.Array) -> tuple[jax.Array, tuple]:
        logits, *kept = mapped(forward, (whole,), (whole, by_stage, by_stage))(params, x)
        return logits, (params, x, *kept)

    logits = jax.custom_vjp(lambda params, x: keeping(params, x)[0])
    pull_back = mapped(backward, (whole, by_stage, by_stage, whole), whole)

    def refusing(params: Params, x: Any) -> tuple[jax.Array, tuple]:
        """Each array comes with whether its gradient is wanted."""
        if any(leaf.perturbed for leaf in jax.tree.leaves(params)):
            raise InvalidArgument(
                "params are frozen, and have no gradient; differentiate only with respect to the embeddings",
                param="params",
            )
        return keeping(*custom_vjp_primal_tree_values((params, x)))

    logits.defvjp(refusing, lambda kept, grad: (None, pull_back(*kept, grad)), symbolic_zeros=True)

    @jax.jit
    def apply(params: Params, embeddings: jax.Array) -> jax.Array:
        shape, dtype = jnp.shape(embeddings), jnp.result_type(embeddings)
        if shape[2:] != (config.embedding_size,) or 0 in shape or not jnp.issubdtype(dtype, jnp.floating):
            raise InvalidArgument(
                f"embeddings must be floats of the shape [batch, tokens, {config.embedding_size}], "
                f"got {dtype.name} {list(shape)}; embed() turns token ids into embeddings"
            )
        if shape[1] > max_context:
            raise InvalidArgument(
                f"embeddings has {shape[1]} tokens, but max_context is {max_context}; shorten it or raise max_context"
            )
        return logits(params, embeddings.astype(jnp.float32))

    return apply
