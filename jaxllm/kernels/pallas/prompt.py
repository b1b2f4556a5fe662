"""Attention for large steps: cuDNN takes a new prompt that fills most of the step, and the paged kernel the rest."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.kernels import kv
from jaxllm.kernels.interface import Batch, Scoring
from jaxllm.kernels.pallas.attention import paged_attention
from jaxllm.kernels.xla import slots

MIN_TOKENS = 1024  # in a smaller step, attention is too small a part to pay for the branch


@functools.partial(jax.jit, static_argnames="interpret")
def prompt_attention(
    q: jax.Array,
    cache: jax.Array,
    layer: jax.Array,
    batch: Batch,
    scoring: Scoring,
    interpret: bool,
) -> jax.Array:
    """For scores with no cap and no sinks. With `interpret`, JAX's own version of the same call stands in for cuDNN."""
    lengths, offsets, slopes, window = jnp.diff(batch.starts), jnp.arange(len(q)), scoring.slopes, scoring.window
    plain = (batch.positions[batch.starts[:-1]] == 0) & ((window == 0) | (lengths <= window)) & ~slopes.any()
    suits = plain & (2 * lengths > len(q))  # true of one sequence at most
    out = paged_attention(q, cache, layer, batch, scoring, interpret, jnp.where(suits, 0, lengths))

    def add_prompt(out: jax.Array) -> jax.Array:
        sequence = suits.argmax()
        live = offsets < lengths[sequence]
        tokens = jnp.where(live, batch.starts[sequence] + offsets, len(q))
        entries = cache[slots(cache, layer, batch.page_tables[sequence, offsets // cache.shape[3]], offsets)]
        k, v = kv.decode(jnp.where(live[:, None, None], entries, 0)[None], q.dtype)  # what lies past the end may be NaN
        found = jax.nn.dot_product_attention(
            q[tokens][None], k, v, is_causal=True, implementation="xla" if interpret else "cudnn"
        )
        return out.at[tokens].set(found[0], mode="drop")

    return lax.cond(suits.any(), add_prompt, lambda out: out, out)
