"""Multiplies by one matrix of a stack, read in place. int8 and int4 are dequantized in registers."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jaxllm.kernels.blocks import GROUP
from jaxllm.kernels.formats import Format
from jaxllm.kernels.interface import Matrix
from jaxllm.kernels.xla import dequantize, einsum, in_packed_order

_PROGRAMS = 512  # several for each multiprocessor; with fewer, the columns are split too


def tile_tokens(tokens: int) -> int:
    return 16 if tokens <= 16 else 64


@functools.partial(jax.jit, static_argnames="interpret")
def fused_linear(x: jax.Array, weight: Matrix, layer: jax.Array, live: jax.Array, interpret: bool) -> jax.Array:
    format, tile = weight.layout.format, tile_tokens(len(x))
    _, rows, units = weight.parts[-1].shape  # a unit is a column, or a quantized matrix's group of them
    # Tokens, rows and units. Each fits the 99 kB of shared memory that the smallest supported cards have.
    run = 32 if format.quantized else 256 // max(format.group_bytes, x.dtype.itemsize)
    block = (tile, 64, run) if tile == 16 else (tile, 128, run // 2)
    grid = pl.cdiv(len(x), block[0]), pl.cdiv(rows, block[1])  # tokens first, so neighbours share weights in L2
    turns = pl.cdiv(pl.cdiv(units, block[2]), pl.cdiv(_PROGRAMS, grid[0] * grid[1]))
    splits = pl.cdiv(units, block[2] * turns)
    sums = pl.pallas_call(
        functools.partial(_kernel, format=format, block=block, turns=turns),
        out_shape=jax.ShapeDtypeStruct((splits, len(x), rows), jnp.float32),
        grid=(*grid, splits),
        compiler_params=plt.CompilerParams(num_warps=4, num_stages=3),
        interpret=interpret,
        name=f"{format}_linear",
    )(jnp.int32(layer), jnp.int32(live), in_packed_order(x, format) if format.quantized else x, *weight.parts)
    return sums.sum(axis=0)


def _kernel(*refs: jax.Ref, format: Format, block: tuple[int, int, int], turns: int) -> None:
    layer_ref, live_ref, x_ref, *parts, out_ref = refs
    layer, live, split = layer_ref[...], live_ref[...], pl.program_id(2)
    _, row_count, unit_count = parts[-1].shape
    first_token = pl.program_id(0) * block[0]
    tokens = (first_token + jnp.arange(block[0]))[:, None]
    rows = (pl.program_id(1) * block[1] + jnp.arange(block[1]))[:, None]

    def add(turn: jax.Array, total: jax.Array) -> jax.Array:
        units = ((split * turns + turn) * block[2] + jnp.arange(block[2]))[None]
        held, wanted = (rows < row_count) & (units < unit_count), (tokens < live) & (units < unit_count)

        def product(weights: jax.Array, *place: jax.Array) -> jax.Array:
            x = plt.load(x_ref.at[tokens, *place, units], mask=wanted, other=0)
            return einsum("ru,tu->rt", weights.astype(x.dtype), x)  # tensor cores take the left side from registers

        values = plt.load(parts[-1].at[layer, rows, units], mask=held, other=0)
        if not format.quantized:
            return total + product(lax.bitcast_convert_type(values, format.dtype))
        word_count = parts[0].shape[2] // unit_count
        codes = GROUP // word_count

        def add_word(word: jax.Array, total: jax.Array) -> jax.Array:
            words = plt.load(parts[0].at[layer, rows, word * unit_count + units], mask=held, other=0)
            for code in range(codes):
                total += product(dequantize(words, code, values, format), word * codes + code)
            return total

        return lax.fori_loop(0, word_count, add_word, total)

    needed = turns * (first_token < live).astype(jnp.int32)
    total = lax.fori_loop(0, needed, add, jnp.zeros((block[1], block[0]), jnp.float32))
    plt.store(out_ref.at[split, tokens, rows.T], total.T, mask=(tokens < len(x_ref)) & (row_count > rows.T))
