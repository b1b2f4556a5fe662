"""Paged attention that reads only the pages that its queries see.

A block takes one KV head, and a tile of one sequence's *rows*: its tokens, each with all the query heads that share
that KV head. In a small step its four warps have the same 16 rows, and take turns along the context. In a large one
they have 16 rows each, and read the same keys.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.kernels import kv
from jaxllm.kernels.interface import SMALL_STEP, Batch, Scoring
from jaxllm.kernels.pallas.warps import BLOCKS, LOAD_BYTES, SIDE, TILE, Warps, Write, run_length, warps_for
from jaxllm.kernels.xla import capped, tiles

_MAX_SPLITS = 32
_LOWEST = float(jnp.finfo(jnp.float32).min)


@functools.partial(jax.jit, static_argnames=("interpret", "blocks"))
def paged_attention(
    q: jax.Array,
    cache: jax.Array,
    layer: jax.Array,
    batch: Batch,
    scoring: Scoring,
    interpret: bool,
    lengths: jax.Array | None = None,
    blocks: int = BLOCKS,
) -> jax.Array:
    """`lengths` can leave sequences out. The outputs of their tokens are then undefined."""
    lengths = jnp.diff(batch.starts) if lengths is None else lengths
    (tokens, heads, _), (kv_heads, page_size) = q.shape, cache.shape[2:4]
    group, (sequences, pages) = heads // kv_heads, batch.page_tables.shape
    size = SIDE if tokens <= SMALL_STEP else TILE[0]
    count, sharing = min(tokens * -(-group // size), sequences + (tokens * group - 1) // size), TILE[0] // size
    splits = min(max(blocks // (count * kv_heads), 1), _MAX_SPLITS, -(-pages * page_size // (sharing * SIDE)))
    table = jnp.stack(tiles(batch.starts * group, lengths * group, size, jnp.arange(count)))
    parts, scalars = splits * sharing, jnp.stack([jnp.int32(layer), jnp.int32(scoring.window)])
    whole = parts == 1 and scoring.sinks is None
    outputs = (
        jax.ShapeDtypeStruct((parts, *q.shape), q.dtype if whole else jnp.float32),
        jax.ShapeDtypeStruct((parts, tokens, heads, 1), jnp.float32),
    )
    inputs = scalars, table, batch.positions, batch.page_tables, scoring.slopes, q, cache
    kernel = functools.partial(_kernel, parts=parts, sharing=sharing, cap=scoring.cap)
    found, weights = warps_for(interpret).launch(kernel, "paged_attention", (splits, kv_heads, count), outputs, *inputs)
    if scoring.sinks is not None:  # a sink is one more part, of zeros
        weights = jnp.concatenate([weights, jnp.broadcast_to(scoring.sinks[:, None], (1, tokens, heads, 1))])
    out = found[0] if whole else (found * jax.nn.softmax(weights, axis=0)[:parts]).sum(axis=0)
    return jnp.where(jnp.arange(tokens)[:, None, None] < batch.starts[-1], out, 0).astype(q.dtype)  # others: unwritten


def _kernel(
    warps: Warps, place: tuple[jax.Array, ...], *inputs: jax.Array, parts: int, sharing: int, cap: float
) -> list[Write]:
    """A running softmax over 16 keys at a time. Places past an edge read the last inside it, and get no weight."""
    (split, kv_head, tile), (scalars, table, positions, page_tables, slopes, q, cache) = place, inputs
    (layer, window), (sequence, first, count) = (scalars[0], scalars[1]), (table[field, tile] for field in range(3))
    head_dim, (page_size, entry), group = q.shape[2], cache.shape[3:], q.shape[1] // cache.shape[2]
    run = run_length(LOAD_BYTES // max(q.dtype.itemsize, cache.dtype.itemsize), head_dim, entry)
    chunks, (warp, row), column = range(0, head_dim, SIDE * run), warps.warp_and_row(), warps.iota(1)

    first = jnp.where(count > 0, first, 0)
    last, offset = first + jnp.maximum(count - 1, 0), row if sharing > 1 else warps.iota(0)
    token = _div(jnp.minimum(first + offset, last), group)
    head = kv_head * group + jnp.minimum(first + offset, last) - token * group
    (position,), (slope,) = warps.load(positions, [token]), warps.load(slopes, [head])
    newest = positions[_div(last, group)]
    window = jnp.where(window == 0, newest + 1, window)
    oldest = jnp.maximum(positions[_div(first, group)] - window + 1, 0)

    def dims(runs: jax.Array) -> list[jax.Array]:
        return [jnp.minimum(chunk + runs * run, head_dim - run) for chunk in chunks]

    queries = [
        jnp.where(chunk + warps.runs() * run < head_dim, values, 0)
        for chunk, own in zip(chunks, dims(warps.runs()), strict=True)
        for values in warps.load(q, (token, head, own), run)
    ]

    def read(keys: jax.Array, runs: jax.Array, half: int) -> list[jax.Array]:
        """Of keys if `half` is 0, and of values if it is 1: a tile for each place in a run, for each chunk."""
        keys = jnp.minimum(keys, newest)
        page = _div(keys, page_size)
        place = layer, *warps.load(page_tables, (sequence, page)), kv_head, keys - page * page_size
        scale = warps.load(cache, (*place, 2 * (head_dim + half)), 2) if entry > 2 * head_dim else ()  # only of int8
        held = [x for own in dims(runs) for x in warps.load(cache, (*place, half * head_dim + own), run)]
        return [kv.floats(x, q.dtype, *scale) for x in held]

    part = split * sharing + (warp if sharing > 1 else 0)

    def fold(turn: jax.Array, state: tuple) -> tuple:
        peak, total, outs = state
        start = oldest + (turn * parts + part) * SIDE
        keys, values = read(start + row, warps.runs(), 0), read(start + column, row, 1)  # the values are transposed
        scores, distance = warps.full(0), position - (start + column)
        for query, key in zip(queries, keys, strict=True):
            scores = warps.dot(scores, query, key)
        scores = capped(scores * head_dim**-0.5, cap) - slope * distance.astype(jnp.float32)
        scores = jnp.where((distance >= 0) & (distance < window), scores, -jnp.inf)
        new_peak = jnp.maximum(peak, warps.across(jnp.max, scores))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        outs = [warps.dot(out * decay, weights.astype(q.dtype), v) for out, v in zip(outs, values, strict=True)]
        return new_peak, total * decay + weights, outs

    turns = jnp.where(count > 0, _div(newest - oldest + (parts - split * sharing) * SIDE, parts * SIDE), 0)
    state = warps.full(_LOWEST), warps.full(0), [warps.full(0) for _ in queries]
    peak, total, outs = lax.fori_loop(0, turns, fold, state)
    total = jnp.maximum(warps.across(jnp.sum, total), 1)  # the peak's weight is 1: only a row that saw nothing has less
    live, share = offset < count, 1 / total
    places = [chunk + column * run + within for chunk in chunks for within in range(run)]
    writes = [
        Write(0, (part, token, head, at), out * share, live & (at < head_dim))
        for at, out in zip(places, outs, strict=True)
    ]
    return [*writes, Write(1, (part, token, head, 0), peak + jnp.log(total), live & (column == 0))]


def _div(x: jax.Array, by: int) -> jax.Array:
    """Of what is not negative, which a card divides sooner."""
    return lax.div(x.astype(jnp.uint32), jnp.uint32(by)).astype(jnp.int32)
