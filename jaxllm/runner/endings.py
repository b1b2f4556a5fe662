"""The small programs that follow a branchless step. The host knows which one a micro-batch needs, and so chooses.

Each is (State.sampled, what the step left, ...) -> (State.sampled, the result, the same on every device).
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxllm.base.mesh_shape import AXES
from jaxllm.engine.step import Limits
from jaxllm.runner.network import Network
from jaxllm.runner.packet import Bucket
from jaxllm.runner.program import Unsampled, abstract_state, trace
from jaxllm.runner.sampler import sample_branchless


@dataclass(frozen=True)
class Sample:
    """Takes an Unsampled, the adjustments and the masks. It leaves the tokens where the lane's next step finds them."""

    rows: int
    ranks: bool

    def trace(self, network: Network, limits: Limits, buckets: list[Bucket]) -> jax.stages.Traced:
        def sample(sampled: jax.Array, left: Unsampled, *apart: jax.Array) -> tuple[jax.Array, jax.Array]:
            tables = left.rows, left.positions, apart[0], left.offsets, apart[1]
            samples = sample_branchless(left.logits, *tables, ranks=self.ranks)
            samples = network.begin().links.from_last_device(samples, left.live)
            tokens = jnp.where(left.live > 0, samples[:, 0], sampled[left.lane, : self.rows])
            return lax.dynamic_update_slice(sampled, tokens[None], (left.lane, 0)), samples

        bucket = next(bucket for bucket in buckets if bucket.rows == self.rows)
        shapes = [bucket.shape("rows"), (self.rows,), bucket.shape("adjustment_starts"), (), ()]
        logits = _on_each_device(network, self.rows, network.model.config.vocab_size)
        left = Unsampled(logits, *(network.everywhere(jnp.int32, *shape) for shape in shapes))
        apart = (network.everywhere(jnp.int32, *bucket.shape(name)) for name in ("adjustments", "masks"))
        return _trace(network, limits, sample, left, *apart)


@dataclass(frozen=True)
class Spread:
    """Takes each device's hidden states, and how many are live."""

    tokens: int

    def trace(self, network: Network, limits: Limits, buckets: list[Bucket]) -> jax.stages.Traced:
        def spread(sampled: jax.Array, hidden: jax.Array, live: jax.Array) -> tuple[jax.Array, jax.Array]:
            return sampled, network.begin().from_the_end(hidden, live)  # the state keeps calls in order

        hidden = _on_each_device(network, self.tokens, network.width)
        return _trace(network, limits, spread, hidden, network.everywhere(jnp.int32))


Ending = Sample | Spread


def endings(network: Network, buckets: list[Bucket]) -> list[Ending]:
    """All that steps of these sizes may need."""
    if not network.branchless:
        return []
    counts = dict.fromkeys(bucket.rows for bucket in buckets if network.plan.has_head)
    spreads = [Spread(bucket.tokens) for bucket in buckets if network.ends_apart]
    return [*(Sample(rows, ranks) for rows in counts for ranks in (False, True)), *spreads]


def _on_each_device(network: Network, rows: int, width: int) -> jax.ShapeDtypeStruct:
    sharding = NamedSharding(network.mesh, PartitionSpec(AXES))
    return jax.ShapeDtypeStruct((network.mesh.size * rows, width), jnp.float32, sharding=sharding)


def _trace(network: Network, limits: Limits, function: Any, *arguments: Any) -> jax.stages.Traced:
    return trace(network, function, (abstract_state(network, limits).sampled, *arguments), PartitionSpec(), donate=(0,))
