"""What a model costs each device of a mesh, and which mesh to use. Needs only the config, and no device."""

import bisect
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from jaxllm.base.errors import InvalidArgument, OutOfMemory
from jaxllm.base.exhaustion import lower
from jaxllm.base.mesh_shape import MeshShape, parse_mesh, shapes_for
from jaxllm.base.options import Options
from jaxllm.base.sizes import format_size
from jaxllm.base.splits import settled
from jaxllm.engine.step import PAGE_SIZE
from jaxllm.mesh.plan import ShardPlan, balance_layers, plan_shards
from jaxllm.mesh.rules import Chosen
from jaxllm.models.config import ModelConfig
from jaxllm.models.registry import build_model
from jaxllm.planning.footprint import Footprint
from jaxllm.planning.paging import choose_layout
from jaxllm.planning.sizing import (
    ROOMY_TOKENS,
    check_axes_of,
    kv_tokens_for,
    layers_to_hold,
    longest_context,
    scratch_bytes,
    step_sizes,
)

USABLE = 0.9  # of a device's memory; the rest is left for the runtime, and on a CPU for activations
WASTEFUL = 0.2  # a mesh with a larger share of padding is avoided
ROOMIER, SLOWER = 1.5, 1.2  # other layers are worth naming for this much more KV cache, at this cost or less


@dataclass(frozen=True)
class Device:
    memory: int  # bytes
    host: Hashable = 0  # devices of one host share a fast link
    platform: str = "cpu"
    speed: float = 1.0  # relative to the others


@dataclass(frozen=True)
class Share:
    """One device's part of a model, in bytes."""

    layers: range
    weights: int  # padding included
    padding: int
    kv_per_token: int
    sent: int  # for each token decoded
    received: int
    read: int  # of the weights, for each token decoded: with experts, far fewer than it holds
    scratch: int = 0  # an estimate for an accelerator's largest step

    def kv_tokens(self, memory: int) -> int:
        """The KV cache that fits beside the weights and the scratch space."""
        free = max(int(memory * USABLE) - self.weights - self.scratch, 0)
        return free // (self.kv_per_token * PAGE_SIZE) * PAGE_SIZE


@dataclass(frozen=True)
class Placement:
    plan: ShardPlan = field(compare=False)
    devices: tuple[int, ...]  # indices into the list that was given, stage by stage
    shares: tuple[Share, ...]  # of those devices
    kv_tokens: int  # on the fullest of them
    context: int  # the longest sequence that those hold, which sliding windows make longer
    needed: int  # tokens of KV cache, for what the options ask
    roomy: bool
    crosses_hosts: bool  # within a stage

    @property
    def shape(self) -> MeshShape:
        return self.plan.shape

    @property
    def stage_layers(self) -> tuple[int, ...]:
        return tuple(map(len, self.plan.layers))

    @property
    def fits(self) -> bool:
        return self.kv_tokens >= self.needed

    @property
    def rank(self) -> tuple[int, ...]:
        """Lower is better. Among equals, the fewest stages give one stream the most devices at a time."""
        wasteful = sum(s.padding for s in self.shares) > WASTEFUL * sum(s.weights for s in self.shares)
        return not self.fits, not self.roomy, self.crosses_hosts, -self.shape.size, wasteful, self.shape.stages


def plan_model(
    config: ModelConfig,
    shape: MeshShape,
    stage_layers: Sequence[int] | None = None,
    rules: Chosen = None,
    spans_hosts: bool = False,
) -> ShardPlan:
    return plan_shards(build_model(config).dimensions(), shape, stage_layers, rules, spans_hosts)


def plan_for(config: ModelConfig, options: Options, shape: MeshShape, spans_hosts: bool = False) -> ShardPlan:
    """With the layers, stage_layers and partition_rules of `options`."""
    check_axes_of(options, config)
    model, held = build_model(config), layers_to_hold(options, config)
    plan = plan_shards(model.dimensions(), shape, options.stage_layers, options.partition_rules, spans_hosts, held)
    for each in model.declarations().values():
        if plan.rules.get(each.columns or "") and (rows := next(filter(plan.rules.get, each.rows), None)):
            raise InvalidArgument(
                f"{each.tensors[0].name} cannot have both {rows} and {each.columns} divided over the same devices; "
                "set one of them to None in partition_rules",
                param="partition_rules",
            )
    return plan


def choose_mesh(config: ModelConfig, options: Options, devices: Sequence[Device], spares: bool = False) -> Placement:
    """The best mesh that fits. With `spares` it may leave the smallest devices out.

    `options.mesh` is taken if it fits. `options.stage_layers` is binding, and so is the KV cache that
    `kv_cache_tokens` or `max_context` asks for.
    """
    if not devices:
        raise InvalidArgument("there are no devices to hold the model")
    by_size = sorted(range(len(devices)), key=lambda index: -devices[index].memory)
    if isinstance(options.mesh, str):
        shape = parse_mesh(options.mesh)
        if shape.size <= len(devices) and shape in possible_shapes(config, options, shape.size):
            preferred = place(config, options, devices, shape, by_size[: shape.size])
            if preferred.fits:
                return preferred
    if all(d.platform == "cpu" and d.host == devices[0].host for d in devices):
        # These are virtual: splitting the same cores and memory among them gains nothing.
        count = min(len(options.stage_layers or "1"), len(devices))
        devices = [Device(sum(device.memory for device in devices) // count)] * count
        by_size = list(range(count))
    found: list[Placement] = []
    for size in range(len(devices), 0 if spares else len(devices) - 1, -1):
        shapes = possible_shapes(config, options, size)
        found += [place(config, options, devices, shape, by_size[:size]) for shape in shapes]
        if any(placement.roomy and not placement.crosses_hosts for placement in found):
            break
    if not found:
        raise InvalidArgument(
            f"stage_layers has {len(options.stage_layers or ())} stages, which {len(devices)} devices cannot "
            "form; change stage_layers, or leave it out"
        )
    if not (best := min(found, key=lambda placement: placement.rank)).fits:
        raise _too_large(config, options, devices, found)
    return best


def possible_shapes(config: ModelConfig, options: Options, devices: int) -> list[MeshShape]:
    if options.stage_layers:
        return [shape for shape in shapes_for(devices) if shape.stages == len(options.stage_layers)]
    most = len(layers_to_hold(options, config)) if settled(dict(options.partition_rules or ()))["layers"] else 1
    return [shape for shape in shapes_for(devices) if shape.stages <= most]


def place(
    config: ModelConfig,
    options: Options,
    devices: Sequence[Device],
    shape: MeshShape,
    chosen: Sequence[int] | None = None,
) -> Placement:
    """Lay one mesh over the devices `chosen`, by default the first ones, whether the model fits or not."""
    hosts = {host: order for order, host in enumerate(dict.fromkeys(device.host for device in devices))}
    order = sorted(chosen or range(shape.size), key=lambda index: (hosts[devices[index].host], index))
    used = [devices[index] for index in order]
    stages = _stages(used, shape)
    crosses = any(device.host != stage[0].host for stage in stages for device in stage)
    plan, cpu = plan_for(config, options, shape, crosses), used[0].platform == "cpu"
    modest = 0 if options.kv_cache_tokens or options.max_context else min(ROOMY_TOKENS, config.max_position_embeddings)
    if options.stage_layers is None:
        needed = _pool_tokens(config, options, plan, cpu)
        counts = _divide(config, options, plan, stages, modest or needed) or _divide(
            config, options, plan, stages, needed
        )
        plan = plan_for(config, replace(options, stage_layers=counts), shape, crosses)
    needed = _pool_tokens(config, options, plan, cpu)
    parts = shares(config, options, plan, used[0].platform)
    tokens = min(share.kv_tokens(device.memory) for share, device in zip(parts, used, strict=True))
    layout = choose_layout(config, plan.layers, bool(options.draft_model))
    context = longest_context(options, layout, shape.stages, cpu, tokens, config.max_position_embeddings)
    roomy = tokens >= max(modest, needed)
    if options.max_context and options.kv_cache_tokens:  # what windows save depends on how the layers are divided
        roomy &= kv_tokens_for(options, layout, shape.stages, cpu, options.max_context) < needed + PAGE_SIZE
    return Placement(plan, tuple(order), tuple(parts), tokens, context, needed, roomy, crosses)


def roomier(
    config: ModelConfig, options: Options, devices: Sequence[Device], placement: Placement
) -> tuple[Placement, float] | None:
    """The same mesh with its layers divided for far more KV cache, and how much longer its slowest stage takes."""
    shape = placement.shape
    if options.stage_layers or shape.stages == 1:
        return None
    stages = _stages([devices[index] for index in placement.devices], shape)
    plan, head = placement.plan, build_model(config).dimensions().head_cost * placement.plan.has_head

    def slowest(counts: Sequence[int]) -> float:
        work = [*counts[:-1], counts[-1] + head]
        return max(layers / device.speed for layers, stage in zip(work, stages, strict=True) for device in stage)

    def too_slow(tokens: int) -> bool:
        counts = _divide(config, options, plan, stages, tokens)
        return counts is None or slowest(counts) > SLOWER * slowest(placement.stage_layers)

    most = max(device.memory for stage in stages for device in stage) // placement.shares[0].kv_per_token
    sizes = range(math.ceil(ROOMIER * placement.kv_tokens), shape.stages * most, PAGE_SIZE)
    if not sizes or too_slow(sizes[0]):
        return None
    counts = _divide(config, options, plan, stages, sizes[bisect.bisect_left(sizes, True, key=too_slow) - 1])
    other = place(config, replace(options, stage_layers=counts), devices, shape, placement.devices)
    return other, slowest(other.stage_layers) / slowest(placement.stage_layers)


def shares(config: ModelConfig, options: Options, plan: ShardPlan, platform: str) -> list[Share]:
    """Each device's share, stage by stage. Of `options`, dtype, quantize, kernels, kv_dtype and sync_dtype count."""
    cost, last = Footprint(config, options, plan, platform == "cpu"), plan.shape.stages - 1
    layout, parts = choose_layout(config, plan.layers, bool(options.draft_model)), []
    kv, scratch = cost.kv() * layout.layers * layout.tables, _scratch(config, options, plan, platform)
    for stage, layers in enumerate(plan.layers):
        weights = cost.ends(stage) + cost.layers(stage)
        within, hop = cost.within_stage(stage), cost.wire(max(config.hidden_size, config.embedding_size))
        traffic = within + hop * (stage < last), within + hop * (stage > 0)
        for rank in range(plan.shape.tensor):
            padding = weights - cost.ends(stage, rank) - cost.layers(stage, rank)
            read = cost.read(stage, cost.experts_chosen(rank=rank))
            parts.append(Share(layers, weights, padding, kv, *traffic, read, scratch))
    return parts


def draft_bytes(config: ModelConfig, options: Options, large: Options, large_config: ModelConfig) -> int:
    """A draft model's weights, and its part of the KV cache that the `large` model's options ask for."""
    share = shares(config, options, plan_model(config, MeshShape(1, 1)), "cpu")[0]
    tables = choose_layout(large_config, [range(large_config.num_hidden_layers)], drafting=True).tables
    return math.ceil((share.weights + share.kv_per_token * tables * _needed_tokens(large)) / USABLE)


def _scratch(config: ModelConfig, options: Options, plan: ShardPlan, platform: str) -> int:
    if platform == "cpu":
        return 0
    return scratch_bytes(options if platform == "gpu" else replace(options, kernels="xla"), config, plan)


def _stages(used: list[Device], shape: MeshShape) -> list[list[Device]]:
    return [used[first : first + shape.tensor] for first in range(0, shape.size, shape.tensor)]


def _needed_tokens(options: Options) -> int:
    return options.kv_cache_tokens or options.max_context or PAGE_SIZE


def _pool_tokens(config: ModelConfig, options: Options, plan: ShardPlan, cpu: bool) -> int:
    """With sliding windows, a pool holds a `max_context` that is larger than itself."""
    if options.kv_cache_tokens or not options.max_context:
        return _needed_tokens(options)
    layout = choose_layout(config, plan.layers, bool(options.draft_model))
    return kv_tokens_for(options, layout, plan.shape.stages, cpu, options.max_context)


def _divide(
    config: ModelConfig, options: Options, plan: ShardPlan, stages: list[list[Device]], tokens: int
) -> list[int] | None:
    """Layers for each stage by its speed, as far as memory allows beside a KV cache of `tokens`."""
    cost, total = Footprint(config, options, plan, stages[0][0].platform == "cpu"), len(plan.held)
    scratch = _scratch(config, options, plan, stages[0][0].platform)
    speeds = [min(device.speed for device in stage) for stage in stages]
    room = [int(min(device.memory for device in stage) * USABLE) - cost.ends(s) for s, stage in enumerate(stages)]
    room = [free - scratch for free in room]
    wanted, layer, kv = (
        balance_layers(build_model(config).dimensions(), speeds, plan.held),
        cost.layer(),
        cost.kv() * (tokens + -tokens % PAGE_SIZE),
    )
    # Every stage has the KV cache of the longest, and on accelerators its weights too. So try each length.
    for slots in sorted(
        range(math.ceil(total / len(stages)), total + 1), key=lambda n: (n < max(wanted), abs(n - max(wanted)))
    ):
        most = [min((free - slots * kv) // layer, slots) for free in room]
        if min(most) >= (1 if cost.cpu else slots) and sum(most) >= total:
            counts = list(map(min, wanted, most))
            while sum(counts) < total:
                counts[
                    min((s for s, n in enumerate(counts) if n < most[s]), key=lambda s: (counts[s] + 1) / speeds[s])
                ] += 1
            return counts
    return None


def _too_large(
    config: ModelConfig, options: Options, devices: Sequence[Device], tried: Sequence[Placement]
) -> OutOfMemory:
    def fullest(placement: Placement) -> tuple[float, float, int, MeshShape, int]:
        needs = [(s.weights + s.scratch + s.kv_per_token * placement.needed) / USABLE for s in placement.shares]
        memories = [devices[index].memory for index in placement.devices]
        need, memory = max(zip(needs, memories, strict=True), key=lambda pair: pair[0] / max(pair[1], 1))
        return need / max(memory, 1), need, memory, placement.shape, placement.needed

    _, need, memory, shape, tokens = min(map(fullest, tried), key=lambda found: found[0])
    alone = plan_for(config, replace(options, stage_layers=None), MeshShape(1, 1))
    whole, smallest = (
        shares(config, each, alone, devices[0].platform)[0] for each in (options, replace(options, quantize="int4"))
    )
    ways = ["add devices or memory"]
    if smallest.weights < whole.weights:  # what came quantized stays as it is
        ways.append("quantize to " + ("int4" if options.quantize else "int8 or int4"))
    if tokens > PAGE_SIZE:
        ways.append("lower kv_cache_tokens and max_context")
        if options.kv_dtype != "int8":
            ways.append("set kv_dtype to int8")
    if whole.scratch:
        ways += lower(step_sizes(options, False))
    if options.stage_layers:
        ways.append("leave stage_layers out")
    return OutOfMemory(
        f"the model fits on no mesh of {len(devices)} device{'s' * (len(devices) > 1)} with "
        f"{format_size(sum(device.memory for device in devices))} in all: its weights take "
        f"{format_size(whole.weights)} and a KV cache of {tokens} tokens {format_size(whole.kv_per_token * tokens)}. "
        f"The nearest, {shape}, needs {format_size(need)} on a device that has {format_size(memory)}; "
        + ", or ".join(ways)
    )
