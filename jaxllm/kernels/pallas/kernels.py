"""The GPU's kernel set: the XLA one, with fused kernels where XLA would write large intermediates to memory."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import jax

from jaxllm.kernels import kv_formats
from jaxllm.kernels.interface import SMALL_STEP, Batch, Matrix, Scoring
from jaxllm.kernels.pallas.attention import paged_attention, tile_rows
from jaxllm.kernels.pallas.check import TOLERANCES, AttentionCase, GroupedCase, LinearCase
from jaxllm.kernels.pallas.linear import fused_grouped, fused_linear, grouped_tile_tokens, tile_tokens
from jaxllm.kernels.pallas.prompt import MIN_TOKENS, prompt_attention
from jaxllm.kernels.xla import XlaKernels

log = logging.getLogger(__name__)

_TOKENS_FOR_ROWS = {16: 16, 64: 272}  # a step that takes each of attention's tile sizes


@dataclass(frozen=True)
class PallasKernels(XlaKernels):
    """Weights and pages are laid out as for the twins, so any one kernel can give way to its twin."""

    name: str = "pallas"
    checked: bool = False  # use a kernel only after it has agreed with its twin on this device; cuDNN needs this

    def linear(self, x: jax.Array, weight: Matrix, layer: jax.Array, live: jax.Array) -> jax.Array:
        case = LinearCase(weight.layout.format, x.dtype.name, tile_tokens(len(x)))
        if len(x) <= SMALL_STEP and self._may_use(case):  # a larger step can pay to unpack once for a tuned matmul
            return fused_linear(x, weight, layer, live, interpret=self.platform == "cpu")
        return super().linear(x, weight, layer, live)

    def grouped(self, x: jax.Array, weight: Matrix, chosen: jax.Array, most: int) -> jax.Array:
        if self._may_use(GroupedCase(weight.layout.format, x.dtype.name, grouped_tile_tokens(chosen.shape, most))):
            return fused_grouped(x, weight, chosen, most, interpret=self.platform == "cpu")
        return super().grouped(x, weight, chosen, most)

    def attend(self, q: jax.Array, cache: jax.Array, layer: jax.Array, batch: Batch, scoring: Scoring) -> jax.Array:
        (tokens, heads, head_dim), inputs = q.shape, (q, cache, layer, batch, scoring)
        case = AttentionCase(heads, cache.shape[2], head_dim, q.dtype.name, _TOKENS_FOR_ROWS[tile_rows(tokens)])
        case = replace(case, kv_format=kv_formats.format_of(cache))
        if not self._may_use(replace(case, cap=scoring.cap, sinks=scoring.sinks is not None)):
            return super().attend(*inputs)
        suits_cudnn = tokens >= MIN_TOKENS and case.dtype == "bfloat16" and head_dim <= 128 and head_dim % 8 == 0
        plain = not scoring.cap and scoring.sinks is None
        cudnn = self.checked and suits_cudnn and plain and self._may_use(replace(case, cudnn=True))
        return (prompt_attention if cudnn else paged_attention)(*inputs, interpret=self.platform == "cpu")

    def _may_use(self, case: LinearCase | AttentionCase) -> bool:
        return not self.checked or passes(case, self.platform)


@functools.cache
def passes(case: LinearCase | AttentionCase, platform: str) -> bool:
    def run() -> float:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.enable_x64(False):
            return case.error(platform)

    try:
        with ThreadPoolExecutor(1) as pool:  # this thread is tracing, so here nothing would be computed
            error = pool.submit(run).result()
        if error <= TOLERANCES[case.dtype]:
            return True
        fault = f"differs from its twin by {error:.2g}"
    except Exception as failure:  # compilers and drivers raise all kinds
        fault = f"failed with {failure!r:.500}"
    log.warning("The fused kernel for %s %s. A slower kernel is used in its place.", case, fault)
    return False
