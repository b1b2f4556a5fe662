"""A PEFT LoRA adapter, merged into a model's tensors as the loader reads them, or read as its factors."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import FLOAT32, FORMATS, INT4, INT4_OFFSET, INT4_SYMMETRIC, INT8, Format
from jaxllm.models.registry import build_model
from jaxllm.weights.adapter_config import MERGE, AdapterConfig, open_adapter
from jaxllm.weights.declared import DeclaredTensor, declared_tensors
from jaxllm.weights.factors import Factors, adaptable_shapes
from jaxllm.weights.folder import Folder
from jaxllm.weights.pretrained import Pretrained
from jaxllm.weights.source import Slice
from jaxllm.weights.tensors import SavedTensors, Tensors

if TYPE_CHECKING:
    from jaxllm.models.decoder import Decoder

_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.base_layer)?\.(?P<part>weight|bias"
    r"|lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?)"
)


@dataclass
class _Change:
    """What the adapter does to one tensor. The strings are names in the adapter's file."""

    module: str  # the layer, as the adapter's file names it
    scale: float
    whole: str | None = None  # takes the tensor's place
    a: str | None = None  # [rank, columns]
    b: str | None = None  # [rows, rank], or [rows] for a bias
    transposed: bool = False  # an embedding gets (b @ a).T
    magnitude: str | None = None  # DoRA: the length of each row


class _AdapterFile(Pretrained):
    @cached_property
    def _first(self) -> str:
        for file in ("adapter_model.safetensors", "adapter_model.bin"):
            if self.folder.size(file) is not None:
                return file
        raise InvalidArgument(f"adapter {self.name} has no adapter_model.safetensors; save it with save_pretrained()")

    def whole(self, name: str) -> np.ndarray:
        return self.read(Slice(name, range(self.info(name).shape[0]))).astype(np.float32)


class AdaptedTensors(Tensors):
    """`model` may differ from the base's: an adapter that changes the embedding or the head unties the two."""

    def __init__(self, adapter: str, base: SavedTensors) -> None:
        folder = open_adapter(adapter)
        config = AdapterConfig(folder)
        embedding, head = base.model.vocabulary.embedding_name, base.model.vocabulary.head_name
        self.base, self._file = base, _AdapterFile(folder)
        self._origins = {head: embedding} | {name: name for name in base.declared}  # what each tensor starts from
        self._changes = _read_changes(self._file, config, base.model, base.source.name)
        tied = head not in base.declared and self._changes.keys().isdisjoint((embedding, head))
        self.model = build_model(replace(base.model.config, tie_word_embeddings=tied))
        self.declared = declared_tensors(self.model)

    def checksum(self) -> str:
        """Of what the adapter does, however its files are named or ordered."""
        digest = hashlib.sha256(repr(sorted(self._changes.items())).encode())
        for name in sorted(self._file.names()):
            digest.update(self._file.whole(name).tobytes())
        return digest.hexdigest()

    def format(self, name: str) -> Format:
        return self._held_in(name, self.base.format(self._origins[name]))

    def stored_formats(self, stored: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
        """The base's, as `format` will give them. No file of weights is opened."""
        own = {name: stored.get(self._origins[name]) for name in self.declared}
        return tuple((name, self._held_in(name, FORMATS[format]).name) for name, format in own.items() if format)

    def _held_in(self, name: str, stored: Format) -> Format:
        """Rounding to four bits again would lose what calibration or another tool had gained."""
        calibrated = stored == INT4 and self.base.info(self._origins[name]).calibrated
        return INT8 if name in self._changes and (calibrated or stored in (INT4_SYMMETRIC, INT4_OFFSET)) else stored

    def fetch(self, slices: Sequence[Slice]) -> None:
        self.base.fetch([self._in_base(part) for part in slices])
        self._file.fetch([Slice(name, range(self._file.info(name).shape[0])) for name in self._file.names()])

    def read(self, part: Slice, format: Format) -> np.ndarray:
        wide, change, file = self._in_base(part), self._changes.get(part.name), self._file
        if change is None:
            return self.base.read(wide, format)
        if change.whole:
            values = FLOAT32.encode(replace(self.declared[part.name], saved_name=change.whole).read(file.read, wide))
        else:
            values = self.base.read(wide, FLOAT32)
        rows = _slice(part.rows)
        if change.a and change.b:
            a, b = file.whole(change.a), file.whole(change.b)
            a, b = (b.T, a.T) if change.transposed else (a, b)
            values += change.scale * b[rows] @ a[:, _slice(wide.columns)]
        elif change.b:
            values += change.scale * file.whole(change.b)[rows]
        if change.magnitude:
            values *= (file.whole(change.magnitude)[rows] / np.linalg.norm(values, axis=1))[:, None]
            values = values[:, _slice(part.columns)]
        if not np.isfinite(values).all():
            raise InvalidArgument(f"{file.names_file()} puts NaN or infinity in {part.name}; train it again")
        return format.encode(values)

    def _in_base(self, part: Slice) -> Slice:
        """DoRA needs the length of whole rows."""
        whole_rows = part.name in self._changes and self._changes[part.name].magnitude
        columns = range(self.declared[part.name].shape[1]) if whole_rows else part.columns
        return Slice(self._origins[part.name], part.rows, columns)


def saved_tensors(tensors: Tensors) -> SavedTensors:
    """The model's own, under any adapter."""
    saved = tensors.base if isinstance(tensors, AdaptedTensors) else tensors
    assert isinstance(saved, SavedTensors)
    return saved


def read_factors(folder: Folder, model: "Decoder", model_name: str) -> Factors:
    """For an adapter that is kept apart from the weights. Its scale goes into B."""
    config, file, factors, shapes = AdapterConfig(folder), _AdapterFile(folder), {}, adaptable_shapes(model)
    changes = _read_changes(file, config, model, model_name)
    for target, change in changes.items():
        if change.magnitude or change.whole or target not in shapes:
            what = "is DoRA" if change.magnitude else f"{'replaces' if change.whole else 'changes'} {target}"
            raise InvalidArgument(
                f"adapter {folder.name} {what}, and one that requests name may only add low-rank terms to the linear "
                "layers of the blocks; load it with adapter= (--adapter), which merges it into the weights"
            )
    file.fetch([Slice(name, range(file.info(name).shape[0])) for name in file.names()])
    for target, change in changes.items():
        assert change.a and change.b
        factors[target] = file.whole(change.a), file.whole(change.b) * np.float32(change.scale)
    return factors


def _read_changes(file: _AdapterFile, config: AdapterConfig, model: "Decoder", model_name: str) -> dict[str, _Change]:
    declared, changes, vocabulary = declared_tensors(model), dict[str, _Change](), model.vocabulary
    declared.setdefault(vocabulary.head_name, declared[vocabulary.embedding_name])
    for name in file.names():
        match = _NAME.fullmatch(name)
        module, part = match.groups() if match else ("", "")
        target = model.declared_name(module + (".bias" if part.endswith("bias") else ".weight"))
        if target is None and match:  # in a multimodal model, a part that text does not pass through
            continue
        if ".experts." in name:
            raise InvalidArgument(f"{file.names_file()} changes the experts ({name}), which is not supported; {MERGE}")
        if target is None or target not in declared:
            raise InvalidArgument(
                f"{file.names_file()} has the tensor {name}, which matches nothing in {model_name}; "
                "check that it is a LoRA adapter for this model"
            )
        _note(changes.setdefault(target, _Change(module, config.scale(module))), name, part)
    if not changes:
        raise InvalidArgument(f"{file.names_file()} holds no tensors; save it again")
    for target, change in changes.items():
        _check_shapes(file, change, target, declared[target])
        if change.a:
            is_head = target == vocabulary.head_name
            config.check_factors(change.module, file.info(change.a).shape[0], bool(change.magnitude), is_head)
        elif change.b:
            config.check_bias(change.module)
    return changes


def _note(change: _Change, name: str, part: str) -> None:
    change.transposed |= part.startswith("lora_embedding")
    if part in ("weight", "bias"):
        change.whole = name
    elif part.startswith("lora_magnitude"):
        change.magnitude = name
    elif "_A" in part:
        change.a = name
    else:
        change.b = name


def _check_shapes(file: _AdapterFile, change: _Change, target: str, tensor: DeclaredTensor) -> None:
    shape = tensor.shape
    wanted: dict[str | None, tuple[int, ...]] = {change.whole: tensor.saved_shape}
    if change.a and change.b and len(shape) == 2:
        rows, columns = shape[::-1] if change.transposed else shape
        rank = file.info(change.a).shape[:1]
        wanted |= {change.a: (*rank, columns), change.b: (rows, *rank), change.magnitude: (rows,)}
    elif change.a or change.magnitude or (change.b and not target.endswith("bias")):
        raise InvalidArgument(f"{file.names_file()} lacks lora_A or lora_B for {target}; save it again")
    else:
        wanted[change.b] = shape
    for name, expected in wanted.items():
        if name and (found := file.info(name).shape) != expected:
            raise InvalidArgument(
                f"{file.names_file()}: {name} has the shape {list(found)}, but this model needs {list(expected)}; "
                f"check that the adapter was trained on this model. If it resized the vocabulary, {MERGE}"
            )
    if change.magnitude and change.transposed:
        raise InvalidArgument(f"{file.names_file()} has DoRA on an embedding, which is not supported; {MERGE}")


def _slice(indices: range | None) -> slice:
    return slice(None) if indices is None else slice(indices.start, indices.stop)
