"""Brings weights to the devices: quantize, slice, pad, fuse, pack. A process reads only its devices' slices."""

import contextlib
import mmap
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.host import usable_cores
from jaxllm.base.progress import progress
from jaxllm.kernels.formats import BLOCK_BYTES, GROUP, Quantized, quantized_format
from jaxllm.kernels.interface import Kernels
from jaxllm.mesh.plan import ShardPlan, Split
from jaxllm.models.layers import Decoder, Rows
from jaxllm.weights.layout import Params, abstract_params, column_split, stack_of
from jaxllm.weights.quantize import quantize
from jaxllm.weights.source import Slice, Source
from jaxllm.weights.tensors import StoredTensor

_READERS = 8  # at most; each holds a few copies of one layer's matrix


@dataclass(frozen=True)
class Loader:
    model: Decoder
    source: Source
    tensors: Mapping[str, StoredTensor]
    plan: ShardPlan
    kernels: Kernels
    mesh: Mesh

    def formats(self, quantize: str | None, dtype: str) -> dict[str, str]:
        """The format of each parameter. Also checks the shapes of this process's tensors."""
        if quantize and self.source.quantize not in (None, quantize):
            raise InvalidArgument(
                f"quantize is {quantize!r}, but {self.source.name} was converted to {self.source.quantize}; "
                "leave quantize out, or convert the original model again"
            )
        quantize = quantize or self.source.quantize
        stages = {stage for stage, _, _ in self._local_devices()}
        formats = {}
        for path, declaration in self.model.declarations().items():
            stacks = [stack_of(declaration, self.plan, stage) for stage in stages]
            stored = {self.tensors[name].check(self.source) for stack in stacks for slot in stack for name, _ in slot}
            if quantize and declaration.role:
                formats[path] = (
                    stored.pop() if stored and self.source.quantize else quantized_format(quantize, declaration.role)
                )
            elif dtype == "float32" or not declaration.columns or len(stored) > 1:
                formats[path] = "float32"
            elif stored:
                formats[path] = stored.pop()
        usual = formats[next(path for path, d in self.model.declarations().items() if d.role == "qkv")]
        return dict.fromkeys(self.model.declarations(), usual if usual not in BLOCK_BYTES else "float32") | formats

    def load(self, formats: Mapping[str, str]) -> Params:
        """The parameters that `formats` names."""
        declarations = {path: d for path, d in self.model.declarations().items() if path in formats}
        shapes = abstract_params(declarations, formats, self.plan, self.kernels, self.mesh)
        # The vocabulary goes first: its temporary copies are the largest, and nothing else is in memory yet.
        work = {
            path: [
                (rank, device, stack_of(declarations[path], self.plan, s)) for s, rank, device in self._local_devices()
            ]
            for path in sorted(declarations, key=lambda path: declarations[path].place != "both")
        }
        columns = {path: column_split(declarations[path], self.plan, formats[path]) for path in work}
        slices = [
            part
            for path, shards in work.items()
            for rank, _, stack in shards
            for slot in stack
            for name, rows in slot
            if (part := self._slice(name, rows, columns[path], rank))
        ]
        self.source.fetch(list(dict.fromkeys(slices)))

        params: Params = {}
        total = sum(len(stack) for shards in work.values() for _, _, stack in shards)
        with progress("Loading", total) as advance, ThreadPoolExecutor(min(usable_cores(), _READERS)) as pool:
            for path, shards in work.items():
                arrays, tree = jax.tree.flatten(shapes[path])
                placed = []
                for rank, device, stack in shards:
                    blocks = [_blank(array.sharding.shard_shape(array.shape), array.dtype) for array in arrays]
                    fill = partial(self._fill, blocks, formats[path], columns[path], rank)
                    for _ in pool.map(fill, range(len(stack)), stack):
                        advance(1)
                    placed.append(jax.block_until_ready(jax.device_put(blocks, device, may_alias=True)))
                whole = [
                    jax.make_array_from_single_device_arrays(array.shape, array.sharding, list(blocks))
                    for array, blocks in zip(arrays, zip(*placed, strict=True), strict=True)
                ]
                params[path] = jax.tree.unflatten(tree, whole)
        return params

    def _local_devices(self) -> Iterator[tuple[int, int, jax.Device]]:
        for (stage, rank), device in np.ndenumerate(self.mesh.devices):
            if device in self.mesh.local_devices:
                yield stage, rank, device

    def _slice(self, name: str, rows: Rows, columns: Split | None, rank: int) -> Slice | None:
        own, spread = self.plan.splits[rows.axis].ranges[rank], 1 if rows.third is None else 3
        if not own or (columns and not columns.ranges[rank]):
            return None
        stored_rows = range(own.start * spread, own.stop * spread)
        return Slice(self.tensors[name].name, stored_rows, columns.ranges[rank] if columns else None)

    def _fill(
        self,
        blocks: list[np.ndarray],
        format: str,
        columns: Split | None,
        rank: int,
        index: int,
        slot: list[tuple[str, Rows]],
    ) -> None:
        """Write one slot of a device's stack."""
        heights = [self.plan.splits[rows.axis].width for _, rows in slot]
        if columns and format in BLOCK_BYTES:
            fused = np.zeros((sum(heights), -(-columns.width // GROUP), BLOCK_BYTES[format]), np.uint8)
        else:
            fused = np.zeros((sum(heights), *([columns.width] if columns else [])), jnp.dtype(format))
        for place, (name, rows) in zip(np.split(fused, np.cumsum(heights)[:-1]), slot, strict=True):
            if part := self._slice(name, rows, columns, rank):
                values = self._read(part, rows, format)
                place[tuple(map(slice, values.shape))] = values
        if columns is None:
            blocks[0][index] = fused
            return
        packed = self.kernels.pack(Quantized(format, fused, columns.width) if format in BLOCK_BYTES else fused)
        for block, values in zip(blocks, packed, strict=True):
            block[index] = values

    def _read(self, part: Slice, rows: Rows, format: str) -> np.ndarray:
        """A slice's values, or its blocks if `format` is quantized."""
        stored = self.source.read(part)
        values = stored.blocks if isinstance(stored, Quantized) else stored
        if rows.third is not None:
            tail = values.shape[1:]
            values = values.reshape(-1, 3, self.model.config.head_dim, *tail)[:, rows.third].reshape(-1, *tail)
        if format in BLOCK_BYTES and not isinstance(stored, Quantized):
            return quantize(values, format).blocks
        return values


def _blank(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that take no memory until they are written, aligned so that a CPU device can use them in place."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) if hasattr(mmap, "MAP_PRIVATE") else mmap.mmap(-1, size)
    with contextlib.suppress(AttributeError, OSError):  # decoding streams through the weights, and misses the TLB less
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)
