"""Multiplies by matrices of a stack, which are read in place and dequantized in registers."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jaxllm.kernels.blocks import GROUP
from jaxllm.kernels.formats import Format
from jaxllm.kernels.groups import inputs_of, sort_choices
from jaxllm.kernels.interface import Matrix
from jaxllm.kernels.xla import dequantize, einsum, in_packed_order, tiles

_PROGRAMS = 512  # several for each multiprocessor; with fewer, the columns are split too


def tile_tokens(tokens: int) -> int:
    return 16 if tokens <= 16 else 64


@functools.partial(jax.jit, static_argnames="interpret")
def fused_linear(x: jax.Array, weight: Matrix, layer: jax.Array, live: jax.Array, interpret: bool) -> jax.Array:
    size = tile_tokens(len(x))
    firsts = jnp.arange(0, len(x), size)
    table = jnp.stack([jnp.full_like(firsts, layer), firsts, jnp.minimum(firsts + size, live)])
    return _products(x, weight, table, size, interpret, padding_too=True)


@functools.partial(jax.jit, static_argnames=("most", "interpret"))
def fused_grouped(x: jax.Array, weight: Matrix, chosen: jax.Array, most: int, interpret: bool) -> jax.Array:
    """The choices are sorted by their matrix, and each matrix's are cut into tiles."""
    groups, size = sort_choices(chosen, most), tile_tokens(len(chosen))
    count = min(chosen.size, len(groups.matrices) + chosen.size // size)
    group, firsts, counts = tiles(groups.starts, jnp.diff(groups.starts), size, jnp.arange(count))
    table = jnp.stack([groups.matrices[group], firsts, firsts + counts])
    found = _products(inputs_of(x, groups.order, chosen.shape[1]), weight, table, size, interpret, padding_too=False)
    return jnp.where(chosen[..., None] < 0, 0, found[jnp.argsort(groups.order)].reshape(*chosen.shape, -1))


def _products(
    x: jax.Array, weight: Matrix, table: jax.Array, size: int, interpret: bool, padding_too: bool
) -> jax.Array:
    """`table` is [3, tiles]: each one's matrix, its first row of x, and the row after its last, at most `size` on.

    With `padding_too` all `size` rows of a tile are written. Without it, rows that are in no tile are undefined.
    """
    format, (_, rows, units) = weight.layout.format, weight.parts[-1].shape  # a unit is a column, or a group of them
    # Tokens, rows and units. Each fits the 99 kB of shared memory that the smallest supported cards have.
    run = 32 if format.quantized else 256 // max(format.group_bytes, x.dtype.itemsize)
    block = (size, 64, run) if size == 16 else (size, 128, run // 2)
    grid = table.shape[1], pl.cdiv(rows, block[1])  # tokens first, so neighbours share weights in L2
    turns = pl.cdiv(pl.cdiv(units, block[2]), pl.cdiv(_PROGRAMS, grid[0] * grid[1]))
    splits = pl.cdiv(units, block[2] * turns)
    sums = pl.pallas_call(
        functools.partial(_kernel, format=format, block=block, turns=turns, padding_too=padding_too),
        out_shape=jax.ShapeDtypeStruct((splits, len(x), rows), jnp.float32),
        grid=(*grid, splits),
        compiler_params=plt.CompilerParams(num_warps=4, num_stages=3),
        interpret=interpret,
        name=f"{format}_linear",
    )(table.astype(jnp.int32), in_packed_order(x, format) if format.quantized else x, *weight.parts)
    return sums.sum(axis=0)


def _kernel(*refs: jax.Ref, format: Format, block: tuple[int, int, int], turns: int, padding_too: bool) -> None:
    table_ref, x_ref, *parts, out_ref = refs
    (layer, first_token, live), split = (table_ref[field, pl.program_id(0)] for field in range(3)), pl.program_id(2)
    _, row_count, unit_count = parts[-1].shape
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
    written = tokens < (len(x_ref) if padding_too else live)
    plt.store(out_ref.at[split, tokens, rows.T], total.T, mask=written & (row_count > rows.T))
