"""Brings weights to the devices: slice, encode, pad, fuse, pack. A process reads only its devices' slices."""

import contextlib
import mmap
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllm.base.host import usable_cores
from jaxllm.base.progress import progress
from jaxllm.kernels.formats import Layout
from jaxllm.kernels.interface import Kernels
from jaxllm.mesh.plan import ShardPlan
from jaxllm.weights.formats import Formats, Stack
from jaxllm.weights.kept import KeptSlices, Shapes
from jaxllm.weights.params import Params, abstract_stack, parameter
from jaxllm.weights.slicing import Cut, slot_layout, slots_of, stack_cuts
from jaxllm.weights.tensors import Tensors

_READERS = 8  # at most; each holds a few copies of one layer's matrix

_Part = tuple[jax.Device, list[np.ndarray]]  # of a stack, on the host


@dataclass(frozen=True)
class _Work:
    """One device's part of a stack."""

    device: jax.Device
    slots: list[list[Cut]]  # what it reads for each
    shapes: Shapes
    key: str
    found: list[np.ndarray] | None  # among the kept slices


def local_names(tensors: Tensors, plan: ShardPlan, mesh: Mesh) -> list[str]:
    """Of the tensors that this process will read."""
    stages = sorted({stage for stage, _, _ in _local_devices(mesh)})
    declarations = tensors.model.declarations().values()
    slots = [slot for declaration in declarations for stage in stages for slot in slots_of(declaration, plan, stage)]
    return list(dict.fromkeys(tensor.name for slot in slots for tensor in slot))


@dataclass(frozen=True)
class Loader:
    tensors: Tensors
    formats: Formats
    plan: ShardPlan
    kernels: Kernels
    mesh: Mesh
    kept: KeptSlices | None = None  # of these very tensors

    def load(self, paths: Collection[str] | None = None, once_read: Callable[[], None] | None = None) -> Params:
        """Those parameters, or all. One is None if it goes with none of the layers that the mesh holds.

        Each device's part of a stack goes there as soon as it is read. With `once_read`, all wait on the host until
        that has been called.
        """
        wanted = {path: stacks for path, stacks in self.formats.items() if paths is None or path in paths}
        # The vocabulary goes first: its temporary copies are the largest, and nothing else is in memory yet.
        order = sorted((s for stacks in wanted.values() for s in stacks), key=lambda s: s.declaration.role != "vocab")
        work = {stack: self._work(stack) for stack in order}
        slots = [cuts for devices in work.values() for one in devices if not one.found for cuts in one.slots]
        self.tensors.fetch(list(dict.fromkeys(cut.part for cuts in slots for cut in cuts)))
        with progress("Loading", len(slots)) as advance, ThreadPoolExecutor(min(usable_cores(), _READERS)) as pool:
            read: dict[Stack, Iterable] = {stack: self._read(stack, own, pool, advance) for stack, own in work.items()}
            if once_read:
                read = {stack: list(parts) for stack, parts in read.items()}
                once_read()
            loaded = {stack: self._place(stack, read.pop(stack)) for stack in order}
        return {path: parameter(own, [loaded[s] for s in own]) if own else None for path, own in wanted.items()}

    def _work(self, stack: Stack) -> list[_Work]:
        arrays = jax.tree.leaves(abstract_stack(stack, self.plan, self.kernels, self.mesh))
        shapes, work = [(array.sharding.shard_shape(array.shape), array.dtype) for array in arrays], []
        for stage, rank, device in _local_devices(self.mesh):
            slots, key = stack_cuts(stack.declaration, self.plan, stack.format, stage, rank), ""
            if self.kept:  # by what is read and where it goes, so meshes share the stacks that they have in common
                cuts = [[(cut.part, [(row, _listed(rows)) for row, rows in cut.moves]) for cut in s] for s in slots]
                key = repr((cuts, slot_layout(stack.declaration, self.plan, stack.format), self.kernels.name, shapes))
            work.append(_Work(device, slots, shapes, key, self.kept.find(key, shapes) if self.kept else None))
        return work

    def _read(
        self, stack: Stack, work: list[_Work], pool: ThreadPoolExecutor, advance: Callable[[float], None]
    ) -> Iterator[_Part]:
        layout = slot_layout(stack.declaration, self.plan, stack.format)

        def fill(slots: list[list[Cut]], shards: Sequence[Any]) -> None:
            one = partial(self._fill, shards, layout, stack.declaration.columns is not None)
            for _ in pool.map(one, range(len(slots)), slots):
                advance(1)

        for own in work:
            shards = own.found or (self.kept and self.kept.make(own.key, own.shapes, partial(fill, own.slots)))
            if not shards:
                fill(own.slots, shards := [_blank(*shape) for shape in own.shapes])
            yield own.device, shards

    def _place(self, stack: Stack, parts: Iterable[_Part]) -> Any:
        arrays, tree = jax.tree.flatten(abstract_stack(stack, self.plan, self.kernels, self.mesh))
        placed = list(starmap(_put, parts))
        whole = [
            jax.make_array_from_single_device_arrays(array.shape, array.sharding, list(shards))
            for array, shards in zip(arrays, zip(*placed, strict=True), strict=True)
        ]
        return jax.tree.unflatten(tree, whole)

    def _fill(self, shards: Sequence[Any], layout: Layout, matrix: bool, slot: int, cuts: list[Cut]) -> None:
        """Write one slot of a device's stack, which starts as zeros."""
        if not cuts:
            return
        format = layout.format
        fused = np.zeros(format.shape(layout.rows, layout.columns) if matrix else layout.rows, format.dtype)
        for cut in cuts:
            encoded = self.tensors.read(cut.part, format)
            for row, picked in cut.moves:
                values = encoded[picked]
                fused[row:][tuple(map(slice, values.shape))] = values
            del encoded, values  # before the next is read, or the matrix is packed
        for shard, packed in zip(shards, self.kernels.pack(fused, layout) if matrix else [fused], strict=True):
            shard[slot] = packed


def _put(device: jax.Device, shards: list[np.ndarray]) -> list[jax.Array]:
    return jax.block_until_ready(jax.device_put(shards, device, may_alias=True))


def _local_devices(mesh: Mesh) -> Iterator[tuple[int, int, jax.Device]]:
    """Each with its stage, and its rank within the stage."""
    for (stage, rank), device in np.ndenumerate(mesh.devices):
        if device in mesh.local_devices:
            yield stage, rank, device


def in_own_memory(array: jax.Array) -> jax.Array:
    """A copy of a CPU's array that was mapped from a file. Huge pages decode faster, and are not evicted."""
    shards = []
    for shard in array.addressable_shards:
        copy, values = _blank(shard.data.shape, array.dtype), np.asarray(shard.data)
        for slot, held in enumerate(values):
            if held.view(np.uint8).any():  # an empty one stays untouched
                copy[slot] = held
        shards.append(jax.device_put(copy, shard.device, may_alias=True))
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def _listed(rows: slice | np.ndarray) -> slice | list[int]:
    """An array's repr leaves out its middle."""
    return rows if isinstance(rows, slice) else rows.tolist()


def _blank(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that take no memory until they are written, aligned so that a CPU device can use them in place."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) if hasattr(mmap, "MAP_PRIVATE") else mmap.mmap(-1, size)
    with contextlib.suppress(AttributeError, OSError):  # decoding streams through the weights, and misses the TLB less
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)
