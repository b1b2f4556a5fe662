"""MXFP4, the four-bit floats of the Open Compute Project's microscaling formats, in which gpt-oss is published.

A block is an exponent byte and then 16 bytes, with code i in the low half of byte i and code i + 16 in the high half,
as in int4. A weight is VALUES[code] * 2 ** (exponent - 127).
"""

import ml_dtypes
import numpy as np

from jaxllm.kernels.blocks import GROUP

BLOCK_BYTES = 1 + GROUP // 2
VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def blocks_of(exponents: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """From uint8 [rows, groups] and [rows, groups, GROUP]."""
    return np.concatenate([exponents[..., None], codes[..., : GROUP // 2] | codes[..., GROUP // 2 :] << 4], axis=-1)


def quantize(weight: np.ndarray) -> np.ndarray:
    """Each group's largest weight gets the top exponent, so weights that came from this format go back unchanged."""
    groups = np.pad(weight.astype(np.float32), ((0, 0), (0, -weight.shape[1] % GROUP))).reshape(len(weight), -1, GROUP)
    exponents = (np.frexp(abs(groups).max(axis=-1))[1] - 3).clip(-126, 127)
    codes = np.ldexp(groups, -exponents[..., None]).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    return blocks_of((exponents + 127).astype(np.uint8), codes.view(np.uint8))


def dequantize(blocks: np.ndarray) -> np.ndarray:
    """float32 [rows, groups * GROUP]."""
    values = VALUES[np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], axis=-1)]
    values *= (blocks[..., :1].astype(np.uint32) << 23).view(np.float32)
    return values.reshape(len(values), values.shape[1] * GROUP)
