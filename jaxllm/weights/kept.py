"""A worker's packed slices on its disk, as the devices hold them. A later mesh maps them in, and reads no model.

A file gets its name only when all of it is on the disk, so neither a kill nor a power cut leaves half of one.
"""

import contextlib
import hashlib
import logging
import math
import mmap
import os
import secrets
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

log = logging.getLogger(__name__)

Shapes = Sequence[tuple[tuple[int, ...], np.dtype]]

_SPARE_BYTES = 1 << 30  # of the disk, that stay free


@dataclass(frozen=True)
class Slots:
    """Takes the slots of a stack as an array would, and writes them to a file."""

    file: BinaryIO
    shape: tuple[int, ...]
    dtype: np.dtype

    def __setitem__(self, slot: int, values: np.ndarray) -> None:
        data = np.ascontiguousarray(values, self.dtype).reshape(-1).view(np.uint8)
        offset = slot * math.prod(self.shape[1:]) * self.dtype.itemsize
        while len(data):
            count = os.pwrite(self.file.fileno(), data.data, offset)
            data, offset = data[count:], offset + count


@dataclass(frozen=True)
class KeptSlices:
    folder: Path
    limit: int  # bytes
    identity: str = ""  # names the weights, and all else that a key does not
    _syncing: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "jaxllm-sync"))

    def find(self, key: str, shapes: Shapes) -> list[np.ndarray] | None:
        arrays = []
        with contextlib.suppress(OSError, ValueError):  # it is missing, or has been cut short
            for index, (shape, dtype) in enumerate(shapes):
                with (path := self._path(key, index)).open("rb") as file:
                    arrays.append(_mapped(file, shape, dtype))
                os.utime(path)
            return arrays
        return None

    def make(self, key: str, shapes: Shapes, fill: Callable[[Sequence[Any]], None]) -> list[np.ndarray] | None:
        """Arrays of zeros that `fill` has written to, or None if there is no room for them."""
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in shapes]
        parts = [self.folder / f"{secrets.token_hex(16)}.part" for _ in shapes]
        with contextlib.ExitStack() as unless_made:
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if not make_room(self.folder, sum(sizes), self.limit):
                    return None
                stacks = []
                for part, size, shape in zip(parts, sizes, shapes, strict=True):
                    unless_made.callback(part.unlink, missing_ok=True)
                    stacks.append(Slots(unless_made.enter_context(part.open("x+b")), *shape))
                    stacks[-1].file.truncate(size)
                fill(stacks)
                arrays = [_mapped(stack.file, stack.shape, stack.dtype) for stack in stacks]
            except OSError as error:  # if it came from the model's own files, reading them again will raise it
                log.warning("cannot keep packed slices in %s: %s", self.folder, error.strerror or error)
                return None
            unless_made.pop_all()
        for index, (stack, part) in enumerate(zip(stacks, parts, strict=True)):
            self._syncing.submit(_commit, stack.file, part, self._path(key, index))
        return arrays

    def wait(self) -> None:
        """Until all that was made can be found."""
        self._syncing.submit(lambda: None).result()

    def _path(self, key: str, index: int) -> Path:
        return self.folder / hashlib.sha256(repr((self.identity, key, index)).encode()).hexdigest()[:40]


def make_room(folder: Path, size: int, limit: int) -> bool:
    """Delete the files that have gone unused for longest, until so many more bytes fit, if they can."""
    if size > (limit := min(limit, room_in(folder))):
        return False
    files = _files(folder)
    excess = sum(held for _, held, _ in files) + size - limit
    for _, held, path in sorted(files):  # a runner keeps what it has mapped
        if excess > 0:
            path.unlink(missing_ok=True)
            excess -= held
    return True


def room_in(folder: Path) -> int:
    """The bytes that its files may come to."""
    return max(shutil.disk_usage(folder).free - _SPARE_BYTES + sum(held for _, held, _ in _files(folder)), 0)


def _files(folder: Path) -> list[tuple[float, int, Path]]:
    """Each with the time of its last use, and its size."""
    files = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another runner has renamed or deleted it
            files.append(((stat := path.stat()).st_mtime, stat.st_size, path))
    return files


def _mapped(file: BinaryIO, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype).reshape(shape)


def _commit(file: BinaryIO, part: Path, path: Path) -> None:
    with file, contextlib.suppress(OSError):
        os.fsync(file.fileno())
        part.replace(path)
