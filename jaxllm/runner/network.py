"""A model together with all that was decided about running it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxllm.base.mesh_shape import STAGE
from jaxllm.engine.step import ONE_TABLE, PAGE_SIZE, PageLayout
from jaxllm.kernels.interface import Kernels
from jaxllm.kernels.kv_formats import kv_format
from jaxllm.mesh.links import Links
from jaxllm.mesh.plan import ShardPlan
from jaxllm.models.decoder import Decoder
from jaxllm.models.shard import Shard
from jaxllm.weights.load import Loader
from jaxllm.weights.params import on_mesh


@dataclass(frozen=True, eq=False)
class Network:
    model: Decoder  # without weights
    plan: ShardPlan
    kernels: Kernels
    links: Links
    mesh: Mesh
    platform: str
    exact: bool  # float32 throughout
    loader: Loader | None = None  # what read the weights, and can read new ones into the same layout
    alike: bool = False  # given the same logits, every device is sure to draw the same tokens
    layout: PageLayout = ONE_TABLE
    kv_dtype: str | None = None  # as in Options

    @property
    def dtype(self) -> jnp.dtype:
        """Of activations."""
        return jnp.dtype(jnp.float32 if self.exact or self.platform == "cpu" else jnp.bfloat16)

    @property
    def kv_format(self) -> str:
        return kv_format(self.kv_dtype, self.exact, self.platform == "cpu")

    @property
    def branchless(self) -> bool:
        """Whether steps avoid branches and loops of unknown length, as a GPU's host would wait to read each condition.

        The fused kernels make that cheap, since they read nothing for rows that are not live.
        """
        return self.kernels.name == "pallas"

    @property
    def drifts(self) -> bool:
        """Whether the processes of a stage repeat a product that the rules keep whole, and may round it differently."""
        rules, plain = self.plan.rules, not self.model.config.mixture
        divided = all((rules["heads"], rules["mlp"], rules["vocab"], plain or rules["experts"] or rules["expert_mlp"]))
        return not (divided or self.alike) and self.plan.shape.tensor > 1 and self.mesh.is_multi_process

    @property
    def ends_apart(self) -> bool:
        """Whether devices may end a step with different hidden states."""
        return self.plan.shape.stages > 1 or self.drifts

    @property
    def width(self) -> int:
        """Of the buffers that hold either embeddings or hidden states."""
        return max(self.model.config.hidden_size, self.model.config.embedding_size)

    def cache(self, pages: int) -> jax.ShapeDtypeStruct:
        dim = self.model.config.head_dim
        kv_heads = self.plan.cached.width // dim
        layers = self.layout.layers or self.plan.slots
        local = self.kernels.cache(layers, pages, kv_heads, PAGE_SIZE, dim, self.kv_format)
        return on_mesh(self.mesh, local.shape, local.dtype, "layers", "pages", "heads", rules=self.plan.rules)

    def everywhere(self, dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, PartitionSpec()))

    # The rest is for use inside shard_map.

    def begin(self) -> "Network":
        """For one program that uses the links."""
        return replace(self, links=self.links.begin())

    def shard(self, live: jax.Array | int, slot: jax.Array | int = 0, layer: jax.Array | int = 0) -> Shard:
        return Shard(self.plan, self.kernels, self.links, self.dtype, *map(jnp.int32, (live, slot, layer)))

    def on_stage(self, stage: int, work: Callable[[], jax.Array], otherwise: Callable[[], jax.Array]) -> jax.Array:
        stages = self.plan.shape.stages
        return work() if stages == 1 else lax.cond(lax.axis_index(STAGE) == stage % stages, work, otherwise)

    def from_the_end(self, x: jax.Array, live: jax.Array) -> jax.Array:
        """The last stage's x, the same on every device."""
        return self.links.from_last_device(x, live) if self.drifts else self.links.from_last_stage(x, live)

    def widen(self, x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, 0), (0, self.width - x.shape[1])))

    def stage_layers(self) -> tuple[jax.Array, jax.Array]:
        """This stage's first layer, and the one after its last."""
        ends = jnp.array([(r.start, r.stop) for r in self.plan.layers], jnp.int32)[lax.axis_index(STAGE)]
        return ends[0], ends[1]
