"""A model whose layers are read and run one at a time, on one CPU device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxllm.base.mesh_shape import AXES, MeshShape
from jaxllm.engine.step import PAGE_SIZE
from jaxllm.kernels.formats import FLOAT32, Format, Layout
from jaxllm.kernels.interface import Batch
from jaxllm.kernels.select import select_kernels
from jaxllm.mesh.plan import plan_shards
from jaxllm.mesh.xla_links import XlaLinks
from jaxllm.models.decoder import Decoder
from jaxllm.models.shard import Shard
from jaxllm.runner.attention import AttentionSettings
from jaxllm.runner.network import Network
from jaxllm.weights.slicing import Cut, slot_layout, stack_cuts
from jaxllm.weights.tensors import Tensors


class _Whole(Shard):
    """The only device of its stage, which can therefore run outside `shard_map`."""

    def own(self, values: Sequence) -> jax.Array:
        return jnp.asarray(np.asarray(values[0]))

    def once(self, x: jax.Array, axis: str) -> jax.Array:
        return x


@dataclass(frozen=True, eq=False)
class Layers(Network):
    """Its plan has a stage for each layer, so the loader's slicing says what that layer's parameters are made of."""

    @classmethod
    def of(cls, model: Decoder) -> "Layers":
        count, mesh = model.config.num_hidden_layers, Mesh(np.array([jax.local_devices(backend="cpu")[:1]]), AXES)
        plan = plan_shards(model.dimensions(), MeshShape(count, 1), [1] * count)
        return cls(model, plan, select_kernels("auto", "cpu", None, 1), XlaLinks(mesh), mesh, "cpu", exact=False)

    def shard(self, live: jax.Array | int, slot: jax.Array | int = 0, layer: jax.Array | int = 0) -> Shard:
        return _Whole(self.plan, self.kernels, self.links, self.dtype, *map(jnp.int32, (live, slot, layer)))

    def slots_in(self, tensors: Tensors, layer: int, places: tuple[str, ...]) -> dict[str, list["Slot"]]:
        """For each parameter of those places that the layer has: one slot, or one for each expert."""
        found = {}
        for path, declaration in self.model.declarations().items():
            if declaration.place in places and (cuts := stack_cuts(declaration, self.plan, FLOAT32, layer, 0)):
                shape = slot_layout(declaration, self.plan, FLOAT32)
                columns = shape.columns if declaration.columns else None
                found[path] = [Slot(tensors, each, shape.rows, columns) for each in cuts]
        return found

    def empty_cache(self, sequences: int, length: int) -> jax.Array:
        """For one layer."""
        cache = self.cache(sequences * -(-length // PAGE_SIZE))
        return jnp.zeros(cache.shape, cache.dtype)

    def attention(self, batch: Batch, layer: jax.Array) -> Callable[..., tuple[jax.Array, jax.Array]]:
        """(cache, q, k, v, sinks) -> what a block's `attend` gives, and the cache."""
        settings = AttentionSettings(self, batch.positions)

        def attend(cache: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None) -> tuple:
            rotation, scoring = settings.rotation(layer), settings.scoring(layer, sinks)
            out, cache = self.kernels.attention(q, k, v, cache, jnp.int32(0), batch, rotation, scoring)
            return out.reshape(len(q), -1), cache

        return attend


def page_tables(sequences: int, length: int) -> np.ndarray:
    return np.arange(sequences * -(-length // PAGE_SIZE), dtype=np.int32).reshape(sequences, -1)


@dataclass(frozen=True)
class Slot:
    """One matrix or vector as a block uses it, which may be fused from several tensors, or be a part of one."""

    tensors: Tensors
    cuts: list[Cut]
    rows: int
    columns: int | None

    def layout(self, format: Format) -> Layout:
        return Layout(format, self.rows, self.columns or 1)

    def read(self, format: Format = FLOAT32) -> np.ndarray:
        fused = np.zeros(format.shape(self.rows, self.columns) if self.columns else self.rows, format.dtype)
        for cut in self.cuts:
            encoded = self.tensors.read(cut.part, format)
            for row, picked in cut.moves:
                values = encoded[picked]
                fused[row : row + len(values)] = values
        return fused

    def places(self, cut: Cut) -> tuple[np.ndarray, np.ndarray]:
        """The rows of a cut's tensor, and the rows of the slot that hold them."""
        rows = np.arange(cut.part.rows.start, cut.part.rows.stop)
        moved = [(rows[picked], row + np.arange(len(rows[picked]))) for row, picked in cut.moves]
        return np.concatenate([own for own, _ in moved]), np.concatenate([there for _, there in moved])
