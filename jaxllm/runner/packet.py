"""A Step as one flat int32 array of a fixed size, so that it takes one transfer and a few compiled shapes."""

import math
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.engine.pages import pages_for
from jaxllm.engine.step import ARRAYS, SCALARS, Limits, Step, mask_words
from jaxllm.engine.tables import sliding_blocks

ADJUSTMENT_CHUNK = 256  # the sampler reads this many at once, so it may read so far past the last
_PACKED = {name: spec for name, spec in ARRAYS.items() if not spec.only_for}
_HEADER = 1 + len(SCALARS) + len(ARRAYS)  # the call's ticks, the scalars, and each array's length


class Packet(dict[str, jax.Array]):
    """A Step on a device: its scalars and padded arrays by name. All is 0 for a stage with no micro-batch."""

    lengths: dict[str, jax.Array]  # of the arrays without their padding
    ticks: jax.Array  # of the whole call


@dataclass(frozen=True)
class Bucket:
    """What one compiled program pads each axis of a Step to."""

    tokens: int
    sequences: int
    rows: int
    pages: int  # for each sequence. With no full table, as many as one would have
    sliding_pages: int
    adjustments: int
    masks: int
    mask_words: int
    width: int

    def shape(self, name: str) -> tuple[int, ...]:
        """Of one of the Step's arrays on a device, where a table's fields are its columns."""
        spec = ARRAYS[name]
        length, *rest = (getattr(self, axis) for axis in spec.axes)
        return length + spec.bounds, *rest, *([spec.dtype.itemsize // 4] if spec.dtype.names else [])

    @cached_property
    def _places(self) -> dict[str, tuple[slice, tuple[int, ...]]]:
        places, start = {}, _HEADER
        for name in _PACKED:
            shape = self.shape(name)
            places[name] = slice(start, start := start + math.prod(shape)), shape
        return places

    @cached_property
    def size(self) -> int:
        return max(place.stop for place, _ in self._places.values())

    def pack(self, steps: list[Step | None], ticks: int) -> np.ndarray:
        """[stages, size]: the micro-batch that each stage starts with."""
        packets = np.zeros((len(steps), self.size), np.int32)
        packets[:, 0] = ticks
        for packet, step in zip(packets, steps, strict=True):
            if step is None:
                continue
            fields = vars(step)
            packet[1:_HEADER] = [fields[name] for name in SCALARS] + [len(fields[name]) for name in ARRAYS]
            for name, (place, shape) in self._places.items():
                padded, values = packet[place], fields[name].view(np.int32)
                if not values.size:
                    continue
                if _PACKED[name].bounds:
                    padded[:] = values[-1]  # the entries of padding are empty
                if values.ndim == 1:
                    padded[: len(values)] = values
                else:
                    padded.reshape(shape)[: len(values), : values.shape[1]] = values
        return packets

    def unpack(self, words: jax.Array) -> Packet:
        header = [lax.index_in_dim(words, index, keepdims=False) for index in range(_HEADER)]
        packet = Packet(zip(SCALARS, header[1:], strict=False))
        packet.ticks, packet.lengths = header[0], dict(zip(ARRAYS, header[-len(ARRAYS) :], strict=True))
        for name, (place, shape) in self._places.items():
            packet[name] = lax.bitcast_convert_type(words[place].reshape(shape), device_dtype(name))
        return packet


def device_dtype(name: str) -> np.dtype:
    return np.dtype(np.int32) if ARRAYS[name].dtype.names else ARRAYS[name].dtype


def as_columns(array: np.ndarray) -> np.ndarray:
    """A structured table as int32 [entries, fields]. Any other array stays as it is."""
    return array.view(np.int32).reshape(-1, array.itemsize // 4) if array.dtype.names else array


def columns(table: jax.Array, dtype: np.dtype) -> dict[str, jax.Array]:
    """The fields of a structured table that travelled as int32 [entries, fields]."""
    names = dtype.names or ()
    return {name: lax.bitcast_convert_type(table[:, i], jnp.dtype(dtype[name])) for i, name in enumerate(names)}


def buckets(limits: Limits, width: int, vocab_size: int) -> list[Bucket]:
    """Sizes grow fourfold while a step is bound by reading the weights, and twofold from there."""
    sizes = [1]
    while sizes[-1] < limits.max_step_tokens:
        sizes.append(min(sizes[-1] * (4 if sizes[-1] < 256 else 2), limits.max_step_tokens))
    layout, blocks = limits.layout, pages_for(limits.max_context)
    return [
        Bucket(
            tokens=size,
            sequences=min(size, limits.max_running),
            rows=min(size, limits.max_rows),
            pages=blocks * max(layout.full, 1),
            sliding_pages=min(sliding_blocks(layout, size), blocks) * layout.sliding,
            adjustments=limits.max_adjustments + ADJUSTMENT_CHUNK,
            masks=min(size, limits.max_rows),
            mask_words=mask_words(vocab_size),
            width=width,
        )
        for size in sizes
    ]
