"""One stage's layers, for one micro-batch."""

from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxllm.kernels.interface import FEW_TOKENS, Batch, Matrix, Mixed
from jaxllm.models.decoder import Decoder
from jaxllm.models.shard import Adapted
from jaxllm.runner.attention import AttentionSettings
from jaxllm.runner.network import Network
from jaxllm.runner.packet import Packet
from jaxllm.runner.tables import LayerTables
from jaxllm.weights.lowrank import Stacks

Carried = tuple[jax.Array, jax.Array]  # from layer to layer: the activations and the cache

# A matmul must read its matrix where it lies in the stack. From JAX 0.11, XLA can point cuBLAS there from a loop whose
# turns it counts on the host, but may copy for a matmul of its own making. Before, only the latter reads in place, and
# only from a constant index.
_CUBLAS_IN_PLACE = jax.__version_info__ >= (0, 11)


def compiler_options(network: Network, tokens: int) -> dict[str, Any]:
    if network.platform != "gpu":
        return {}
    # That pass takes each write to the pool for a new pool. It would then warn, and compute things twice to save room.
    options: dict[str, Any] = {"xla_disable_hlo_passes": "rematerialization"}
    cublas = network.branchless and tokens > FEW_TOKENS and _CUBLAS_IN_PLACE
    return options | ({"xla_gpu_enable_triton_gemm": False} if cublas else {})


def run_layers(
    network: Network, model: Decoder, adapters: Stacks, packet: Packet, x: jax.Array, cache: jax.Array
) -> Carried:
    """Run those of the packet's layers that this stage holds. An empty packet has none."""
    first, stop = network.stage_layers()
    tables, size = LayerTables(network, packet), model.config.hidden_size
    settings = AttentionSettings(network, packet["positions"], _by_token(packet, "long") > 0)
    live = jnp.arange(len(x)) < packet["starts"][-1]
    adapted = Adapted(adapters, jnp.where(live, _by_token(packet, "adapters") - 1, -1)) if adapters else None
    ends = jnp.maximum(packet["first_layer"], first) - first, jnp.minimum(packet["stop_layer"], stop) - first

    def layer(
        slot: jax.Array, carried: Carried, starts: jax.Array = packet["starts"], among: frozenset[int] | None = None
    ) -> Carried:
        x, cache = carried
        shard = replace(network.shard(starts[-1], slot, first + slot), adapted=adapted, among=among)
        page_tables, index = tables.of(shard.layer, slot)
        batch = Batch(starts, packet["positions"], page_tables)

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None = None) -> jax.Array:
            nonlocal cache
            rotation, scoring = settings.rotation(shard.layer), settings.scoring(shard.layer, sinks)
            k, v = shard.own_heads(k), shard.own_heads(v)
            out, cache = network.kernels.attention(q, k, v, cache, index, batch, rotation, scoring)
            return out.reshape(len(q), -1)

        return model.block(x, attend, shard), cache

    def layer_if_wanted(among: frozenset[int], slot: jax.Array, carried: Carried) -> Carried:
        x, cache = carried
        if small:  # or XLA may copy all layers out of a stack at once
            slot, x = lax.optimization_barrier((slot, x))
        wanted = (ends[0] <= slot) & (slot < ends[1])
        y, cache = layer(slot, (x, cache), jnp.where(wanted, packet["starts"], 0), among)
        return jnp.where(wanted, y, x), cache

    carried, small = (x[:, :size], cache), len(x) <= FEW_TOKENS
    if network.branchless:
        among, unrolled = _layers_alike(network, model), small or (not _CUBLAS_IN_PLACE and _plain(network, model))
        bodies = {layers: partial(layer_if_wanted, layers) for layers in among}  # each is traced once
        for layers, run in groupby(range(len(among)), among.__getitem__):
            slots = list(run)
            unroll = len(slots) + 1 if unrolled else 1  # True would leave a loop around a lone turn
            carried = lax.fori_loop(slots[0], slots[-1] + 1, bodies[layers], carried, unroll=unroll)
    else:
        carried = lax.fori_loop(*ends, layer, carried)
    return jnp.concatenate([carried[0], x[:, size:]], axis=1), carried[1]


def _layers_alike(network: Network, model: Decoder) -> list[frozenset[int]]:
    """For each slot, the layers that any stage has in it, or in another slot that uses the same stacks.

    Most models have one stack for each parameter, so all slots are alike. A mixture of formats has several.
    """
    kinds = {each.layers for each in model.declarations().values()}
    kinds.update(*(value.layers for value in _weights(model) if isinstance(value, Mixed)))
    held = [{own[slot] for own in network.plan.layers if slot < len(own)} for slot in range(network.plan.slots)]
    uses = [{kind for kind in kinds if layers.intersection(kind or ())} for layers in held]
    return [frozenset().union(*(layers for layers, its in zip(held, uses, strict=True) if its == own)) for own in uses]


def _plain(network: Network, model: Decoder) -> bool:
    """Whether no matrix needs unpacking. At constant indices, XLA would unpack those of all layers at once."""
    matrices = jax.tree.leaves(_weights(model), is_leaf=lambda value: isinstance(value, Matrix))
    return all(each.layout.format.name == network.dtype.name for each in matrices if isinstance(each, Matrix))


def _weights(model: Decoder) -> list[Any]:
    return [weight.get_value() for _, weight in nnx.to_flat_state(nnx.state(model))]


def _by_token(packet: Packet, name: str) -> jax.Array:
    """From an array with an entry for each sequence."""
    tokens = jnp.arange(len(packet["tokens"]))
    return packet[name][jnp.searchsorted(packet["starts"][1:], tokens, side="right", method="compare_all")]
