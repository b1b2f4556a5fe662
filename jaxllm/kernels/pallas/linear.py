"""Multiplies by matrices of a stack, which are read in place and dequantized in registers."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.kernels.formats import Format
from jaxllm.kernels.groups import inputs_of, sort_choices
from jaxllm.kernels.interface import Matrix
from jaxllm.kernels.pallas.warps import BLOCKS, LOAD_BYTES, SIDE, TILE, Warps, Write, run_length, warps_for
from jaxllm.kernels.xla import dequantize, in_packed_order, tiles

_NEIGHBOURS = 4  # threads that read one row


def tile_tokens(tokens: int) -> int:
    return SIDE // 2 if tokens <= SIDE // 2 else SIDE if tokens <= SIDE else 4 * SIDE


@functools.partial(jax.jit, static_argnames=("interpret", "blocks"))
def fused_linear(
    x: jax.Array, weight: Matrix, layer: jax.Array, live: jax.Array, interpret: bool, blocks: int = BLOCKS
) -> jax.Array:
    size = tile_tokens(len(x))
    firsts = jnp.arange(0, len(x), size)
    table = jnp.stack([jnp.full_like(firsts, layer), firsts, jnp.minimum(firsts + size, live)])
    return _products(x, weight, table, size, interpret, blocks, padding_too=True)


@functools.partial(jax.jit, static_argnames=("most", "interpret", "blocks"))
def fused_grouped(
    x: jax.Array, weight: Matrix, chosen: jax.Array, most: int, interpret: bool, blocks: int = BLOCKS
) -> jax.Array:
    """The choices are sorted by their matrix, and each matrix's are cut into tiles."""
    groups, size = sort_choices(chosen, most), grouped_tile_tokens(chosen.shape, most)
    count = min(chosen.size, len(groups.matrices) + chosen.size // size)
    group, firsts, counts = tiles(groups.starts, jnp.diff(groups.starts), size, jnp.arange(count))
    table = jnp.stack([groups.matrices[group], firsts, firsts + counts])
    x = inputs_of(x, groups.order, chosen.shape[1])
    found = _products(x, weight, table, size, interpret, blocks, padding_too=False)
    return jnp.where(chosen[..., None] < 0, 0, found[jnp.argsort(groups.order)].reshape(*chosen.shape, -1))


def grouped_tile_tokens(choices: tuple[int, ...], most: int) -> int:
    """Room for about as many tokens as choose one matrix."""
    tokens, k = choices
    return tile_tokens(min(tokens, max(tokens * k // most, SIDE)))


def _products(
    x: jax.Array, weight: Matrix, table: jax.Array, size: int, interpret: bool, blocks: int, padding_too: bool
) -> jax.Array:
    """`table` is [3, tiles]: each one's matrix, its first row of x, and the row after its last, at most `size` on.

    With `padding_too` all `size` rows of a tile are written. Without it, rows that are in no tile are undefined.
    """
    format, (_, rows, units) = weight.layout.format, weight.parts[-1].shape  # a unit is a column, or a group of them
    bands = 1 if size <= SIDE or format.quantized else 2  # tiles of rows in a block; more of them share each read of x
    run = run_length(LOAD_BYTES // max(weight.parts[0].dtype.itemsize, x.dtype.itemsize) // bands, units)
    pieces = -(-units // (SIDE * run)) * max(format.words, 1)
    # The threads of a warp then read x from one stretch of memory, and find zeros past its last column.
    x = in_packed_order(x, format) if format.quantized else x[:, None]
    x = jnp.pad(x, ((0, 0), (0, 0), (0, -units % (SIDE * run))))
    x = x.reshape(*x.shape[:2], -1, _NEIGHBOURS * run).transpose(1, 2, 0, 3)
    grid = -(-rows // (bands * TILE[0])), table.shape[1]  # tokens last, so neighbours share weights in L2
    turns = -(-pieces // -(-blocks // (grid[0] * grid[1])))
    splits = -(-pieces // turns)
    kernel = functools.partial(
        _kernel, format=format, size=size, bands=bands, turns=turns, pieces=pieces, padding_too=padding_too
    )
    sums = jax.ShapeDtypeStruct((splits, x.shape[2], rows), jnp.float32)
    inputs = table.astype(jnp.int32), x, *weight.parts
    return warps_for(interpret).launch(kernel, f"{format}_linear", (splits, *grid), [sums], *inputs)[0].sum(axis=0)


def _kernel(
    warps: Warps,
    place: tuple[jax.Array, ...],
    table: jax.Array,
    x: jax.Array,
    *parts: jax.Array,
    format: Format,
    size: int,
    bands: int,
    turns: int,
    pieces: int,
    padding_too: bool,
) -> list[Write]:
    """Each warp multiplies 16 rows of each band by all the tile's tokens. A place past an edge reads the last one."""
    split, row_block, tile = place
    layer, first, stop = (table[field, tile] for field in range(3))
    (_, row_count, unit_count), run, words = parts[-1].shape, x.shape[3] // _NEIGHBOURS, max(format.words, 1)
    codes, offsets, runs = format.group // words, range(0, size, SIDE), warps.runs()
    rows = [(row_block * bands + band) * TILE[0] + warps.iota(0) for band in range(bands)]
    tokens = [jnp.minimum(first + at + warps.warp_and_row()[1], stop - 1) for at in offsets]

    def add(piece: jax.Array, totals: list[list[jax.Array]]) -> list[list[jax.Array]]:
        """One run of units for each column of a tile; of a quantized matrix, one word of each of those groups."""
        turn, word = lax.div(piece, words), lax.rem(piece, words)
        units = jnp.minimum((turn * SIDE + runs) * run, unit_count - run)
        places = [(layer, jnp.minimum(own, row_count - 1)) for own in rows]
        held = [warps.load(parts[0], (*place, word * unit_count + units), run) for place in places]
        scales = [warps.load(parts[1], (*place, units), run) for place in places if format.quantized]

        def values(band: int, unit: int, code: int) -> jax.Array:
            if format.quantized:
                return dequantize(held[band][unit], code, scales[band][unit], format).astype(x.dtype)
            return lax.bitcast_convert_type(held[band][unit], format.dtype).astype(x.dtype)

        totals, stretch, within = [list(own) for own in totals], turn * (SIDE // _NEIGHBOURS) + (runs >> 2), runs & 3
        for code in range(codes):
            weights = [[values(band, unit, code) for unit in range(run)] for band in range(bands)]
            for group, token in enumerate(tokens):
                for unit, inputs in enumerate(warps.load(x, (word * codes + code, stretch, token, within * run), run)):
                    for band in range(bands):
                        totals[band][group] = warps.dot(totals[band][group], weights[band][unit], inputs)
        return totals

    end = jnp.where(first < stop, jnp.minimum((split + 1) * turns, pieces), 0)
    totals = lax.fori_loop(split * turns, end, add, [[warps.full(0) for _ in offsets] for _ in rows])
    written = x.shape[2] if padding_too else stop
    inside = warps.iota(1) < size  # the compiler sees from this that half a tile needs half the work
    columns = [first + at + warps.iota(1) for at in offsets]
    return [
        Write(0, (split, token, row), total, inside & (token < written) & (row < row_count))
        for row, own in zip(rows, totals, strict=True)
        for token, total in zip(columns, own, strict=True)
    ]
