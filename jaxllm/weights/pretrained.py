"""The weights of a model as transformers saves them: one file or an indexed set, safetensors or PyTorch."""

import fnmatch
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import Settings, read_json
from jaxllm.kernels.formats import Format
from jaxllm.models.quantization import ORIGINAL, OWN_FILES
from jaxllm.weights.folder import Folder, is_inside
from jaxllm.weights.headers import (
    BYTES,
    FLOAT_FORMATS,
    READABLE,
    Entry,
    safetensors_entries,
    torch_bytes,
    torch_entries,
)
from jaxllm.weights.mxfp4 import MXFP4_PARTS
from jaxllm.weights.source import Slice, TensorInfo

log = logging.getLogger(__name__)

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
BAND_BYTES = 1 << 20  # a column slice is cut from this many bytes of whole rows at a time


class Pretrained:
    quantize: str | None = None
    converted = False

    def __init__(self, folder: Folder) -> None:
        self.name = folder.name
        self.folder = folder
        self._headers: dict[str, dict[str, Entry]] = {}
        self._unpickled: dict[str, dict[str, np.ndarray]] = {}  # at most one file
        self._unpickling = threading.Lock()

    def file(self, name: str) -> Path | None:
        return self.folder.file(name)

    def names(self) -> Collection[str]:
        return self._files.keys()

    def has_weights(self) -> bool:
        return find_weights(self.folder) is not None

    def names_file(self) -> str:
        return self.folder.describe(self._first)

    def quantized(self) -> Mapping[str, Format]:
        return {}

    def at_hand(self, name: str) -> bool:
        file = self._files[name]
        if not self.folder.holds(file, range(1)):  # not even its header
            return False
        entry = self._entry(name)[1]
        return self.folder.holds(file, _span(entry, range(math.prod(entry.flat_shape[:1]))))

    def info(self, name: str) -> TensorInfo:
        """Of a tensor that stands alone, or is part of an MXFP4 matrix."""
        info = self.stored(name)
        if info.format.name not in FLOAT_FORMATS and not (info.format == BYTES and name.endswith(MXFP4_PARTS)):
            raise _wrong_type(info.file, name, info.format.name)
        return info

    def stored(self, name: str) -> TensorInfo:
        """Also of the integers and 8-bit floats that quantizers write."""
        file, entry = self._entry(name)
        return TensorInfo(entry.shape, READABLE[entry.format], self.folder.describe(file))

    def fetch(self, slices: Sequence[Slice]) -> None:
        wanted = defaultdict(list)
        for part in slices:
            file, entry = self._entry(part.name)
            wanted[file].append(_span(entry, part.rows))
        self.folder.fetch(wanted)

    def read(self, part: Slice) -> np.ndarray:
        file, entry = self._entry(part.name)
        span = _span(entry, part.rows)
        self.folder.fetch({file: [span]})
        with self._open(file, part.name) as stream:
            stream.seek(span.start)
            if part.columns is None or len(part.columns) == entry.flat_shape[1]:
                return self._read_rows(stream, file, entry, len(part.rows))
            values = np.empty((len(part.rows), len(part.columns)), READABLE[entry.format].dtype)
            step = max(1, BAND_BYTES // (entry.flat_shape[1] * values.itemsize))
            for start in range(0, len(values), step):
                band = self._read_rows(stream, file, entry, min(step, len(values) - start))
                values[start : start + step] = band[:, part.columns.start : part.columns.stop]
            return values

    def _read_rows(self, stream: BinaryIO, file: str, entry: Entry, count: int) -> np.ndarray:
        """Plain reads, because mapped pages would count as this process's memory."""
        values = np.empty((count, *entry.flat_shape[1:]), READABLE[entry.format].dtype)
        if stream.readinto(values.reshape(-1).view(np.uint8)) != values.nbytes:  # type: ignore[attr-defined]
            raise InvalidArgument(f"{self.folder.describe(file)} was truncated while being read; download it again")
        return values

    def _open(self, file: str, name: str) -> BinaryIO:
        if self._header(file)[name].offset is not None:
            return self.folder.open(file)
        with self._unpickling:
            if file not in self._unpickled:
                self._unpickled.clear()
                self._unpickled[file] = torch_bytes(self.folder, file)
            return BytesIO(self._unpickled[file][name].data)

    def _entry(self, name: str) -> tuple[str, Entry]:
        file = self._files.get(name)
        if file is None:
            raise InvalidArgument(f"{self.name} has no tensor {name}; check that its weights belong to its config.json")
        where = self.folder.describe(file)
        if file not in self._headers and (unlisted := sorted(self._header(file).keys() - self._files.keys())):
            log.warning("%s holds tensors that the index does not list, which are not used: %s", where, unlisted[:5])
        entry = self._header(file).get(name)
        if entry is None:
            raise InvalidArgument(f"{where} lacks {name}, which the index places there; download the model again")
        if entry.format not in READABLE:
            raise _wrong_type(where, name, entry.format)
        return file, entry

    def _header(self, file: str) -> dict[str, Entry]:
        if file not in self._headers:
            if self.folder.size(file) is None:
                raise self.folder.missing(file)
            read = safetensors_entries if file.endswith(".safetensors") else torch_entries
            self._headers[file] = read(self.folder, file)
        return self._headers[file]

    @cached_property
    def _first(self) -> str:
        """The file of weights, or their index."""
        first = find_weights(self.folder)
        config = Settings.read(self.folder.file("config.json"))
        if config.has("transformers_weights") and config.values["transformers_weights"] != first:
            raise config.error(
                "transformers_weights names a file of weights that jaxllm would not read; "
                f"rename that file to {WEIGHT_FILES[0]} or {WEIGHT_FILES[1]}, and remove the setting"
            )
        if first is None:
            raise self._no_weights()
        return first

    @cached_property
    def _files(self) -> dict[str, str]:
        """The file of each tensor."""
        first = self._first
        return self._index(first) if first.endswith(".json") else dict.fromkeys(self._header(first), first)

    def _index(self, file: str) -> dict[str, str]:
        self.folder.file(file)
        index, where = read_json(self.folder.local(file)), self.folder.describe(file)
        files = index.get("weight_map")
        if not isinstance(files, dict):
            raise InvalidArgument(f"{where} has no weight_map; download it again")
        for name, shard in files.items():
            if not is_inside(shard):
                raise InvalidArgument(
                    f"{where} places {name} in {shard!r}, which is not inside the model's folder; "
                    "put the file there, and correct the index"
                )
        return files

    def _no_weights(self) -> Exception:
        others = [file for file in self.folder.listing() if file.endswith((".safetensors", ".bin", ".pth", ".gguf"))]
        error = self.folder.missing(WEIGHT_FILES[0])
        found = f"; found {', '.join(others[:3])}" if others else ""
        return type(error)(f"{error} (looked for {', '.join(WEIGHT_FILES)}{found})")


def find_weights(folder: Folder) -> str | None:
    """The file of weights, or their index. Early GPTQ and AWQ models give it a name of their own."""
    if usual := next((file for file in WEIGHT_FILES if folder.size(file) is not None), None):
        return usual
    if not (own := next(filter(None, map(folder.file, OWN_FILES)), None)):
        return None
    base = Settings.read(own).text("model_file_base_name", "")
    for file in (base + end for end in (".safetensors.index.json", ".safetensors", ".bin.index.json", ".bin")):
        if is_inside(base) and folder.size(file) is not None:
            return file
    for pattern in ("*.safetensors.index.json", "*.safetensors", "gptq_model-*.bin"):
        found = fnmatch.filter([file for file in folder.listing() if "/" not in file and file[0] != "."], pattern)
        if len(found) > 1:
            raise InvalidArgument(
                f"{folder.name} has several files of weights ({', '.join(found[:3])}); "
                f"set model_file_base_name in {own.name} to the name of one, without its ending"
            )
        if found:
            return found[0]
    return None


def _wrong_type(where: str, name: str, type: str) -> InvalidArgument:
    return InvalidArgument(f"{where} holds {name} as {type}, not one of {', '.join(FLOAT_FORMATS)}; {ORIGINAL}")


def _span(entry: Entry, rows: range) -> range:
    """The bytes of whole rows. A request for each row's columns would cost more than it saves."""
    start, row = entry.offset or 0, READABLE[entry.format].nbytes(math.prod(entry.flat_shape[1:]))
    return range(start + rows.start * row, start + rows.stop * row)
