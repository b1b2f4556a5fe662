"""A Hugging Face model in which each quantized layer's tensors appear as its one `weight`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import INT8, Format
from jaxllm.models.quantization import ORIGINAL, Quantization, quantization_method, read_quantization
from jaxllm.weights.declared import declared_tensors
from jaxllm.weights.headers import FLOAT8
from jaxllm.weights.packed.layouts import UNUSED_PARTS, parts_of, suffixes
from jaxllm.weights.packed.matrix import Described, Matrix, kept_in
from jaxllm.weights.pretrained import Pretrained
from jaxllm.weights.source import EVERY_LAYER, Slice, TensorInfo


@dataclass(frozen=True)
class _Contents:
    names: Collection[str]
    matrices: dict[str, Described]


class PackedSource:
    """It adds nothing to a model whose config names no quantizer. Only `info` opens the files of a layer."""

    quantize: str | None = None
    converted = False

    def __init__(self, source: Pretrained) -> None:
        self.name, self.folder, self._source = source.name, source.folder, source
        self._opened: dict[str, Matrix] = {}

    def file(self, name: str) -> Path | None:
        return self._source.file(name)

    def names(self) -> Collection[str]:
        return self._contents.names

    def names_file(self) -> str:
        return self._source.names_file()

    def quantized(self) -> Mapping[str, Format]:
        if not self._quantization or not self._quantization.usual:
            return {}
        if not self._source.has_weights():
            return {EVERY_LAYER: kept_in(self._quantization.usual) or INT8}
        return {name: matrix.kept_in or INT8 for name, matrix in self._contents.matrices.items()}

    def at_hand(self, name: str) -> bool:
        matrix, stored = self._contents.matrices.get(name), self._source.names()
        return all(self._source.at_hand(part) for part in (matrix.names if matrix else [name]) if part in stored)

    def info(self, name: str) -> TensorInfo:
        if matrix := self._matrix(name):
            return matrix.info
        if self._quantization and (stored := self._source.stored(name)).format.name in ("int8", *FLOAT8):
            raise InvalidArgument(
                f"{stored.file} holds {name} as {stored.format}, with no weight_scale or weight_scale_inv for it; "
                "download the model again"
            )
        return self._source.info(name)

    def fetch(self, slices: Sequence[Slice]) -> None:
        stored: list[Slice] = []
        for part in slices:
            stored += matrix.slices(part) if (matrix := self._matrix(part.name)) else [part]
        self._source.fetch(stored)

    def read(self, part: Slice) -> np.ndarray:
        return (self._matrix(part.name) or self._source).read(part)

    def decode(self, part: Slice) -> np.ndarray:
        matrix = self._matrix(part.name)
        return matrix.decode(part) if matrix else self._source.read(part).astype(np.float32)

    def _matrix(self, name: str) -> Matrix | None:
        if name not in self._opened and name in self._contents.matrices and self._quantization:
            self._opened[name] = Matrix(self._source, self._quantization, self._contents.matrices[name])
        return self._opened.get(name)

    @cached_property
    def _quantization(self) -> Quantization | None:
        return None if quantization_method(self.file) == "mxfp4" else read_quantization(self.file)

    @cached_property
    def _contents(self) -> _Contents:
        names = self._source.names()
        if self._quantization:
            return _gather(self._source, self._quantization)
        if name := next((name for name in names if name.endswith((".qweight", ".qzeros"))), None):
            raise InvalidArgument(
                f"{self.names_file()} has GPTQ or AWQ weights ({name}), but config.json has no quantization_config; "
                f"restore that, or the quantize_config.json or quant_config.json that came with them, or {ORIGINAL}"
            )
        return _Contents(names, {})


def _gather(source: Pretrained, quantization: Quantization) -> _Contents:
    """The architecture tells which layers there are, their shapes, and which have a bias. The rest is left as it is."""
    from jaxllm.models.hf_config import read_config  # these import JAX
    from jaxllm.models.registry import build_model

    model = build_model(replace(read_config(source.file), tie_word_embeddings=False))
    shapes: dict[str | None, tuple[int, ...]] = {}
    for name, tensor in declared_tensors(model).items():
        shapes.update(tensor.saved_shapes.items() if tensor.experts else [(name, tensor.shape)])

    names, own = source.names(), suffixes(quantization)
    if stack := next((name for name in names if name.endswith(("_proj_scale", "_proj_scale_inv"))), None):
        raise _stacked(source, stack)
    modules = dict.fromkeys(module for module, _, part in (name.rpartition(".") for name in names) if part in own)
    matrices, hidden = {}, {name for name in names if name.rpartition(".")[2] in UNUSED_PARTS}
    for module in modules:
        weight, bias = f"{module}.weight", f"{module}.bias"
        shape, scheme = shapes.get(model.declared_name(weight), ()), quantization.scheme(module)
        if len(shape) > 2:
            raise _stacked(source, module)
        if len(shape) != 2 or not scheme:
            continue
        parts = parts_of(module, quantization, scheme, names)
        if weight in names and weight != parts.codes.name:
            raise InvalidArgument(f"{source.names_file()} has {module} both as floats and quantized; remove one")
        spare = bias in names and model.declared_name(bias) not in shapes
        matrices[weight] = Described(shape, scheme, parts, bias if spare else None)
        hidden.update(matrices[weight].names, [f"{module}.weight_shape"])
    return _Contents(dict.fromkeys([*(name for name in names if name not in hidden), *matrices]).keys(), matrices)


def _stacked(source: Pretrained, name: str) -> InvalidArgument:
    return InvalidArgument(
        f"{source.names_file()} has a layer's quantized experts in one tensor ({name}), "
        f"and jaxllm reads them only as one matrix each; {ORIGINAL}"
    )
