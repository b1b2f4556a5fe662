"""The files that let a calibration go on after an interruption."""

import hashlib
import logging
import os
import shutil
import uuid
from pathlib import Path
from urllib.parse import quote

import numpy as np

from jaxllm.base.progress import progress
from jaxllm.base.version import VERSION
from jaxllm.weights.declared import bands
from jaxllm.weights.tensors import Tensors

log = logging.getLogger(__name__)


def fingerprint(tensors: Tensors, *settings: object) -> str:
    """Of all that the result depends on. It reads every weight: a fine-tuned model may differ in only a few."""
    digest = hashlib.sha256(repr((VERSION, tensors.model.config, settings)).encode())
    with progress("Reading the model", len(tensors.declared)) as advance:
        for name, tensor in tensors.declared.items():
            format = tensors.format(name)
            digest.update(f"{name} {format}".encode())
            for band in bands(name, tensor.shape):
                digest.update(np.ascontiguousarray(tensors.read(band, format)).view(np.uint8).data)
            advance(1)
    return digest.hexdigest()[:32]


class Work:
    """Entries of a few arrays each. An entry is there whole or not at all, also after a power cut.

    They lie in a folder that is named for the fingerprint, so no other calibration's can be taken for them.
    """

    def __init__(self, root: Path, fingerprint: str) -> None:
        self.folder = root / fingerprint
        self.folder.mkdir(parents=True, exist_ok=True)
        for other in [path for path in root.iterdir() if path != self.folder and path.is_dir()]:
            log.info("discarding an unfinished calibration of another model, text or version of jaxllm")
            shutil.rmtree(other.rename(root / uuid.uuid4().hex))  # under its name, a half of it would be resumed

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def save(self, name: str, *arrays: np.ndarray) -> None:
        draft, path = self.folder / "draft", self._path(name)
        with draft.open("wb") as file:
            for array in arrays:
                np.lib.format.write_array(file, np.ascontiguousarray(array), version=(1, 0))
                file.write(bytes(-file.tell() % np.lib.format.ARRAY_ALIGN))
            file.flush()
            os.fsync(file.fileno())
        path.parent.mkdir(exist_ok=True)
        draft.replace(path)

    def load(self, name: str) -> list[np.ndarray]:
        """Mapped, and aligned so that JAX can use them in place."""
        path, arrays, offset = self._path(name), [], 0
        with path.open("rb") as file:
            while offset < path.stat().st_size:
                file.seek(offset)
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                arrays.append(np.asarray(np.memmap(path, dtype, "r", file.tell(), shape)))
                offset = file.tell() + arrays[-1].nbytes
                offset += -offset % np.lib.format.ARRAY_ALIGN
        return arrays

    def remove(self, folder: str) -> None:
        shutil.rmtree(self.folder / folder, ignore_errors=True)

    def _path(self, name: str) -> Path:
        return self.folder / quote(name)
