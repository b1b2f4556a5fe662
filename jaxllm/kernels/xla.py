"""The kernels in plain XLA: they run on any backend, and are the specification of the fast ones."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.kernels import kv, kv_formats
from jaxllm.kernels.blocks import GROUP, zero_point
from jaxllm.kernels.formats import INT4, INT4_OFFSET, INT8, MXFP4, Format, Layout
from jaxllm.kernels.groups import Product, by_group
from jaxllm.kernels.imported import SYMMETRIC_ZERO
from jaxllm.kernels.interface import Batch, LowRank, Matrix, Scoring

KEY_BLOCK = 256  # keys scored in one turn of attention's loop
QUERY_TILE = 64  # queries that share one gather of keys
TILES_AT_ONCE = 32


@dataclass(frozen=True)
class XlaKernels:
    platform: str
    name: str = "xla"

    def packed(self, layout: Layout) -> tuple[jax.ShapeDtypeStruct, ...]:
        if not layout.format.quantized:
            return (jax.ShapeDtypeStruct((layout.rows, layout.columns), self._held(layout.format.dtype)),)
        rows, groups, _ = layout.format.shape(layout.rows, layout.columns)
        words = jax.ShapeDtypeStruct((rows, groups * layout.format.words), np.uint32)
        return words, jax.ShapeDtypeStruct((rows, groups), layout.format.scale_dtype)

    def pack(self, encoded: np.ndarray, layout: Layout) -> tuple[np.ndarray, ...]:
        """A quantized row holds word 0 of every group, then word 1, and so on. A run of words then lines up with a
        run of scales, so dequantizing is elementwise, which compilers can fuse."""
        if not layout.format.quantized:
            return (np.ascontiguousarray(encoded).view(self._held(encoded.dtype)),)
        scales, words = layout.format.scales_and_words(np.ascontiguousarray(encoded))
        words = np.ascontiguousarray(words.transpose(0, 2, 1)).reshape(len(words), -1)
        return words ^ np.uint32(0x80808080) if layout.format == INT8 else words, np.ascontiguousarray(scales)

    def linear(self, x: jax.Array, weight: Matrix, layer: jax.Array, live: jax.Array) -> jax.Array:
        return self._product_with(weight, x.dtype, layer)(x)

    def grouped(self, x: jax.Array, weight: Matrix, chosen: jax.Array, most: int) -> jax.Array:
        product_with = partial(self._product_with, weight, x.dtype)
        return by_group(x, chosen, most, weight.layout.rows, product_with)

    def low_rank(self, y: jax.Array, x: jax.Array, stack: LowRank, layer: jax.Array, chosen: jax.Array) -> jax.Array:
        """Every token goes through every adapter's A, and keeps its own part. That is little beside the matrix."""
        down, up = (part[layer] for part in (stack.down, stack.up))
        down, up = ((p.view(jnp.bfloat16) if p.dtype == np.uint16 else p).astype(x.dtype) for p in (down, up))
        own = chosen[:, None, None, None] == jnp.arange(len(down))[:, None, None]
        inner = jnp.where(own, einsum("tc,apkc->tapk", x, down), 0).astype(x.dtype)
        ups = jnp.split(up, np.cumsum(stack.widths[:-1], dtype=int).tolist(), axis=2)
        return y + jnp.concatenate([einsum("tak,akr->tr", inner[:, :, p], b) for p, b in enumerate(ups)], axis=1)

    def route(self, logits: jax.Array, k: int, renormalize: bool, live: jax.Array) -> tuple[jax.Array, jax.Array]:
        largest, chosen = lax.top_k(logits, k)
        total = jax.nn.logsumexp(largest if renormalize else logits, axis=1, keepdims=True)
        return chosen, jnp.where(jnp.isnan(logits).any(axis=1, keepdims=True), jnp.nan, jnp.exp(largest - total))

    def mix(self, x: jax.Array, weights: jax.Array, live: jax.Array) -> jax.Array:
        return (x * weights[..., None]).sum(axis=1)

    def take(self, weight: Matrix, layer: jax.Array, ids: jax.Array) -> jax.Array:
        format, columns = weight.layout.format, weight.layout.columns
        values = _values([part[layer, ids] for part in weight.parts], format).astype(jnp.float32)
        if format.quantized and format != INT8:
            values = values.reshape(len(ids), GROUP // 2, 2, -1).swapaxes(1, 2).reshape(values.shape)
        return values if not format.quantized else values.swapaxes(1, 2).reshape(len(ids), -1)[:, :columns]

    def normalize(self, x: jax.Array, eps: float, centred: bool, live: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        x = x - x.mean(axis=-1, keepdims=True) if centred else x
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)

    def swiglu(self, x: jax.Array, live: jax.Array) -> jax.Array:
        gate, up = jnp.split(x, 2, axis=1)
        return jax.nn.silu(gate) * up

    def cache(
        self, layers: int, pages: int, kv_heads: int, page_size: int, head_dim: int, format: str
    ) -> jax.ShapeDtypeStruct:
        dtype = kv_formats.CPU_DTYPES[format] if self.platform == "cpu" else jnp.dtype(format)
        # A key and its value lie side by side: a TPU pads the last dimension to 128, which two heads of 64 fill.
        return jax.ShapeDtypeStruct(
            (layers, pages, kv_heads, page_size, kv_formats.entry_size(format, head_dim)), dtype
        )

    def attention(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        cache: jax.Array,
        layer: jax.Array,
        batch: Batch,
        rotation: jax.Array | None,
        scoring: Scoring,
    ) -> tuple[jax.Array, jax.Array]:
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        if kv_formats.format_of(cache) == "int8":
            q, k = kv.spread(q).astype(q.dtype), kv.spread(k)
        cache = _store(cache, layer, batch, kv.encode(k, v, cache))
        return self.attend(q, cache, layer, batch, scoring), cache

    def attend(self, q: jax.Array, cache: jax.Array, layer: jax.Array, batch: Batch, scoring: Scoring) -> jax.Array:
        """The part of `attention` that reads the cache.

        A step's sequences differ in length, and XLA needs fixed shapes. So each sequence's queries are cut into tiles
        of one size. A tile belongs to one sequence, and so gathers one page table's keys. A loop attends to a fixed
        number of tiles at a time, for as many turns as the step's tiles need.
        """

        def attend_in_tiles(out: jax.Array, lengths: jax.Array, size: int, most_tiles: int) -> jax.Array:
            """Fill the rows of `out` for the sequences whose entry in `lengths` is not zero."""
            at_once = min(-(-len(q) // size), most_tiles, TILES_AT_ONCE)

            def turn(index: jax.Array, out: jax.Array) -> jax.Array:
                sequences, first, count = tiles(batch.starts, lengths, size, index * at_once + jnp.arange(at_once))
                live = jnp.arange(size) < count[:, None]
                tokens = jnp.where(live, first[:, None] + jnp.arange(size), len(q))  # past the end, so it is dropped
                positions = jnp.where(live, batch.positions[tokens], -1)
                found = _attend(q[tokens], positions, cache, layer, batch.page_tables[sequences], scoring)
                return out.at[tokens].set(found.astype(q.dtype), mode="drop")

            tile_count = -(lengths // -size).sum()
            return lax.fori_loop(0, -(-tile_count // at_once), turn, out)

        # Decoding sequences go apart from prompts, so that neither pays for tiles of the other's size.
        lengths = jnp.diff(batch.starts)
        out = attend_in_tiles(jnp.zeros_like(q), jnp.where(lengths == 1, 1, 0), 1, len(lengths))
        if len(q) > 1:
            out = attend_in_tiles(out, jnp.where(lengths > 1, lengths, 0), min(len(q), QUERY_TILE), len(q))
        return out

    def _product_with(self, weight: Matrix, dtype: Any, index: jax.Array) -> Product:
        parts, format = [lax.dynamic_index_in_dim(p, index, keepdims=False) for p in weight.parts], weight.layout.format
        values = _values(parts, format).astype(dtype)

        def product(x: jax.Array) -> jax.Array:
            if format.quantized:
                x = in_packed_order(x, format)
            # For a matmul, a GPU writes `values` out first. It fuses them into a sum, if few tokens use each.
            if self.platform == "gpu" and len(x) <= (1 if format.quantized else 4):
                return (x[:, None].astype(jnp.float32) * values).sum(axis=range(2, x.ndim + 1))
            return einsum("tc,rc->tr", x.reshape(len(x), -1), values.reshape(len(values), -1))

        return product

    def _held(self, dtype: Any) -> np.dtype:
        # XLA:CPU widens a whole 16-bit float array to float32 to touch any part of it, but leaves integers alone.
        dtype = jnp.dtype(dtype)
        return np.dtype(np.uint16) if self.platform == "cpu" and dtype.itemsize == 2 else dtype


def einsum(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT  # float32, never TF32
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)


def in_packed_order(x: jax.Array, format: Format) -> jax.Array:
    """[tokens, columns] -> [tokens, GROUP, groups], where the middle axis counts a group's codes as its words do."""
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % GROUP)))
    halves = x.reshape(len(x), -1, 2, GROUP // 2)
    return (halves if format == INT8 else halves.swapaxes(2, 3)).reshape(len(x), -1, GROUP).swapaxes(1, 2)


def dequantize(words: jax.Array, code: Any, scale_bits: jax.Array, format: Format) -> jax.Array:
    """The float32 weight that code number `code` of each word stands for."""
    if format == MXFP4:
        codes = words >> (code * 4)
        size = codes & 7  # an exponent and one more bit, as in a float32, except for 0 and 0.5
        value = (codes & 8) << 28 | jnp.where(size < 2, size * (126 << 23), (size + 252) << 22)
        scale = scale_bits.astype(jnp.uint32) << 23
        return lax.bitcast_convert_type(value, jnp.float32) * lax.bitcast_convert_type(scale, jnp.float32)
    bits = 8 if format == INT8 else 4
    # 256 + the code, made from its bits: a GPU converts integers to floats more slowly than it reads them.
    raised = lax.bitcast_convert_type(((words >> (code * bits)) & (2**bits - 1)) << 15 | 0x43800000, jnp.float32)
    if format == INT4_OFFSET:
        return (raised - 256 - _half(scale_bits >> 16)) * _half(scale_bits)
    zero = zero_point(scale_bits) if format == INT4 else 128 if format == INT8 else SYMMETRIC_ZERO
    return raised * _half(scale_bits) - (256 + zero) * _half(scale_bits)  # both are exact, and this is one instruction


def _half(bits: jax.Array) -> jax.Array:
    """The float16 in the lowest 16 bits."""
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32)


def _values(parts: list[jax.Array], format: Format) -> jax.Array:
    """[rows, columns], or of a quantized matrix [rows, GROUP, groups], as `in_packed_order` has them."""
    if not format.quantized:
        return lax.bitcast_convert_type(parts[0], format.dtype)
    rows, groups = parts[1].shape
    words = parts[0].reshape(rows, -1, groups)
    values = [dequantize(words, code, parts[1][:, None], format) for code in range(GROUP // words.shape[1])]
    return jnp.stack(values, axis=2).reshape(rows, GROUP, groups)


def rotate(x: jax.Array, rotation: jax.Array) -> jax.Array:
    cos, sin = rotation[:, None, 0], rotation[:, None, 1]
    low, high, rest = jnp.split(x.astype(jnp.float32), [cos.shape[2], 2 * cos.shape[2]], axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1).astype(x.dtype)


def capped(scores: jax.Array, cap: float) -> jax.Array:
    return cap * jnp.tanh(scores / cap) if cap else scores


def _store(cache: jax.Array, layer: jax.Array, batch: Batch, entries: jax.Array) -> jax.Array:
    """Write those of the live tokens."""
    tokens, page_size = jnp.arange(len(entries)), cache.shape[3]
    sequences = jnp.searchsorted(batch.starts[1:], tokens, side="right", method="compare_all")
    pages = jnp.where(
        tokens < batch.starts[-1], batch.page_tables[sequences, batch.positions // page_size], cache.shape[1]
    )
    return cache.at[slots(cache, layer, pages, batch.positions)].set(entries, mode="drop")


def slots(cache: jax.Array, layer: jax.Array, pages: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
    """The index of some tokens in the pool. It names leading dimensions only, or XLA would transpose the pool."""
    return layer, pages[:, None], jnp.arange(cache.shape[2]), positions[:, None] % cache.shape[3]


def tiles(
    starts: jax.Array, lengths: jax.Array, size: int, wanted: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Cut the first `lengths` tokens of the sequences that begin at `starts` into tiles of at most `size` tokens.

    For the tiles `wanted`: the sequence, the first token, and the number of tokens, which is 0 past the last tile.
    """
    needed = -(lengths // -size)
    ends = jnp.cumsum(needed)
    sequences = jnp.searchsorted(ends[:-1], wanted, side="right", method="compare_all")
    skipped = (wanted - (ends - needed)[sequences]) * size
    return sequences, starts[sequences] + skipped, jnp.clip(lengths[sequences] - skipped, 0, size)


def _attend(
    q: jax.Array,  # [tiles, size, heads, head_dim]
    positions: jax.Array,  # [tiles, size]; -1 where empty
    cache: jax.Array,
    layer: jax.Array,
    pages: jax.Array,  # [tiles, max pages]
    scoring: Scoring,
) -> jax.Array:
    """A running softmax over blocks of keys, as far as any of the queries sees."""
    (kv_heads, page_size), head_dim = cache.shape[2:4], q.shape[-1]
    grouped = q.reshape(*positions.shape, kv_heads, -1, head_dim)
    block_pages = min(max(KEY_BLOCK // page_size, 1), pages.shape[1])
    block, slopes, window = block_pages * page_size, scoring.slopes, scoring.window

    def fold(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, out = state
        keys = index * block + jnp.arange(block)
        entries = cache[layer, pages[:, index * block_pages + jnp.arange(block_pages)]]
        k, v = kv.decode(entries.swapaxes(1, 2).reshape(len(q), kv_heads, block, -1), q.dtype)
        distance = (positions[..., None] - keys)[:, :, None, None]
        seen = (distance >= 0) & ((window == 0) | (distance < window))
        v = jnp.where(seen.any(axis=(1, 2, 3))[:, None, :, None], v, 0)  # a stale NaN would survive a weight of 0
        scores = capped(einsum("tqhgd,thkd->tqhgk", grouped, k) * head_dim**-0.5, scoring.cap)
        scores = jnp.where(seen, scores - slopes.reshape(kv_heads, -1, 1) * distance, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        out = out * decay + einsum("tqhgk,thkd->tqhgd", weights.astype(q.dtype), v)
        return new_peak, total * decay + weights.sum(axis=-1, keepdims=True), out

    zeros = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
    start = (zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros(grouped.shape, jnp.float32))
    if scoring.sinks is not None:
        start = zeros + scoring.sinks.reshape(kv_heads, -1, 1), zeros + 1, start[2]
    oldest = jnp.where(positions < 0, positions.max(), positions).min() - window + 1
    first = jnp.where(window == 0, 0, jnp.maximum(oldest, 0)) // block
    _, total, out = lax.fori_loop(first, positions.max() // block + 1, fold, start)
    return (out / jnp.maximum(total, 1)).reshape(q.shape)  # the peak's own weight is 1, so only empty rows have less
