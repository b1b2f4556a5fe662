"""Inputs for the kernels, and what NumPy makes of them in float64. Any kernel set can be checked against these."""

from dataclasses import dataclass

import jax
import numpy as np

from jaxllm.kernels.formats import FORMATS, Layout
from jaxllm.kernels.interface import Batch, Matrix, Scoring

PAGE = 16
KV_TOLERANCES = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2, "int8": 4e-2}  # for normal keys and values


def stack(kernels, format, weights):
    """The Matrix of float32 [layers, rows, columns], and the values that it holds."""
    layout = Layout(FORMATS[format], *weights.shape[1:])
    held = [layout.format.encode(w) for w in weights]
    parts = tuple(np.stack(layers) for layers in zip(*(kernels.pack(w, layout) for w in held), strict=True))
    assert [(p.shape[1:], p.dtype) for p in parts] == [(p.shape, p.dtype) for p in kernels.packed(layout)]
    values = [layout.format.decode(w, layout.columns) for w in held]
    return Matrix(parts, layout), np.stack(values).astype(np.float64)


def check_linear(kernels, format, tokens, rows, columns, lives, jit=jax.jit):
    rng = np.random.default_rng(rows)
    matrix, values = stack(kernels, format, rng.normal(size=(2, rows, columns)).astype(np.float32))
    x = rng.normal(size=(tokens, columns)).astype(np.float32)
    x[::2, 1] *= 30  # real activations have outliers
    expected = x @ values[1].T
    tolerance = 1e-5 * np.linalg.norm(x, axis=1, keepdims=True)
    if FORMATS[format].quantized and kernels.name == "native":
        # Six standard deviations of what rounding each group of activations to 8 bits does.
        steps = np.maximum.reduceat(abs(x), np.arange(0, columns, 32), axis=1).repeat(32, axis=1)[:, :columns] / 127
        tolerance = 6 * np.sqrt(steps**2 / 12 @ values[1].T ** 2)
    linear = jit(kernels.linear)
    for live in lives:
        out = np.asarray(linear(x, matrix, 1, live))
        assert out.shape == expected.shape and out.dtype == np.float32 and np.isfinite(out).all()
        assert (abs(out - expected) <= tolerance)[:live].all()
    ids = np.int32([rows - 1, 0, rows // 2, 0])
    np.testing.assert_array_equal(jit(kernels.take)(matrix, 1, ids), values[1, ids])


def check_grouped(kernels, format, tokens, k, jit=jax.jit):
    """Against the set's own `linear`. One matrix is everyone's choice, one is no one's, and some choices are empty."""
    rng = np.random.default_rng(tokens)
    matrix, _ = stack(kernels, format, rng.normal(size=(7, 45, 70)).astype(np.float32))
    chosen = np.int32([rng.permutation([5, *rng.choice([0, 1, 2, 3, 6], k - 1, replace=False)]) for _ in range(tokens)])
    chosen[1::5, -1] = -1
    x = rng.normal(size=(tokens, k, 70)).astype(np.float32)
    x[::2, :, 1] *= 30
    linear, grouped = jit(kernels.linear), jit(lambda *arrays: kernels.grouped(*arrays, 6))
    every = np.stack([linear(x.reshape(-1, 70), matrix, index, tokens * k) for index in range(7)])
    rows = np.arange(tokens * k).reshape(tokens, k)
    for inputs, own in ((x, rows), (x[:, 0].copy(), rows[:, :1])):
        expected = np.where(chosen[..., None] < 0, 0, every[chosen, own])
        np.testing.assert_allclose(
            grouped(inputs, matrix, chosen), expected, atol=1e-4 * (kernels.name != "native"), rtol=0
        )
    assert not np.asarray(grouped(x, matrix, np.full_like(chosen, -1))).any()


def check_outliers(kernels, jit=jax.jit):
    """With int8 weights, the error is at most half of what one step for each group of activations would give."""
    rng = np.random.default_rng(0)
    matrix, values = stack(kernels, "int8", rng.normal(size=(1, 40, 512)).astype(np.float32))
    x = rng.normal(size=(70, 512)).astype(np.float32)
    x[np.arange(70), rng.integers(512, size=70)] = 200
    steps = abs(x).reshape(70, -1, 32).max(axis=2).repeat(32, axis=1) / 127
    coarse = (np.round(x / steps) * steps - x) @ values[0].T
    error = np.asarray(jit(kernels.linear)(x, matrix, 0, 70)) - x @ values[0].T
    assert error.std() < coarse.std() / 2


@dataclass
class Conversation:
    """Sequences that are fed to attention a few tokens at a time, on scattered pages that hold stale NaNs."""

    kernels: object
    lengths: tuple
    heads: int
    kv_heads: int
    head_dim: int
    format: str = "float32"
    rope: bool = True
    window: int = 0
    rotated: float = 1  # of a head
    sinks: bool = False
    cap: float = 0.0
    jit: object = jax.jit

    def __post_init__(self):
        rng = np.random.default_rng(0)
        shape = len(self.lengths), max(self.lengths)
        self.q, self.k, self.v = (
            rng.normal(size=(*shape, heads, self.head_dim)).astype(np.float32)
            for heads in (self.heads, self.kv_heads, self.kv_heads)
        )
        self.angles = np.arange(shape[1])[:, None] * rng.random(int(self.head_dim * self.rotated) // 2)
        self.slopes = np.float32(np.zeros(self.heads) if self.rope else rng.random(self.heads) / 20)
        self.sink_scores = np.float32(np.linspace(-3, 100, self.heads) ** 3 / 1e4) if self.sinks else None
        self.pages = rng.permutation(shape[0] * -(-shape[1] // PAGE)).reshape(shape[0], -1).astype(np.int32)
        self.attention = self.jit(self.kernels.attention)

    def run(self, steps, bucket):
        """Each step gives every sequence a number of tokens. Returns the outputs of each sequence."""
        pool = self.kernels.cache(2, self.pages.size, self.kv_heads, PAGE, self.head_dim, self.format)
        cache = np.full(pool.size * pool.dtype.itemsize, 0xFF, np.uint8).view(pool.dtype).reshape(pool.shape)
        done, outputs = np.zeros(len(self.lengths), int), np.zeros_like(self.q)
        for counts in map(np.array, steps):
            owners = np.repeat(np.arange(len(counts)), counts)
            live = len(owners)
            positions = np.concatenate([np.arange(*span) for span in zip(done, done + counts, strict=True)])
            owners, positions = (np.pad(a, (0, bucket - live)).astype(np.int32) for a in (owners, positions))
            order = np.argsort(counts == 0, kind="stable")
            batch = Batch(np.int32([0, *np.cumsum(counts[order])]), positions, self.pages[order])
            angles = self.angles[positions]
            rotation = np.float32(np.stack([np.cos(angles), np.sin(angles)], axis=1)) if self.rope else None
            qkv = (x[owners, positions] for x in (self.q, self.k, self.v))
            scoring = Scoring(self.slopes, self.window, self.sink_scores, self.cap)
            out, cache = self.attention(*qkv, cache, 1, batch, rotation, scoring)
            assert np.isfinite(out).all() or not np.isfinite(self.v).all() or abs(self.v).max() > 65504
            outputs[owners[:live], positions[:live]] = np.asarray(out)[:live]
            done += counts
        assert tuple(done) == self.lengths
        return [out[:length] for out, length in zip(outputs, self.lengths, strict=True)]

    def expected(self, sequence):
        length = self.lengths[sequence]
        q, k, v = (x[sequence, :length].astype(np.float64).swapaxes(0, 1) for x in (self.q, self.k, self.v))
        if self.rope:
            for x in (q, k):
                low, high, _ = np.split(x, [self.angles.shape[1], 2 * self.angles.shape[1]], axis=-1)
                turned = (low + 1j * high) * np.exp(1j * self.angles[:length])
                low[...], high[...] = turned.real, turned.imag
        k, v = (np.repeat(x, self.heads // self.kv_heads, axis=0) for x in (k, v))
        distance = np.arange(length)[:, None] - np.arange(length)
        scores = np.einsum("hqd,hkd->hqk", q, k) / np.sqrt(self.head_dim)
        scores = (self.cap * np.tanh(scores / self.cap) if self.cap else scores) - self.slopes[:, None, None] * distance
        weights = np.exp(scores) * ((distance >= 0) & (distance < (self.window or length)))
        sunk = np.exp(np.float64(self.sink_scores))[:, None, None] if self.sinks else 0
        return np.einsum("hqk,hkd->qhd", weights / (weights.sum(axis=-1, keepdims=True) + sunk), v)


def check_attention(kernels, **options):
    """Prefill in chunks beside decoding, then decoding alone, past the end of the first block of keys."""
    conversation = Conversation(kernels, (291, 20, 3), **options)
    steps = [(150, 17, 0), (139, 1, 1), (1, 0, 1), (1, 2, 1)]
    for sequence, out in enumerate(conversation.run(steps, bucket=170)):
        np.testing.assert_allclose(out, conversation.expected(sequence), atol=KV_TOLERANCES[conversation.format])


def check_a_value_that_does_not_fit(kernels, format, **options):
    """It spoils the tokens that see it, and no others, so that the pages before it can be shared."""
    conversation = Conversation(kernels, (40, 5), heads=2, kv_heads=1, head_dim=10, format=format, **options)
    expected = [conversation.expected(sequence) for sequence in (0, 1)]
    conversation.v[0, 33, 0, 9] = -70_000 if format == "float16" else np.inf
    spoiled, other = conversation.run([(38, 4), (2, 1)], bucket=48)
    assert np.isnan(spoiled[33:]).all()
    np.testing.assert_allclose(spoiled[:33], expected[0][:33], atol=KV_TOLERANCES[format])
    np.testing.assert_allclose(other, expected[1], atol=KV_TOLERANCES[format])


def check_keys_with_an_outlier(kernels, **options):
    """In int8, the error is under a third of what one step for the key as it is would give."""
    conversation = Conversation(kernels, (40,), heads=2, kv_heads=1, head_dim=64, format="int8", rope=False, **options)
    conversation.k[..., 5] += 100
    expected, (found,) = conversation.expected(0), conversation.run([(40,)], bucket=40)
    steps = abs(conversation.k).max(axis=-1, keepdims=True) / 127
    conversation.k = np.round(conversation.k / steps) * steps
    assert (found - expected).std() < (conversation.expected(0) - expected).std() / 3


def check_range(kernels, format, **options):
    """Keys and values far outside float16's range, on either side of it, and some that are zero."""
    conversation = Conversation(kernels, (40, 5), heads=2, kv_heads=1, head_dim=10, format=format, **options)
    conversation.k[:, 3] = conversation.v[:, 2] = 0
    expected, sizes = [conversation.expected(sequence) for sequence in (0, 1)], np.float32([2**60, 2**-60])
    for values, power in ((conversation.q, -1), (conversation.k, 1), (conversation.v, 1)):
        values *= sizes[:, None, None, None] ** power
    for found, own, size in zip(conversation.run([(38, 4), (2, 1)], bucket=48), expected, sizes, strict=True):
        np.testing.assert_allclose(found / size, own, atol=KV_TOLERANCES[format])


LINEAR_SHAPES = [(1, 7, 5, [1]), (70, 75, 50, [0, *range(1, 14), 25, 70]), (70, 64, 2080, [70]), (140, 33, 65, [140])]
GROUPED_SHAPES = [
    ("int8", 150, 3),
    ("int4", 1, 4),
    ("mxfp4", 20, 2),
    ("bfloat16", 150, 4),
    ("float32", 9, 1),
    ("float16", 4, 2),
]
ATTENTION_OPTIONS = [
    {"heads": 9, "kv_heads": 3, "head_dim": 64, "format": "float16"},
    {"heads": 2, "kv_heads": 2, "head_dim": 6, "rope": False},
    {"heads": 14, "kv_heads": 1, "head_dim": 10, "window": 37, "rotated": 0.4, "sinks": True},
    {"heads": 2, "kv_heads": 1, "head_dim": 80, "format": "float16", "rope": False, "window": 270, "cap": 1.5},
    {"heads": 2, "kv_heads": 1, "head_dim": 128, "rotated": 0.75, "cap": 50.0},
]
KV_OPTIONS = [
    {"heads": 14, "kv_heads": 2, "head_dim": 96, "format": "int8", "window": 37, "sinks": True, "cap": 1.5},
    {"heads": 2, "kv_heads": 1, "head_dim": 12, "format": "int8", "rope": False},
    {"heads": 2, "kv_heads": 1, "head_dim": 20, "format": "bfloat16"},
]
