"""The step as one program over the whole mesh: embed, some ticks of the pipeline, head, sample."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxllm.base.mesh_shape import AXES, STAGE
from jaxllm.engine.step import ARRAYS, ROW, Limits, Output
from jaxllm.models.decoder import Decoder
from jaxllm.runner.adapters import abstract_adapters
from jaxllm.runner.layers import Carried, compiler_options, run_layers
from jaxllm.runner.network import Network
from jaxllm.runner.packet import Bucket, Packet, columns, device_dtype
from jaxllm.runner.sampler import SAMPLE_WIDTH, sample
from jaxllm.weights.lowrank import Stacks
from jaxllm.weights.params import Params, on_mesh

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


class Unsampled(NamedTuple):
    """What a branchless step leaves to the sampler's program. The tables are those of `sample_xla`."""

    logits: Any  # [devices * rows, vocab]: each device's own. Those of the last stage count
    rows: Any
    positions: Any
    offsets: Any
    live: Any
    lane: Any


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

    The samples and hidden states are of the micro-batch that finishes. A branchless step runs one tick, and gives an
    Unsampled and each device's own hidden states, which a program of endings.py takes from there.
    """
    state, same, own = abstract_state(network, limits), PartitionSpec(), PartitionSpec(AXES)
    step, results = (_tick, (Unsampled(own, *[same] * 5), own)) if network.branchless else (_step, (same, same))
    arguments = (params, state, abstract_inputs(network, limits, bucket))
    options = compiler_options(network, bucket.tokens)
    return trace(network, partial(step, network, bucket), arguments, (specs_of(state), *results, own), (1,), options)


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
    network: Network,
    function: Callable,
    arguments: tuple,
    out_specs: Any,
    donate: tuple[int, ...] = (),
    options: dict[str, Any] | None = None,
) -> jax.stages.Traced:
    """Trace what each device does."""
    mapped = jax.shard_map(
        function, mesh=network.mesh, in_specs=specs_of(arguments), out_specs=out_specs, check_vma=False
    )
    with own_settings():
        # A kept program is known by its text, which must therefore show every argument that it will check.
        return jax.jit(mapped, donate_argnums=donate, keep_unused=True, compiler_options=options).trace(*arguments)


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
        x, cache = run_layers(network, model, inputs.adapters, entering, x, state.cache)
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
    if network.ends_apart:
        spread = partial(network.from_the_end, live=finishing.lengths["tokens"])
        hidden = lax.cond(finishing["output"] != Output.SAMPLES, spread, jnp.zeros_like, hidden)
    sampled = lax.dynamic_update_slice(state.sampled, sampled[None], (finishing["lane"], 0))
    return State(cache, arriving, sampled), samples, hidden, links.ledger()


def _tick(
    network: Network, bucket: Bucket, params: Params, state: State, inputs: Inputs
) -> tuple[State, Unsampled, jax.Array, jax.Array | None]:
    """`_step` for one tick, up to the logits. Every stage embeds, and runs the head: all but the last for no row."""
    network = network.begin()
    model, stages, stage = network.model.bind(params), network.plan.shape.stages, lax.axis_index(STAGE)
    own, finishing = (bucket.unpack(inputs.packets[at if stages > 1 else 0]) for at in (stage, -1))
    x = _embed(network, model, own, state.sampled[own["lane"]], inputs.apart["hidden"])
    if stages > 1:
        x = jnp.where(stage == 0, x, state.arriving[0, : bucket.tokens])
    x, cache = run_layers(network, model, inputs.adapters, own, x, state.cache)
    index, rows = columns(finishing["rows"], ROW)["index"], finishing.lengths["rows"]
    logits = model.head(x[index, : model.config.hidden_size], network.shard(jnp.where(stage == stages - 1, rows, 0)))
    arriving = state.arriving
    if stages > 1:
        x, logits = lax.optimization_barrier((x, logits))  # the last stage runs the head before it waits for the others
        arriving = arriving.at[0, : bucket.tokens].set(_hand_over(network, bucket, inputs.packets, jnp.int32(1), x)())
    tables = finishing["rows"], finishing["positions"][index], finishing["adjustment_starts"], rows, finishing["lane"]
    ledger = network.links.ledger()
    return State(cache, arriving, state.sampled), Unsampled(logits, *tables), x.astype(jnp.float32), ledger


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
        return run_layers(network, model, inputs.adapters, _held(bucket, packets, index), x, cache)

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


def _sample(network: Network, model: Decoder, packet: Packet, x: jax.Array, apart: dict[str, Any]) -> jax.Array:
    index, live = columns(packet["rows"], ROW)["index"], packet.lengths["rows"]
    logits = model.head(x[index, : model.config.hidden_size], network.shard(live))
    tables = packet["rows"], packet["positions"][index], apart["adjustments"], packet["adjustment_starts"]
    return sample(network.kernels, network.platform, logits, *tables, apart["masks"], live)
