"""The step as one program over the whole mesh: embed, some ticks of the pipeline, head, sample."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxllm.base.mesh_shape import AXES, STAGE
from jaxllm.engine.step import ARRAYS, ROW, Limits, Output
from jaxllm.kernels.interface import SMALL_STEP, Batch
from jaxllm.models.decoder import Decoder
from jaxllm.models.shard import Adapted
from jaxllm.runner.adapters import abstract_adapters
from jaxllm.runner.attention import AttentionSettings
from jaxllm.runner.network import Network
from jaxllm.runner.packet import Bucket, Packet, columns, device_dtype
from jaxllm.runner.sampler import SAMPLE_WIDTH, sample
from jaxllm.runner.tables import LayerTables
from jaxllm.weights.lowrank import Stacks
from jaxllm.weights.params import Params, on_mesh

Carried = tuple[jax.Array, jax.Array]  # from layer to layer: the activations and the cache

HEAD_ROWS = 64  # of the program that gives whole rows of logits


class State(NamedTuple):
    """What stays on the devices from one call to the next. It is donated."""

    cache: Any
    arriving: Any  # [stages, tokens, width]: the activations that each stage will work on next
    sampled: Any  # [lanes, rows]: each one's last tokens, for a step that was scheduled before the host saw them


class Inputs(NamedTuple):
    packets: Any  # [stages, size]
    apart: dict[str, Any]  # the arrays that only one stage needs: of the micro-batch that enters, or that finishes
    adapters: Stacks


def abstract_state(network: Network, limits: Limits) -> State:
    tokens = limits.max_step_tokens if limits.stages > 1 else 1
    arriving = on_mesh(network.mesh, (1, tokens, network.width), network.dtype, "layers")
    return State(network.cache(limits.pages), arriving, network.everywhere(jnp.int32, limits.stages, limits.max_rows))


def abstract_inputs(network: Network, limits: Limits, bucket: Bucket) -> Inputs:
    names = [name for name, spec in ARRAYS.items() if spec.only_for]
    apart = {name: network.everywhere(device_dtype(name), *bucket.shape(name)) for name in names}
    return Inputs(network.everywhere(jnp.int32, limits.stages, bucket.size), apart, abstract_adapters(network, limits))


def trace_step(network: Network, params: Params, limits: Limits, bucket: Bucket) -> jax.stages.Traced:
    """(params, State, Inputs) -> (State, samples, hidden states, each device's ledger or None).

    The samples and hidden states are of the micro-batch that finishes.
    """
    state = abstract_state(network, limits)
    outputs = (specs_of(state), PartitionSpec(), PartitionSpec(), PartitionSpec(AXES))
    arguments = (params, state, abstract_inputs(network, limits, bucket))
    return trace(network, partial(_step, network, bucket), arguments, outputs, donate=(1,))


def trace_head(network: Network, params: Params, output: Output) -> jax.stages.Traced:
    """(params, hidden states [HEAD_ROWS, hidden], live rows) -> their LOGITS, or their FINAL states."""
    config = network.model.config
    width = config.vocab_size if output == Output.LOGITS else config.embedding_size

    def head(params: Params, hidden: jax.Array, live: jax.Array) -> jax.Array:
        begun = network.begin()
        model = begun.model.bind(params)
        finish = model.head if output == Output.LOGITS else model.leave
        rows = begun.on_stage(
            -1,
            lambda: finish(hidden.astype(begun.dtype), begun.shard(live)).astype(jnp.float32),
            lambda: jnp.zeros((HEAD_ROWS, width), jnp.float32),
        )
        return begun.from_the_end(rows, live)

    hidden, live = network.everywhere(jnp.float32, HEAD_ROWS, config.hidden_size), network.everywhere(jnp.int32)
    return trace(network, head, (params, hidden, live), PartitionSpec())


def specs_of(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding.spec, arrays)


def trace(
    network: Network, function: Callable, arguments: tuple, out_specs: Any, donate: tuple[int, ...] = ()
) -> jax.stages.Traced:
    """Trace what each device does."""
    mapped = jax.shard_map(
        function, mesh=network.mesh, in_specs=specs_of(arguments), out_specs=out_specs, check_vma=False
    )
    with own_settings():
        # A kept program is known by its text, which must therefore show every argument that it will check.
        return jax.jit(mapped, donate_argnums=donate, keep_unused=True).trace(*arguments)


@contextmanager
def own_settings() -> Iterator[None]:
    """What the models are traced under, whatever a user's script has set."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.enable_x64(False):
        yield


def _step(
    network: Network, bucket: Bucket, params: Params, state: State, inputs: Inputs
) -> tuple[State, jax.Array, jax.Array, jax.Array | None]:
    network = network.begin()
    model, links, stages = network.model.bind(params), network.links, network.plan.shape.stages
    entering = bucket.unpack(inputs.packets[0])
    x = network.on_stage(
        0,
        lambda: _embed(network, model, entering, state.sampled[entering["lane"]], inputs.apart["hidden"]),
        lambda: state.arriving[0, : bucket.tokens],
    )
    if stages == 1:
        x, cache = _layers(network, model, inputs.adapters, entering, x, state.cache)
        finishing = entering
    else:
        x, cache = _ticks(network, model, bucket, inputs, x, state.cache)
        finishing = bucket.unpack(inputs.packets[stages - entering.ticks])
        # The micro-batches that stay in the pipeline set out for their next stage now, ready for the next call.
        arrival = _hand_over(network, bucket, inputs.packets, entering.ticks, x)
    rows = finishing.lengths["rows"]
    blank = partial(jnp.zeros, (bucket.rows, SAMPLE_WIDTH), jnp.int32)
    samples = lax.cond(
        (rows > 0) & (lax.axis_index(STAGE) == stages - 1),
        partial(_sample, network, model, finishing, x, inputs.apart) if network.plan.has_head else blank,
        blank,
    )
    if stages > 1 or not network.alike:
        samples = links.from_last_device(samples, rows)
    hidden, arriving, sampled = x.astype(jnp.float32), state.arriving, samples[:, 0]
    if stages > 1:
        # Waiting for the arrival must come after the head, which the last stage runs while the others are still in
        # their layers. XLA orders operations only by their data, so the condition reads a sample, in a comparison
        # that is always true.
        more = (entering.ticks < stages) & (samples[0, 0] > jnp.iinfo(jnp.int32).min)
        arriving = arriving.at[0, : bucket.tokens].set(lax.cond(more, arrival, lambda: jnp.copy(x)))
        sampled = jnp.where(rows > 0, sampled, state.sampled[finishing["lane"], : bucket.rows])
    if stages > 1 or network.drifts:
        spread = partial(network.from_the_end, live=finishing.lengths["tokens"])
        hidden = lax.cond(finishing["output"] != Output.SAMPLES, spread, jnp.zeros_like, hidden)
    sampled = lax.dynamic_update_slice(state.sampled, sampled[None], (finishing["lane"], 0))
    return State(cache, arriving, sampled), samples, hidden, links.ledger()


def _ticks(network: Network, model: Decoder, bucket: Bucket, inputs: Inputs, x: jax.Array, cache: jax.Array) -> Carried:
    """Move the pipeline on by the call's number of ticks.

    All stages run this same code, and `packets[s]` is the micro-batch that stage s has when the call begins. In one
    tick each stage runs its own layers on the micro-batch that it has. Before the next, it hands the activations to
    the stage after it. So at tick t, stage s has the micro-batch that began at stage s - t. If s < t it has none, and
    an empty packet runs no layers.

    The host chooses the number of ticks so that the call ends as the oldest micro-batch leaves the last stage. That
    is one tick when the pipeline is full, and one for each stage when a micro-batch is alone.
    """
    packets = inputs.packets

    def tick(index: jax.Array, carried: Carried) -> Carried:
        x, cache = carried
        x = lax.cond(index > 0, lambda: _hand_over(network, bucket, packets, index, x)(), lambda: jnp.copy(x))
        return _layers(network, model, inputs.adapters, _held(bucket, packets, index), x, cache)

    return lax.fori_loop(0, bucket.unpack(packets[0]).ticks, tick, (x, cache))


def _held(bucket: Bucket, packets: jax.Array, tick: jax.Array) -> Packet:
    """The micro-batch that this stage has at a tick."""
    origin = lax.axis_index(STAGE) - tick
    return bucket.unpack(jnp.where(origin >= 0, packets[origin], 0))


def _hand_over(
    network: Network, bucket: Bucket, packets: jax.Array, tick: jax.Array, x: jax.Array
) -> Callable[[], jax.Array]:
    """Send x on before a tick. The function that it returns waits for what this stage has at that tick."""
    sending, arriving = (_held(bucket, packets, at).lengths["tokens"] for at in (tick - 1, tick))
    return network.links.to_next_stage(x, sending, arriving)


def _embed(network: Network, model: Decoder, packet: Packet, sampled: jax.Array, hidden: jax.Array) -> jax.Array:
    if not network.plan.has_embedding:
        return hidden.astype(network.dtype)
    shard, config, widen = network.shard(packet.lengths["tokens"]), model.config, network.widen
    ids = jnp.where(packet["tokens"] < 0, sampled[-1 - packet["tokens"]], packet["tokens"])
    x = jnp.where(packet.lengths["hidden"] > 0, hidden.astype(shard.dtype), widen(model.vocabulary.embed(ids, shard)))
    entered = widen(model.enter(x[:, : config.embedding_size], packet["positions"], shard))
    return jnp.where((packet["first_layer"] == 0) & (packet["stop_layer"] > 0), entered, x)


def _layers(
    network: Network, model: Decoder, adapters: Stacks, packet: Packet, x: jax.Array, cache: jax.Array
) -> Carried:
    """Run those of the packet's layers that this stage holds. An empty packet has none."""
    first, stop = network.stage_layers()
    tables, size = LayerTables(network, packet), model.config.hidden_size
    settings = AttentionSettings(network, packet["positions"], _by_token(packet, "long") > 0)
    live = jnp.arange(len(x)) < packet["starts"][-1]
    adapted = Adapted(adapters, jnp.where(live, _by_token(packet, "adapters") - 1, -1)) if adapters else None
    ends = jnp.maximum(packet["first_layer"], first) - first, jnp.minimum(packet["stop_layer"], stop) - first

    def layer(slot: jax.Array, carried: Carried, starts: jax.Array = packet["starts"]) -> Carried:
        x, cache = carried
        shard = replace(network.shard(starts[-1], slot, first + slot), adapted=adapted)
        page_tables, index = tables.of(shard.layer, slot)
        batch = Batch(starts, packet["positions"], page_tables)

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None = None) -> jax.Array:
            nonlocal cache
            rotation, scoring = settings.rotation(shard.layer), settings.scoring(shard.layer, sinks)
            k, v = shard.own_heads(k), shard.own_heads(v)
            out, cache = network.kernels.attention(q, k, v, cache, index, batch, rotation, scoring)
            return out.reshape(len(q), -1)

        return model.block(x, attend, shard), cache

    def layer_if_wanted(slot: jax.Array, carried: Carried) -> Carried:
        slot, x = lax.optimization_barrier((slot, carried[0]))  # or XLA may copy all layers out of a stack at once
        wanted = (ends[0] <= slot) & (slot < ends[1])
        y, cache = layer(slot, (x, carried[1]), jnp.where(wanted, packet["starts"], 0))
        return jnp.where(wanted, y, x), cache

    if network.kernels.name == "pallas" and len(x) <= SMALL_STEP:
        # One CUDA graph. In a loop the host would wait for each turn's condition, and a branch copies the cache.
        y, cache = lax.fori_loop(0, network.plan.slots, layer_if_wanted, (x[:, :size], cache), unroll=True)
    else:
        y, cache = lax.fori_loop(*ends, layer, (x[:, :size], cache))
    return jnp.concatenate([y, x[:, size:]], axis=1), cache


def _by_token(packet: Packet, name: str) -> jax.Array:
    """From an array with an entry for each sequence."""
    tokens = jnp.arange(len(packet["tokens"]))
    return packet[name][jnp.searchsorted(packet["starts"][1:], tokens, side="right", method="compare_all")]


def _sample(network: Network, model: Decoder, packet: Packet, x: jax.Array, apart: dict[str, Any]) -> jax.Array:
    index, live = columns(packet["rows"], ROW)["index"], packet.lengths["rows"]
    logits = model.head(x[index, : model.config.hidden_size], network.shard(live))
    tables = packet["rows"], packet["positions"][index], apart["adjustments"], packet["adjustment_starts"]
    return sample(network.kernels, network.platform, logits, *tables, apart["masks"], live)
