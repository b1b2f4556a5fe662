"""A model's files in a local folder. Folders that live elsewhere extend this."""

import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from jaxllm.base.errors import InvalidArgument, JaxllmError, Unavailable

LFS_POINTER = b"version https://git-lfs"


class Folder:
    commit: str | None = None  # on the hub
    manifest_digest: str | None = None  # behind a URL
    gguf: str | None = None  # the first file of the model, if that is a GGUF one

    def __init__(self, name: str, root: Path) -> None:
        self.name = name
        self.root = root

    def describe(self, file: str) -> str:
        """The file as messages name it."""
        return f"{self.name.rstrip('/')}/{file}"

    def missing(self, file: str) -> JaxllmError:
        """The error for a file that is needed and has no `size`."""
        return InvalidArgument(f"{self.describe(file)} is missing; download or copy the whole model again")

    def cannot_store(self, error: OSError) -> JaxllmError:
        """The error for a download that does not fit in its cache."""
        return Unavailable(f"cannot store {self.name} in {self.root}: {error}; free some space, or set HF_HOME")

    def listing(self) -> list[str]:
        """The names at the top level, and the GGUF files one below it, as far as they can be told."""
        paths = (*self.root.glob("*"), *self.root.glob("*/*.gguf"))
        return sorted(path.relative_to(self.root).as_posix() for path in paths)

    def size(self, file: str) -> int | None:
        """The size in bytes, or None if the model has no such file."""
        path = self.local(file)
        try:
            if path.is_symlink() and not path.exists():
                raise InvalidArgument(
                    f"{self.describe(file)} is a link to {os.readlink(path)}, which is missing; "
                    "download the model again, or copy it with its links followed (cp -L)"
                )
            return path.stat().st_size if path.is_file() else None
        except OSError as error:
            raise InvalidArgument(f"cannot read {self.describe(file):.500}: {error.strerror}") from error

    def holds(self, file: str, span: range) -> bool:
        """Whether these bytes can be read with no download."""
        return self.local(file).is_file()

    def fetch(self, wanted: Mapping[str, Sequence[range] | None]) -> None:
        """Make these byte ranges of these files readable. None asks for a whole file."""

    def open(self, file: str) -> BinaryIO:
        """Open a file, of which only the fetched ranges may be read."""
        try:
            return self.local(file).open("rb")
        except OSError as error:
            raise InvalidArgument(f"cannot read {self.describe(file)}: {error.strerror}") from error

    def head(self, file: str, count: int) -> bytes:
        """The first `count` bytes, or all of a shorter file."""
        count = min(count, self.size(file) or 0)
        self.fetch({file: [range(count)]})
        with self.open(file) as stream:
            data = stream.read(count)
        if data.startswith(LFS_POINTER):
            raise InvalidArgument(
                f"{self.describe(file)} is a Git LFS pointer, not the file itself; run `git lfs pull` in that folder"
            )
        return data

    def file(self, name: str) -> Path | None:
        """A whole local copy, or None if the model has no such file."""
        if self.size(name) is None:
            return None
        self.fetch({name: None})
        self.head(name, len(LFS_POINTER))
        return self.local(name)

    def local(self, file: str) -> Path:
        """Where the file belongs. Names come from indexes, so they are checked; links may point anywhere."""
        if not is_inside(file):
            raise InvalidArgument(f"{self.name} refers to {file!r}, which is not a path inside the model's folder")
        return self.root / file


def is_inside(file: object) -> bool:
    """Whether this is a relative path that stays below the folder it starts from."""
    if not isinstance(file, str) or "\0" in file or "\\" in file:
        return False
    path = PurePosixPath(file)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def write_atomically(path: Path, data: bytes) -> None:
    """Other processes that share the cache see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{uuid.uuid4().hex}.incomplete")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
