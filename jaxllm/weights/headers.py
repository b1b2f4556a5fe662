"""Where each tensor lies in a safetensors file or a PyTorch archive."""

import json
import math
import pickle
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import FLOATS, Format
from jaxllm.weights.folder import LFS_POINTER, Folder

FLOAT_FORMATS = {format.name: format for format in FLOATS}
BYTES = Format("uint8", 1)
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
SAFETENSORS_FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# The rest are only for the parts of a quantized matrix.
SAFETENSORS_FORMATS |= {"U8": "uint8", "I8": "int8", "I32": "int32", "I64": "int64"}
SAFETENSORS_FORMATS |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_BYTES_EACH = {"int32": 4, "int64": 8}
READABLE = {name: Format(name, _BYTES_EACH.get(name, 1)) for name in SAFETENSORS_FORMATS.values()} | FLOAT_FORMATS
MAX_HEADER = 100_000_000  # the format's own limit
AGAIN = "delete it and download it again"


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]
    format: str  # a key of READABLE, or the file's own word for any other type
    offset: int | None  # of the row-major values; None where only torch can find them

    @property
    def flat_shape(self) -> tuple[int, ...]:
        """With a stack of matrices as one."""
        return (math.prod(self.shape[:-1]), self.shape[-1]) if len(self.shape) > 2 else self.shape


def safetensors_entries(folder: Folder, file: str) -> dict[str, Entry]:
    where, size = folder.describe(file), folder.size(file) or 0
    first = folder.head(file, len(LFS_POINTER))
    if first.startswith(b"GGUF"):
        raise InvalidArgument(f"{where} is a GGUF file; give its own path as the model")
    start = 8 + int.from_bytes(first[:8], "little")
    if size >= 8 and start > MAX_HEADER:
        raise InvalidArgument(f"{where} is not a safetensors file; {AGAIN}")
    if size < start:
        raise InvalidArgument(f"{where} is truncated: it has {size} bytes, less than its header; {AGAIN}")
    text = folder.head(file, start)[8:]
    entries, end = {}, 0
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        for name, fields in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            shape, (begin, stop) = tuple(fields["shape"]), fields["data_offsets"]
            format = SAFETENSORS_FORMATS.get(fields["dtype"], str(fields["dtype"]))
            if not all(type(number) is int and number >= 0 for number in (*shape, begin, stop)) or begin < end:
                raise ValueError(f"{name} has shape {list(shape)} at bytes {begin} to {stop}")
            if format in READABLE and stop - begin != READABLE[format].nbytes(math.prod(shape)):
                raise ValueError(f"{name} has {stop - begin} bytes for {format} of shape {list(shape)}")
            entries[name], end = Entry(shape, format, start + begin), stop
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidArgument(f"{where} has a damaged safetensors header ({error}); {AGAIN}") from error
    if size < start + end:
        raise InvalidArgument(f"{where} is truncated: it has {size} of {start + end} bytes; {AGAIN}")
    return entries


def torch_entries(folder: Folder, file: str) -> dict[str, Entry]:
    """Tensors on torch's meta device have no values, but know their place, so they can be read like safetensors."""
    state = _torch_load(folder, file, "meta")
    plain = zipfile.is_zipfile(folder.local(file))
    if plain:
        with zipfile.ZipFile(folder.local(file)) as archive:
            plain = all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
    entries = {}
    for name, tensor in state.items():
        start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)  # see torch's serialization notes
        found = plain and start is not None and tensor.is_contiguous()
        offset = start + tensor.storage_offset() * tensor.element_size() if found else None
        entries[name] = Entry(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), offset)
    return entries


def torch_bytes(folder: Folder, file: str) -> dict[str, np.ndarray]:
    """Every tensor of a file as row-major bytes, for the entries that have no offset."""
    import torch

    state = _torch_load(folder, file, "cpu")
    return {name: tensor.detach().contiguous().view(-1).view(torch.uint8).numpy() for name, tensor in state.items()}


def _torch_load(folder: Folder, file: str, device: str) -> dict[str, Any]:
    where = folder.describe(file)
    try:
        import torch
    except ImportError as error:
        raise InvalidArgument(
            f"{where} is a PyTorch file, and torch is not installed; run `pip install torch`, or use a safetensors "
            "copy of the model. `jaxllm convert` makes a checkpoint that needs no torch"
        ) from error
    path = folder.file(file)
    try:
        state = torch.load(path, map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        raise InvalidArgument(
            f"{where} is damaged, or holds more than weights and would run code when loaded; "
            "download it again, or use a safetensors copy of the model"
        ) from error
    except Exception as error:  # torch raises many kinds for a bad file
        raise InvalidArgument(
            f"{where} is truncated or not a PyTorch file ({type(error).__name__}); {AGAIN}"
        ) from error
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in state.items()
    ):
        raise InvalidArgument(f"{where} is not a flat dictionary of tensors; save the model with save_pretrained()")
    return state
