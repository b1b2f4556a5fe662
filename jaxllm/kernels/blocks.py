"""Quantized blocks: how they are laid out, and the search that makes them. `formats` is the way in.

A block is a little-endian float16 scale and then the codes of one group of weights along a row:

    int8  32 signed bytes. A weight is scale * code.
    int4  16 bytes, with code i in the low half of byte i and code i + 16 in the high half.
          A weight is scale * (code - zero_point(the scale's 16 bits)).

Each block stands alone, and a block of zero bytes means zeros. So a matrix, uint8 [rows, groups, block bytes], is
sliced, padded and joined as any array is.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.native import library

GROUP = 32  # weights that share a scale
BLOCK_BYTES = {"int8": 34, "int4": 18}
CHUNK = 1 << 18  # weights worked on at once, so that the temporaries stay in the processor's cache
LARGEST = 60000  # any scale then fits in float16

# Each group keeps the trial with the least squared error. A trial is a factor on the scale that would just span the
# group, and a shift of the zero point from the group's middle, in quarters of a level.
TRIALS = {
    "int8": np.array([(factor, 0) for factor in (1, 1.008, 1.016, 1.024)], np.float32),
    "int4": np.array([(0.92 + 0.026 * step, shift) for step in range(5) for shift in (0, -1, 1)], np.float32),
}


def zero_point(scale_bits: Any) -> Any:
    """An int4 block's zero point, which rides in the lowest four bits of its scale. Takes NumPy or JAX arrays."""
    return 7.5 - 0.25 * (scale_bits & 15).astype(np.float32)


def check_size(weight: np.ndarray) -> None:
    if not (largest := max(weight.max(initial=0), -weight.min(initial=0))) <= LARGEST:
        raise InvalidArgument(f"cannot quantize a weight of size {largest}: the limit is {LARGEST}")


def quantize(weight: np.ndarray, format: str) -> np.ndarray:
    """Each group is quantized on its own, so slicing at group boundaries gives the same blocks before or after."""
    search: Callable[[str, np.ndarray, np.ndarray], np.ndarray]
    try:
        search = library.encoder(BLOCK_BYTES[format])
    except library.NotBuilt:
        search = _search
    rows, columns = weight.shape
    groups = -(-columns // GROUP)
    blocks = np.empty((rows, groups, BLOCK_BYTES[format]), np.uint8)
    step = max(CHUNK // max(columns, 1), 1)
    buffer = np.zeros((min(step, rows), groups * GROUP), np.float32)
    for row in range(0, rows if columns else 0, step):
        values = buffer[: rows - row]
        values[:, :columns] = weight[row : row + step]
        check_size(values)
        found = search(format, values.reshape(-1, GROUP), TRIALS[format])
        blocks[row : row + step] = found.reshape(len(values), groups, -1)
    return blocks


def dequantize(blocks: np.ndarray, format: str) -> np.ndarray:
    """float32 [rows, groups * GROUP]."""
    bits, codes = np.ascontiguousarray(blocks[..., :2]).view(np.uint16), blocks[..., 2:]
    if format == "int8":
        values = codes.view(np.int8).astype(np.float32)
    else:
        values = np.concatenate([codes & 15, codes >> 4], axis=-1) - zero_point(bits)
    values *= bits.view(np.float16)
    return values.reshape(len(values), values.shape[1] * GROUP)


def _search(format: str, groups: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """float32 [groups, GROUP] -> blocks. The native twin repeats these float32 operations exactly, in this order."""
    x = np.ascontiguousarray(groups.T)
    low, high = x.min(axis=0, initial=0), x.max(axis=0, initial=0)
    far, near = np.maximum(high, -low), np.minimum(high, -low)
    plain = far / 127 if format == "int8" else np.maximum((far + near) / 15, far / 11.25)
    centre = (far - near) * 2 / np.maximum(plain, 1e-30)
    least, best = np.full(len(groups), np.inf, np.float32), np.zeros(len(groups), np.uint16)
    for factor, shift in trials:
        bits = (plain * factor).astype(np.float16).view(np.uint16)
        if format == "int4":  # the scale's sign turns the longer side of the grid toward the largest weight
            quarters = np.rint((centre / factor + shift).clip(0, 15)).astype(np.uint16)
            bits = bits & 0x7FF0 | (-low > high).astype(np.uint16) << 15 | quarters
        scale, levels, codes = _round(format, x, bits)
        levels -= codes
        error = sum(np.square(levels, out=levels)) * (scale * scale)
        error = np.where(scale == 0, far * far, error)
        best, least = np.where(error < least, bits, best), np.minimum(error, least)
    codes = _round(format, x, best)[2].astype(np.int8).view(np.uint8)
    if format == "int4":
        codes = codes[: GROUP // 2] | codes[GROUP // 2 :] << 4
    return np.concatenate([best[:, None].view(np.uint8), codes.T], axis=1)


def _round(format: str, x: np.ndarray, bits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scales that `bits` stand for, `x` in units of those, and the nearest codes."""
    scale = bits.view(np.float16).astype(np.float32)
    levels = x * np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)
    if format == "int8":
        return scale, levels, np.rint(levels.clip(-127, 127))
    levels += zero_point(bits)
    return scale, levels, np.rint(levels.clip(0, 15))
