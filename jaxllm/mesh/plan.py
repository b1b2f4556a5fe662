"""The shard plan: which layers each stage runs, and which part of each axis each device holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.mesh_shape import MeshShape

ALIGNMENT = 32  # the quantization group: MLP and vocabulary ranges never cut one
POSITION_OFFSET = 2  # learned position tables (OPT) start with two unused rows


@dataclass(frozen=True)
class Split:
    """One logical axis over the devices of a stage. A device holds its range, then zeros up to `width`."""

    size: int
    ranges: tuple[range, ...]
    width: int

    @property
    def aligned(self) -> bool:
        return all(edge % ALIGNMENT == 0 or edge == self.size for r in self.ranges for edge in (r.start, r.stop))

    def widened(self) -> "Split":
        """The same ranges, grown to whole quantization groups."""
        if self.aligned:
            return self
        ranges = tuple(
            range(r.start - r.start % ALIGNMENT, min(_round_up(r.stop), self.size)) if r else r for r in self.ranges
        )
        return Split(self.size, ranges, _round_up(self.width + max(r.start % ALIGNMENT for r in self.ranges if r)))


@dataclass(frozen=True, eq=False)
class ShardPlan:
    shape: MeshShape
    layers: tuple[range, ...]  # of each stage
    splits: Mapping[str, Split]  # by logical axis. Heads are counted in rows: head_dim for each

    @property
    def slots(self) -> int:
        """Shards have equal shapes, so every stage has room for as many layers as the longest."""
        return max(map(len, self.layers))


def plan_shards(config: Any, shape: MeshShape, stage_layers: Sequence[int] | None = None) -> ShardPlan:
    layers, devices = config.num_hidden_layers, shape.tensor
    if shape.stages > layers:
        raise InvalidArgument(
            f"mesh {shape} has {shape.stages} stages, but the model has {layers} layers; try 1x{shape.size}"
        )
    counts = stage_layers or balance_layers(config, [1.0] * shape.stages)
    if len(counts) != shape.stages or sum(counts) != layers:
        raise InvalidArgument(
            f"stage_layers must have one count for each of the {shape.stages} stages of mesh {shape} and add up to "
            f"the model's {layers} layers, got {','.join(map(str, counts))}"
        )
    whole = {
        "hidden": config.hidden_size,
        "embedding": config.embedding_size,
        "head_dim": config.head_dim,
        "positions": config.max_position_embeddings + POSITION_OFFSET,
    }
    splits = {axis: Split(size, (range(size),) * devices, size) for axis, size in whole.items()}
    splits["mlp"] = _split_evenly(config.intermediate_size, devices)
    splits["vocab"] = _split_evenly(config.vocab_size, devices)
    splits["heads"], splits["kv_heads"] = _split_heads(config, devices)
    return ShardPlan(shape, tuple(range(*ends) for ends in pairwise([0, *accumulate(counts)])), splits)


def balance_layers(config: Any, speeds: Sequence[float]) -> list[int]:
    """Layers for each stage, so that all take about as long. The head counts as work of the last."""
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    layer = config.hidden_size * (attention + (3 if config.gated_mlp else 2) * config.intermediate_size)
    extra = [0.0] * (len(speeds) - 1) + [config.vocab_size * config.embedding_size / layer]
    counts = [1] * len(speeds)
    for _ in range(config.num_hidden_layers - len(speeds)):
        counts[min(range(len(speeds)), key=lambda s: (counts[s] + 1 + extra[s]) / speeds[s])] += 1
    return counts


def _round_up(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _split_evenly(size: int, devices: int) -> Split:
    width = min(_round_up(-(-size // devices)), size)
    return Split(size, tuple(range(min(d * width, size), min((d + 1) * width, size)) for d in range(devices)), width)


def _split_heads(config: Any, devices: int) -> tuple[Split, Split]:
    """Query heads, and the KV heads that they need. Every local KV head serves equally many query heads."""
    heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    group = heads // kv_heads
    if devices <= kv_heads:  # whole groups
        per_device = -(-kv_heads // devices)
        kv = [range(min(d * per_device, kv_heads), min((d + 1) * per_device, kv_heads)) for d in range(devices)]
        queries = [range(r.start * group, r.stop * group) for r in kv]
    else:  # several devices share each group, and each of them repeats its KV head
        share = -(-group // (devices // kv_heads))
        pieces = [(head, first) for head in range(kv_heads) for first in range(0, group, share)]
        idle = [range(0)] * (devices - len(pieces))
        kv = [range(head, head + 1) for head, _ in pieces] + idle
        queries = [range(h * group + first, h * group + min(first + share, group)) for h, first in pieces] + idle

    def in_rows(total: int, ranges: list[range]) -> Split:
        return Split(total * dim, tuple(range(r.start * dim, r.stop * dim) for r in ranges), len(ranges[0]) * dim)

    return in_rows(heads, queries), in_rows(kv_heads, kv)
