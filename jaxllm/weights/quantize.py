"""Turns float matrices into the block formats of `jaxllm.kernels.formats`, and back."""

from collections.abc import Callable

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import BLOCK_BYTES, GROUP, Quantized, zero_point
from jaxllm.kernels.native import library

CHUNK = 1 << 18  # weights worked on at once, so that the temporaries stay in the processor's cache
LARGEST = 60000  # any scale then fits in float16

# Each group keeps the trial with the least squared error. A trial is a factor on the scale that would just span the
# group, and a shift of the zero point from the group's middle, in quarters of a level.
TRIALS = {
    "int8": np.array([(factor, 0) for factor in (1, 1.008, 1.016, 1.024)], np.float32),
    "int4": np.array([(0.92 + 0.026 * step, shift) for step in range(5) for shift in (0, -1, 1)], np.float32),
}


def quantize(weight: np.ndarray, format: str) -> Quantized:
    """Each group is quantized on its own, so slicing at group boundaries gives the same blocks before or after."""
    if format not in BLOCK_BYTES:
        raise InvalidArgument(f"quantize must be one of {', '.join(BLOCK_BYTES)}; got {format!r}")
    search: Callable[[str, np.ndarray, np.ndarray], np.ndarray]
    try:
        search = library.encoder()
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
        if not (largest := max(values.max(), -values.min())) <= LARGEST:
            raise InvalidArgument(f"cannot quantize a weight of size {largest}: the limit is {LARGEST}")
        found = search(format, values.reshape(-1, GROUP), TRIALS[format])
        blocks[row : row + step] = found.reshape(len(values), groups, -1)
    return Quantized(format, blocks, columns)


def dequantize(weight: Quantized) -> np.ndarray:
    """float32 [rows, columns]."""
    bits, codes = np.ascontiguousarray(weight.blocks[..., :2]).view(np.uint16), weight.blocks[..., 2:]
    if weight.format == "int8":
        values = codes.view(np.int8).astype(np.float32)
    else:
        values = np.concatenate([codes & 15, codes >> 4], axis=-1) - zero_point(bits)
    values *= bits.view(np.float16)
    return values.reshape(len(values), values.shape[1] * GROUP)[:, : weight.columns]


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
