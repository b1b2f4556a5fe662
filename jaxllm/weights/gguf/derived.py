"""A place for the small files that are made from a GGUF file's metadata, since their readers take paths."""

import atexit
import hashlib
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

from jaxllm.base.errors import Unavailable
from jaxllm.weights.folder import write_atomically


def keep(origin: str, name: str, data: bytes) -> Path:
    """The path has a digest of the contents, so it is never stale, and ends in `origin`/`name`, for messages."""
    relative = Path(hashlib.sha256(data).hexdigest()[:16], Path(origin).name, name)
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return _write(home / "jaxllm" / "gguf" / relative, data)
    except (OSError, RuntimeError):  # no home, or a read-only one
        try:
            return _write(_scratch() / relative, data)
        except OSError as error:
            raise Unavailable(
                f"cannot store the {name} of {origin}: {error}; set XDG_CACHE_HOME to a folder that has room"
            ) from error


def _write(path: Path, data: bytes) -> Path:
    if not path.is_file() or path.read_bytes() != data:
        write_atomically(path, data)
    return path


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="jaxllm-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
