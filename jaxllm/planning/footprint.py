"""The bytes that a model's parts take on one device, and on the wire, counted from the model's own declarations."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from statistics import NormalDist

from jaxllm.base.options import Options
from jaxllm.kernels.formats import FORMATS, INT8, Format
from jaxllm.kernels.kv_formats import entry_bytes, kv_format
from jaxllm.kernels.native.packing import packed_shape
from jaxllm.mesh.plan import ShardPlan
from jaxllm.models.config import ModelConfig
from jaxllm.models.declarations import Declaration
from jaxllm.models.registry import build_model
from jaxllm.weights.declared import declared_tensors
from jaxllm.weights.factors import adaptable, factor_format, stack_bytes
from jaxllm.weights.formats import Formats, Stack, plan_formats
from jaxllm.weights.slicing import column_split, slot_count, slot_layout


def float_format(config: ModelConfig, options: Options) -> Format:
    """Of weights that are not quantized. Configs that name none, like BLOOM's, come with 16-bit weights."""
    return FORMATS["float32" if options.dtype == "float32" else config.dtype or "bfloat16"]


def expected_formats(config: ModelConfig, options: Options) -> Formats:
    """What loading will choose, as far as that shows with no tensor read."""
    model, plain, stored = build_model(config), float_format(config, options), dict(config.stored_formats)
    if config.mixture and config.mixture.format:
        experts = (name for name, tensor in declared_tensors(model).items() if tensor.experts and tensor.role)
        stored = dict.fromkeys(experts, config.mixture.format) | stored
    return plan_formats(model, lambda name: FORMATS[stored.get(name, plain.name)], options)


def quantization(config: ModelConfig, options: Options) -> str | None:
    """For people to read: `options.quantize`, unless the files came quantized otherwise, and then the formats held."""
    formats = expected_formats(config, options)
    if formats == expected_formats(replace(config, stored_formats=()), options):
        return options.quantize
    return " and ".join(sorted({each.format.name for own in formats.values() for each in own if each.format.quantized}))


class Footprint:
    """Bytes on one device. Given a `rank` in the stage, they leave out that device's padding."""

    def __init__(self, config: ModelConfig, options: Options, plan: ShardPlan, cpu: bool) -> None:
        self.config, self.options, self.plan, self.cpu = config, options, plan, cpu
        stacks = [stack for stacks in expected_formats(config, options).values() for stack in stacks]
        self._whole = build_model(config).declarations().values()
        self._declared = {stack: stack.declaration for stack in stacks}
        self._in_layers = {stack: each for stack, each in self._declared.items() if each.place == "layers"}

    def layers(self, stage: int, rank: int | None = None) -> int:
        """What a stage holds of its layers. An empty slot takes memory on an accelerator, but not on a CPU."""
        if rank is None:
            filled_by = stage if self.cpu else None
            sizes = [*((each, self._slot(s)) for s, each in self._in_layers.items()), *self._adapters().items()]
            return sum(size * slot_count(each, self.plan, filled_by) for each, size in sizes)
        adapters = sum(size * len(each.among(self.plan.layers[stage])) for each, size in self._adapters().items())
        return adapters + sum(
            self._slot(stack, rank)
            * len(each.among(self.plan.layers[stage]))
            * (len(self.plan.splits["experts"].ranges[rank]) if each.experts else 1)
            for stack, each in self._in_layers.items()
        )

    def layer(self) -> int:
        """The most that one more layer adds to a stage."""
        kinds: Counter[tuple[int, ...] | None] = Counter()
        for stack, each in self._in_layers.items():
            kinds[each.layers] += self._slot(stack) * (self.plan.splits["experts"].width if each.experts else 1)
        for each, size in self._adapters().items():
            kinds[each.layers] += size
        return max(
            sum(size for layers, size in kinds.items() if layers is None or layer in layers) for layer in self.plan.held
        )

    def read(self, stage: int, experts: float) -> int:
        """What a step reads, if its tokens choose so many of this device's experts in each layer."""
        return round(self._in_a_step(stage, experts, self._slot))

    def multiplied(self, stage: int, experts: float) -> int:
        """How many weights one token is multiplied with, padding included."""

        def weights(stack: Stack) -> int:
            layout = slot_layout(stack.declaration, self.plan, stack.format)
            return layout.rows * layout.columns if stack.declaration.columns else 0

        return round(self._in_a_step(stage, experts, weights))

    def experts_chosen(self, tokens: float = 1, rank: int | None = None) -> float:
        """How many of a device's experts some tokens choose in a layer, on average.

        Without a `rank` it is the device that gets the most, for which the others of its stage wait. A device's count
        is that of a draw without replacement, which is close to normal. The largest of n such counts lies so many
        standard deviations above their mean as Blom's formula says, and a little more since they share one total.
        """
        if not (mixture := self.config.mixture):
            return 0
        split, count, devices = self.plan.splits["experts"], mixture.experts, self.plan.shape.tensor
        chance = mixture.chosen_by(tokens) / count
        if rank is not None or split.width == count:
            return chance * len(split.ranges[rank or 0])
        spread = math.sqrt(split.width * chance * (1 - chance) * (count - split.width) / (count - 1))
        largest = NormalDist().inv_cdf((devices - 0.375) / (devices + 0.25))
        return min(
            chance * split.width + largest * spread * math.sqrt(devices / (devices - 1)), split.width, chance * count
        )

    def ends(self, stage: int, rank: int | None = None) -> int:
        """What a stage holds beside its layers."""
        filled_by = stage if self.cpu or rank is not None else None
        return sum(
            self._slot(stack, rank) * slot_count(declared, self.plan, filled_by)
            for stack, declared in self._declared.items()
            if declared.place != "layers"
        )

    def kv(self) -> int:
        """For one token in one layer."""
        format, dim = kv_format(self.options.kv_dtype, self.options.dtype == "float32", self.cpu), self.config.head_dim
        return self.plan.cached.width // dim * entry_bytes(format, dim)

    def wire(self, width: int) -> int:
        """One token's activations, as they travel."""
        if self.options.sync_dtype == "int8":
            return INT8.nbytes(1, width)
        own = "float32" if self.cpu or self.options.dtype == "float32" else "bfloat16"
        return FORMATS[self.options.sync_dtype or own].nbytes(width)

    def sums(self, stage: int) -> list[int]:
        """The width of each sum over a stage's devices. The default rules make two a layer, and one to embed."""
        rules, (first, last), widths = self.plan.rules, self.plan.ends_of(stage), []
        for each in self._whole:
            width = sum(self.plan.splits[axis].size for axis in each.rows)
            if each.place in ("first", "ends") and each.columns and rules.get(each.rows[0]):  # a table of embeddings
                widths += [self.plan.splits[each.columns].size] * first
            elif rules.get(each.columns or "") or (each.experts and each.role == "down" and rules["experts"]):
                counts = {"layers": len(each.among(self.plan.layers[stage])), "first": first}
                widths += [width] * counts.get(each.place, last)
        return widths

    def exchanges(self, stage: int) -> int:
        """Among a stage's devices, in a step."""
        return len(self.sums(stage)) + bool(self.plan.ends_of(stage)[1] and self.logits())

    def within_stage(self, stage: int) -> int:
        """Sent for one token, and as much is received: the sums and the logits."""
        shape = self.plan.shape
        others = shape.tensor - 1
        ring = 2 * others / shape.tensor  # an all-reduce; small sums on CPUs and int8 ones are gathered instead
        sums, (_, last) = sum(map(self.wire, self.sums(stage))), self.plan.ends_of(stage)
        copies = others if self.cpu or self.options.sync_dtype == "int8" else ring
        return round(sums * copies) + self.logits() * last

    def logits(self) -> int:
        """Sent for one row of logits."""
        if not self.plan.rules["vocab"]:
            return 0
        width = self.plan.splits["vocab"].width
        return (self.wire(width) if self.options.sync_dtype else 4 * width) * (self.plan.shape.tensor - 1)

    def _in_a_step(self, stage: int, experts: float, size: Callable[[Stack], int]) -> float:
        """Of the parameters outside the layers only the head counts: tables are read a row at a time."""
        _, last = self.plan.ends_of(stage)
        return sum(
            size(stack) * len(each.among(self.plan.layers[stage])) * (experts if each.experts else 1)
            if each.place == "layers"
            else size(stack) * (last and each.place != "first")
            for stack, each in self._declared.items()
        )

    def _adapters(self) -> dict[Declaration, int]:
        """The slots of all adapters, for one layer of each parameter that they may change."""
        if not (slots := self.options.max_adapters):
            return {}
        dtype = factor_format(self._declared, self.options.dtype == "float32").dtype
        return {
            each: stack_bytes(each, self.plan, slots, self.options.max_adapter_rank or 0, dtype)
            for each in adaptable(build_model(self.config))
        }

    def _slot(self, stack: Stack, rank: int | None = None) -> int:
        declared, format = stack.declaration, stack.format
        if rank is not None:
            rows = sum(len(self.plan.splits[axis].ranges[rank]) for axis in declared.rows)
            columns = column_split(declared, self.plan, format)
            return format.nbytes(rows, len(columns.ranges[rank]) if columns else 1)
        layout = slot_layout(declared, self.plan, format)
        if declared.columns and self.cpu and self.options.kernels != "xla":
            return math.prod(packed_shape(layout))
        return format.nbytes(layout.rows, layout.columns)
