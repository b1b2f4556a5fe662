"""Chooses tokens on the device, without sorting the vocabulary.

A draw depends only on the row's logits, seed and position, so it is the same in any batch and on any mesh.
"""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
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
        blocks = jnp.pad(raw, ((0, 0), (0, -raw.shape[1] % _BLOCK)), constant_values=-jnp.inf)
        blocks = _adjust(blocks, adjustments, first, offsets[first], offsets[first + at_once])
        blocks = lax.cond((own["mask"] > 0).any(), partial(_mask, masks, own["mask"]), lambda same: same, blocks)
        tokens = _choose(blocks.reshape(at_once, -1, _BLOCK), own)
        tokens = jnp.where(own["target"] >= 0, own["target"], jnp.minimum(tokens, raw.shape[1] - 1))
        scores = lax.cond(
            (own["logprobs"] >= 0).any(),
            lambda: _scores(raw, tokens),
            lambda: jnp.zeros((at_once, SAMPLE_WIDTH - 1), jnp.int32),
        )
        scores = jnp.where(jnp.isfinite(raw).all(axis=1, keepdims=True), scores, _NAN_BITS)
        return lax.dynamic_update_slice_in_dim(samples, jnp.concatenate([tokens[:, None], scores], 1), first, 0)

    samples = jnp.zeros((len(logits), SAMPLE_WIDTH), jnp.int32)
    return (
        some(jnp.int32(0), samples) if at_once == len(logits) else lax.fori_loop(0, -(-live // at_once), some, samples)
    )


def _adjust(logits: jax.Array, table: jax.Array, first_row: jax.Array, start: jax.Array, stop: jax.Array) -> jax.Array:
    def chunk(index: jax.Array, logits: jax.Array) -> jax.Array:
        first = start + index * ADJUSTMENT_CHUNK
        entry = columns(lax.dynamic_slice_in_dim(table, first, ADJUSTMENT_CHUNK), ADJUSTMENT)
        row = jnp.where(first + jnp.arange(ADJUSTMENT_CHUNK) < stop, entry["row"] - first_row, len(logits))
        old = logits[row, entry["token"]]
        new = jnp.where(old > 0, old / entry["shrink"], old * entry["shrink"]) + entry["add"]
        return logits.at[row, entry["token"]].set(new, mode="drop")

    return lax.fori_loop(0, -((start - stop) // ADJUSTMENT_CHUNK), chunk, logits)


def _mask(masks: jax.Array, which: jax.Array, logits: jax.Array) -> jax.Array:
    words = jnp.where(which[:, None] > 0, masks[which - 1], -1)
    words = jnp.pad(words, ((0, 0), (0, logits.shape[1] // 32 - words.shape[1])))
    allowed = words[:, :, None] >> jnp.arange(32, dtype=jnp.int32) & 1
    return jnp.where(allowed.reshape(logits.shape) == 1, logits, -jnp.inf)


def _choose(logits: jax.Array, rows: Table) -> jax.Array:
    """[rows, blocks, _BLOCK] -> a token for each row."""
    peaks = logits.max(axis=2)
    block = peaks.argmax(axis=1).astype(jnp.int32)
    best = block * _BLOCK + _pick(logits, block).argmax(axis=1).astype(jnp.int32)
    random = (rows["temperature"] > 1e-8) & (rows["target"] < 0)
    return lax.cond(random.any(), lambda: _draw(logits, peaks.max(axis=1), best, random, rows), lambda: best)


def _draw(logits: jax.Array, peak: jax.Array, best: jax.Array, random: jax.Array, rows: Table) -> jax.Array:
    """Draw by rejection: a token outside top_p rules out itself and all that are less likely, and we draw again."""
    temperature = jnp.where(random, rows["temperature"], 1)
    weights = jnp.exp((logits - _each(peak)) / _each(temperature))
    floor = _kth_largest(logits, jnp.where(random, rows["top_k"], 0))

    def attempt(state: tuple) -> tuple:
        turn, tokens, pending, rejected = state
        allowed = (logits >= _each(floor)) & (logits > _each(rejected)) & (weights >= _each(rows["min_p"]))
        candidates = jnp.where(allowed, weights, 0)
        block = _race(candidates.sum(axis=2), rows, 2 * turn)
        within = _race(_pick(candidates, block), rows, 2 * turn + 1)
        value = _pick(_pick(logits, block), within)

        def outside() -> jax.Array:
            above = jnp.where(logits > _each(value), weights, 0).sum(axis=(1, 2))
            total = jnp.where(logits >= _each(floor), weights, 0).sum(axis=(1, 2))
            return limited & (above > 0) & (above >= rows["top_p"] * total)

        limited = pending & (rows["top_p"] < 1)
        again = lax.cond(limited.any(), outside, lambda: limited)
        return turn + 1, jnp.where(pending & ~again, block * _BLOCK + within, tokens), again, value

    start = (jnp.int32(0), best, random, jnp.full_like(peak, -jnp.inf))
    return lax.while_loop(lambda state: state[2].any() & (state[0] < _MAX_REJECTIONS), attempt, start)[1]


def _kth_largest(logits: jax.Array, k: jax.Array) -> jax.Array:
    """A threshold that the k largest of each row, and their ties, reach; -inf where k is 0. Found bit by bit."""

    def as_float(key: jax.Array) -> jax.Array:  # unsigned keys are ordered as their floats are
        return lax.bitcast_convert_type(jnp.where(key >> 31 == 1, key ^ jnp.uint32(1 << 31), ~key), jnp.float32)

    def refine(state: tuple) -> tuple:
        bit, key, pending = state
        count = (logits >= _each(as_float(key | bit))).astype(jnp.float32).sum(axis=(1, 2))
        return bit >> 1, jnp.where(pending & (count >= k), key | bit, key), pending & (count != k)

    start = (jnp.uint32(1 << 31), jnp.zeros(k.shape, jnp.uint32), k > 0)
    key = lax.while_loop(lambda state: state[2].any() & (state[0] > 0), refine, start)[1]
    return jnp.where(key == 0, -jnp.inf, as_float(key))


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


def _scores(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """The fields of a SAMPLE after its token."""
    total = jax.nn.logsumexp(logits, axis=1, keepdims=True)
    values, ids = lax.top_k(logits, min(MAX_LOGPROBS, logits.shape[1]))
    spare = ((0, 0), (0, MAX_LOGPROBS - ids.shape[1]))
    own, top = (lax.bitcast_convert_type(x - total, jnp.int32) for x in (_pick(logits, tokens)[:, None], values))
    return jnp.concatenate([own, jnp.pad(ids, spare, constant_values=-1), jnp.pad(top, spare)], axis=1)


def _pick(x: jax.Array, index: jax.Array) -> jax.Array:
    return x[jnp.arange(len(x)), index]


def _each(x: jax.Array) -> jax.Array:
    return x[:, None, None]
