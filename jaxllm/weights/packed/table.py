"""One stored tensor of a quantized matrix, seen as plain [outputs, inputs], however it is turned and packed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxllm.weights.source import Slice

ROWS, COLUMNS = 0, 1
_STRIP = 32
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight neighbours lies


@dataclass(frozen=True)
class Table:
    """Codes, or the scale or zero point of each group. Packed ones are a stream of bits, the lowest first, in int32."""

    name: str
    transposed: bool = False
    packed: int | None = None  # the axis along which neighbours share a word
    bits: int = 32
    shuffled: bool = False  # as AWQ does within each word
    less_one: bool = False
    flat: bool = False  # one column, saved as a vector or a scalar

    def saved_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        shape = [rows, columns]
        if self.packed is not None:
            shape[self.packed] = -(-shape[self.packed] * self.bits // 32)
        return tuple(shape[::-1] if self.transposed else shape)

    def slice(self, rows: range, columns: range) -> Slice:
        """What must be read of the file. It starts with a code that starts a word."""
        spans = [rows, columns]
        if self.packed is not None:
            own, (words, codes) = spans[self.packed], _run(self.bits)
            spans[self.packed] = range(own.start // codes * words, -(-own.stop * self.bits // 32))
        return Slice(self.name, rows) if self.flat else Slice(self.name, *(spans[::-1] if self.transposed else spans))

    def read(self, read_saved: Callable[[Slice], np.ndarray], rows: range, columns: range) -> np.ndarray:
        """Packed codes come as uint8."""
        saved = read_saved(self.slice(rows, columns))
        saved = saved[:, None] if self.flat else _turned(saved) if self.transposed else saved
        if self.packed is None:
            return saved
        words, run = saved.view(np.uint32), _run(self.bits)
        if self.less_one and run[0] == 1:  # GPTQModel subtracts from whole words, so a zero borrows from its neighbour
            words = words + np.uint32(0xFFFFFFFF // (2**self.bits - 1))
        if short := -words.shape[self.packed] % run[0]:
            words = np.pad(words, [(0, short * (axis == self.packed)) for axis in (ROWS, COLUMNS)])
        if self.packed == COLUMNS:
            codes = _unpack(words, self.bits)[:, columns.start % run[1] :][:, : len(columns)]
        else:
            codes = _unpack(words.reshape(-1, run[0], len(columns)).swapaxes(1, 2), self.bits).swapaxes(1, 2)
            codes = (codes[:, _AWQ_PLACES] if self.shuffled else codes).reshape(-1, len(columns))
            codes = codes[rows.start % run[1] :][: len(rows)]
        return (codes + 1) % 2**self.bits if self.less_one and run[0] > 1 else codes


def _turned(saved: np.ndarray) -> np.ndarray:
    """A transposed copy, made from as many rows at a time as stay in the processor's cache."""
    turned = np.empty(saved.shape[::-1], saved.dtype)
    for start in range(0, len(saved), _STRIP):
        turned[:, start : start + _STRIP] = saved[start : start + _STRIP].T
    return turned


def _run(bits: int) -> tuple[int, int]:
    """The fewest words that hold a whole number of codes, and that number."""
    return bits // math.gcd(bits, 32), 32 // math.gcd(bits, 32)


def _unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, which has whole runs."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    if bits == 4:
        pairs = data.astype(np.uint16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)
    runs = data.reshape(*data.shape[:-1], -1, bits // math.gcd(bits, 8))
    codes = np.empty((*runs.shape[:-1], 8 // math.gcd(bits, 8)), np.uint8)
    for place in range(codes.shape[-1]):
        byte, shift = divmod(place * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << 8 - shift
        codes[..., place] = code & 2**bits - 1
    return codes.reshape(*data.shape[:-1], -1)
