"""Reads slices of one quantized matrix: as its exact values, or as our blocks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.blocks import CHUNK, GROUP, LARGEST
from jaxllm.kernels.formats import INT4_OFFSET, INT4_SYMMETRIC, INT8, Format
from jaxllm.kernels.imported import SYMMETRIC_ZERO
from jaxllm.models.quantization import Quantization, Scheme
from jaxllm.weights.headers import AGAIN, FLOAT8, FLOAT_FORMATS
from jaxllm.weights.levels import Levels
from jaxllm.weights.packed.layouts import Parts
from jaxllm.weights.packed.table import Table
from jaxllm.weights.pretrained import Pretrained
from jaxllm.weights.source import Slice, TensorInfo


def kept_in(scheme: Scheme) -> Format | None:
    """The format that holds a scheme's very codes, if one does."""
    if scheme.floats or scheme.reordered or (scheme.group or 0) % GROUP:
        return None
    if scheme.bits <= 4:
        return INT4_SYMMETRIC if scheme.symmetric else INT4_OFFSET
    return INT8 if scheme.symmetric else None


@dataclass(frozen=True)
class Described:
    """All that the config and the list of tensors tell of a matrix."""

    shape: tuple[int, ...]
    scheme: Scheme
    parts: Parts
    zero_bias: str | None  # AutoGPTQ saves one for a layer that has none

    @property
    def kept_in(self) -> Format | None:
        return None if self.parts.divisors else kept_in(self.scheme)

    @property
    def names(self) -> list[str]:
        return [table.name for table in vars(self.parts).values() if table] + [*filter(None, [self.zero_bias])]


@dataclass(frozen=True)
class _Band:
    """Some rows of a slice. Integer codes and zero points count from 0."""

    rows: slice
    codes: np.ndarray
    scales: np.ndarray  # float32 [rows, groups]
    zeros: np.ndarray
    groups: np.ndarray  # each column's place in those


class Matrix:
    """Opening one checks its tensors' types and shapes, and reads none."""

    def __init__(self, source: Pretrained, quantization: Quantization, described: Described) -> None:
        self._source, self._quantization, self._described = source, quantization, described
        self._scheme = scheme = described.scheme
        if missing := [name for name in described.names if name not in source.names()]:
            raise InvalidArgument(
                f"{source.names_file()} lacks {missing[0]}, which {quantization.origin} implies ({scheme}); "
                "download the model again"
            )
        (rows, columns), parts = described.shape, described.parts
        self._middle = 0 if scheme.floats else 2 ** (scheme.bits - 1)
        self._group = scheme.group or columns
        single = not scheme.group and math.prod(source.stored(parts.scales.name).shape) == 1
        self._rows = rows if single else scheme.rows  # that share a scale
        self._grid = grid = -(-rows // self._rows), -(-columns // self._group)
        plain = FLOAT8 if scheme.floats else ("int8",)
        zeros = parts.zeros
        if zeros and not zeros.transposed and source.stored(zeros.name).format.name != "int32":
            zeros = Table(zeros.name)  # compressed-tensors packs them only at times
        self._codes = self._checked(parts.codes, (rows, columns), plain)
        self._scales = self._checked(parts.scales, grid, (*FLOAT_FORMATS, "float8_e8m0fnu"))
        self._zeros = zeros and self._checked(zeros, grid, (*plain, *FLOAT_FORMATS) if scheme.floats else plain)
        self._groups = parts.groups and self._checked(parts.groups, (columns, 1), ("int32", "int64"))
        self._divisors = parts.divisors and self._checked(parts.divisors, (columns, 1), tuple(FLOAT_FORMATS))
        bias = described.zero_bias
        self._bias = self._checked(Table(bias, flat=True), (rows, 1), tuple(FLOAT_FORMATS)) if bias else None
        kind = str(scheme) if scheme.floats else f"{quantization.method} ({scheme})"
        file, kept = source.stored(parts.codes.name).file, described.kept_in
        self.info = TensorInfo(described.shape, kept or INT8, file, imported=kind, widened=not kept)

    def slices(self, part: Slice) -> list[Slice]:
        """What `read` or `decode` takes from the files."""
        rows, columns = part.rows, self._whole_blocks(part)
        if not rows or not columns:
            return []
        grid, one = self._in_grid(rows, columns), range(1)
        spans = (rows, columns), grid, grid, (columns, one), (columns, one), (rows, one)
        tables = self._codes, self._scales, self._zeros, self._groups, self._divisors, self._bias
        return [table.slice(*span) for table, span in zip(tables, spans, strict=True) if table]

    def decode(self, part: Slice) -> np.ndarray:
        columns = range(self.info.shape[1]) if part.columns is None else part.columns
        values = np.empty((len(part.rows), len(columns)), np.float32)
        for rows, band in self._values(part.rows, columns):
            values[rows] = band
        return values

    def read(self, part: Slice) -> np.ndarray:
        format, columns = self.info.format, self._whole_blocks(part)
        blocks = np.empty(format.shape(len(part.rows), len(columns)), np.uint8)
        if self.info.widened:
            for rows, values in self._values(part.rows, columns):
                blocks[rows] = format.encode(values)
        else:
            for band in self._bands(part.rows, columns):
                blocks[band.rows] = self._levels(band).blocks(format)
        return blocks

    def _levels(self, band: _Band) -> Levels:
        codes, scales, zeros = band.codes, band.scales[:, band.groups[::GROUP]], band.zeros[:, band.groups[::GROUP]]
        if short := -codes.shape[1] % GROUP:
            codes = np.hstack([codes, zeros[:, -1:].astype(np.uint8).repeat(short, axis=1)])
        codes = codes.reshape(*scales.shape, GROUP)
        if self.info.format == INT8:
            return Levels((codes - self._middle).view(np.int8), scales, np.zeros_like(scales))
        if self.info.format == INT4_SYMMETRIC:
            return Levels(codes + (SYMMETRIC_ZERO - self._middle), scales, scales * SYMMETRIC_ZERO)
        return Levels(codes, scales, scales * zeros)

    def _values(self, rows: range, columns: range) -> Iterator[tuple[slice, np.ndarray]]:
        divisors = self._vector(self._divisors, columns).astype(np.float32) if self._divisors and columns else None
        if self._divisors and divisors is not None and not (np.isfinite(divisors) & (divisors != 0)).all():
            raise self._damaged(self._divisors, "a scale that is zero or not finite")
        for band in self._bands(rows, columns):
            if self._scheme.floats:  # a table is much quicker than a cast
                values = np.arange(256, dtype=np.uint8).view(band.codes.dtype).astype(np.float32)
                values = values.take(band.codes.view(np.uint8))
            else:
                values = band.codes.astype(np.float32)
                values -= self._middle if self._scheme.symmetric else band.zeros.take(band.groups, axis=1)
            values *= band.scales.take(band.groups, axis=1)
            if divisors is not None:
                values /= divisors
            if not max(values.max(), -values.min()) <= LARGEST:
                raise self._damaged(self._codes, f"a weight that is not finite, or is above {LARGEST}")
            yield band.rows, values

    def _bands(self, rows: range, columns: range) -> Iterator[_Band]:
        """The files are read once, and the arithmetic is done on as much as stays in the processor's cache."""
        if not rows or not columns:
            return
        if self._bias and self._vector(self._bias, rows).any():
            raise self._disagrees(self._bias, "is not zero, but the layer has no bias", "check the settings for biases")
        grid = self._in_grid(rows, columns)
        codes, groups = self._read_codes(rows, columns), self._read_groups(columns) - grid[1].start
        scales, zeros = self._read_scales(*grid), self._read_zeros(*grid)
        in_grid, step = np.arange(rows.start, rows.stop) // self._rows - grid[0].start, max(CHUNK // len(columns), 1)
        for start in range(0, len(rows), step):
            own = slice(start, start + step)
            yield _Band(own, codes[own], scales[in_grid[own]], zeros[in_grid[own]], groups)

    def _read_codes(self, rows: range, columns: range) -> np.ndarray:
        codes = self._codes.read(self._source.read, rows, columns)
        if codes.dtype == np.int8:
            codes = codes.view(np.uint8) + self._middle
            if codes.max() >= 2 * self._middle:
                raise self._disagrees(self._codes, f"has codes of more than {self._scheme.bits} bits", "check num_bits")
        return codes

    def _read_scales(self, rows: range, groups: range) -> np.ndarray:
        scales = self._scales.read(self._source.read, rows, groups).astype(np.float32)
        if not np.abs(scales).max() <= LARGEST:
            raise self._damaged(self._scales, f"a scale that is not finite, or is above {LARGEST}")
        return scales

    def _read_zeros(self, rows: range, groups: range) -> np.ndarray:
        if not self._zeros:
            return np.broadcast_to(np.float32(self._middle), (len(rows), len(groups)))
        zeros = self._zeros.read(self._source.read, rows, groups).astype(np.float32)
        zeros += self._middle if self._zeros.packed is None else 0
        if self._scheme.symmetric and (other := zeros[zeros != self._middle]).size:
            raise self._disagrees(
                self._zeros,
                f"has the zero point {other[0]:g}, not {self._middle}",
                "check checkpoint_format, or set sym to false" if self._zeros.transposed else "set symmetric to false",
            )
        return zeros

    def _read_groups(self, columns: range) -> np.ndarray:
        plain = np.arange(columns.start, columns.stop) // self._group
        if not self._groups:
            return plain
        groups = self._vector(self._groups, columns)
        if (outside := groups[(groups < 0) | (groups >= self._grid[1])]).size:
            raise self._damaged(self._groups, f"the group {outside[0]}, outside 0 to {self._grid[1] - 1}")
        if not self._scheme.reordered and (groups != plain).any():
            gptq = "set desc_act to true and static_groups to false"
            raise self._disagrees(
                self._groups, "reorders the columns", gptq if self._codes.transposed else 'set actorder to "group"'
            )
        return groups

    def _vector(self, table: Table, span: range) -> np.ndarray:
        return table.read(self._source.read, span, range(1))[:, 0]

    def _whole_blocks(self, part: Slice) -> range:
        """A block that a slice ends in is the same on every mesh."""
        width = self.info.shape[1]
        if part.columns is None:
            return range(width)
        return part.columns and range(part.columns.start, min(part.columns.stop + -part.columns.stop % GROUP, width))

    def _in_grid(self, rows: range, columns: range) -> tuple[range, range]:
        """Where a slice's scales and zero points lie."""
        groups = range(columns.start // self._group, -(-columns.stop // self._group))
        own = range(rows.start // self._rows, -(-rows.stop // self._rows))
        return own, range(self._grid[1]) if self._scheme.reordered else groups

    def _checked(self, table: Table, shape: tuple[int, int], types: tuple[str, ...]) -> Table:
        stored, advice = self._source.stored(table.name), "check that the config belongs to the weights"
        types = types if table.packed is None else ("int32",)
        if stored.format.name not in types:
            raise self._disagrees(table, f"is {stored.format}, not {' or '.join(types)}", advice)
        may_be_flat = table.packed is None and not table.transposed and shape[1] == 1
        if may_be_flat and len(stored.shape) < 2 and math.prod(stored.shape) == shape[0]:
            return replace(table, flat=True)
        expected = shape[:1] if table.flat else table.saved_shape(*shape)
        if stored.shape != expected:
            raise self._disagrees(table, f"has the shape {list(stored.shape)}, not {list(expected)}", advice)
        return table

    def _disagrees(self, table: Table, problem: str, advice: str) -> InvalidArgument:
        rows, columns = self._described.shape
        return InvalidArgument(
            f"{self._source.stored(table.name).file}: {table.name} {problem}. By {self._quantization.origin}, "
            f"it is part of a {rows}x{columns} matrix of {self._scheme}; {advice}"
        )

    def _damaged(self, table: Table, problem: str) -> InvalidArgument:
        return InvalidArgument(
            f"{self._source.stored(table.name).file} is damaged: {table.name} has {problem}; {AGAIN}"
        )
