"""The formats that a weight can be stored and held in. Imports no JAX."""

from dataclasses import dataclass

import numpy as np

from jaxllm.base.arrays import named_dtype
from jaxllm.kernels import blocks, imported, mxfp4

RANK_STEP = 4  # the room for an adapter's rank is a multiple of this


@dataclass(frozen=True, repr=False)
class Format:
    """Plain floats. A tensor in any format is one NumPy array, *encoded*, whose first axis is the tensor's rows."""

    name: str
    group_bytes: int
    group: int = 1  # weights along a row that are encoded together; a slice of columns starts on a group's edge

    def __repr__(self) -> str:
        return self.name

    @property
    def quantized(self) -> bool:
        return self.group > 1

    @property
    def words(self) -> int:
        """How many words of 32 bits a quantized group's codes fill."""
        return self.group_bytes // 16 * 4

    @property
    def scale_dtype(self) -> np.dtype:
        """Of the bits that come before a group's codes."""
        return np.dtype(f"u{self.group_bytes - 4 * self.words}")

    @property
    def dtype(self) -> np.dtype:
        """Of the encoded array."""
        return named_dtype(self.name)

    def shape(self, rows: int, *columns: int) -> tuple[int, ...]:
        """Of the encoded array."""
        return rows, *columns

    def nbytes(self, rows: int, columns: int = 1) -> int:
        return rows * len(self.slice(range(columns))) * self.group_bytes

    def slice(self, columns: range) -> range:
        """Where some columns lie along the encoded array's second axis."""
        return range(columns.start // self.group, -(-columns.stop // self.group))

    def encode(self, values: np.ndarray) -> np.ndarray:
        """From floats of any type."""
        return values.astype(self.dtype, copy=False)

    def decode(self, encoded: np.ndarray, columns: int | None = None) -> np.ndarray:
        """A new float32 array. `columns` cuts off the padding of a row's last group."""
        return encoded.astype(np.float32)

    def scales_and_words(self, encoded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of quantized blocks: [..., groups] as `scale_dtype`, and the codes as uint32 [..., groups, words]."""
        scales, codes = np.split(encoded, [self.scale_dtype.itemsize], axis=-1)
        return scales.view(self.scale_dtype)[..., 0], codes.view(np.uint32)

    def recode(self, encoded: np.ndarray, to: "Format", columns: int | None = None) -> np.ndarray:
        return encoded if to == self else to.encode(self.decode(encoded, columns) if self.quantized else encoded)


class BlockFormat(Format):
    """Matrices in quantized blocks, which `blocks` describes."""

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8)

    def shape(self, rows: int, *columns: int) -> tuple[int, ...]:
        return rows, len(self.slice(range(*columns))), self.group_bytes

    def encode(self, values: np.ndarray) -> np.ndarray:
        return blocks.quantize(values, self.name)

    def decode(self, encoded: np.ndarray, columns: int | None = None) -> np.ndarray:
        return blocks.dequantize(encoded, self.name)[:, :columns]


class Mxfp4Format(BlockFormat):
    def encode(self, values: np.ndarray) -> np.ndarray:
        return mxfp4.quantize(values)

    def decode(self, encoded: np.ndarray, columns: int | None = None) -> np.ndarray:
        return mxfp4.dequantize(encoded)[:, :columns]


class ImportedFormat(BlockFormat):
    def encode(self, values: np.ndarray) -> np.ndarray:
        return imported.quantize(values, self.name)

    def decode(self, encoded: np.ndarray, columns: int | None = None) -> np.ndarray:
        return imported.dequantize(encoded, self.name)[:, :columns]


FLOAT32, BFLOAT16, FLOAT16 = FLOATS = Format("float32", 4), Format("bfloat16", 2), Format("float16", 2)
INT8, INT4 = QUANTIZED = tuple(BlockFormat(name, blocks.BLOCK_BYTES[name], blocks.GROUP) for name in ("int8", "int4"))
# The rest are only for weights that come in them.
MXFP4 = Mxfp4Format("mxfp4", mxfp4.BLOCK_BYTES, blocks.GROUP)
INT4_SYMMETRIC, INT4_OFFSET = (ImportedFormat(name, size, blocks.GROUP) for name, size in imported.BLOCK_BYTES.items())
FORMATS = {format.name: format for format in (*FLOATS, *QUANTIZED, MXFP4, INT4_SYMMETRIC, INT4_OFFSET)}


@dataclass(frozen=True)
class Layout:
    """One matrix before a kernel set packs it: `rows` outputs by `columns` inputs, of any size."""

    format: Format
    rows: int
    columns: int
