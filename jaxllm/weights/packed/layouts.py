"""The tensors in which each tool saves a layer's matrix."""

from collections.abc import Collection
from dataclasses import dataclass

from jaxllm.models.quantization import AWQ, GPTQ, Quantization, Scheme
from jaxllm.weights.packed.table import COLUMNS, ROWS, Table

# Any of these, after a layer's name, shows that the layer is quantized.
GPTQ_PARTS = ("qweight", "qzeros", "scales", "g_idx")
SCALED_PARTS = (
    "weight_packed",
    "weight_shape",
    "weight_scale",
    "weight_scale_inv",
    "weight_zero_point",
    "weight_g_idx",
)
# For quantizing activations and the KV cache, which we do not.
UNUSED_PARTS = frozenset(
    [f"{of}_{what}" for of in ("input", "output", "q", "k", "v", "kv", "prob") for what in ("scale", "zero_point")]
    + ["input_scale_ub", "activation_scale"]
)


@dataclass(frozen=True)
class Parts:
    codes: Table
    scales: Table
    zeros: Table | None
    groups: Table | None  # the group of each column
    divisors: Table | None = None  # of each column


def suffixes(quantization: Quantization) -> tuple[str, ...]:
    return GPTQ_PARTS if quantization.method in (GPTQ, AWQ) else SCALED_PARTS


def parts_of(module: str, quantization: Quantization, scheme: Scheme, names: Collection[str]) -> Parts:
    """Those that the layer must have, and those that it may have and does."""
    bits, at = scheme.bits, module + "."

    def vector(name: str, needed: bool = False) -> Table | None:
        return Table(name, flat=True) if needed or name in names else None

    if quantization.method == GPTQ:
        return Parts(
            Table(at + "qweight", True, COLUMNS, bits),
            Table(at + "scales", True),
            Table(at + "qzeros", True, ROWS, bits, less_one=quantization.zeros_less_one),
            vector(at + "g_idx", scheme.reordered),
        )
    if quantization.method == AWQ:
        # Where a scale cannot move into the layer before, as in BLOOM and GPT-NeoX, AWQ divides the activation by it.
        mlp = module.removesuffix("dense_4h_to_h")
        return Parts(
            Table(at + "qweight", True, ROWS, bits, shuffled=True),
            Table(at + "scales", True),
            Table(at + "qzeros", True, ROWS, bits, shuffled=True),
            vector(at + "g_idx"),
            vector(mlp + "act.scales") or vector(mlp + "gelu_impl.scales"),
        )
    packed = at + "weight_packed" in names or at + "weight_shape" in names
    zeros = Table(at + "weight_zero_point", False, ROWS, bits)
    return Parts(
        Table(at + "weight_packed", False, COLUMNS, bits) if packed else Table(at + "weight"),
        Table(at + ("weight_scale_inv" if at + "weight_scale_inv" in names else "weight_scale")),  # both multiply
        zeros if zeros.name in names or not scheme.symmetric else None,
        vector(at + "weight_g_idx", scheme.reordered),
    )
