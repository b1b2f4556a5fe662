"""Attention for large steps: cuDNN takes a new prompt that fills most of the step, and the paged kernel the rest."""

import functools

import jax
import jax.numpy as jnp

from jaxllm.kernels import kv
from jaxllm.kernels.interface import Batch, Scoring
from jaxllm.kernels.pallas.attention import paged_attention
from jaxllm.kernels.xla import slots

MIN_TOKENS = 1024  # in a smaller step, attention is too small a part to pay for gathering its keys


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

    # A branch would stop the host at each layer. So with no such prompt, cuDNN gets one token, which is dropped.
    sequence = suits.argmax()
    length = jnp.where(suits[sequence], lengths[sequence], 0)
    tokens = jnp.where(offsets < length, batch.starts[sequence] + offsets, len(q))
    entries = cache[slots(cache, layer, batch.page_tables[sequence, offsets // cache.shape[3]], offsets)]
    entries = jnp.where((offsets < length)[:, None, None], entries, 0)  # what lies past the end may be NaN
    found = jax.nn.dot_product_attention(
        q[tokens][None],
        *kv.decode(entries[None], q.dtype),
        is_causal=True,
        query_seq_lengths=jnp.maximum(length, 1)[None],
        key_value_seq_lengths=jnp.maximum(length, 1)[None],
        implementation="xla" if interpret else "cudnn",
    )
    return out.at[tokens].set(found[0], mode="drop")
