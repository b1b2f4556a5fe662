"""The GPU's kernel set: the XLA one, with fused kernels where XLA would write large intermediates to memory."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import jax

from jaxllm.kernels import kv_formats
from jaxllm.kernels.interface import FEW_TOKENS, SMALL_STEP, Batch, Matrix, Scoring
from jaxllm.kernels.pallas.attention import paged_attention
from jaxllm.kernels.pallas.check import TOLERANCES, AttentionCase, GroupedCase, LinearCase
from jaxllm.kernels.pallas.linear import fused_grouped, fused_linear, grouped_tile_tokens, tile_tokens
from jaxllm.kernels.pallas.prompt import MIN_TOKENS, prompt_attention
from jaxllm.kernels.xla import XlaKernels

log = logging.getLogger(__name__)

gave_way: set[str] = set()  # the kernels that failed, at any size, in this process or another of its mesh


@dataclass(frozen=True)
class PallasKernels(XlaKernels):
    """Weights and pages are laid out as for the twins, so any one kernel can give way to its twin."""

    name: str = "pallas"
    checked: bool = False  # use a kernel only after it has agreed with its twin on this device; cuDNN needs this

    def linear(self, x: jax.Array, weight: Matrix, layer: jax.Array, live: jax.Array) -> jax.Array:
        format = weight.layout.format
        case = LinearCase(format, x.dtype.name, tile_tokens(len(x)), _columns_like(weight))
        # A large step can pay to unpack once, for XLA's matmul.
        if len(x) <= (FEW_TOKENS if format.name == case.dtype else SMALL_STEP) and self._may_use(case):
            return fused_linear(x, weight, layer, live, interpret=self.platform == "cpu")
        return super().linear(x, weight, layer, live)

    def grouped(self, x: jax.Array, weight: Matrix, chosen: jax.Array, most: int) -> jax.Array:
        tokens = grouped_tile_tokens(chosen.shape, most)
        if self._may_use(GroupedCase(weight.layout.format, x.dtype.name, tokens, _columns_like(weight))):
            return fused_grouped(x, weight, chosen, most, interpret=self.platform == "cpu")
        return super().grouped(x, weight, chosen, most)

    def attend(self, q: jax.Array, cache: jax.Array, layer: jax.Array, batch: Batch, scoring: Scoring) -> jax.Array:
        (tokens, heads, head_dim), inputs = q.shape, (q, cache, layer, batch, scoring)
        case = AttentionCase(heads, cache.shape[2], head_dim, q.dtype.name, 64 if tokens <= SMALL_STEP else 272)
        case = replace(case, kv_format=kv_formats.format_of(cache))
        if not self._may_use(replace(case, cap=scoring.cap, sinks=scoring.sinks is not None)):
            return super().attend(*inputs)
        suits_cudnn = tokens >= MIN_TOKENS and case.dtype == "bfloat16" and head_dim <= 128 and head_dim % 8 == 0
        plain = not scoring.cap and scoring.sinks is None
        cudnn = self.checked and suits_cudnn and plain and self._may_use(replace(case, cudnn=True))
        return (prompt_attention if cudnn else paged_attention)(*inputs, interpret=self.platform == "cpu")

    def _may_use(self, case: LinearCase | AttentionCase) -> bool:
        if not self.checked:
            return True
        kernel = str(replace(case, tokens=0) if isinstance(case, AttentionCase) else replace(case, tokens=0, columns=0))
        if kernel not in gave_way and (found := fault(case, self.platform)):
            gave_way.add(kernel)
            log.warning("The fused kernel for %s %s. A slower kernel is used in its place.", case, found)
        return kernel not in gave_way


def _columns_like(weight: Matrix) -> int:
    """Few enough for a quick check, and read in runs as long as the matrix's own."""
    return min(weight.layout.columns, 2048 + weight.layout.columns % 128)


@functools.cache
def fault(case: LinearCase | AttentionCase, platform: str) -> str | None:
    def run() -> float:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.enable_x64(False):
            return case.error(platform)

    try:
        with ThreadPoolExecutor(1) as pool:  # this thread is tracing, so here nothing would be computed
            error = pool.submit(run).result()
    except Exception as failure:  # compilers and drivers raise all kinds
        return f"failed with {failure!r:.500}"
    return None if error <= TOLERANCES[case.dtype] else f"differs from its twin by {error:.2g}"
