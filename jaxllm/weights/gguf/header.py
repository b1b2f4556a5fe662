"""The metadata of a GGUF file, and where each tensor lies.

The gguf package's reader makes arrays for every string, which takes seconds and half a gigabyte for a large vocabulary.
It also needs all of the file on this host, and follows any count that a damaged one holds.
"""

import math
import struct
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType

from jaxllm.base.errors import InvalidArgument
from jaxllm.weights.folder import Folder
from jaxllm.weights.gguf.naming import parts

AGAIN = "delete it and download it again"
FIRST_READ = 1 << 16  # a header does not give its length, so each further read doubles what is held
MAX_BYTES = 1 << 27
MAX_VALUES = 1 << 22  # in all of a header's lists. The largest vocabularies have about a million
MAX_ENTRIES = 1 << 17  # keys, or tensors

_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of the file's
    type: GGMLQuantizationType
    file: str
    offset: int

    @property
    def span(self) -> range:
        return range(self.offset, self.offset + self.nbytes(math.prod(self.shape)))

    def nbytes(self, values: int) -> int:
        block, size = GGML_QUANT_SIZES[self.type]
        return values // block * size


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: dict[str, Entry]
    unknown: dict[str, int]  # the tensors whose type the gguf package has no name for


def read_header(folder: Folder, file: str) -> Header:
    if folder.size(file) is None:
        raise folder.missing(file)
    reader = _Reader(folder, file)
    try:
        return reader.header()
    except ValueError as error:
        if isinstance(error, InvalidArgument):
            raise
        raise InvalidArgument(f"{reader.where} has a damaged GGUF header ({error}); {AGAIN}") from error


def with_other_parts(folder: Folder, file: str, first: Header) -> Header:
    """The header of a whole model, from that of its first file. Only that one has the metadata."""
    files = parts(file)
    entries: dict[str, Entry] = {}
    unknown: dict[str, int] = {}
    for index, part in enumerate(files):
        header = read_header(folder, part) if index else first
        number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (number, count) != (index, len(files)):
            raise InvalidArgument(
                f"{folder.describe(part)} has split.no {number!r:.20} and split.count {count!r:.20}, which its name "
                "does not say; keep the names that the parts came with, which end as in -00001-of-00003.gguf"
            )
        if twice := header.entries.keys() & entries.keys():
            raise InvalidArgument(f"{folder.describe(part)} repeats {min(twice)} from an earlier part; {AGAIN}")
        entries |= header.entries
        unknown |= header.unknown
    return Header(first.metadata, entries, unknown)


class _Reader:
    """Raises ValueError for what no writer would write."""

    def __init__(self, folder: Folder, file: str) -> None:
        self.where = folder.describe(file)
        self._folder, self._file, self._size = folder, file, folder.size(file) or 0
        self._data, self._at, self._values_left = folder.head(file, FIRST_READ), 0, MAX_VALUES

    def header(self) -> Header:
        if self._take(4) != b"GGUF":
            raise InvalidArgument(f"{self.where} is not a GGUF file: it starts with {self._data[:12]!r}; {AGAIN}")
        if (version := self._whole(4)) not in (2, 3):
            found = "is for big-endian machines" if version in (2 << 24, 3 << 24) else f"has GGUF version {version}"
            raise InvalidArgument(f"{self.where} {found}; use a little-endian file of version 2 or 3")
        tensors, keys = self._count("tensors", MAX_ENTRIES), self._count("keys", MAX_ENTRIES)
        metadata = {self._text(): self._value() for _ in range(keys)}
        places = {self._text(): self._place() for _ in range(tensors)}
        if (len(metadata), len(places)) != (keys, tensors):
            raise ValueError("a name comes twice")
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError(f"general.alignment is {alignment!r:.20}")
        unknown = {name: kind for name, (_, kind, _) in places.items() if kind not in GGML_QUANT_SIZES}
        entries = [
            Entry(name, shape, GGMLQuantizationType(kind), self._file, offset)
            for name, (shape, kind, offset) in places.items()
            if name not in unknown
        ]
        start = self._at + -self._at % alignment
        self._check(entries, start, alignment)
        return Header(metadata, {each.name: replace(each, offset=start + each.offset) for each in entries}, unknown)

    def _check(self, entries: list[Entry], start: int, alignment: int) -> None:
        end = 0
        for entry in sorted(entries, key=lambda entry: entry.offset):
            whole = 0 not in entry.shape and entry.shape[-1] % GGML_QUANT_SIZES[entry.type][0] == 0
            if not whole or entry.offset < end or entry.offset % alignment:
                raise ValueError(f"{entry.name:.80} is {entry.type.name} {list(entry.shape)} at byte {entry.offset}")
            end = entry.span.stop
        if entries and self._size < start + end:
            raise InvalidArgument(f"{self.where} is truncated: it has {self._size} of {start + end} bytes; {AGAIN}")

    def _place(self) -> tuple[tuple[int, ...], int, int]:
        """A tensor's shape, type and offset."""
        if not 1 <= (axes := self._whole(4)) <= 4:
            raise ValueError(f"a tensor has {axes} axes")
        return tuple(self._whole(8) for _ in range(axes))[::-1], self._whole(4), self._whole(8)

    def _value(self) -> Any:
        if (kind := GGUFValueType(self._whole(4))) != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        kind, count = GGUFValueType(self._whole(4)), self._count("values in a list", self._values_left)
        self._values_left -= count
        return self._values(kind, count)

    def _values(self, kind: GGUFValueType, count: int) -> list:
        if kind == GGUFValueType.STRING:
            return [self._text() for _ in range(count)]
        if kind == GGUFValueType.ARRAY:
            raise ValueError("a list holds lists")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind])
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _text(self) -> str:
        return self._take(*_LENGTH.unpack(self._take(8))).decode(errors="replace")

    def _count(self, what: str, most: int) -> int:
        if (count := self._whole(8)) > most:
            raise ValueError(f"it counts {count} {what}")
        return count

    def _whole(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, count: int) -> bytes:
        start, stop = self._at, self._at + count
        if stop > len(self._data):
            if stop > MAX_BYTES:
                raise ValueError(f"a value at byte {start} is {count} bytes long")
            self._data = self._folder.head(self._file, 1 << stop.bit_length())
            if stop > len(self._data):
                raise InvalidArgument(
                    f"{self.where} is truncated: it has {self._size} bytes, less than its header; {AGAIN}"
                )
        self._at = stop
        return self._data[start:stop]
