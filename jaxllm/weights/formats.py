"""The plan of formats: what each parameter is held in. It is the same on every host, or their programs would differ."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING

from jaxllm.base.options import Options
from jaxllm.base.splits import held_layers
from jaxllm.kernels.formats import FLOAT32, FORMATS, INT8, Format
from jaxllm.models.declarations import Declaration

if TYPE_CHECKING:
    from jaxllm.models.decoder import Decoder


@dataclass(frozen=True)
class Stack:
    """What is held in one format: a whole parameter, or some of its tensors in some of its layers."""

    declaration: Declaration
    format: Format


Formats = Mapping[str, tuple[Stack, ...]]  # of each parameter. Several make a `Mixed`; one that is not held has none


def plan_formats(model: "Decoder", stored: Callable[[str], Format], options: Options) -> Formats:
    """`stored` gives the format of a tensor, on whichever host it is. Only those of `options.layers` count."""
    depth = model.config.num_hidden_layers
    return {path: tuple(_stacks(each, depth, stored, options)) for path, each in model.declarations().items()}


def quantized_format(quantize: str, role: str) -> Format:
    """The format that `quantize=` gives a matrix. Roles: qkv, out, up, down, vocab, projection."""
    return INT8 if role in ("vocab", "projection") else FORMATS[quantize]


def _stacks(whole: Declaration, depth: int, stored: Callable[[str], Format], options: Options) -> Iterator[Stack]:
    """A file may quantize each tensor in its own way, and each keeps that. Floats of several types share one."""
    layers = held_layers(options.layers, depth)
    if not (names := whole.names_for(layers, depth)):
        return
    if whole.place == "ends" and len(names) == 1:
        end = whole.tensors[1:] if layers.start else whole.tensors[:1]
        whole = replace(whole, tensors=end, place="last" if layers.start else "first")
    own = whole.among(layers) if whole.place == "layers" else [0]
    found = {layer: [stored(tensor.name.format(layer)) for tensor in whole.tensors] for layer in own}
    floats = {format for formats in found.values() for format in formats if not format.quantized}
    plain = floats.pop() if len(floats) == 1 else FLOAT32  # which holds any mixture
    kinds = defaultdict(list)
    for layer, formats in found.items():
        kinds[tuple(_choose(whole, each if each.quantized else plain, options) for each in formats)].append(layer)
    if len(held := {format for kind in kinds for format in kind}) == 1:
        yield Stack(whole, held.pop())
    elif whole.place == "ends":
        (embedding, head), (first, last) = whole.tensors, next(iter(kinds))
        yield Stack(replace(whole, tensors=(embedding,), place="first"), first)
        yield Stack(replace(whole, tensors=(head,), place="last"), last)
    else:
        for kind, members in kinds.items():
            for format, run in groupby(zip(kind, whole.tensors, strict=True), key=lambda pair: pair[0]):
                yield Stack(replace(whole, tensors=tuple(tensor for _, tensor in run), layers=tuple(members)), format)


def _choose(declaration: Declaration, stored: Format, options: Options) -> Format:
    if not declaration.columns:
        return FLOAT32
    # Nobody asked for the format in which a model was published, so float32 decodes it and is exact.
    if stored.quantized and (options.quantize or options.dtype != "float32"):
        return stored
    if options.quantize and declaration.role:
        return quantized_format(options.quantize, declaration.role)
    return FLOAT32 if options.dtype == "float32" else stored
