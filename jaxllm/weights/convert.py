"""Writes a model as an orbax checkpoint, a band of rows at a time."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from filelock import FileLock, Timeout

from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.base.progress import progress
from jaxllm.kernels.formats import INT4, MXFP4, Format
from jaxllm.models.hf_config import read_config
from jaxllm.models.pooling import POOLING_FILE
from jaxllm.weights.checkpoint import MANIFEST, UNFINISHED, WEIGHTS, ChunkedTensor, tensorstore_reason
from jaxllm.weights.declared import DeclaredTensor
from jaxllm.weights.formats import quantized_format
from jaxllm.weights.published import log_imports
from jaxllm.weights.source import Slice, Source
from jaxllm.weights.tensors import SavedTensors, Tensors

COPIED_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    POOLING_FILE,
)
SPLIT_BY_COLUMNS = ("out", "down")  # a tensor split cuts these roles by columns, and the others by rows
PIECES = 16  # along that axis, so that a host reads little more than its slice
MIN_CHUNK_BYTES = 256 << 10
MAX_CHUNK_BYTES = 4 << 20
WORK = ".calibration"  # in the folder that is being written. It outlives an interruption

Calibrated = Callable[[str], np.ndarray | None]  # a tensor's int4 blocks, unless no block of the model uses it
Calibrate = Callable[[Tensors, set[str], Path], Calibrated]  # given the tensors to round, and a folder for its work


def convert(source: Source, directory: Path, quantize: str | None = None, calibrate: Calibrate | None = None) -> None:
    """Write the checkpoint into a new or empty folder. The manifest comes last, and nothing loads without it."""
    if source.quantize and quantize not in (None, source.quantize):
        raise InvalidArgument(
            f"{source.name} is already {source.quantize}; convert the original model to get {quantize}"
        )
    if calibrate and source.quantize:
        raise _nothing_to_calibrate(source)
    config = read_config(source.file)
    try:
        with _claim(directory.absolute()) as root:
            files = {name: path for name in COPIED_FILES if (path := source.file(name))}
            tensors, leaves = SavedTensors(config, source), {}
            for name, tensor in tensors.declared.items():
                format = tensors.format(name)
                if quantize and tensor.role and not format.quantized:
                    format = quantized_format(quantize, tensor.role)
                leaves[tensor.saved_name] = _Pending(tensors, name, choose_chunks(tensor, format))
            rounded = {leaf.name for leaf in leaves.values() if INT4 == leaf.stored.format != tensors.format(leaf.name)}
            if calibrate and not rounded:
                raise _nothing_to_calibrate(source)
            log_imports(source.name, [tensors.info(name) for name in tensors.declared], quantize)
            tensors.fetch([Slice(name, range(tensor.shape[0])) for name, tensor in tensors.declared.items()])
            if calibrate:
                calibrated = calibrate(tensors, rounded, root / WORK)
                leaves = {name: replace(leaf, calibrated=calibrated) for name, leaf in leaves.items()}
            _save(leaves, root / WEIGHTS, f"Converting {source.name}")
            for name, path in files.items():
                _write(root / name, path.read_bytes())
            manifest = {
                "format_version": _oldest_version(leaves.values(), quantize or source.quantize),
                "id": uuid.uuid4().hex,
                "quantize": quantize or source.quantize,
                **({"calibrated": True} if calibrate else {}),
                "files": list(files),
                "tensors": {name: leaf.stored.entry() for name, leaf in leaves.items()},
            }
            _write(root / f"{MANIFEST}.draft", json.dumps(manifest).encode())
            (root / f"{MANIFEST}.draft").replace(root / MANIFEST)
    except OSError as error:
        raise JaxllmError(f"cannot write {directory}: {error}; free some space, or give another folder") from error


def _oldest_version(leaves: Iterable["_Pending"], quantize: str | None) -> int:
    """That holds these tensors, so that as many releases as possible read the checkpoint."""

    def needed(leaf: _Pending) -> int:
        tensor, format = leaf.tensors.declared[leaf.name], leaf.stored.format
        asked = quantized_format(quantize, tensor.role) if quantize and tensor.role else None
        return 3 if format.quantized and format not in (asked, MXFP4) else 2 if tensor.experts else 1

    return max(map(needed, leaves))


def _nothing_to_calibrate(source: Source) -> InvalidArgument:
    return InvalidArgument(
        f"{source.name} is already quantized, and calibration needs float weights; "
        "convert the original model, or leave --calibrate out"
    )


def choose_chunks(tensor: DeclaredTensor, format: Format) -> ChunkedTensor:
    chunk, item_bytes = list(format.shape(*tensor.shape)), format.dtype.itemsize
    chunk[0] //= tensor.experts if tensor.experts and tensor.role else 1  # a host may hold whole experts, or slices
    least = MIN_CHUNK_BYTES * (4 if tensor.experts else 1)  # a model has thousands of those
    axis = 1 if tensor.role in SPLIT_BY_COLUMNS else 0
    pieces = min(max(math.prod(chunk) * item_bytes // least, 1), PIECES)
    chunk[axis] = -(-chunk[axis] // (1 << pieces.bit_length() - 1))  # a power of two, as most meshes are
    bands = -(-math.prod(chunk) * item_bytes // MAX_CHUNK_BYTES)
    chunk[0] = -(-chunk[0] // bands)
    return ChunkedTensor(tensor.shape, format, tuple(chunk))


@dataclass(frozen=True)
class _Pending:
    """A leaf of the tree that orbax saves, whose values are read only when its turn comes."""

    tensors: SavedTensors
    name: str
    stored: ChunkedTensor
    calibrated: Calibrated | None = None

    def write(self, directory: Path, advance: Callable[[float], None]) -> None:
        array = _wait(tensorstore.open(self.stored.spec(directory), create=True))
        rows, step = self.stored.shape[0], self.stored.chunk[0]
        blocks = self.calibrated(self.name) if self.calibrated else None
        for start in range(0, rows, step):
            band = range(start, min(start + step, rows))
            if blocks is None:
                values = self.tensors.read(Slice(self.name, band), self.stored.format)
            else:
                values = blocks[band.start : band.stop]
            _wait(array[band.start : band.stop].write(values))
            advance(len(band) * math.prod(self.stored.shape[1:]))


class _PendingHandler(ocp.type_handlers.NumpyHandler):
    """Saves pending leaves one by one, in a form that orbax restores as NumPy arrays."""

    def __init__(self, advance: Callable[[float], None]) -> None:
        super().__init__()
        self._advance = advance

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list:
        for value, info in zip(values, infos, strict=True):
            value.write(Path(info.parent_dir, info.name), self._advance)
        return []


def _save(tensors: dict[str, _Pending], directory: Path, label: str) -> None:
    with progress(label, sum(math.prod(tensor.stored.shape) for tensor in tensors.values())) as advance:
        registry = ocp.type_handlers.create_type_handler_registry((_Pending, _PendingHandler(advance)))
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True, type_handler_registry=registry)
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(directory, args=ocp.args.PyTreeSave(tensors))


def _wait(future: Any) -> Any:
    try:
        return future.result()
    except ValueError as error:  # as tensorstore reports a full disk
        raise OSError(tensorstore_reason(error)) from error


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _claim(directory: Path) -> Iterator[Path]:
    """Hold a folder that is new, empty or left by a killed conversion, and clear it again on failure.

    What a calibration has finished stays until a conversion succeeds, and keeps the folder marked as unfinished.
    """
    marker, work, created = directory / UNFINISHED, directory / WORK, not directory.exists()
    taken = InvalidArgument(f"{directory} already exists and is not empty; give another folder, or delete it first")
    if not created and not marker.exists() and (directory.is_file() or any(directory.iterdir())):
        raise taken
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(marker).acquire(timeout=0)
    except Timeout:
        raise InvalidArgument(
            f"another conversion is writing {directory}; wait for it, or give another folder"
        ) from None
    with ExitStack() as held:
        held.callback(lambda: marker.touch() if work.exists() else None)  # some versions of filelock remove it
        held.enter_context(lock)
        try:
            if (directory / MANIFEST).exists():
                raise taken
            _clear(directory)
            yield directory
        finally:
            if not (finished := (directory / MANIFEST).exists()):
                _clear(directory)
            if finished or not any(path.is_file() for path in work.rglob("*")):
                shutil.rmtree(work, ignore_errors=True)
                marker.unlink(missing_ok=True)
            if created:
                with suppress(OSError):
                    directory.rmdir()  # succeeds only after a failure, when it is empty


def _clear(directory: Path) -> None:
    """Remove what a conversion writes, and nothing else."""
    for path in (directory / WEIGHTS, *directory.glob(f"{WEIGHTS}.orbax-checkpoint-tmp*")):
        shutil.rmtree(path, ignore_errors=True)
    for name in (*COPIED_FILES, f"{MANIFEST}.draft"):
        (directory / name).unlink(missing_ok=True)
        if "/" in name:
            with suppress(OSError):
                (directory / name).parent.rmdir()
