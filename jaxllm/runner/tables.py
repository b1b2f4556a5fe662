"""Where each layer's keys and values are, for the sequences of one step."""

import jax
import jax.numpy as jnp

from jaxllm.engine.step import PAGE_SIZE
from jaxllm.planning.paging import layer_places
from jaxllm.runner.network import Network
from jaxllm.runner.packet import Packet


class LayerTables:
    """Inside shard_map. Make it outside the loop over layers, which all share its work."""

    def __init__(self, network: Network, packet: Packet) -> None:
        self._layout = layout = network.layout
        self._tables = full = packet["page_tables"]
        if not layout.sliding:
            return
        sequences, blocks = len(full), full.shape[1] // max(layout.full, 1)
        # A kernel wants an entry for every block. Those behind the window repeat its first.
        held = packet["sliding_tables"].reshape(sequences, -1, layout.sliding)
        first = jnp.maximum(packet["positions"][packet["starts"][:-1]] + 1 - layout.window, 0) // PAGE_SIZE
        offsets = jnp.maximum(jnp.arange(blocks) - first[:, None], 0)
        sliding = [jnp.take_along_axis(held[:, :, table], offsets, 1, mode="clip") for table in range(layout.sliding)]
        self._tables = jnp.stack([full[:, table :: layout.full] for table in range(layout.full)] + sliding)
        self._first = network.plan.held.start
        self._places = jnp.array(layer_places(network.model.config, network.plan.layers, layout), jnp.int32)

    def of(self, layer: jax.Array, slot: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The page tables of a layer, which has that slot on its stage, and its index in the cache."""
        if not self._layout.sliding:
            return self._tables, slot
        table, index = self._places[layer - self._first]
        return self._tables[table], index
