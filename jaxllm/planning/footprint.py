"""The bytes that a model's parts take on one device, and on the wire. Imports no JAX."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jaxllm.base.options import Options
from jaxllm.kernels.formats import FLOAT_BYTES, GROUP, matrix_bytes, quantized_format
from jaxllm.mesh.plan import ShardPlan
from jaxllm.models.config import ModelConfig

# The native kernels hold whole chunks of a matrix.
_NATIVE_ROWS, _NATIVE_FLOAT_COLUMNS = 32, 16


def float_format(config: ModelConfig, options: Options) -> str:
    """Of weights that are not quantized. Configs that name none, like BLOOM's, come with 16-bit weights."""
    return "float32" if options.dtype == "float32" else config.dtype or "bfloat16"


class _Parameter(NamedTuple):
    rows: tuple[str, ...]  # logical axes, fused
    columns: str | None = None
    role: str | None = None


@dataclass(frozen=True)
class Footprint:
    """Bytes on one device. Given a `rank` in the stage, they leave out that device's padding.

    The models declare the same parameters, but need JAX to do so. A test holds the two together.
    """

    config: ModelConfig
    options: Options
    plan: ShardPlan
    cpu: bool

    def layer(self, rank: int | None = None) -> int:
        config = self.config
        parameters = self._norm() * 2 + [_Parameter(("head_dim",))] * 2 * config.qk_norm
        for matrix, bias in (
            (_Parameter(("heads", "kv_heads", "kv_heads"), "hidden", "qkv"), config.qkv_bias),
            (_Parameter(("hidden",), "heads", "out"), config.out_bias),
            (_Parameter(("mlp",) * (1 + config.gated_mlp), "hidden", "up"), config.mlp_bias),
            (_Parameter(("hidden",), "mlp", "down"), config.mlp_bias),
        ):
            parameters += [matrix] + [_Parameter(matrix.rows)] * bias
        return sum(self._bytes(parameter, rank) for parameter in parameters)

    def ends(self, stage: int, rank: int | None = None) -> int:
        return sum(self._bytes(parameter, rank) for parameter in self._ends(stage, rank is None and not self.cpu))

    def kv(self) -> int:
        """For one token in one layer."""
        return 2 * self.plan.splits["kv_heads"].width * (4 if self.options.dtype == "float32" else 2)

    def wire(self, width: int) -> int:
        """One token's activations, as they travel."""
        if self.options.sync_dtype == "int8":
            return matrix_bytes("int8", 1, width)
        own = "float32" if self.cpu or self.options.dtype == "float32" else "bfloat16"
        return width * FLOAT_BYTES[self.options.sync_dtype or own]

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

    def _norm(self) -> list[_Parameter]:
        return [_Parameter(("hidden",))] * (2 if self.config.model_type in ("bloom", "opt") else 1)

    def _ends(self, stage: int, empty_slots: bool) -> Iterator[_Parameter]:
        config, stages = self.config, self.plan.shape.stages
        first, last = empty_slots or stage == 0, empty_slots or stage == stages - 1
        projects = config.embedding_size != config.hidden_size
        tables = 2 if stages == 1 and not config.tie_word_embeddings else first or last
        yield from [_Parameter(("vocab",), "embedding", "vocab")] * tables
        if first:
            yield from self._norm() * (config.model_type == "bloom")
            yield from [_Parameter(("positions",), "hidden")] * (config.model_type == "opt")
            yield from [_Parameter(("hidden",), "embedding", "projection")] * projects
        if last:
            yield from self._norm() * config.final_norm
            yield from [_Parameter(("embedding",), "hidden", "projection")] * projects

    def _bytes(self, parameter: _Parameter, rank: int | None) -> int:
        splits, options = self.plan.splits, self.options
        rows = sum(splits[axis].width if rank is None else len(splits[axis].ranges[rank]) for axis in parameter.rows)
        if parameter.columns is None:
            return 4 * rows
        split, format = splits[parameter.columns], float_format(self.config, options)
        if options.quantize and parameter.role:
            split, format = split.widened(), quantized_format(options.quantize, parameter.role)
        if rank is not None:
            return matrix_bytes(format, rows, len(split.ranges[rank]))
        if not self.cpu or options.kernels == "xla":
            return matrix_bytes(format, rows, split.width)
        width = _NATIVE_FLOAT_COLUMNS if format in FLOAT_BYTES else GROUP
        chunks = -(-rows // _NATIVE_ROWS) * -(-split.width // width)
        return chunks * matrix_bytes(format, _NATIVE_ROWS, width)
