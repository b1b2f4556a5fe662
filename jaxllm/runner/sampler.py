"""Chooses tokens on the device, without sorting the vocabulary.

A draw depends only on the row's logits, seed and position, so it is the same in any batch and on any mesh.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.engine.sampling import MAX_LOGPROBS
from jaxllm.engine.step import ADJUSTMENT, ROW, SAMPLE
from jaxllm.kernels.interface import Kernels
from jaxllm.kernels.native.kernels import NativeKernels
from jaxllm.runner.packet import ADJUSTMENT_CHUNK, columns

Table = Mapping[str, jax.Array]  # the columns of a ROW table

SAMPLE_WIDTH = SAMPLE.itemsize // 4
_BLOCK = 256  # the vocabulary is searched in two levels: for a block, then within it
_MAX_REJECTIONS = 64
_TURNS = 8  # without a loop. Rejections are about Poisson(-log(top_p)), so at 0.5, under one row in 10**6 needs more
_RADIX_BITS = 4
_NAN_BITS = 0x7FC00000


def sample(kernels: Kernels, platform: str, logits: jax.Array, *tables: jax.Array) -> jax.Array:
    """`sample_xla`, or its native twin, which is ten times as fast and needs no compiling."""
    if isinstance(kernels, NativeKernels):
        return kernels.sample(logits, *tables, width=SAMPLE_WIDTH)
    return sample_xla(logits, *tables, at_once=1 if platform == "cpu" else len(logits))  # a CPU pays for padding rows


def sample_xla(
    logits: jax.Array,  # float32 [rows, vocab]
    table: jax.Array,  # int32 [rows, fields of ROW]
    positions: jax.Array,  # [rows]
    adjustments: jax.Array,  # int32 [entries, fields of ADJUSTMENT]
    offsets: jax.Array,  # [rows + 1]: where each row's adjustments start
    masks: jax.Array,  # int32 [masks, words]
    live: jax.Array,
    *,
    at_once: int,
) -> jax.Array:
    """int32 [rows, SAMPLE_WIDTH]: a SAMPLE for each of the `live` rows, worked out `at_once` rows at a time."""
    rows = columns(table, ROW) | {"position": positions}

    def some(index: jax.Array, samples: jax.Array) -> jax.Array:
        first = index * at_once
        raw = lax.dynamic_slice_in_dim(logits, first, at_once)
        own = {name: lax.dynamic_slice_in_dim(column, first, at_once) for name, column in rows.items()}
        blocks = _adjust_in_chunks(_whole_blocks(raw), adjustments, first, offsets[first], offsets[first + at_once])
        blocks = lax.cond((own["mask"] > 0).any(), partial(_mask, masks, own["mask"]), lambda same: same, blocks)
        tokens = _choose(blocks, own, raw.shape[1], _draw_if_any)
        scores = lax.cond(
            (own["logprobs"] >= 0).any(),
            lambda: _scores(raw, tokens, *lax.top_k(raw, min(MAX_LOGPROBS, raw.shape[1]))),
            lambda: jnp.zeros((at_once, SAMPLE_WIDTH - 1), jnp.int32),
        )
        return lax.dynamic_update_slice_in_dim(samples, _samples(raw, tokens, scores), first, 0)

    samples = jnp.zeros((len(logits), SAMPLE_WIDTH), jnp.int32)
    return (
        some(jnp.int32(0), samples) if at_once == len(logits) else lax.fori_loop(0, -(-live // at_once), some, samples)
    )


def sample_branchless(
    logits: jax.Array,
    table: jax.Array,
    positions: jax.Array,
    adjustments: jax.Array,
    offsets: jax.Array,
    masks: jax.Array,
    *,
    ranks: bool,
) -> jax.Array:
    """`sample_xla` with no branch or loop, whose conditions a GPU's host would have to read.

    It is several times cheaper without `ranks`, and then only for rows of which `needs_ranks` is false.
    """
    rows = columns(table, ROW) | {"position": positions}
    blocks = _adjust(_whole_blocks(logits), adjustments, jnp.arange(len(adjustments)) < offsets[-1], 0)
    tokens = _choose(_mask(masks, rows["mask"], blocks), rows, logits.shape[1], partial(_draw_branchless, ranks))
    top = _likeliest(logits) if ranks else (logits[:, :0], table[:, :0])
    return _samples(logits, tokens, _scores(logits, tokens, *top))


def needs_ranks(rows: np.ndarray) -> bool:
    """Whether any row of a ROW table depends on the order of its logits."""
    return bool(((rows["logprobs"] > 0) | _is_random(rows) & ((rows["top_k"] > 0) | (rows["top_p"] < 1))).any())


def _is_random(rows: Table | np.ndarray) -> Any:
    return (rows["temperature"] > 1e-8) & (rows["target"] < 0)


def _whole_blocks(logits: jax.Array) -> jax.Array:
    return jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % _BLOCK)), constant_values=-jnp.inf)


def _adjust_in_chunks(
    logits: jax.Array, table: jax.Array, first_row: jax.Array, start: jax.Array, stop: jax.Array
) -> jax.Array:
    def chunk(index: jax.Array, logits: jax.Array) -> jax.Array:
        first = start + index * ADJUSTMENT_CHUNK
        live = first + jnp.arange(ADJUSTMENT_CHUNK) < stop
        return _adjust(logits, lax.dynamic_slice_in_dim(table, first, ADJUSTMENT_CHUNK), live, first_row)

    return lax.fori_loop(0, -((start - stop) // ADJUSTMENT_CHUNK), chunk, logits)


def _adjust(logits: jax.Array, table: jax.Array, live: jax.Array, first_row: jax.Array | int) -> jax.Array:
    entry = columns(table, ADJUSTMENT)
    row = jnp.where(live, entry["row"] - first_row, len(logits))
    old = logits[row, entry["token"]]
    new = jnp.where(old > 0, old / entry["shrink"], old * entry["shrink"]) + entry["add"]
    return logits.at[row, entry["token"]].set(new, mode="drop")


def _mask(masks: jax.Array, which: jax.Array, logits: jax.Array) -> jax.Array:
    words = jnp.where(which[:, None] > 0, masks[which - 1], -1)
    words = jnp.pad(words, ((0, 0), (0, logits.shape[1] // 32 - words.shape[1])))
    allowed = words[:, :, None] >> jnp.arange(32, dtype=jnp.int32) & 1
    return jnp.where(allowed.reshape(logits.shape) == 1, logits, -jnp.inf)


def _choose(logits: jax.Array, rows: Table, vocab: int, draw: Callable[..., jax.Array]) -> jax.Array:
    """A token for each row. From here on, logits are [rows, blocks, _BLOCK]."""
    logits = logits.reshape(len(logits), -1, _BLOCK)
    peaks = logits.max(axis=2)
    block = peaks.argmax(axis=1).astype(jnp.int32)
    best = block * _BLOCK + _pick(logits, block).argmax(axis=1).astype(jnp.int32)
    tokens = draw(logits, peaks, best, _is_random(rows), rows)
    return jnp.where(rows["target"] >= 0, rows["target"], jnp.minimum(tokens, vocab - 1))


def _draw_if_any(logits: jax.Array, peaks: jax.Array, best: jax.Array, random: jax.Array, rows: Table) -> jax.Array:
    return lax.cond(random.any(), lambda: _draw(logits, peaks.max(axis=1), best, random, rows), lambda: best)


def _draw(logits: jax.Array, peak: jax.Array, best: jax.Array, random: jax.Array, rows: Table) -> jax.Array:
    """Draw by rejection: a token outside top_p rules out itself and all that are less likely, and we draw again."""
    weights = _weights(logits, peak, random, rows)
    floor = _kth_largest(logits, jnp.where(random, rows["top_k"], 0))

    def attempt(state: tuple) -> tuple:
        turn, tokens, pending, rejected = state
        token, value = _propose(logits, weights, floor, rejected, rows, turn)

        def outside() -> jax.Array:
            above = jnp.where(logits > _each(value), weights, 0).sum(axis=(1, 2))
            return limited & (above > 0) & (above >= rows["top_p"] * _mass(logits, weights, floor))

        limited = pending & (rows["top_p"] < 1)
        again = lax.cond(limited.any(), outside, lambda: limited)
        return turn + 1, jnp.where(pending & ~again, token, tokens), again, value

    start = (jnp.int32(0), best, random, jnp.full_like(peak, -jnp.inf))
    return lax.while_loop(lambda state: state[2].any() & (state[0] < _MAX_REJECTIONS), attempt, start)[1]


def _draw_branchless(
    ranks: bool, logits: jax.Array, peaks: jax.Array, tokens: jax.Array, pending: jax.Array, rows: Table
) -> jax.Array:
    """The first turns of `_draw`. The last of them draws from within top_p, so the distribution is still exact."""
    weights, turns = _weights(logits, peaks.max(axis=1), pending, rows), _TURNS if ranks else 1
    floor = nucleus = rejected = jnp.full(len(logits), -jnp.inf)
    if ranks:
        floor = jnp.where(rows["top_k"] > 0, _threshold(logits, jnp.ones_like(logits), rows["top_k"]), floor)
        kept, share = jnp.where(logits >= _each(floor), logits, -jnp.inf), rows["top_p"] * _mass(logits, weights, floor)
        nucleus = jnp.where(rows["top_p"] < 1, jnp.maximum(_threshold(kept, weights, share), floor), floor)
    for turn, number in enumerate(lax.optimization_barrier([*map(jnp.int32, range(turns))])):
        token, rejected = _propose(logits, weights, floor if turn < turns - 1 else nucleus, rejected, rows, number)
        tokens, pending = jnp.where(pending, token, tokens), pending & (rejected < nucleus)
    return tokens


def _weights(logits: jax.Array, peak: jax.Array, random: jax.Array, rows: Table) -> jax.Array:
    return jnp.exp((logits - _each(peak)) / _each(jnp.where(random, rows["temperature"], 1)))


def _mass(logits: jax.Array, weights: jax.Array, floor: jax.Array) -> jax.Array:
    return jnp.where(logits >= _each(floor), weights, 0).sum(axis=(1, 2))


@partial(jax.jit, inline=True)
def _propose(
    logits: jax.Array, weights: jax.Array, floor: jax.Array, rejected: jax.Array, rows: Table, turn: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A token and its logit, from those that reach `floor` and min_p, and exceed `rejected`."""
    allowed = (logits >= _each(floor)) & (logits > _each(rejected)) & (weights >= _each(rows["min_p"]))
    candidates = jnp.where(allowed, weights, 0)
    block = _race(candidates.sum(axis=2), rows, 2 * turn)
    within = _race(_pick(candidates, block), rows, 2 * turn + 1)
    return block * _BLOCK + within, _pick(_pick(logits, block), within)


def _kth_largest(logits: jax.Array, k: jax.Array) -> jax.Array:
    """A threshold that the k largest of each row, and their ties, reach; -inf where k is 0. Found bit by bit."""

    def refine(state: tuple) -> tuple:
        bit, key, pending = state
        count = (logits >= _each(_as_float(key | bit))).astype(jnp.float32).sum(axis=(1, 2))
        return bit >> 1, jnp.where(pending & (count >= k), key | bit, key), pending & (count != k)

    start = (jnp.uint32(1 << 31), jnp.zeros(k.shape, jnp.uint32), k > 0)
    key = lax.while_loop(lambda state: state[2].any() & (state[0] > 0), refine, start)[1]
    return jnp.where(key == 0, -jnp.inf, _as_float(key))


def _threshold(logits: jax.Array, weights: jax.Array, goal: jax.Array) -> jax.Array:
    """The highest that logits with `goal` of the weight, and more than none, reach; else -inf. Found digit by digit."""

    def refine(key: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        tried = key[:, None] | jnp.arange(1 << _RADIX_BITS, dtype=jnp.uint32) << shift
        reached = logits[..., None] >= _as_float(tried)[:, None, None]  # digits last, so they share a logit's reading
        masses = jnp.where(reached, weights[..., None], 0).sum(axis=(1, 2))
        return jnp.where((masses > 0) & (masses >= goal[:, None]), tried, key[:, None]).max(axis=1), None

    shifts = jnp.array(range(32 - _RADIX_BITS, -1, -_RADIX_BITS), jnp.uint32)
    key, _ = lax.scan(refine, jnp.zeros(len(logits), jnp.uint32), shifts, unroll=True)
    return jnp.where(key == 0, -jnp.inf, _as_float(key))


def _as_float(key: jax.Array) -> jax.Array:
    """Unsigned keys are ordered as their floats are."""
    return lax.bitcast_convert_type(jnp.where(key >> 31 == 1, key ^ jnp.uint32(1 << 31), ~key), jnp.float32)


def _race(weights: jax.Array, rows: Table, stream: jax.Array) -> jax.Array:
    """An index for each row, in proportion to `weights`: the winner of a race of exponential clocks.

    Unlike a search of the cumulative sum, this seldom changes its answer when the weights are rounded differently.
    """
    key = jnp.zeros(len(weights), jnp.uint32)
    for word in (rows["seed_low"], rows["seed_high"], rows["position"], stream):
        key = _mix(key ^ word.astype(jnp.uint32)) + jnp.uint32(0x9E3779B9)
    bits = _mix(_mix(key[:, None] ^ jnp.arange(weights.shape[1], dtype=jnp.uint32)[None]) + key[:, None])
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) / 2**23
    return (weights / -jnp.log(uniform)).argmax(axis=1).astype(jnp.int32)


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer. Unlike jax.random, it depends on no setting of the user's."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _scores(logits: jax.Array, tokens: jax.Array, values: jax.Array, ids: jax.Array) -> jax.Array:
    """The fields of a SAMPLE after its token, given the `values` and `ids` of the likeliest."""
    total = jax.nn.logsumexp(logits, axis=1, keepdims=True)
    spare = ((0, 0), (0, MAX_LOGPROBS - ids.shape[1]))
    own, top = (lax.bitcast_convert_type(x - total, jnp.int32) for x in (_pick(logits, tokens)[:, None], values))
    return jnp.concatenate([own, jnp.pad(ids, spare, constant_values=-1), jnp.pad(top, spare)], axis=1)


def _likeliest(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k`, which on a GPU would sort the whole row. They lie in the blocks with the highest peaks."""
    blocks = _whole_blocks(logits).reshape(len(logits), -1, _BLOCK // 4)
    best = jnp.sort(lax.top_k(blocks.max(axis=2), min(MAX_LOGPROBS, blocks.shape[1]))[1], axis=1)
    found = jnp.take_along_axis(blocks, best[:, :, None], axis=1).reshape(len(logits), -1)
    values, places = lax.top_k(found, min(MAX_LOGPROBS, logits.shape[1]))
    block, within = jnp.divmod(places, blocks.shape[2])
    return values, jnp.take_along_axis(best, block, axis=1) * blocks.shape[2] + within


def _samples(logits: jax.Array, tokens: jax.Array, scores: jax.Array) -> jax.Array:
    scores = jnp.where(jnp.isfinite(logits).all(axis=1, keepdims=True), scores, _NAN_BITS)
    return jnp.concatenate([tokens[:, None], scores], axis=1)


def _pick(x: jax.Array, index: jax.Array) -> jax.Array:
    return x[jnp.arange(len(x)), index]


def _each(x: jax.Array) -> jax.Array:
    return x[:, None, None]
