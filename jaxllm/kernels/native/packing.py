"""Arranges a matrix as the native kernels read it. Imports no JAX, since the planner counts these bytes too."""

import numpy as np

from jaxllm.kernels.formats import BFLOAT16, INT4_OFFSET, INT8, Format, Layout

PANEL = 32  # these mirror kernels.h
FLOAT_CHUNK = 16
STREAMS = 4
PACK_ROWS = 4 * PANEL  # packed at once, to stay in the processor's cache


def packed_shape(layout: Layout) -> tuple[int, int]:
    """In bytes. A matrix is held in whole chunks, each a panel of rows by a few columns."""
    width = layout.format.group if layout.format.quantized else FLOAT_CHUNK
    return -(-layout.rows // PANEL) * -(-layout.columns // width), layout.format.nbytes(PANEL, width)


def pack(encoded: np.ndarray, layout: Layout) -> np.ndarray:
    packed, format = np.empty(packed_shape(layout), np.uint8), layout.format
    panels, scale_dtype = -(-layout.rows // PANEL), format.scale_dtype if format.quantized else np.dtype(np.uint8)
    body, tail = np.split(
        packed.reshape(-1), [packed.size - format.quantized * len(packed) * PANEL * scale_dtype.itemsize]
    )
    streams, scales = body.reshape(STREAMS, panels, -1), tail.view(scale_dtype).reshape(panels, -1, PANEL)
    for row in range(0, layout.rows, PACK_ROWS):
        part, own = encoded[row : row + PACK_ROWS], slice(row // PANEL, (row + PACK_ROWS) // PANEL)
        if format.quantized:
            lines, scales[own] = _block_lines(part, format)
        else:
            lines = _float_lines(part, format)
        for index, stream in enumerate(streams):
            stream[own].view(lines.dtype).reshape(len(lines), -1, lines.shape[2])[...] = lines[:, index::STREAMS]
    return packed


def _panels(rows: np.ndarray, columns: int) -> np.ndarray:
    """[rows, n, ...] -> [panels, PANEL, columns, ...], padded with zeros."""
    padding = [(0, -len(rows) % PANEL), (0, columns - rows.shape[1])] + [(0, 0)] * (rows.ndim - 2)
    if any(after for _, after in padding):
        rows = np.pad(rows, padding)
    return np.ascontiguousarray(rows).reshape(-1, PANEL, *rows.shape[1:])


def _float_lines(weight: np.ndarray, format: Format) -> np.ndarray:
    """[rows, columns] -> unsigned [panels, lines, words]."""
    panels = _panels(weight.view(f"u{weight.itemsize}"), weight.shape[1] + -weight.shape[1] % FLOAT_CHUNK)
    if format == BFLOAT16:  # rows i and i + 16 share a word, so that a shift or a mask widens each
        panels = np.left_shift(panels[:, PANEL // 2 :], 16, dtype=np.uint32) | panels[:, : PANEL // 2]
    return panels.transpose(0, 2, 1)


def _block_lines(blocks: np.ndarray, format: Format) -> tuple[np.ndarray, np.ndarray]:
    """[rows, groups, block bytes] -> codes uint32 [panels, lines, PANEL], scales [panels, groups, PANEL]."""
    scales, words = format.scales_and_words(_panels(blocks, blocks.shape[1]))
    codes = words ^ np.uint32(0x80808080 if format == INT8 else 0)  # x86 multiplies unsigned bytes by signed ones
    scales = scales.transpose(0, 2, 1)
    if format == INT4_OFFSET:  # a chunk's scales, and then its zero points
        scales = np.concatenate([scales & 0xFFFF, scales >> 16], axis=2).astype(np.uint16, order="C").view(np.uint32)
    return codes.reshape(len(codes), PANEL, -1).transpose(0, 2, 1), scales
