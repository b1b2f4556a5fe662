"""Which files of a watched folder hold jobs, and whether their writers have finished."""

import codecs
import fcntl
import json
import os
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from jaxllm.serve.batch.files import MAX_LINE_BYTES

SUFFIXES = (".jsonl", ".ndjson", ".json")


def is_job_file(name: str) -> bool:
    """Temporary files, such as rsync's, editors' and browsers', are hidden or end in something else."""
    return name.lower().endswith(SUFFIXES) and not name.startswith((".", "~$"))


def version_in(status: os.stat_result) -> str:
    """Differs after any write or replacement, even one that keeps the size and date."""
    return f"{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"


def version_of(path: Path) -> str | None:
    with suppress(FileNotFoundError):
        return version_in(path.stat())
    return None


def looks_unfinished(path: Path) -> bool:
    """It is open for writing, or empty, or ends within a line."""
    with path.open("rb") as file:
        if _has_a_writer(file):
            return True
        utf16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(file.read(2))
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size // 2 * 2 - MAX_LINE_BYTES, 0))
        end = file.read().decode(utf16 or "utf-8", "replace").rstrip(" \t\x1a")
    if end.endswith(("\n", "\r")):
        return False
    with suppress(ValueError, RecursionError):
        json.loads(end[max(end.rfind("\n"), end.rfind("\r")) + 1 :].removeprefix("\ufeff"))
        return False
    return True


def _has_a_writer(file: BinaryIO) -> bool:
    """Linux tells a file's owner, by refusing a lease. Where it cannot be sure, as on NFS 4, it may refuse too."""
    if sys.platform == "linux":
        try:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a writer that comes now would send SIGIO, which kills
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


class Stillness:
    """For how long things have looked the same. It uses only this process's clock, since those of hosts differ."""

    def __init__(self) -> None:
        self._since: dict[str, tuple[object, float]] = {}

    def seconds(self, name: str, look: object) -> float:
        now = time.monotonic()
        if name not in self._since or self._since[name][0] != look:
            self._since[name] = look, now
        return now - self._since[name][1]

    def keep(self, names: Collection[str]) -> None:
        self._since = {name: since for name, since in self._since.items() if name in names}
