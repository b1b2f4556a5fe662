"""The shard plan: which layers each stage runs, and which part of each axis each device holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.mesh_shape import MeshShape
from jaxllm.kernels.blocks import GROUP
from jaxllm.mesh.rules import Chosen, Rules, rules_for

ALIGNMENT = GROUP  # ranges of the MLP and the vocabulary never cut a group of quantized weights
FAIR_PADDING = 1 / 8  # of the experts. With more, they are divided in whichever way pads less


@dataclass(frozen=True)
class Dimensions:
    """What the plan needs to know of a model."""

    sizes: Mapping[str, int]  # by logical axis. Heads are counted in rows: head_dim for each
    layers: int
    head_cost: float  # the work of the output head, in layers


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
    splits: Mapping[str, Split]  # by logical axis
    rules: Rules
    depth: int  # the layers of the whole model, by which `layers` are numbered
    cached: Split  # of the KV heads: those that a device's queries read, which are all that its cache keeps

    @property
    def held(self) -> range:
        """The layers of all stages."""
        return range(self.layers[0].start, self.layers[-1].stop)

    @property
    def has_embedding(self) -> bool:
        return self.held.start == 0

    @property
    def has_head(self) -> bool:
        return self.held.stop == self.depth

    def ends_of(self, stage: int) -> tuple[bool, bool]:
        """Whether a stage holds what comes before the model's layers, and what comes after them."""
        return self.layers[stage].start == 0, self.layers[stage].stop == self.depth

    @property
    def slots(self) -> int:
        """Shards have equal shapes, so every stage has room for as many layers as the longest."""
        return max(map(len, self.layers))


def plan_shards(
    model: Dimensions,
    shape: MeshShape,
    stage_layers: Sequence[int] | None = None,
    chosen: Chosen = None,
    spans_hosts: bool = False,
    held: range | None = None,
) -> ShardPlan:
    """`spans_hosts` says whether the devices of some stage are on several hosts. `held` are the layers, if not all."""
    held, devices = held or range(model.layers), shape.tensor
    owner, layers = "the model" if len(held) == model.layers else f"the range {held.start}:{held.stop}", len(held)
    if shape.stages > layers:
        raise InvalidArgument(
            f"mesh {shape} has {shape.stages} stages, but {owner} has {layers} layers; try 1x{shape.size}"
        )
    counts = stage_layers or balance_layers(model, [1.0] * shape.stages, held)
    if len(counts) != shape.stages or sum(counts) != layers:
        raise InvalidArgument(
            f"stage_layers must have one count for each of the {shape.stages} stages of mesh {shape} and add up to "
            f"{owner}'s {layers} layers, got {','.join(map(str, counts))}"
        )
    rules = rules_for(chosen, "experts" in model.sizes and _keeps_experts_whole(model.sizes, devices, spans_hosts))
    if shape.stages > 1 and not rules["layers"]:
        raise InvalidArgument(
            f"partition_rules keeps layers whole, but mesh {shape} has {shape.stages} stages; "
            f"leave that rule out, or try 1x{shape.size}",
            param="partition_rules",
        )
    splits = {
        axis: _split_evenly(size, devices, axis) if rules.get(axis) else Split(size, (range(size),) * devices, size)
        for axis, size in model.sizes.items()
    }
    heads = _split_heads(model.sizes, devices) if rules["heads"] else splits
    splits |= {axis: split for axis, split in heads.items() if rules.get(axis)}
    stages = tuple(range(*ends) for ends in pairwise(accumulate(counts, initial=held.start)))
    return ShardPlan(shape, stages, splits, rules, model.layers, heads["kv_heads"])


def balance_layers(model: Dimensions, speeds: Sequence[float], held: range) -> list[int]:
    """Layers for each stage, so that all take about as long. The head counts as work of the last."""
    extra = [0.0] * (len(speeds) - 1) + [model.head_cost * (held.stop == model.layers)]
    counts = [1] * len(speeds)
    for _ in range(len(held) - len(speeds)):
        counts[min(range(len(speeds)), key=lambda s: (counts[s] + 1 + extra[s]) / speeds[s])] += 1
    return counts


def _keeps_experts_whole(sizes: Mapping[str, int], devices: int, spans_hosts: bool) -> bool:
    """Slices share a token's work evenly, but only whole experts let a host download no more than it holds."""
    whole, sliced = (
        max(_split_evenly(sizes[axis], devices, axis).width * devices / sizes[axis], 1 + FAIR_PADDING)
        for axis in ("experts", "expert_mlp")
    )
    return spans_hosts if whole == sliced else whole < sliced


def _round_up(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _split_evenly(size: int, devices: int, axis: str) -> Split:
    if axis == "experts":  # no device has two more than another
        edges = [-(-size * device // devices) for device in range(devices + 1)]
        return Split(size, tuple(range(*ends) for ends in pairwise(edges)), edges[1])
    width = min(_round_up(-(-size // devices)), size)
    return Split(size, tuple(range(min(d * width, size), min((d + 1) * width, size)) for d in range(devices)), width)


def _split_heads(sizes: Mapping[str, int], devices: int) -> dict[str, Split]:
    """Query heads, and the KV heads that they need. Every local KV head serves equally many query heads."""
    dim = sizes["head_dim"]
    heads, kv_heads = sizes["heads"] // dim, sizes["kv_heads"] // dim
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

    def in_rows(total: int, ranges: list[range], dim: int = dim) -> Split:
        return Split(total * dim, tuple(range(r.start * dim, r.stop * dim) for r in ranges), len(ranges[0]) * dim)

    return {
        "heads": in_rows(heads, queries),
        "head_count": in_rows(heads, queries, 1),
        "kv_heads": in_rows(kv_heads, kv),
    }
