"""Paged attention that reads only the pages that its queries see.

One program takes one KV head, and one tile of a sequence's tokens with all the query heads that share that KV head.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jaxllm.kernels import kv
from jaxllm.kernels.interface import Batch, Scoring
from jaxllm.kernels.xla import capped, einsum, tiles

_PROGRAMS = 1024  # several for each multiprocessor; with fewer, each context is split too
_MAX_SPLITS = 32
_TILE_BYTES = 1 << 14  # of keys; with the values, the queries and two stages, it fits 99 kB of shared memory
_LOWEST = float(jnp.finfo(jnp.float32).min)


def tile_rows(tokens: int) -> int:
    """Queries in a tile, counting each head. Decoding is bound by memory at any of these; prompts want the most."""
    return 16 if tokens <= 16 else 64 if tokens <= 256 else 128


@functools.partial(jax.jit, static_argnames="interpret")
def paged_attention(
    q: jax.Array,
    cache: jax.Array,
    layer: jax.Array,
    batch: Batch,
    scoring: Scoring,
    interpret: bool,
    lengths: jax.Array | None = None,
) -> jax.Array:
    """`lengths` can leave sequences out. The outputs of their tokens are then undefined."""
    lengths = jnp.diff(batch.starts) if lengths is None else lengths
    (tokens, heads, head_dim), (kv_heads, page_size) = q.shape, cache.shape[2:4]
    width, group = max(pl.next_power_of_2(head_dim), 16), heads // kv_heads
    keys = min(max(_TILE_BYTES // (width * max(q.dtype.itemsize, cache.dtype.itemsize)), 16), 64)
    rows = max(min(tile_rows(tokens), 2 * keys), pl.next_power_of_2(group))
    size, sequences = rows // group, len(batch.page_tables)
    count = min(tokens, sequences + (tokens - 1) // size)
    splits = min(
        max(_PROGRAMS // (count * kv_heads), 1), _MAX_SPLITS, pl.cdiv(batch.page_tables.shape[1] * page_size, keys)
    )
    table = jnp.stack(tiles(batch.starts, lengths, size, jnp.arange(count)))
    whole, scalars = splits == 1 and scoring.sinks is None, (jnp.int32(layer), jnp.int32(scoring.window))
    parts, weights = pl.pallas_call(
        functools.partial(_kernel, block=(rows, keys, width), cap=scoring.cap),
        out_shape=(
            jax.ShapeDtypeStruct((splits, *q.shape), q.dtype if whole else jnp.float32),
            jax.ShapeDtypeStruct((splits, tokens, heads, 1), jnp.float32),
        ),
        grid=(kv_heads, splits, count),
        compiler_params=plt.CompilerParams(num_warps=8 if rows > 64 else 4, num_stages=3),
        interpret=interpret,
        name="paged_attention",
    )(*scalars, table, batch.positions, batch.page_tables, scoring.slopes, q, cache)
    if scoring.sinks is not None:  # a sink is one more part, of zeros
        weights = jnp.concatenate([weights, jnp.broadcast_to(scoring.sinks[:, None], (1, tokens, heads, 1))])
    out = parts[0] if whole else (parts * jax.nn.softmax(weights, axis=0)[:splits]).sum(axis=0)
    return jnp.where(jnp.arange(tokens)[:, None, None] < batch.starts[-1], out, 0).astype(q.dtype)  # others: unwritten


def _kernel(*refs: jax.Ref, block: tuple[int, int, int], cap: float) -> None:
    layer_ref, window_ref, table_ref, positions_ref, pages_ref, slopes_ref, q_ref, cache_ref, out_ref, log_ref = refs
    kv_head, split, tile = (pl.program_id(axis) for axis in range(3))
    sequence, first, count = (table_ref[field, tile] for field in range(3))
    head_dim, page_size, group = q_ref.shape[2], cache_ref.shape[3], q_ref.shape[1] // cache_ref.shape[2]

    @pl.when(count > 0)
    def _() -> None:
        layer, start = layer_ref[...], positions_ref[first]
        stop = start + count
        window = jnp.where(window_ref[...] == 0, stop, window_ref[...])
        oldest = jnp.maximum(start - window + 1, 0)
        rows, dims = jnp.arange(block[0])[:, None], jnp.arange(block[2])[None]
        offsets, heads = lax.div(rows, group), kv_head * group + lax.rem(rows, group)
        live = offsets < count
        q = plt.load(q_ref.at[first + offsets, heads, dims], mask=live & (dims < head_dim), other=0)
        slopes = slopes_ref[heads]

        def fold(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            peak, total, out = state
            keys = oldest + index * block[1] + jnp.arange(block[1])
            column = keys[:, None]
            pages = plt.load(pages_ref.at[sequence, lax.div(column, page_size)], mask=column < stop, other=0)
            held = (column < stop) & (dims < head_dim)  # what lies past the sequence's end may be NaN
            place = layer, pages, kv_head, lax.rem(column, page_size)
            k, v = (plt.load(cache_ref.at[*place, at + dims], mask=held, other=0) for at in (0, head_dim))
            scale_bytes = range(2 * head_dim, cache_ref.shape[4])  # only int8 has any
            scales = [plt.load(cache_ref.at[*place, at], mask=column < stop, other=0) for at in scale_bytes]
            k, v = kv.floats(k, q.dtype, *scales[:2]), kv.floats(v, q.dtype, *scales[2:])
            distance = start + offsets - keys[None]
            scores = capped(einsum("qd,kd->qk", q, k) * head_dim**-0.5, cap) - slopes * distance
            scores = jnp.where((distance >= 0) & (distance < window), scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
            out = out * decay[:, None] + einsum("qk,kd->qd", weights.astype(q.dtype), v)
            return new_peak, total * decay + weights.sum(axis=1), out

        blocks = pl.cdiv(stop - oldest, block[1])
        share = pl.cdiv(blocks, len(out_ref))
        zeros = jnp.zeros(block[0], jnp.float32)
        state = zeros + _LOWEST, zeros, jnp.zeros(q.shape, jnp.float32)
        peak, total, out = lax.fori_loop(split * share, jnp.minimum((split + 1) * share, blocks), fold, state)
        total = jnp.maximum(total, 1)  # the peak's own weight is 1, so only a row that saw nothing has less
        place = split, first + offsets, heads
        plt.store(out_ref.at[*place, dims], (out / total[:, None]).astype(out_ref.dtype), mask=live & (dims < head_dim))
        plt.store(log_ref.at[*place, 0], (peak + jnp.log(total))[:, None], mask=live)
