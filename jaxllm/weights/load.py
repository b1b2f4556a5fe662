"""Brings weights to the devices: slice, encode, pad, fuse, pack. A process reads only its devices' slices."""

import contextlib
import mmap
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllm.base.host import usable_cores
from jaxllm.base.progress import progress
from jaxllm.kernels.formats import Format, Layout
from jaxllm.kernels.interface import Kernels
from jaxllm.mesh.plan import ShardPlan
from jaxllm.models.declarations import Declaration
from jaxllm.weights.params import Params, abstract_params
from jaxllm.weights.slicing import Cut, slot_layout, slots_of, stack_cuts
from jaxllm.weights.tensors import Tensors

_READERS = 8  # at most; each holds a few copies of one layer's matrix


def local_formats(tensors: Tensors, plan: ShardPlan, mesh: Mesh) -> dict[str, set[Format]]:
    """For each parameter, the formats of the tensors that this process will read. Their shapes are checked too."""
    stages = {stage for stage, _, _ in _local_devices(mesh)}
    return {
        path: {tensors.format(t.name) for stage in stages for slot in slots_of(declaration, plan, stage) for t in slot}
        for path, declaration in tensors.model.declarations().items()
    }


@dataclass(frozen=True)
class Loader:
    tensors: Tensors
    formats: Mapping[str, Format]  # of each parameter
    plan: ShardPlan
    kernels: Kernels
    mesh: Mesh

    def load(self, paths: Collection[str] | None = None) -> Params:
        """Those parameters, or all."""
        declared = {path: d for path, d in self.tensors.model.declarations().items() if paths is None or path in paths}
        shapes = abstract_params(declared, self.formats, self.plan, self.kernels, self.mesh)
        # The vocabulary goes first: its temporary copies are the largest, and nothing else is in memory yet.
        order = sorted(declared, key=lambda path: declared[path].place != "ends")
        work = {path: self._cuts(declared[path], self.formats[path]) for path in order}
        slots = [cuts for stacks in work.values() for stack in stacks.values() for cuts in stack]
        self.tensors.fetch(list(dict.fromkeys(cut.part for cuts in slots for cut in cuts)))

        params: Params = {}
        with progress("Loading", len(slots)) as advance, ThreadPoolExecutor(min(usable_cores(), _READERS)) as pool:
            for path, stacks in work.items():
                arrays, tree = jax.tree.flatten(shapes[path])
                layout, placed = slot_layout(declared[path], self.plan, self.formats[path]), []
                for device, stack in stacks.items():
                    shards = [_blank(array.sharding.shard_shape(array.shape), array.dtype) for array in arrays]
                    fill = partial(self._fill, shards, layout, declared[path].columns is not None)
                    for _ in pool.map(fill, range(len(stack)), stack):
                        advance(1)
                    placed.append(jax.block_until_ready(jax.device_put(shards, device, may_alias=True)))
                whole = [
                    jax.make_array_from_single_device_arrays(array.shape, array.sharding, list(shards))
                    for array, shards in zip(arrays, zip(*placed, strict=True), strict=True)
                ]
                params[path] = jax.tree.unflatten(tree, whole)
        return params

    def _cuts(self, declaration: Declaration, format: Format) -> dict[jax.Device, list[list[Cut]]]:
        """What each of this process's devices reads for each slot of its stack."""
        return {
            device: stack_cuts(declaration, self.plan, format, stage, rank)
            for stage, rank, device in _local_devices(self.mesh)
        }

    def _fill(self, shards: list[np.ndarray], layout: Layout, matrix: bool, slot: int, cuts: list[Cut]) -> None:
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


def _local_devices(mesh: Mesh) -> Iterator[tuple[int, int, jax.Device]]:
    """Each with its stage, and its rank within the stage."""
    for (stage, rank), device in np.ndenumerate(mesh.devices):
        if device in mesh.local_devices:
            yield stage, rank, device


def _blank(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that take no memory until they are written, aligned so that a CPU device can use them in place."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) if hasattr(mmap, "MAP_PRIVATE") else mmap.mmap(-1, size)
    with contextlib.suppress(AttributeError, OSError):  # decoding streams through the weights, and misses the TLB less
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)
