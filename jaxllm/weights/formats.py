"""The plan of formats: what each parameter is held in. It is the same on every host, or their programs would differ."""

from collections.abc import Collection, Mapping

from jaxllm.base.options import Options
from jaxllm.kernels.formats import FLOAT32, FORMATS, INT8, Format
from jaxllm.models.declarations import Declaration


def plan_formats(
    declarations: Mapping[str, Declaration], stored: Mapping[str, Collection[Format]], options: Options
) -> dict[str, Format]:
    """`stored` has, for each parameter, the formats of all the tensors that go into it, on whichever host."""
    return {path: _choose(declaration, set(stored[path]), options) for path, declaration in declarations.items()}


def quantized_format(quantize: str, role: str) -> Format:
    """The format that `quantize=` gives a matrix. Roles: qkv, out, up, down, vocab, projection."""
    return INT8 if role in ("vocab", "projection") else FORMATS[quantize]


def _choose(declaration: Declaration, stored: set[Format], options: Options) -> Format:
    as_stored = stored.pop() if len(stored) == 1 else FLOAT32  # which holds any mixture
    # Nobody asked for the format in which a model was published, so float32 decodes it and is exact.
    if as_stored.quantized and (options.quantize or options.dtype != "float32"):
        return as_stored
    if options.quantize and declaration.role:
        return quantized_format(options.quantize, declaration.role)
    return as_stored if declaration.columns and options.dtype != "float32" else FLOAT32
