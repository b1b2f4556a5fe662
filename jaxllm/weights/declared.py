"""The tensors that a model declares, and the forms in which files hold them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from jaxllm.weights.source import Slice

if TYPE_CHECKING:
    from jaxllm.models.decoder import Decoder

BAND_VALUES = 1 << 22  # of a tensor that is gone through whole, this many are in memory at a time


@dataclass(frozen=True)
class DeclaredTensor:
    """The loader sees a vector, or a matrix of [outputs, inputs]. A layer's experts lie in one, end to end."""

    saved_name: str  # in files
    shape: tuple[int, ...]
    role: str | None  # of a matrix that may be quantized
    transposed: bool  # in the files that transformers and peft write
    experts: int = 0  # the length of the first axis that it has there
    pieces: tuple[str, ...] = ()  # tensors that may stand in its place, each with an equal run of its rows

    @property
    def saved_shape(self) -> tuple[int, ...]:
        one = self.shape[0] // (self.experts or 1), *self.shape[1:]
        return (self.experts,) * bool(self.experts) + (one[::-1] if self.transposed else one)

    @property
    def saved_shapes(self) -> dict[str, tuple[int, ...]]:
        if self.pieces:
            return dict.fromkeys(self.pieces, (self.shape[0] // len(self.pieces), *self.shape[1:]))
        return {self.saved_name: self.saved_shape}

    def as_saved(self, part: Slice) -> list[Slice]:
        """Where a slice lies in the files."""
        if self.pieces:
            return [Slice(self.pieces[run], rows, part.columns) for run, rows in self._runs(part, len(self.pieces))]
        runs = self._runs(part, self.experts or 1)
        if self.transposed:
            width = self.shape[1]
            own = range(width) if part.columns is None else part.columns
            return [
                Slice(self.saved_name, range(n * width + own.start, n * width + own.stop), rows) for n, rows in runs
            ]
        if self.experts and len(self.shape) == 1:
            return [Slice(self.saved_name, range(expert, expert + 1), rows) for expert, rows in runs]
        return [replace(part, name=self.saved_name)]

    def read(self, read_saved: Callable[[Slice], np.ndarray], part: Slice) -> np.ndarray:
        parts = [values.T if self.transposed else values for values in map(read_saved, self.as_saved(part))]
        if len(self.shape) == 1:
            parts = [values.ravel() for values in parts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def flattened(self, saved: np.ndarray) -> np.ndarray:
        """From `saved_shape` to `shape`."""
        return (saved.swapaxes(-1, -2) if self.transposed else saved).reshape(self.shape)

    def _runs(self, part: Slice, count: int) -> Iterator[tuple[int, range]]:
        """Of `count` equal runs of rows, each that a slice touches, with the rows that it takes there."""
        size, rows = self.shape[0] // count, part.rows
        for run in range(rows.start // size, -(-rows.stop // size)):
            yield run, range(max(rows.start - run * size, 0), min(rows.stop - run * size, size))


def declared_tensors(model: "Decoder") -> dict[str, DeclaredTensor]:
    """Every tensor that the model needs, by its name without the prefix, and named as transformers holds it."""
    sizes, declared = model.axis_sizes(), {}
    for declaration in model.declarations().values():
        columns = (sizes[declaration.columns],) if declaration.columns else ()
        experts = sizes["experts"] if declaration.experts else 0
        layers = declaration.among(range(model.config.num_hidden_layers)) if declaration.place == "layers" else [0]
        for tensor in declaration.tensors:
            shape = (sum(sizes[axis] for axis in tensor.axes) * (experts or 1), *columns)
            for layer in layers:
                name, transposed = tensor.name.format(layer), tensor.transposed and bool(columns)
                saved_name = name if name == model.vocabulary.head_name else model.prefix + name
                pieces = tuple(piece.format(layer, expert=n) for n in range(experts) for piece in tensor.pieces)
                declared[name] = DeclaredTensor(saved_name, shape, declaration.role, transposed, experts, pieces)
    return declared


def bands(name: str, shape: tuple[int, ...]) -> Iterator[Slice]:
    """A whole tensor, some rows at a time."""
    rows, step = range(shape[0]), max(BAND_VALUES // max(math.prod(shape[1:]), 1), 1)
    return (Slice(name, rows[start : start + step]) for start in rows[::step])
