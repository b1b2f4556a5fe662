"""What the loader needs of a model's files, wherever they are. Imports no JAX."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from jaxllm.kernels.formats import Format

EVERY_LAYER = "*"  # in place of a name: each matrix of the layers that `quantize=` would apply to


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    format: Format
    file: str  # for messages
    imported: str | None = None  # another tool's quantized type, such as Q6_K, which `format` then stands in for
    widened: bool = False  # our kernels lack that type, and `format` is a larger one that holds it closely
    calibrated: bool = False  # by `convert`


@dataclass(frozen=True)
class Slice:
    """Part of a tensor. `columns` is None for a vector, and starts on a group's edge for a quantized matrix.

    In a stack of matrices, the rows of each follow those of the one before.
    """

    name: str
    rows: range
    columns: range | None = None


class Source(Protocol):
    """Opening one reads no tensor, and no more than it must: a folder with only a config can be planned."""

    name: str  # as the user gave it, less a URL's secrets
    quantize: str | None  # what a converted checkpoint was quantized to
    converted: bool  # if so, every matrix is [outputs, inputs], also one that transformers saves transposed

    def file(self, name: str) -> Path | None:
        """A local copy of a small file, such as config.json, or None if the model has none."""

    def names(self) -> Collection[str]:
        """Every stored tensor, under its Hugging Face name."""

    def names_file(self) -> str:
        """The file that lists them, for messages."""

    def quantized(self) -> Mapping[str, Format]:
        """The `info(name).format` of each quantized tensor, for the planner. It opens no more files than `names`.

        A folder that has only a config may answer for EVERY_LAYER.
        """

    def at_hand(self, name: str) -> bool:
        """Whether all of a tensor is on this host already."""

    def info(self, name: str) -> TensorInfo: ...

    def fetch(self, slices: Sequence[Slice]) -> None:
        """Hear all that this process is about to read, and download what is not here yet."""

    def read(self, part: Slice) -> np.ndarray:
        """Read one slice, encoded in the tensor's own format, keeping nothing of it in memory."""


class ImportingSource(Source, Protocol):
    """Any source that calls a tensor `imported`."""

    def decode(self, part: Slice) -> np.ndarray:
        """A slice of such a tensor, with the very values that its own tool gives it: float32 [rows, columns]."""
