"""Takes the text through one layer, and rounds each of its matrices as the text reaches it.

The text goes through twice, side by side: the first half of the rows is the float model's, and the second half is that
of the model as quantized so far. The model's own `block` runs operation by operation, on kernels whose products first
round their matrix. So each matrix sees the inputs that it will really get, and aims at the float model's outputs.
"""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.host import host_memory
from jaxllm.calibration.layers import Layers, Slot, page_tables
from jaxllm.calibration.rounding import measure, round_matrix, token_scales, usual
from jaxllm.kernels.formats import FLOAT32, INT4
from jaxllm.kernels.interface import Batch, Kernels, Matrix
from jaxllm.models.decoder import Decoder
from jaxllm.models.shard import Shard
from jaxllm.weights.params import Params
from jaxllm.weights.tensors import Tensors

PRIOR_TOKENS = 64  # beside its own tokens, an expert counts so many average ones of its layer
ALIGNMENT = 64  # bytes, with which JAX uses an array in place


class Sweep:
    def __init__(self, tensors: Tensors, wanted: set[str], samples: np.ndarray, scratch: Path | None = None) -> None:
        """`wanted` names the tensors to round, and the others keep their values. `scratch` is a folder."""
        self.tensors, self.wanted, self.samples, self.scratch = tensors, wanted, samples, scratch
        self.layers = layers = replace(Layers.of(tensors.model), exact=True)
        count, length = 2 * len(samples), samples.shape[1]
        self.positions = jnp.asarray(np.tile(np.arange(length, dtype=np.int32), count))

        def attend(layer: jax.Array, positions: jax.Array, *arrays: jax.Array | None) -> jax.Array:
            batch = Batch(jnp.arange(count + 1) * length, positions, jnp.asarray(page_tables(count, length)))
            return layers.attention(batch, layer)(layers.empty_cache(count, length), *arrays)[0]

        self._attend = jax.jit(attend)

    def enter(self) -> np.ndarray:
        """The first layer's inputs."""
        with self._running(0, ("first", "ends"), {}) as (model, shard):
            x = model.vocabulary.embed(jnp.asarray(np.tile(self.samples.ravel(), 2)), shard)
            return np.asarray(model.enter(x, self.positions, shard))

    def block(self, layer: int, x: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The next layer's inputs, and the blocks of this one's tensors."""

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None = None) -> jax.Array:
            with jax.disable_jit(False):
                return self._attend(layer, self.positions, q, k, v, sinks)

        found: dict[str, np.ndarray] = {}
        with self._running(layer, ("layers",), found) as (model, shard):
            return np.asarray(model.block(jax.device_put(x, may_alias=True), attend, shard)), found

    @contextmanager
    def _running(self, layer: int, places: tuple[str, ...], found: dict) -> Iterator[tuple[Decoder, Shard]]:
        layers = self.layers
        params: Params = dict.fromkeys(layers.model.declarations())
        for path, slots in layers.slots_in(self.tensors, layer, places).items():
            if slots[0].columns:
                params[path] = _Unread((), slots[0].layout(FLOAT32), slots)
            else:
                params[path] = jnp.asarray(np.stack([slot.read() for slot in slots]))
        kernels = cast(Kernels, _RoundingKernels(layers.kernels, self.wanted, self.scratch, found))
        with jax.disable_jit():  # so that a `cond` takes one branch, with values that can be read
            yield layers.model.bind(params), replace(layers, kernels=kernels).shard(len(self.positions), 0, layer)


@dataclass(frozen=True)
class _Unread(Matrix):
    """Only one matrix, or one expert's, is in memory at a time."""

    slots: list[Slot] = field(default_factory=list)


@dataclass(frozen=True)
class _RoundingKernels:
    kernels: Kernels
    wanted: set[str]
    scratch: Path | None
    found: dict[str, np.ndarray]  # the blocks of the tensors that were rounded

    def __getattr__(self, name: str) -> Any:
        return getattr(self.kernels, name)

    def take(self, weight: _Unread, layer: jax.Array, ids: jax.Array) -> jax.Array:
        slot = weight.slots[0]
        format = slot.tensors.format(slot.cuts[0].part.name)
        return jnp.asarray(format.decode(slot.read(format)[np.asarray(ids)], slot.columns))

    def route(self, logits: jax.Array, k: int, renormalize: bool, live: jax.Array) -> tuple[jax.Array, ...]:
        """Both halves take the float model's experts, so that an expert has the same tokens in both."""
        routed = self.kernels.route(logits[: len(logits) // 2], k, renormalize, live // 2)
        return tuple(jnp.concatenate([each, each]) for each in routed)

    def linear(self, x: jax.Array, weight: _Unread, layer: jax.Array, live: jax.Array) -> jax.Array:
        y = self._empty(len(x), weight.layout.rows)
        with _naming(weight):
            self._product(weight.slots[0], _halves(x), _halves(y))
        return jax.device_put(y, may_alias=True)

    def grouped(self, x: jax.Array, weight: _Unread, chosen: jax.Array, most: int) -> jax.Array:
        y, inputs, shared = self._empty(*chosen.shape, weight.layout.rows), _halves(x), x.ndim == 2
        with _naming(weight):
            prior = PRIOR_TOKENS * _average_products(inputs[1], shared)
            for expert, slot in enumerate(weight.slots):
                tokens, choices = np.nonzero(_halves(chosen)[0] == expert)
                own = inputs.take(tokens, axis=1) if shared else np.stack([half[tokens, choices] for half in inputs])
                outputs = np.empty((2, len(tokens), slot.rows), np.float32)
                self._product(slot, own, outputs, prior)
                _halves(y)[:, tokens, choices] = outputs
        return jax.device_put(y, may_alias=True)

    def _product(self, slot: Slot, x: np.ndarray, y: np.ndarray, prior: np.ndarray | None = None) -> None:
        """Fill y [2, tokens, rows] from x [2, tokens, columns]."""
        weight = slot.read()
        np.matmul(x[0], weight.T, out=y[0])
        if cuts := [cut for cut in slot.cuts if cut.part.name in self.wanted]:
            inputs = measure(weight, x[0], x[1])
            if prior is not None:
                inputs = replace(inputs, tokens=inputs.tokens + PRIOR_TOKENS, products=inputs.products + prior)
            blocks = round_matrix(weight, inputs)
            for cut in cuts:
                name, (own, there) = cut.part.name, slot.places(cut)
                if name not in self.found:
                    self.found[name] = np.zeros(INT4.shape(*slot.tensors.declared[name].shape), np.uint8)
                self.found[name][own] = blocks[there]
                weight[there] = INT4.decode(blocks[there], slot.columns)
        np.matmul(x[1], weight.T, out=y[1])

    def _empty(self, *shape: int) -> np.ndarray:
        """float32. A product's outputs are the largest arrays, so they go to a file if memory is short."""
        if (size := 4 * math.prod(shape)) > host_memory() // 2:
            with tempfile.TemporaryFile(dir=self.scratch) as file:
                file.writelines(bytes(size // shape[0]) for _ in range(shape[0]))  # so a full disk is an error here
                file.flush()
                return np.asarray(np.memmap(file, np.float32, "r+", shape=shape))
        memory = np.empty(size + ALIGNMENT, np.uint8)
        return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(np.float32).reshape(shape)


def _average_products(x: np.ndarray, shared: bool) -> np.ndarray:
    """Experts that share their input share its statistics. Their own hidden units have only their size in common."""
    x = x.reshape(-1, x.shape[-1])
    x = x * token_scales(x)
    if shared:
        return x.T @ x / len(x)
    return np.eye(x.shape[1], dtype=np.float32) * (usual(np.einsum("tc,tc->c", x, x)) / len(x))


def _halves(array: jax.Array | np.ndarray) -> np.ndarray:
    return np.asarray(array).reshape(2, -1, *array.shape[1:])


@contextmanager
def _naming(weight: _Unread) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):  # what is not finite is refused, once
            yield
    except InvalidArgument as error:
        name = weight.slots[0].cuts[0].part.name
        raise InvalidArgument(f"cannot calibrate {name}: {error}; check the model's weights") from None
