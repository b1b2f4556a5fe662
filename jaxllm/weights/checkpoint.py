"""Reads a converted checkpoint, whose format checkpoints/README.md describes. Imports neither JAX nor orbax."""

import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import read_json
from jaxllm.kernels.formats import FORMATS, QUANTIZED, Format
from jaxllm.weights.folder import Folder
from jaxllm.weights.source import Slice, TensorInfo

FORMAT_VERSION = 3
MANIFEST = "jaxllm.json"
UNFINISHED = ".converting"
WEIGHTS = "weights"
AGAIN = "copy or convert the checkpoint again"
MAX_CHUNKS = 1 << 16  # of one tensor
SMALL_CHUNK = 1 << 22  # values; no larger chunk may exceed its tensor, since a chunk is read whole


@dataclass(frozen=True)
class ChunkedTensor:
    """How one tensor is stored: its encoded array, cut into chunks that are a file each."""

    shape: tuple[int, ...]
    format: Format
    chunk: tuple[int, ...]

    @property
    def encoded_shape(self) -> list[int]:
        return list(self.format.shape(*self.shape))

    def region(self, part: Slice) -> list[range]:
        """A slice's place in the encoded array."""
        region = [part.rows, *map(range, self.encoded_shape[1:])]
        if part.columns is not None:
            region[1] = self.format.slice(part.columns)
        return region

    def entry(self) -> dict[str, Any]:
        """As the manifest lists it."""
        return {"shape": self.shape, "format": self.format.name, "chunk": self.chunk}

    def spec(self, directory: Path) -> dict[str, Any]:
        """The array as tensorstore opens it."""
        return {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": f"{directory}/"},
            "metadata": {
                "shape": self.encoded_shape,
                "data_type": self.format.dtype.name,
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self.chunk)}},
                "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
                "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
            },
            # By default a lost chunk would read as zeros.
            "store_data_equal_to_fill_value": True,
            "fill_missing_data_reads": False,
        }


class Checkpoint:
    converted = True

    def __init__(self, folder: Folder) -> None:
        self.name = folder.name
        self.folder = folder
        folder.file(MANIFEST)
        manifest, where = read_json(folder.local(MANIFEST)), folder.describe(MANIFEST)
        version = manifest.get("format_version")
        if type(version) is int and version > FORMAT_VERSION:
            raise InvalidArgument(
                f"{where} has format version {version}, and this jaxllm reads up to {FORMAT_VERSION}; "
                "upgrade jaxllm, or convert the model again"
            )
        try:
            self.quantize: str | None = manifest["quantize"]
            self._calibrated = manifest.get("calibrated") is True
            self._files = set(manifest["files"])
            self._tensors = {name: _parse_entry(**fields) for name, fields in manifest["tensors"].items()}
            if version not in range(1, FORMAT_VERSION + 1) or self.quantize not in (None, *map(str, QUANTIZED)):
                raise ValueError(f"format_version is {version!r} and quantize is {self.quantize!r}")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InvalidArgument(f"{where} is damaged ({error!r:.200}); {AGAIN}") from error

    def file(self, name: str) -> Path | None:
        if name not in self._files and not self.folder.local(name).exists():
            return None  # without asking a store, which may call an absent file forbidden
        path = self.folder.file(name)
        if path is None:
            raise self.folder.missing(name)
        return path

    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def names_file(self) -> str:
        return self.folder.describe(MANIFEST)

    def quantized(self) -> Mapping[str, Format]:
        return {name: tensor.format for name, tensor in self._tensors.items() if tensor.format.quantized}

    def at_hand(self, name: str) -> bool:
        whole = Slice(name, range(self._tensor(name).shape[0]))
        return all(self.folder.local(file).is_file() for file in self._chunks(whole))

    def info(self, name: str) -> TensorInfo:
        tensor = self._tensor(name)
        file = self.folder.describe(f"{WEIGHTS}/{name}")
        return TensorInfo(tensor.shape, tensor.format, file, calibrated=self._calibrated)

    def fetch(self, slices: Sequence[Slice]) -> None:
        self.folder.fetch({file: None for part in slices for file in self._chunks(part)})

    def read(self, part: Slice) -> np.ndarray:
        import tensorstore  # slow to load, and a cluster's leader reads no tensor

        tensor, directory = self._tensor(part.name), self.folder.local(f"{WEIGHTS}/{part.name}")
        self.fetch([part])
        region = tuple(slice(span.start, span.stop) for span in tensor.region(part))
        try:
            array = tensorstore.open(tensor.spec(directory), open=True, assume_metadata=True).result()
            return array[region].read().result()
        except ValueError as error:
            for file in self._chunks(part):
                if self.folder.size(file) is None:
                    raise self.folder.missing(file) from error
                self.folder.head(file, 64)  # refuses a Git LFS pointer
            reason = tensorstore_reason(error)
            raise InvalidArgument(f"{directory} is truncated or damaged ({reason}); delete it, then {AGAIN}") from error

    def _tensor(self, name: str) -> ChunkedTensor:
        if name not in self._tensors:
            raise InvalidArgument(f"{self.folder.describe(MANIFEST)} lists no tensor {name}; {AGAIN}")
        return self._tensors[name]

    def _chunks(self, part: Slice) -> list[str]:
        tensor = self._tensor(part.name)
        axes = [
            range(span.start // size, -(-span.stop // size)) if span else ()
            for span, size in zip(tensor.region(part), tensor.chunk, strict=True)
        ]
        return [f"{WEIGHTS}/{part.name}/c.{'.'.join(map(str, index))}" for index in itertools.product(*axes)]


def tensorstore_reason(error: ValueError) -> str:
    """The message without the source locations and the spec that follow it."""
    return re.split(r" \[(?:source locations|tensorstore_spec|\w+_code)", str(error))[0]


def _parse_entry(shape: list[int], format: str, chunk: list[int]) -> ChunkedTensor:
    if format in FORMATS and all(type(size) is int and size > 0 for size in (*shape, *chunk)):
        tensor = ChunkedTensor(tuple(shape), FORMATS[format], tuple(chunk))
        if (len(shape), len(chunk)) == (2, 3) if tensor.format.quantized else len(chunk) == len(shape) > 0:
            count = math.prod(-(-size // step) for size, step in zip(tensor.encoded_shape, chunk, strict=True))
            if count <= MAX_CHUNKS and math.prod(chunk) <= max(math.prod(tensor.encoded_shape), SMALL_CHUNK):
                return tensor
    raise ValueError(f"a tensor has format {format}, shape {shape} and chunk {chunk}")
