"""A model's tensors as it declares them, matched with those that a checkpoint has."""

import abc
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import Format
from jaxllm.models.config import ModelConfig
from jaxllm.models.registry import build_model
from jaxllm.weights.source import Slice, Source

if TYPE_CHECKING:
    from jaxllm.models.decoder import Decoder

BAND_VALUES = 1 << 22  # of a tensor that is gone through whole, this many are in memory at a time


@dataclass(frozen=True)
class DeclaredTensor:
    saved_name: str  # in files
    shape: tuple[int, ...]  # a matrix's is [outputs, inputs]
    role: str | None  # of a matrix that may be quantized
    transposed: bool  # in the files that transformers and peft write

    @property
    def saved_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    def as_saved(self, part: Slice) -> Slice:
        """Where a slice lies in the saved tensor."""
        if self.transposed:
            return Slice(self.saved_name, range(self.shape[1]) if part.columns is None else part.columns, part.rows)
        return replace(part, name=self.saved_name)

    def read(self, source: Source, part: Slice) -> np.ndarray:
        values = source.read(self.as_saved(part))
        return values.T if self.transposed else values


class Tensors(abc.ABC):
    """What the loader reads: tensors under the names that the model declares, with every matrix [outputs, inputs].

    They come from a checkpoint's files, perhaps through an adapter, or with arrays that replace some.
    """

    model: "Decoder"
    declared: dict[str, DeclaredTensor]

    @abc.abstractmethod
    def format(self, name: str) -> Format:
        """What the tensor is stored in. Its shape is checked too."""

    @abc.abstractmethod
    def fetch(self, slices: Sequence[Slice]) -> None:
        """Hear all that this process is about to read, and download what is not here yet."""

    @abc.abstractmethod
    def read(self, part: Slice, format: Format) -> np.ndarray:
        """One slice, encoded in `format`."""


class SavedTensors(Tensors):
    """Those of a source, of which none may be missing or left over. `model` is the one that fits them."""

    def __init__(self, config: ModelConfig, source: Source) -> None:
        self.source, self.model = source, build_model(config)
        saved = _without_prefix(self.model, source)
        embedding, head = self.model.vocabulary.embedding_name, self.model.vocabulary.head_name
        if config.tie_word_embeddings and head in saved:
            # `convert` has compared them, and stores a head only if it differs.
            if embedding not in saved or (not source.converted and _equal(source, saved[embedding], saved[head])):
                saved.setdefault(embedding, saved.pop(head))
            else:  # as transformers does: a head that was trained apart wins over the config
                self.model = build_model(replace(config, tie_word_embeddings=False))
        declared = declared_tensors(self.model)
        if missing := [tensor.saved_name for name, tensor in declared.items() if name not in saved]:
            raise InvalidArgument(
                f"{source.names_file()} lacks {_some(missing)}, which config.json implies; "
                "download the model again, or check that it is a complete causal language model"
            )
        if unused := [saved[name] for name in saved if name not in declared]:
            raise InvalidArgument(
                f"{source.names_file()} has {_some(unused)}, for which a {config.model_type} model with this "
                "config.json has no use; check that the config belongs to the weights, or remove what is extra"
            )
        self.declared = {name: replace(tensor, saved_name=saved[name]) for name, tensor in declared.items()}
        self._in_source = {
            name: replace(tensor, transposed=False) if source.converted else tensor
            for name, tensor in self.declared.items()
        }

    def format(self, name: str) -> Format:
        tensor = self._in_source[name]
        info = self.source.info(tensor.saved_name)
        if tuple(info.shape) != tensor.saved_shape:
            raise InvalidArgument(
                f"{info.file}: {tensor.saved_name} has the shape {list(info.shape)}, but config.json implies "
                f"{list(tensor.saved_shape)}; check that both come from the same model"
            )
        return info.format

    def fetch(self, slices: Sequence[Slice]) -> None:
        self.source.fetch([self._in_source[part.name].as_saved(part) for part in slices])

    def read(self, part: Slice, format: Format) -> np.ndarray:
        tensor = self._in_source[part.name]
        columns = tensor.shape[-1] if part.columns is None else len(part.columns)
        return self.format(part.name).recode(tensor.read(self.source, part), format, columns)


def declared_tensors(model: "Decoder") -> dict[str, DeclaredTensor]:
    """Every tensor that the model needs, by its name without the prefix, and named as transformers saves it."""
    sizes, declared = model.axis_sizes(), {}
    for declaration in model.declarations().values():
        columns = (sizes[declaration.columns],) if declaration.columns else ()
        for tensor in declaration.tensors:
            shape = (sum(sizes[axis] for axis in tensor.axes), *columns)
            for layer in range(model.config.num_hidden_layers if declaration.place == "layers" else 1):
                name = tensor.name.format(layer)
                saved_name = name if name == model.vocabulary.head_name else model.prefix + name
                declared[name] = DeclaredTensor(
                    saved_name, shape, declaration.role, tensor.transposed and bool(columns)
                )
    return declared


def is_ignored(model: "Decoder", name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in model.ignored)


def bands(name: str, shape: tuple[int, ...]) -> Iterator[Slice]:
    """A whole tensor, some rows at a time."""
    rows, step = range(shape[0]), max(BAND_VALUES // max(math.prod(shape[1:]), 1), 1)
    return (Slice(name, rows[start : start + step]) for start in rows[::step])


def _without_prefix(model: "Decoder", source: Source) -> dict[str, str]:
    """The source's name for each of its weights."""
    saved: dict[str, str] = {}
    for full in source.names():
        name = full.removeprefix(model.prefix)
        if not is_ignored(model, name) and saved.setdefault(name, full) != full:
            raise InvalidArgument(
                f"{source.names_file()} has both {saved[name]} and {full}, for one tensor; remove one"
            )
    return saved


def _equal(source: Source, first: str, second: str) -> bool:
    """In every value: a head that was trained for a few added tokens differs only in their rows."""
    shape = source.info(first).shape
    if shape != source.info(second).shape or len(shape) != 2 or 0 in shape:
        return False
    source.fetch([Slice(name, range(shape[0])) for name in (first, second)])
    for band in bands(first, shape):
        one, other = source.read(band), source.read(replace(band, name=second))
        if one.dtype == other.dtype:  # NumPy compares bytes much faster than 16-bit floats
            one, other = one.view(np.uint8), other.view(np.uint8)
        if not np.array_equal(one, other):
            return False
    return True


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
