"""ggml's types: the format that holds each, and its blocks as ours.

The functions take whole blocks, as uint8 [rows, bytes]. They raise InvalidArgument for a scale that is not finite.
"""

from collections.abc import Callable, Collection
from functools import cache

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.blocks import GROUP
from jaxllm.kernels.formats import BFLOAT16, FLOAT16, FLOAT32, INT4_OFFSET, INT4_SYMMETRIC, INT8, MXFP4, Format
from jaxllm.weights.levels import Levels

FLOATS = {Type.F32: FLOAT32, Type.F16: FLOAT16, Type.BF16: BFLOAT16}
_SAME_BYTES = {Type.Q8_0: INT8, Type.Q4_0: INT4_SYMMETRIC, Type.MXFP4: MXFP4}
HELD = FLOATS | _SAME_BYTES | {Type.Q4_1: INT4_OFFSET, Type.Q4_K: INT4_OFFSET}  # any other is widened to int8


@cache
def is_readable(type: Type) -> bool:
    try:
        quants.dequantize(np.zeros((1, GGML_QUANT_SIZES[type][1]), np.uint8), type)
    except NotImplementedError:
        return False
    return True


def format_for(types: Collection[Type]) -> Format:
    """The smallest that holds them all."""
    formats = {HELD.get(type, INT8) for type in types}
    if len(formats) == 1:
        return formats.pop()
    if formats == {INT4_SYMMETRIC, INT4_OFFSET}:
        return INT4_OFFSET
    return INT8 if any(format.quantized for format in formats) else FLOAT32


def encode(data: np.ndarray, type: Type, format: Format) -> np.ndarray:
    """In a format that `format_for` gave. The codes are kept wherever it has room for them."""
    if type in FLOATS:
        return format.encode(data.view(FLOATS[type].dtype))
    blocks = data.reshape(len(data), -1, GGML_QUANT_SIZES[type][1])
    if _SAME_BYTES.get(type) == format:
        _check(blocks[..., 0] != 255 if format == MXFP4 else np.isfinite(_half(blocks, 0)))
        return blocks
    if (type, format) not in _LEVELS:
        return format.encode(decode(data, type))
    with np.errstate(invalid="ignore"):
        levels = _LEVELS[type, format](blocks)
    _check(np.maximum(abs(levels.scales), abs(levels.offsets)) <= np.finfo(np.float16).max)
    return levels.blocks(format)


def decode(data: np.ndarray, type: Type) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        values = quants.dequantize(data, type)
    _check(np.isfinite(values))
    return values


def _check(finite: np.ndarray) -> None:
    if not finite.all():
        raise InvalidArgument("a scale is not finite")


def _half(blocks: np.ndarray, at: int) -> np.ndarray:
    """float32 [rows, blocks], from the float16 at one place in each."""
    return blocks[..., at : at + 2].view(np.float16)[..., 0].astype(np.float32)


def _halves(pairs: np.ndarray) -> np.ndarray:
    """The low four bits of each byte, and then the high ones."""
    pairs = np.ascontiguousarray(pairs)  # or NumPy would loop over each block's few bytes
    return np.concatenate([pairs & 15, pairs >> 4], axis=-1)


def _q4_0(blocks: np.ndarray) -> Levels:
    return Levels(_halves(blocks[..., 2:]), _half(blocks, 0), 8 * _half(blocks, 0))


def _q4_1(blocks: np.ndarray) -> Levels:
    return Levels(_halves(blocks[..., 4:]), _half(blocks, 0), -_half(blocks, 2))


def _q5_0(blocks: np.ndarray) -> Levels:
    """A scale, each code's fifth bit, and the other four. The codes are centred on 16."""
    codes = _halves(blocks[..., 6:]) | np.unpackbits(blocks[..., 2:6], axis=-1, bitorder="little") << 4
    return Levels(codes.view(np.int8) - 16, _half(blocks, 0), np.zeros(blocks.shape[:2], np.float32))


def _q4_k(blocks: np.ndarray) -> Levels:
    """Eight groups, each with a six-bit multiple of the block's scale and of its offset. Two groups share 32 bytes."""
    rows, count, _ = blocks.shape
    multiples = quants.Q4_K.get_scale_min(blocks[..., 4:16].reshape(rows * count, -1))
    scales, offsets = (
        (_half(blocks, at).reshape(-1, 1) * each).reshape(rows, -1) for at, each in zip((0, 2), multiples, strict=True)
    )
    return Levels(_halves(blocks[..., 16:].reshape(rows, count, -1, GROUP)).reshape(rows, -1, GROUP), scales, offsets)


_LEVELS: dict[tuple[Type, Format], Callable[[np.ndarray], Levels]] = {
    (Type.Q4_0, INT4_OFFSET): _q4_0,
    (Type.Q4_1, INT4_OFFSET): _q4_1,
    (Type.Q4_K, INT4_OFFSET): _q4_k,
    (Type.Q5_0, INT8): _q5_0,
}
