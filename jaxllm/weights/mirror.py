"""The slice cache: a local copy of a remote folder, filled on demand by byte range, and shared between processes.

A file in progress is a sparse file plus a record of the ranges that it holds. Resuming a transfer and fetching
part of a file are therefore the same thing: ask for what the record lacks. The bytes reach the disk before the record
claims them, so readers need no lock. Writers take one for each file.
"""

import json
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from jaxllm.base.errors import Unavailable
from jaxllm.base.progress import progress
from jaxllm.weights.folder import Folder, write_atomically

RETRY_DELAYS = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0)  # seconds, between attempts that bring nothing new
WHOLE_FILE_SHARE = 0.9  # from here on the rest is fetched too, so that other tools can use the file
RECORD_EVERY = 16 << 20  # the most that a killed download loses of a file
BAR_FROM = 4 << 20
PARALLEL_FILES = 8


class Interrupted(Unavailable):
    """A transfer failed in a way that is worth another try."""


class Mirror(Folder, ABC):
    """A transport supplies `remote_size` and `stream`. The remote files must never change under one `root`."""

    def __init__(self, name: str, root: Path, parts: Path) -> None:
        """Whole files go in `root`, and partial ones in `parts`, on the same file system."""
        super().__init__(name, root)
        self.parts = parts
        self._sizes: dict[str, int | None] = {}

    @abstractmethod
    def remote_size(self, file: str) -> int | None:
        """The size of a remote file, or None if there is none."""

    @abstractmethod
    def stream(self, file: str, span: range) -> Generator[tuple[int, bytes]]:
        """Yield (offset, bytes) for the span, or for more than it. Raise `Interrupted` to be asked again."""

    def download(self, file: str, advance: Callable[[float], None]) -> bool:
        """Put a whole file in `root`, if the transport has a better way to do that than `stream`."""
        return False

    def size(self, file: str) -> int | None:
        if self.local(file).is_file():
            return super().size(file)
        if file not in self._sizes:
            size, held = self._record(file)
            self._sizes[file] = size if held else self.remote_size(file)
        return self._sizes[file]

    def holds(self, file: str, span: range) -> bool:
        return not self._missing(file, [span])

    def open(self, file: str) -> BinaryIO:
        if not self.local(file).is_file():
            try:
                return self._part(file, "data").open("rb")
            except FileNotFoundError:
                pass  # another process has just finished it
        return super().open(file)

    def fetch(self, wanted: Mapping[str, Sequence[range] | None]) -> None:
        absent = [file for file in wanted if not self.local(file).is_file()]
        if not absent:
            return
        stop = threading.Event()
        pool = ThreadPoolExecutor(PARALLEL_FILES, "jaxllm-download")
        try:
            spans = dict(zip(absent, pool.map(lambda file: self._plan(file, wanted[file]), absent), strict=True))
            total = sum(_length(self._missing(file, spans[file])) for file in absent)
            bar = progress(f"Downloading {self.name}", total) if total >= BAR_FROM else nullcontext(lambda amount: None)
            with bar as draw:

                def advance(amount: float) -> None:
                    if stop.is_set():  # another file has failed, or the user has pressed Ctrl-C
                        raise CancelledError
                    draw(amount)

                for job in as_completed([pool.submit(self._fill, file, spans[file], advance) for file in absent]):
                    job.result()
        except OSError as error:
            raise self.cannot_store(error) from error
        finally:
            stop.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _plan(self, file: str, spans: Sequence[range] | None) -> list[range]:
        size = self.size(file)
        if size is None:
            raise self.missing(file)
        merged = _merge([range(size)] if spans is None else spans)
        held = self._record(file)[1]
        if _subtract(merged, held) and _length(merged) >= WHOLE_FILE_SHARE * size:
            return [range(size)]
        return merged

    def _fill(self, file: str, spans: list[range], advance: Callable[[float], None]) -> None:
        size, data = self.size(file) or 0, self._part(file, "data")
        # While another process holds the lock, it may fetch our part. A whole file is done only once it is in place.
        while self._missing(file, spans) or (_length(spans) == size and not self.local(file).is_file()):
            advance(0)
            data.parent.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout), FileLock(self._part(file, "lock"), timeout=1):
                if not data.exists():
                    self._part(file, "json").unlink(missing_ok=True)
                    data.touch()
                self._close_gaps(file, spans, advance)
                if self._missing(file, _merge([range(size)])):
                    return
                if not self.local(file).is_file():
                    self.local(file).parent.mkdir(parents=True, exist_ok=True)
                    data.replace(self.local(file))
                data.unlink(missing_ok=True)
                self._part(file, "json").unlink(missing_ok=True)

    def _close_gaps(self, file: str, spans: list[range], advance: Callable[[float], None]) -> None:
        """An interrupted attempt counts as failed only if it has brought nothing new."""
        delays = list(RETRY_DELAYS)
        while gaps := self._missing(file, spans):
            advance(0)
            try:
                nearly_all = _length(gaps) >= WHOLE_FILE_SHARE * (self.size(file) or 0)
                if not (nearly_all and self.download(file, advance)):
                    self._transfer(file, gaps, advance)
            except Interrupted:
                if self._missing(file, spans) == gaps:
                    if not delays:
                        raise
                    time.sleep(delays.pop(0))
                    continue
            delays = list(RETRY_DELAYS)

    def _transfer(self, file: str, gaps: list[range], advance: Callable[[float], None]) -> None:
        """Make one request, for the first gap, and keep all that comes."""
        size, held = self.size(file) or 0, self._record(file)[1]
        first, unrecorded = gaps[0], 0
        with self._part(file, "data").open("r+b") as data, closing(self.stream(file, first)) as pieces:
            try:
                for offset, piece in pieces:
                    data.seek(offset)
                    data.write(piece)
                    data.flush()
                    held = _merge([*held, range(offset, offset + len(piece))])
                    left = _subtract(gaps, held)
                    advance(_length(gaps) - _length(left))
                    gaps, unrecorded = left, unrecorded + len(piece)
                    if unrecorded >= RECORD_EVERY:
                        self._write_record(file, size, held, data)
                        unrecorded = 0
                    if not gaps:
                        break
            finally:
                self._write_record(file, size, held, data)
        if _subtract([first], held):
            raise Interrupted(f"cannot download {self.describe(file)}: the reply ended early; try again later")

    def _missing(self, file: str, spans: list[range]) -> list[range]:
        held = self._record(file)[1]
        return [] if self.local(file).is_file() else _subtract(spans, held)

    def _part(self, file: str, kind: str) -> Path:
        return self.parts / f"{file}.{kind}"

    def _record(self, file: str) -> tuple[int | None, list[range]]:
        """The whole file's size, and the ranges held. Without a sound record, nothing is held."""
        try:
            record = json.loads(self._part(file, "json").read_bytes())
            held = [range(start, stop) for start, stop in record["held"]]
            if self._part(file, "data").stat().st_size >= held[-1].stop:
                return record["size"], held
        except (OSError, ValueError, LookupError, TypeError):
            pass
        return None, []

    def _write_record(self, file: str, size: int, held: list[range], data: BinaryIO) -> None:
        os.fsync(data.fileno())  # after a power cut, the record must not claim more than the disk has
        record = {"size": size, "held": [[span.start, span.stop] for span in held]}
        write_atomically(self._part(file, "json"), json.dumps(record).encode())


def _length(spans: Iterable[range]) -> int:
    return sum(map(len, spans))


def _merge(spans: Iterable[range]) -> list[range]:
    """The same bytes as sorted ranges that do not touch."""
    merged: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged


def _subtract(spans: list[range], held: list[range]) -> list[range]:
    """What `held` lacks of `spans`. Both are merged."""
    left = []
    index = 0
    for span in spans:
        start = span.start
        while index < len(held) and held[index].start < span.stop:
            left.append(range(start, held[index].start))
            start = max(start, held[index].stop)
            if start > span.stop:
                break  # it reaches into the next span too
            index += 1
        left.append(range(start, span.stop))
    return [span for span in left if span]
