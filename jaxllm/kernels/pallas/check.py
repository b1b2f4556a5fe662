"""Compares the fused kernels with their XLA twins, on this machine's device."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.kernels import kv
from jaxllm.kernels.formats import Format, Layout
from jaxllm.kernels.interface import SMALL_STEP, Batch, Matrix, Scoring
from jaxllm.kernels.pallas.attention import paged_attention
from jaxllm.kernels.pallas.linear import fused_grouped, fused_linear
from jaxllm.kernels.pallas.prompt import prompt_attention
from jaxllm.kernels.xla import XlaKernels

TOLERANCES = {"float32": 2e-5, "bfloat16": 2e-2}  # of any token's relative error. TF32 gives 3e-4, and so fails
_FEW_BLOCKS = 8  # so that blocks loop over a small matrix, as they do over a model's


@dataclass(frozen=True)
class LinearCase:
    format: Format
    dtype: str  # of activations
    tokens: int
    columns: int = 2048

    def error(self, platform: str) -> float:
        inputs = *self._inputs(platform), 1, (live := self.tokens - 3)
        twin = jax.jit(XlaKernels(platform).linear)
        return _error(fused_linear(*inputs, interpret=platform == "cpu", blocks=_FEW_BLOCKS), twin(*inputs), live)

    def _inputs(self, platform: str) -> tuple[np.ndarray, Matrix]:
        rng, twin, layout = np.random.default_rng(0), XlaKernels(platform), Layout(self.format, 200, self.columns)
        packed = [
            twin.pack(self.format.encode(_normal(rng, "float32", layout.rows, layout.columns)), layout)
            for _ in range(3)
        ]
        weight = Matrix(tuple(map(np.stack, zip(*packed, strict=True))), layout)  # type: ignore[arg-type]
        return _normal(rng, self.dtype, self.tokens, layout.columns), weight


class GroupedCase(LinearCase):
    def error(self, platform: str) -> float:
        """Every token chooses the last matrix, and one of the others or none."""
        chosen = np.stack([np.arange(self.tokens) % 3 - 1, np.full(self.tokens, 2)], axis=1).astype(np.int32)
        inputs, twin = (*self._inputs(platform), chosen, 3), jax.jit(XlaKernels(platform).grouped, static_argnums=3)
        found = fused_grouped(*inputs, interpret=platform == "cpu", blocks=_FEW_BLOCKS)
        return _error(found, twin(*inputs), self.tokens)


@dataclass(frozen=True)
class AttentionCase:
    heads: int
    kv_heads: int
    head_dim: int
    dtype: str
    tokens: int
    cudnn: bool = False
    cap: float = 0.0
    sinks: bool = False
    kv_format: str | None = None  # by default, `dtype`

    def error(self, platform: str) -> float:
        """A long context that decodes, a new prompt, a later chunk of one and padding; then with ALiBi and a window."""
        rng, twin = np.random.default_rng(0), jax.jit(XlaKernels(platform).attend)
        fused = functools.partial(prompt_attention if self.cudnn else paged_attention, interpret=platform == "cpu")
        if self.tokens > SMALL_STEP and not self.cudnn:  # a model's large steps have too many tiles to split contexts
            fused = functools.partial(fused, blocks=1)
        spans = [range(300, 301), range(self.tokens - 8), range(61, 66), range(0)]
        starts, width = np.cumsum([0, *map(len, spans)], dtype=np.int32), max(span.stop for span in spans) // 16 + 1
        positions = np.array([*(position for span in spans for position in span), 0, 0], np.int32)
        pages = rng.permutation(len(spans) * width).reshape(-1, width).astype(np.int32)
        pool = XlaKernels(platform).cache(2, pages.size, self.kv_heads, 16, self.head_dim, self.kv_format or self.dtype)
        k, v = _normal(rng, self.dtype, 2, 2 * pages.size * 16, self.kv_heads, self.head_dim)
        cache = jax.jit(lambda k, v: kv.encode(k, v, pool).reshape(pool.shape))(k, v)
        q, errors = _normal(rng, self.dtype, self.tokens, self.heads, self.head_dim), []
        for slope, window in ((0, 0), (0.05, 70)):
            slopes = (slope * rng.random(self.heads)).astype(np.float32)
            sinks = 3 + _normal(rng, "float32", self.heads) if self.sinks else None
            scoring = Scoring(slopes, window, sinks, self.cap)  # type: ignore[arg-type]
            inputs = cache, 1, Batch(starts, positions, pages), scoring  # type: ignore[arg-type]
            errors.append(_error(fused(q, *inputs), twin(q.astype(np.float32), *inputs), starts[-1]))
        return float(np.max(errors))


def _normal(rng: np.random.Generator, dtype: str, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def _error(found: Any, expected: Any, live: int) -> float:
    found, expected = (np.asarray(x).astype(np.float64).reshape(len(x), -1) for x in (found, expected))
    norm = functools.partial(np.linalg.norm, axis=1)
    return (
        float((norm((found - expected)[:live]) / norm(expected[:live])).max()) if np.isfinite(found).all() else np.inf
    )
