"""The bytes that a model's parts take on one device, and on the wire, counted from the model's own declarations."""

import math

from jaxllm.base.options import Options
from jaxllm.kernels.formats import FORMATS, INT8, Format
from jaxllm.kernels.native.packing import packed_shape
from jaxllm.mesh.plan import ShardPlan
from jaxllm.models.config import ModelConfig
from jaxllm.models.registry import build_model
from jaxllm.weights.formats import plan_formats
from jaxllm.weights.slicing import column_split, slot_count, slot_layout


def float_format(config: ModelConfig, options: Options) -> Format:
    """Of weights that are not quantized. Configs that name none, like BLOOM's, come with 16-bit weights."""
    return FORMATS["float32" if options.dtype == "float32" else config.dtype or "bfloat16"]


class Footprint:
    """Bytes on one device. Given a `rank` in the stage, they leave out that device's padding."""

    def __init__(self, config: ModelConfig, options: Options, plan: ShardPlan, cpu: bool) -> None:
        self.config, self.options, self.plan, self.cpu = config, options, plan, cpu
        self._declared = declared = build_model(config).declarations()
        self._formats = plan_formats(declared, dict.fromkeys(declared, (float_format(config, options),)), options)

    def layer(self, rank: int | None = None) -> int:
        return sum(self._slot(path, rank) for path, declared in self._declared.items() if declared.place == "layers")

    def layer_weights(self) -> int:
        """How many weights of a layer's matrices a device holds, padding included."""
        matrices = {path: d for path, d in self._declared.items() if d.place == "layers" and d.columns}
        layouts = (slot_layout(declared, self.plan, self._formats[path]) for path, declared in matrices.items())
        return sum(layout.rows * layout.columns for layout in layouts)

    def ends(self, stage: int, rank: int | None = None) -> int:
        """What a stage holds beside its layers. An empty slot takes memory on an accelerator, but not on a CPU."""
        filled_by = stage if self.cpu or rank is not None else None
        return sum(
            self._slot(path, rank) * slot_count(declared, self.plan, filled_by)
            for path, declared in self._declared.items()
            if declared.place != "layers"
        )

    def kv(self) -> int:
        """For one token in one layer."""
        return 2 * self.plan.splits["kv_heads"].width * (4 if self.options.dtype == "float32" else 2)

    def wire(self, width: int) -> int:
        """One token's activations, as they travel."""
        if self.options.sync_dtype == "int8":
            return INT8.nbytes(1, width)
        own = "float32" if self.cpu or self.options.dtype == "float32" else "bfloat16"
        return FORMATS[self.options.sync_dtype or own].nbytes(width)

    def within_stage(self, stage: int) -> int:
        """Sent for one token, and as much is received: two sums a layer, the embedding and the logits."""
        shape, config = self.plan.shape, self.config
        others = shape.tensor - 1
        ring = 2 * others / shape.tensor  # an all-reduce; small sums on CPUs and int8 ones are gathered instead
        sums = 2 * len(self.plan.layers[stage]) * self.wire(config.hidden_size)
        sums += self.wire(config.embedding_size) * (stage == 0)
        copies = others if self.cpu or self.options.sync_dtype == "int8" else ring
        return round(sums * copies) + self.logits() * (stage == shape.stages - 1)

    def logits(self) -> int:
        """Sent for one row of logits."""
        width = self.plan.splits["vocab"].width
        return (self.wire(width) if self.options.sync_dtype else 4 * width) * (self.plan.shape.tensor - 1)

    def _slot(self, path: str, rank: int | None) -> int:
        declared, format = self._declared[path], self._formats[path]
        if rank is not None:
            rows = sum(len(self.plan.splits[axis].ranges[rank]) for axis in declared.rows)
            columns = column_split(declared, self.plan, format)
            return format.nbytes(rows, len(columns.ranges[rank]) if columns else 1)
        layout = slot_layout(declared, self.plan, format)
        if declared.columns and self.cpu and self.options.kernels != "xla":
            return math.prod(packed_shape(layout))
        return format.nbytes(layout.rows, layout.columns)
