"""A model's tensors as it declares them, matched with those that a checkpoint has."""

import abc
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.splits import held_layers
from jaxllm.kernels.formats import Format
from jaxllm.models.config import ModelConfig
from jaxllm.models.registry import build_model
from jaxllm.weights.declared import DeclaredTensor, bands, declared_tensors
from jaxllm.weights.mxfp4 import with_mxfp4
from jaxllm.weights.source import ImportingSource, Slice, Source, TensorInfo

if TYPE_CHECKING:
    from jaxllm.models.decoder import Decoder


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
    """Those of a source, of which none may be missing or left over. `model` is the one that fits them.

    `held` names those that go with `layers`. The files of the others need not be there. Without `compare_head`, a
    tied head that is saved beside its embedding counts as a tensor of its own, and neither is read.
    """

    def __init__(
        self, config: ModelConfig, source: Source, layers: range | None = None, compare_head: bool = True
    ) -> None:
        depth = config.num_hidden_layers
        layers = held_layers(layers, depth)
        self.source = source = with_mxfp4(source)
        self.model = build_model(config)
        saved = _without_prefix(self.model, source)
        embedding, head = self.model.vocabulary.embedding_name, self.model.vocabulary.head_name
        if config.tie_word_embeddings and head in saved:
            # `convert` has compared them, and stores a head only if it differs. A part of the model reads at most one.
            compared = compare_head and len(layers) == depth and not source.converted
            if embedding not in saved or (compared and _equal(source, saved[embedding], saved[head])):
                saved.setdefault(embedding, saved.pop(head))
            else:  # as transformers does: a head that was trained apart wins over the config
                self.model = build_model(replace(config, tie_word_embeddings=False))
        declared = {name: _found(name, tensor, saved) for name, tensor in declared_tensors(self.model).items()}
        needed = [each for name, tensor in declared.items() for each in tensor.pieces or (name,)]
        if missing := [name for name in needed if name not in saved]:
            shown = [declared[name].saved_name if name in declared else self.model.prefix + name for name in missing]
            raise InvalidArgument(
                f"{source.names_file()} lacks {_some(shown)}, which config.json implies; "
                "download the model again, or check that it is a complete causal language model"
            )
        if unused := saved.keys() - needed:
            raise InvalidArgument(
                f"{source.names_file()} has {_some([saved[name] for name in saved if name in unused])}, for which a "
                f"{config.model_type} model with this config.json has no use; "
                "check that the config belongs to the weights, or remove what is extra"
            )
        self.declared = {
            name: replace(tensor, pieces=tuple(saved[piece] for piece in tensor.pieces))
            for name, tensor in declared.items()
        }
        self.held = {name for each in self.model.declarations().values() for name in each.names_for(layers, depth)}
        self._checked: dict[str, tuple[DeclaredTensor, TensorInfo]] = {}

    def format(self, name: str) -> Format:
        return self.info(name).format

    def info(self, name: str) -> TensorInfo:
        """Of the tensor, or of its first piece."""
        return self._in_source(name)[1]

    def fetch(self, slices: Sequence[Slice]) -> None:
        self.source.fetch([each for part in slices for each in self._in_source(part.name)[0].as_saved(part)])

    def read(self, part: Slice, format: Format) -> np.ndarray:
        tensor, info = self._in_source(part.name)
        if info.imported and format != info.format:
            return format.encode(tensor.read(cast(ImportingSource, self.source).decode, part))
        columns = tensor.shape[-1] if part.columns is None else len(part.columns)
        return info.format.recode(tensor.read(self.source.read, part), format, columns)

    def at_hand(self, name: str) -> bool:
        return all(map(self.source.at_hand, self.declared[name].saved_shapes))

    def _in_source(self, name: str) -> tuple[DeclaredTensor, TensorInfo]:
        """A tensor as this source holds it. Only now are the headers of its files read."""
        if name not in self._checked:
            tensor = self.declared[name]
            infos = {saved: self.source.info(saved) for saved in tensor.saved_shapes}
            first = next(iter(infos.values()))
            if self.source.converted or first.format.quantized:
                tensor = replace(tensor, transposed=False, experts=0 if self.source.converted else tensor.experts)
            for saved, shape in tensor.saved_shapes.items():
                _check(saved, infos[saved], shape, first.format)
            self._checked[name] = tensor, first
        return self._checked[name]


def _found(name: str, tensor: DeclaredTensor, saved: dict[str, str]) -> DeclaredTensor:
    """Whole, unless the files have some of its pieces instead."""
    if name not in saved and any(piece in saved for piece in tensor.pieces):
        return tensor
    return replace(tensor, saved_name=saved.get(name, tensor.saved_name), pieces=())


def _check(name: str, info: TensorInfo, shape: tuple[int, ...], format: Format) -> None:
    if tuple(info.shape) != shape:
        raise InvalidArgument(
            f"{info.file}: {name} has the shape {list(info.shape)}, but config.json implies "
            f"{list(shape)}; check that both come from the same model"
        )
    if info.format != format:
        raise InvalidArgument(
            f"{info.file}: {name} is {info.format}, but the layer's first expert is {format}; save them all in one type"
        )


def _without_prefix(model: "Decoder", source: Source) -> dict[str, str]:
    """The source's name for each of its weights."""
    saved: dict[str, str] = {}
    for full in source.names():
        if (name := model.declared_name(full)) is not None and saved.setdefault(name, full) != full:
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
