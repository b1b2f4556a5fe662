"""The operations of `warps.py` on an NVIDIA card. Only this file knows Mosaic GPU, whose interface changes often.

Every tile has the layout of a tensor core's accumulator. Of its warp's 16 by 16, thread t holds the rows t // 4 and
t // 4 + 8, and in each the columns 2 * (t % 4) and the next, and the same two 8 further on. Each pair is one register.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector

from jaxllm.kernels.pallas.warps import TILE, Index, Kernel, Warps

_LAYOUT = plgpu.Layout.WGMMA
_ONLY_READ: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}  # JAX 0.12 asks
# No memory is both read and written, so nothing needs a barrier.
_PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True)


class MosaicWarps(Warps):
    def launch(
        self, kernel: Kernel, name: str, grid: tuple[int, ...], outputs: Sequence[Any], *inputs: jax.Array
    ) -> list[jax.Array]:
        axes = tuple(f"grid{axis}" for axis in range(len(grid)))

        def block(*refs: Any) -> None:
            for write in kernel(self, tuple(map(lax.axis_index, axes)), *refs[: len(inputs)]):
                output = refs[len(inputs) + write.output]
                self._inline(_store, [], [output], write.values.astype(output.dtype), write.wanted, *write.index)

        call = plgpu.kernel(
            block, out_type=list(outputs), grid=grid, grid_names=axes, kernel_name=name, compiler_params=_PARAMS
        )
        return list(call(*inputs))

    def tile(self, x: jax.Array) -> jax.Array:
        return plgpu.layout_cast(super().tile(x), _LAYOUT)

    def iota(self, axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, TILE, axis, layout=_LAYOUT)

    def load(self, array: Any, index: Index, run: int = 1) -> list[jax.Array]:
        def read(array: ir.Value, *index: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
            kind = ir.VectorType.get((run,), ir.MemRefType(array.type).element_type)
            found = [vector.load(kind, array, _indices(at), alignment=mgpu.bytewidth(kind)) for at in _elements(*index)]
            return [_tile([_element(values, place) for values in found], dtype) for place in range(run)]

        dtype = array.dtype
        return self._inline(read, [dtype] * run, [array], *index)

    def dot(self, total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """A float32 is the sum of three bfloat16s, and the six largest of their products are as exact as it is."""
        pairs = [(a, b)]
        if a.dtype == jnp.float32:
            left, right = _thirds(a), _thirds(b)
            pairs = [(left[i], right[size - i]) for size in (2, 1, 0) for i in range(size + 1)]
        part = total if len(pairs) == 1 else self.full(0)  # tensor cores round their sums toward zero
        for pair in pairs:
            (part,) = self._inline(_mma, [jnp.float32], [], part, *pair)
        return part if len(pairs) == 1 else total + part

    def _inline(self, code: Callable, dtypes: list, refs: list, *tiles: Any) -> list[jax.Array]:
        arguments = [plgpu.RefType(**_ONLY_READ) if dtypes else plgpu.RefType()] * len(refs) + [_LAYOUT] * len(tiles)
        results = [plgpu.ShapeDtypeStruct(TILE, dtype, layout=_LAYOUT) for dtype in dtypes]
        inline = plgpu.inline_mgpu(arg_types=arguments, return_type=results)
        return inline(lambda _, *values: code(*values))(*refs, *(self.tile(jnp.asarray(x)) for x in tiles))


def _thirds(x: jax.Array) -> list[jax.Array]:
    high = x.astype(jnp.bfloat16)
    middle = (rest := x - high.astype(jnp.float32)).astype(jnp.bfloat16)
    return [high, middle, (rest - middle.astype(jnp.float32)).astype(jnp.bfloat16)]


def _store(array: ir.Value, *tiles: mgpu.FragmentedArray) -> list:
    for value, wanted, *index in _elements(*tiles):
        with mgpu.when(wanted):
            memref.store(value, array, _indices(index))
    return []


def _mma(total: mgpu.FragmentedArray, a: mgpu.FragmentedArray, b: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
    """A tile's registers are already those that the instruction wants: of its left side, and of the right's transpose.

    Mosaic takes the right side to be the same in each warp, but does nothing that depends on it.
    """
    layouts, (_, side) = mgpu.MMALayouts(a.mlir_dtype), TILE
    left = _array(a.registers, layouts.lhs, TILE)
    right = _array(b.registers.reshape(2, 2).T, layouts.rhs, (side, side))  # by eight of b's rows, then of its columns
    found = mgpu.mma(_array(total.registers, layouts.acc, TILE), left, right)
    return [_array(found.registers, total.layout, TILE)]


def _elements(*tiles: mgpu.FragmentedArray) -> Iterator[list[ir.Value]]:
    """For each of this thread's eight places, the tiles' values there."""
    for registers in zip(*(tile.registers.flat for tile in tiles), strict=True):
        for half in range(2):
            yield [_element(register, half) for register in registers]


def _tile(elements: list[ir.Value], dtype: Any) -> mgpu.FragmentedArray:
    kind = ir.VectorType.get((2,), elements[0].type)
    pairs = [vector.from_elements(kind, elements[first : first + 2]) for first in range(0, len(elements), 2)]
    signed = jnp.issubdtype(dtype, jnp.signedinteger) if jnp.issubdtype(dtype, jnp.integer) else None
    return _array(np.fromiter(pairs, object), mgpu.WGMMA_LAYOUT, TILE, signed)


def _array(registers: np.ndarray, layout: Any, shape: tuple, signed: bool | None = None) -> mgpu.FragmentedArray:
    registers = registers.reshape(layout.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)


def _element(values: ir.Value, place: int) -> ir.Value:
    return vector.extract(values, [], [place])


def _indices(index: Sequence[ir.Value]) -> list[ir.Value]:
    return [arith.index_castui(ir.IndexType.get(), part) for part in index]
