"""Rounds a matrix to int4 blocks so that its outputs, not its weights, stay close. Imports no JAX.

Columns are rounded one after another, and those still to come make up for each one's miss, as far as their inputs
are correlated with its own. That is GPTQ's method. A group's scale and zero point are chosen when its turn comes: it
is rounded on every trial grid, feedback included, and keeps the one that adds least to the outputs' error.
"""

import numpy as np

from jaxllm.base.host import usable_cores
from jaxllm.kernels.blocks import GROUP, zero_point
from jaxllm.kernels.native import library

BLOCK = 8 * GROUP  # columns that take the misses of all before them in one matrix product
# As in `blocks.TRIALS`, but many more: a grid may do well to clip weights that matter little, or to hit one exactly.
TRIALS = np.array([(0.84 + 0.016 * step, shift) for step in range(18) for shift in range(-2, 3)], np.float32)


def round_columns(values: np.ndarray, shares: np.ndarray, importance: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The blocks of a matrix, from float32 `values` [columns, rows], which are overwritten.

    Row i of `values` is column `order[i]` of the matrix, and a group's columns stay together. It takes away
    `shares[i, j]` of the miss of each j < i, and the square of its own miss then costs `importance[i]`.
    """
    try:
        library.load()
        round_block = _round_block_natively
    except library.NotBuilt:
        round_block = _round_block
    columns, rows = values.shape
    scales, codes = np.empty((rows, columns // GROUP), np.uint16), np.empty((rows, columns), np.uint8)
    for start in range(0, columns, BLOCK):
        own = slice(start, start + BLOCK)
        values[own] -= shares[own, :start] @ values[:start]
        found = round_block(values[own], np.ascontiguousarray(shares[own, own]), importance[own])
        scales[:, order[own][::GROUP] // GROUP], codes[:, own] = found
    halves = codes.take(np.argsort(order), axis=1).reshape(rows, -1, 2, GROUP // 2)
    return np.concatenate([scales[..., None].view(np.uint8), halves[:, :, 0] | halves[:, :, 1] << 4], axis=2)


def _round_block_natively(values: np.ndarray, shares: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, ...]:
    columns, rows = values.shape
    scales, codes = np.empty((rows, columns // GROUP), np.uint16), np.empty((rows, columns), np.uint8)
    arrays = (array.ctypes for array in (values, shares, importance, TRIALS, scales, codes))
    library.load().jaxllm_feed_back(library.chosen_path().encode(), *arrays, rows, columns, len(TRIALS), usable_cores())
    return scales, codes


def _round_block(values: np.ndarray, shares: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, ...]:
    """The scales' bits [rows, groups] and the codes [rows, columns]. `values` become what their rounding missed.

    The native twin repeats these float32 operations exactly, in this order.
    """
    scales, codes = [], []
    for first in range(0, len(values), GROUP):
        own = slice(first, first + GROUP)
        group = values[own], shares[own, own], importance[own]
        grids = _grids(values[own])
        best = np.take_along_axis(grids, _attempt(*group, grids)[2].argmin(axis=0)[None], axis=0)
        found, misses, _ = _attempt(*group, best)
        values[own] = misses[:, 0]
        for column in range(first, own.stop):
            values[own.stop :] -= shares[own.stop :, column, None] * values[column]
        scales.append(best)
        codes.append(found[:, 0])
    return np.concatenate(scales).T, np.concatenate(codes).T


def _grids(x: np.ndarray) -> np.ndarray:
    """The scale's bits for each trial and row. Its sign turns the longer side of the grid up or down."""
    low, high = x.min(axis=0, initial=0), x.max(axis=0, initial=0)
    plain = np.maximum((high - low) / 15, np.maximum(high, -low) / 11.25)
    centre = (high + low) * 2 / np.maximum(plain, 1e-30)
    factors, shifts = TRIALS.T[..., None]
    quarters = (centre / factors + shifts).clip(-15, 15)
    bits = (plain * factors).clip(max=65504).astype(np.float16).view(np.uint16)
    return bits & 0x7FF0 | (quarters < 0).astype(np.uint16) << 15 | np.rint(abs(quarters)).astype(np.uint16)


def _attempt(x: np.ndarray, shares: np.ndarray, importance: np.ndarray, bits: np.ndarray) -> tuple[np.ndarray, ...]:
    """One group on the grids `bits` [trials, rows]: its codes and misses [GROUP, trials, rows], and their errors."""
    scale, zero = bits.view(np.float16).astype(np.float32), zero_point(bits)
    inverse = np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)
    misses = np.repeat(x[:, None], len(bits), axis=1)
    codes, errors = np.empty(misses.shape, np.uint8), np.zeros_like(scale)
    for i, value in enumerate(misses):
        codes[i] = code = np.rint((value * inverse + zero).clip(0, 15))
        value -= (code - zero) * scale
        errors += value * value * importance[i]
        misses[i + 1 :] -= shares[i + 1 :, i, None, None] * value
    return codes, misses, errors
