"""A PEFT LoRA adapter, merged into a model's tensors as the loader reads them."""

import hashlib
import math
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import Settings
from jaxllm.kernels.formats import Quantized
from jaxllm.models.config import ModelConfig
from jaxllm.weights.locate import open_folder
from jaxllm.weights.pretrained import Pretrained
from jaxllm.weights.quantize import dequantize
from jaxllm.weights.source import Slice, Source, TensorInfo
from jaxllm.weights.tensors import HEAD, match_tensors

CONFIG = "adapter_config.json"
_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.base_layer)?\.(?P<part>weight|bias"
    r"|lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?)"
)
# Settings under which an adapter is more than a low-rank change to the original weights.
_UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
_CHANGES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # values of init_lora_weights
_MERGE = "merge it with peft's merge_and_unload(), and load the result as the model"


@dataclass
class _Change:
    """What the adapter does to one tensor. The strings are names in the adapter's file."""

    scale: float = 1.0
    whole: str | None = None  # takes the tensor's place
    a: str | None = None  # [rank, columns]
    b: str | None = None  # [rows, rank], or [rows] for a bias
    transposed: bool = False  # an embedding gets (b @ a).T
    magnitude: str | None = None  # DoRA: the length of each row


class _AdapterFile(Pretrained):
    @cached_property
    def _files(self) -> dict[str, str]:
        for file in ("adapter_model.safetensors", "adapter_model.bin"):
            if self.folder.size(file) is not None:
                return dict.fromkeys(self._header(file), file)
        raise InvalidArgument(f"adapter {self.name} has no adapter_model.safetensors; save it with save_pretrained()")

    def whole(self, name: str) -> np.ndarray:
        return self.read(Slice(name, range(self.info(name).shape[0]))).astype(np.float32)


def with_adapter(adapter: str | os.PathLike, base: Source, config: ModelConfig) -> tuple["_Adapted", ModelConfig]:
    """The adapted tensors, and their config: an adapter that changes the embedding or the head unties the two."""
    try:
        folder = open_folder(adapter)
        settings = Settings.read(folder.file(CONFIG))
    except InvalidArgument as error:
        raise InvalidArgument(f"cannot open the adapter: {error}") from None
    if not settings.origin:
        raise InvalidArgument(f"adapter {folder.name} has no {CONFIG}; give a folder from peft's save_pretrained()")
    _check_kind(settings)
    model, tensors = match_tensors(config, base)
    embedding = tensors[model.vocabulary.weight.declaration.rows[0].name]
    file, changes = _AdapterFile(folder), dict[str, _Change]()
    known = {HEAD: embedding} | tensors
    for name in file.names():
        match = _NAME.fullmatch(name)
        module, part = match.groups() if match else ("", "")
        target = module.removeprefix(model.prefix) + (".bias" if part.endswith("bias") else ".weight")
        if target not in known:
            raise InvalidArgument(
                f"adapter {file.name} has the tensor {name}, which matches nothing in {base.name}; "
                "check that it is a LoRA adapter for this model"
            )
        _note(changes.setdefault(target, _Change()), name, part, _scale(settings, module))
    if not changes:
        raise InvalidArgument(f"adapter {file.name} holds no tensors; save it again")
    for target, change in changes.items():
        _check_shapes(file, change, target, known[target].shape)

    origins = {target: tensor.name for target, tensor in tensors.items()}
    tied = HEAD not in tensors and not any(known[target] is embedding for target in changes)
    if not tied:
        origins.setdefault(HEAD, embedding.name)
    return _Adapted(base, file, origins, changes), replace(config, tie_word_embeddings=tied)


def _check_kind(settings: Settings) -> None:
    if settings.text("peft_type").upper() != "LORA":
        raise settings.error(f"peft_type is {settings.text('peft_type')!r}, and only LORA is supported; {_MERGE}")
    for key in _UNSUPPORTED:
        if settings.values.get(key):
            raise settings.error(f"{key} is set, which is not supported; {_MERGE}")
    if (start := str(settings.values.get("init_lora_weights"))).lower().startswith(_CHANGES_BASE):
        raise settings.error(f"init_lora_weights is {start!r}, which changes the original weights too; {_MERGE}")


def _scale(settings: Settings, module: str) -> float:
    def setting(key: str, exceptions: str) -> float:
        patterns = settings.section(exceptions)
        for pattern in patterns.values:
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return patterns.number(pattern)
            except re.error as error:
                raise patterns.error(f"{pattern!r} is not a regular expression ({error})") from None
        return settings.number(key, 8)

    rank = setting("r", "rank_pattern")
    return setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if settings.flag("use_rslora", False) else rank)


def _note(change: _Change, name: str, part: str, scale: float) -> None:
    change.scale = scale
    change.transposed |= part.startswith("lora_embedding")
    if part in ("weight", "bias"):
        change.whole = name
    elif part.startswith("lora_magnitude"):
        change.magnitude = name
    elif "_A" in part:
        change.a = name
    else:
        change.b = name


def _check_shapes(file: _AdapterFile, change: _Change, target: str, shape: tuple[int, ...]) -> None:
    wanted: dict[str | None, tuple[int, ...]] = {change.whole: shape}
    if change.a and change.b and len(shape) == 2:
        rows, columns = shape[::-1] if change.transposed else shape
        rank = file.info(change.a).shape[:1]
        wanted |= {change.a: (*rank, columns), change.b: (rows, *rank), change.magnitude: (rows,)}
    elif change.a or change.magnitude or (change.b and not target.endswith("bias")):
        raise InvalidArgument(f"adapter {file.name} lacks lora_A or lora_B for {target}; save it again")
    else:
        wanted[change.b] = shape
    for name, expected in wanted.items():
        if name and (found := file.info(name).shape) != expected:
            raise InvalidArgument(
                f"adapter {file.name}: {name} has the shape {list(found)}, but this model needs {list(expected)}; "
                "check that the adapter was trained on this model"
            )
    if change.magnitude and change.transposed:
        raise InvalidArgument(f"adapter {file.name} has DoRA on an embedding, which is not supported; {_MERGE}")


class _Adapted:
    """A Source. `origins` gives, for each of its tensors, the name of the one in `base` that it starts from."""

    def __init__(self, base: Source, file: _AdapterFile, origins: dict[str, str], changes: dict[str, _Change]) -> None:
        self.name, self.quantize = base.name, base.quantize
        self._base, self._adapter, self._origins, self._changes = base, file, origins, changes

    def file(self, name: str) -> Path | None:
        return self._base.file(name)

    def names(self) -> Collection[str]:
        return self._origins.keys()

    def checksum(self) -> str:
        """Of what the adapter does, however its files are named or ordered."""
        digest = hashlib.sha256(repr(sorted(self._changes.items())).encode())
        for name in sorted(self._adapter.names()):
            digest.update(self._adapter.whole(name).tobytes())
        return digest.hexdigest()

    def info(self, name: str) -> TensorInfo:
        return self._base.info(self._origins[name])

    def fetch(self, slices: Sequence[Slice]) -> None:
        self._base.fetch([self._in_base(part) for part in slices])
        self._adapter.fetch([Slice(name, range(self._adapter.info(name).shape[0])) for name in self._adapter.names()])

    def read(self, part: Slice) -> np.ndarray | Quantized:
        wide, change = self._in_base(part), self._changes.get(part.name)
        if change is None:
            return self._base.read(wide)
        stored = self._adapter.read(replace(wide, name=change.whole)) if change.whole else self._base.read(wide)
        values = dequantize(stored) if isinstance(stored, Quantized) else stored.astype(np.float32)
        rows = _slice(part.rows)
        if change.a and change.b:
            a, b = self._adapter.whole(change.a), self._adapter.whole(change.b)
            a, b = (b.T, a.T) if change.transposed else (a, b)
            values += change.scale * b[rows] @ a[:, _slice(wide.columns)]
        elif change.b:
            values += change.scale * self._adapter.whole(change.b)[rows]
        if change.magnitude:
            values *= (self._adapter.whole(change.magnitude)[rows] / np.linalg.norm(values, axis=1))[:, None]
            values = values[:, _slice(part.columns)]
        if not np.isfinite(values).all():
            raise InvalidArgument(f"adapter {self._adapter.name} puts NaN or infinity in {part.name}; train it again")
        return values

    def _in_base(self, part: Slice) -> Slice:
        """DoRA needs the length of whole rows."""
        whole_rows = part.name in self._changes and self._changes[part.name].magnitude
        columns = range(self.info(part.name).shape[1]) if whole_rows else part.columns
        return Slice(self._origins[part.name], part.rows, columns)


def _slice(indices: range | None) -> slice:
    return slice(None) if indices is None else slice(indices.start, indices.stop)
