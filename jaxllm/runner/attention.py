"""What each layer's attention takes from the config: its rotation, its window, ALiBi and the cap on its scores."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.kernels.interface import Scoring
from jaxllm.models.config import Rope
from jaxllm.models.rope import alibi_slopes
from jaxllm.runner.network import Network


class AttentionSettings:
    """For the tokens of one step, inside shard_map. Make it outside the loop over layers, which all share its work.

    `long` says of each token whether its sequence is past LongRoPE's `short_length`.
    """

    def __init__(self, network: Network, positions: jax.Array, long: jax.Array | bool = False) -> None:
        self._config = config = network.model.config
        ropes = config.layer_ropes or (config.rope,)
        kinds = list(dict.fromkeys(ropes))
        pairs = max(len(rope.frequencies) if rope else 0 for rope in kinds)
        rotations = [_rotation(rope or Rope((0.0,) * pairs), positions, long) for rope in kinds]
        self._rotations = jnp.stack(rotations) if pairs else None
        self._rope_of_layer = tuple(map(kinds.index, ropes))
        self._slopes = _slopes(network)

    def rotation(self, layer: jax.Array) -> jax.Array | None:
        return None if self._rotations is None else self._rotations[_of_layer(self._rope_of_layer, layer)]

    def scoring(self, layer: jax.Array, sinks: jax.Array | None) -> Scoring:
        window = jnp.int32(_of_layer(self._config.windows, layer))
        return Scoring(self._slopes, window, sinks, self._config.score_cap)


def _of_layer(values: tuple[int, ...], layer: jax.Array) -> jax.Array | int:
    return values[0] if len(set(values)) == 1 else jnp.array(values, jnp.int32)[layer]


def _rotation(rope: Rope, positions: jax.Array, long: jax.Array | bool) -> jax.Array:
    frequencies = jnp.array([rope.frequencies], jnp.float32)
    if rope.long_frequencies:
        frequencies = jnp.where(jnp.reshape(long, (-1, 1)), np.array([rope.long_frequencies], np.float32), frequencies)
    angles = positions.astype(jnp.float32)[:, None] * frequencies
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1) * rope.magnitude


def _slopes(network: Network) -> jax.Array:
    """This device's slice of the model's ALiBi slopes."""
    config, split = network.model.config, network.plan.splits["head_count"]
    table = np.zeros((network.plan.shape.tensor, split.width), np.float32)
    if config.alibi:
        for own, heads in zip(table, split.ranges, strict=True):
            own[: len(heads)] = alibi_slopes(config.num_attention_heads)[heads.start : heads.stop]
    return network.shard(0).own(list(table))
