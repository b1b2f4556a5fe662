"""The JAX side of the native kernels: packing, and the calls."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import FLOAT_BYTES, GROUP, Quantized, matrix_bytes
from jaxllm.kernels.interface import Batch, Layout, Matrix
from jaxllm.kernels.native import library

PANEL = 32  # these mirror kernels.h
FLOAT_CHUNK = 16
STREAMS = 4
PAGE = 16
MAX_HEAD_DIM = 512
PACK_ROWS = 4 * PANEL  # packed at once, to stay in the processor's cache


@dataclass(frozen=True)
class NativeKernels:
    path: str  # the instruction set
    threads: int  # for each device
    name: str = "native"

    def anonymous(self) -> "NativeKernels":
        """The same kernels, whose programs do not tell this host from another: the library holds the settings."""
        library.load().jaxllm_set_host(self.path.encode(), self.threads)
        return NativeKernels("", 0)

    def packed(self, layout: Layout) -> tuple[jax.ShapeDtypeStruct, ...]:
        width = FLOAT_CHUNK if layout.format in FLOAT_BYTES else GROUP
        chunks = -(-layout.rows // PANEL) * -(-layout.columns // width)
        return (jax.ShapeDtypeStruct((chunks, matrix_bytes(layout.format, PANEL, width)), np.uint8),)

    def pack(self, weight: np.ndarray | Quantized) -> tuple[np.ndarray, ...]:
        if isinstance(weight, Quantized):
            layout, rows = Layout(weight.format, len(weight.blocks), weight.columns), weight.blocks
        else:
            layout, rows = Layout(weight.dtype.name, *weight.shape), weight
        packed = np.empty(self.packed(layout)[0].shape, np.uint8)
        panels, scale_bytes = -(-len(rows) // PANEL), 0 if layout.format in FLOAT_BYTES else len(packed) * PANEL * 2
        streams, scales = np.split(packed.reshape(-1), [packed.size - scale_bytes])
        streams, scales = streams.reshape(STREAMS, panels, -1), scales.view(np.uint16).reshape(panels, -1, PANEL)
        for row in range(0, len(rows), PACK_ROWS):
            part, own = rows[row : row + PACK_ROWS], slice(row // PANEL, (row + PACK_ROWS) // PANEL)
            if layout.format in FLOAT_BYTES:
                lines = _float_lines(part)
            else:
                lines, scales[own] = _block_lines(part, layout.format)
            for index, stream in enumerate(streams):
                stream[own].view(lines.dtype).reshape(len(lines), -1, lines.shape[2])[...] = lines[:, index::STREAMS]
        return (packed,)

    def linear(self, x: jax.Array, weight: Matrix, layer: jax.Array, live: jax.Array) -> jax.Array:
        call = _call("linear", jax.ShapeDtypeStruct((len(x), weight.layout.rows), np.float32))
        operands = _floats(x), weight.parts[0], _ints(layer), _ints(live)
        return call(*operands, path=self.path, format=_format(weight), threads=np.int32(self.threads))

    def take(self, weight: Matrix, layer: jax.Array, ids: jax.Array) -> jax.Array:
        call = _call("take", jax.ShapeDtypeStruct((len(ids), weight.layout.columns), np.float32))
        operands = weight.parts[0], _ints(layer), _ints(ids)
        return call(*operands, path=self.path, format=_format(weight), rows=np.int32(weight.layout.rows))

    def cache(
        self, layers: int, pages: int, kv_heads: int, page_size: int, head_dim: int, exact: bool
    ) -> jax.ShapeDtypeStruct:
        if page_size != PAGE or not 2 <= head_dim <= MAX_HEAD_DIM:
            raise InvalidArgument(
                f"the native kernels need pages of {PAGE} tokens and a head_dim from 2 to {MAX_HEAD_DIM}; "
                f"got {page_size} and {head_dim}. Use kernels='xla'"
            )
        return jax.ShapeDtypeStruct((layers, pages, kv_heads, 2, PAGE * head_dim), np.float32 if exact else np.uint16)

    def attention(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        cache: jax.Array,
        layer: jax.Array,
        batch: Batch,
        rotation: jax.Array | None,
        slopes: jax.Array,
        window: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        results = jax.ShapeDtypeStruct(q.shape, np.float32), jax.ShapeDtypeStruct(cache.shape, cache.dtype)
        out, cache = _call("attention", results, input_output_aliases={3: 1})(
            *map(_floats, (q, k, v)),
            cache,
            *map(_ints, (layer, batch.starts, batch.positions, batch.pages)),
            _floats(np.zeros(0) if rotation is None else rotation),
            _floats(slopes),
            _ints(window),
            path=self.path,
            threads=np.int32(self.threads),
        )
        return out.astype(q.dtype), cache

    def sample(self, logits: jax.Array, *tables: jax.Array, width: int) -> jax.Array:
        """The twin of `jaxllm.runner.sampler.sample_xla`. `width` is that of a SAMPLE."""
        call = _call("sample", jax.ShapeDtypeStruct((len(logits), width), np.int32))
        return call(logits, *map(_ints, tables), path=self.path, threads=np.int32(self.threads))


def _call(name: str, results: Any, **options: Any) -> Any:
    return jax.ffi.ffi_call(_register(f"jaxllm_{name}"), results, vmap_method="sequential", **options)


@functools.cache
def _register(target: str) -> str:
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library.load(), target)), platform="cpu")
    return target


def _floats(value: Any) -> jax.Array:
    return jnp.asarray(value, jnp.float32)


def _ints(value: Any) -> jax.Array:
    return jnp.asarray(value, jnp.int32)


def _format(weight: Matrix) -> np.int32:
    return np.int32(library.FORMATS.index(weight.layout.format))


def _panels(rows: np.ndarray, columns: int) -> np.ndarray:
    """[rows, n, ...] -> [panels, PANEL, columns, ...], padded with zeros."""
    padding = [(0, -len(rows) % PANEL), (0, columns - rows.shape[1])] + [(0, 0)] * (rows.ndim - 2)
    if any(after for _, after in padding):
        rows = np.pad(rows, padding)
    return np.ascontiguousarray(rows).reshape(-1, PANEL, *rows.shape[1:])


def _float_lines(weight: np.ndarray) -> np.ndarray:
    """[rows, columns] -> unsigned [panels, lines, words]."""
    panels = _panels(weight.view(f"u{weight.itemsize}"), weight.shape[1] + -weight.shape[1] % FLOAT_CHUNK)
    if weight.dtype.name == "bfloat16":  # rows i and i + 16 share a word, so that a shift or a mask widens each
        panels = np.left_shift(panels[:, PANEL // 2 :], 16, dtype=np.uint32) | panels[:, : PANEL // 2]
    return panels.transpose(0, 2, 1)


def _block_lines(blocks: np.ndarray, format: str) -> tuple[np.ndarray, np.ndarray]:
    """[rows, groups, block bytes] -> codes uint32 [panels, lines, PANEL], scales uint16 [panels, groups, PANEL]."""
    blocks = _panels(blocks, blocks.shape[1])
    # x86 multiplies unsigned bytes by signed ones.
    codes = blocks[..., 2:].view(np.uint32) ^ np.uint32(0x80808080 if format == "int8" else 0)
    return codes.reshape(len(codes), PANEL, -1).transpose(0, 2, 1), blocks.view(np.uint16)[..., 0].transpose(0, 2, 1)
