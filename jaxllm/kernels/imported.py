"""Blocks that hold other tools' four-bit weights as they are. `formats` is the way in.

The codes lie as in int4, after one or two little-endian float16 numbers:

    int4_symmetric  A scale. A weight is scale * (code - 8).
    int4_offset     A scale and a zero point. A weight is scale * (code - zero point).
"""

import numpy as np

from jaxllm.kernels.blocks import GROUP, check_size

SYMMETRIC_ZERO = 8
BLOCK_BYTES = {"int4_symmetric": 2 + GROUP // 2, "int4_offset": 4 + GROUP // 2}


def blocks_of(format: str, codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """For the weights scales * codes - offsets. The codes are uint8 [rows, groups, GROUP], and the rest one a group."""
    head = [scales.astype(np.float16)]
    if format == "int4_offset":
        with np.errstate(all="ignore"):
            zeros = (offsets / head[0]).astype(np.float16)
        flat = ~np.isfinite(zeros)  # the scale is nothing beside the offset, so the group has one value
        head = [np.where(flat, offsets, head[0]).astype(np.float16), np.where(flat, np.float16(1), zeros)]
        codes = codes * ~flat[..., None]
    pairs = codes[..., : GROUP // 2] | codes[..., GROUP // 2 :] << 4
    return np.concatenate([np.stack(head, axis=-1).view(np.uint8), pairs], axis=-1)


def quantize(weight: np.ndarray, format: str) -> np.ndarray:
    """Plain rounding, for new values of a tensor that came in this format."""
    check_size(weight)
    groups = np.pad(weight.astype(np.float32), ((0, 0), (0, -weight.shape[1] % GROUP))).reshape(len(weight), -1, GROUP)
    low, high = groups.min(axis=-1), groups.max(axis=-1)
    span = (high - low) / 15 if format == "int4_offset" else np.where(-low > high, low, high) / -SYMMETRIC_ZERO
    scales = span.astype(np.float16).astype(np.float32)
    offsets = -low if format == "int4_offset" else scales * SYMMETRIC_ZERO
    levels = (groups + offsets[..., None]) / np.where(scales == 0, np.inf, scales)[..., None]
    return blocks_of(format, np.rint(levels.clip(0, 15)).astype(np.uint8), scales, offsets)


def dequantize(blocks: np.ndarray, format: str) -> np.ndarray:
    """float32 [rows, groups * GROUP]."""
    head, pairs = np.ascontiguousarray(blocks[..., : -GROUP // 2]).view(np.float16), blocks[..., -GROUP // 2 :]
    values = np.concatenate([pairs & 15, pairs >> 4], axis=-1).astype(np.float32)
    values -= head[..., 1:] if format == "int4_offset" else SYMMETRIC_ZERO
    values *= head[..., :1]
    return values.reshape(len(values), values.shape[1] * GROUP)
