"""The model writes its own calibration text, from random first tokens.

It runs from a plain int8 copy on disk, which is mapped into memory. All samples advance together, so a step goes
through the copy once. If the copy fits, the system keeps it in memory; if not, it is read again at each step.
"""

import math
import re
from collections import ChainMap
from functools import partial
from itertools import chain, cycle, islice

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.host import host_memory
from jaxllm.base.progress import Advance, progress
from jaxllm.calibration.layers import Layers, Slot, page_tables
from jaxllm.calibration.work import Work
from jaxllm.kernels.formats import FLOAT32, INT8, Format
from jaxllm.kernels.interface import Batch, Matrix
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.weights.params import Params
from jaxllm.weights.tensors import Tensors

SIGNS, SIGNS_SHARE = re.compile(r"[\s!-/:-@\[-`{-~]{2,}", re.ASCII), 1 / 3  # tokens of spaces and punctuation
CACHE_SHARE = 0.5  # of the free memory. If the samples' KV cache would take more, they are written in several turns


def first_tokens(vocab_size: int, tokenizer: Tokenizer | None, count: int) -> list[int]:
    """Random ones. Most are words, which lead to prose, so a share are signs, which may lead to code or maths."""
    ids = np.random.default_rng(0).permutation(vocab_size).tolist()
    signs = (id for id in reversed(ids) if tokenizer and SIGNS.fullmatch(tokenizer.decode([id])))
    return list(islice(chain(islice(signs, int(count * SIGNS_SHARE)), cycle(ids)), count))


def write_samples(tensors: Tensors, work: Work, prompts: np.ndarray, length: int) -> np.ndarray:
    """int32 [len(prompts), length]. They do not depend on how many are written at once."""
    count = len(prompts)
    samples = work.load("samples")[0] if work.has("samples") else np.zeros((0, length), np.int32)
    if len(samples) < count:
        layers, draws = Layers.of(tensors.model), np.random.default_rng(1).random((count, length))
        writer = _Writer(layers, tensors, work, count)
        cache_bytes = layers.empty_cache(1, length).nbytes * len(layers.plan.layers)
        at_once = max(int(host_memory() * CACHE_SHARE / cache_bytes), 1)
        with progress("Writing the calibration text", (count - len(samples)) * (length - 1)) as advance:
            for start in range(len(samples), count, at_once):
                own = slice(start, start + at_once)
                samples = np.concatenate([samples, writer.write(prompts[own], draws[own], advance)])
                work.save("samples", samples)
        del writer  # and with it the mappings
    work.remove("copy")
    return samples


class _Writer:
    def __init__(self, layers: Layers, tensors: Tensors, work: Work, rows: int) -> None:
        self.layers, self.rows, count = layers, rows, len(layers.plan.layers)
        copy = _Copy(layers, tensors, work)
        with progress("Making an int8 copy to write with", count) as advance:
            self.first, self.last = copy.params(0, ("first", "ends")), copy.params(count - 1, ("last", "ends"))
            own = []
            for layer in range(count):
                own.append(copy.params(layer, ("layers",)))
                advance(1)
        # A layer that lacks a parameter still traces the branch that uses it, so it is given another layer's.
        held = [{path: value for path, value in params.items() if value is not None} for params in own]
        self.params = [dict(ChainMap(params, *held, dict.fromkeys(self.first))) for params in held]
        self.enter = jax.jit(partial(_enter, layers))
        self.block = jax.jit(partial(_block, layers), donate_argnames="cache")
        self.head = jax.jit(partial(_head, layers))

    def write(self, prompts: np.ndarray, draws: np.ndarray, advance: Advance) -> np.ndarray:
        """A step always has all `rows`, of which these samples are the live ones."""
        count, length = draws.shape
        tokens = np.zeros((self.rows, length), np.int32)
        tokens[:count, : prompts.shape[1]] = prompts
        caches = [self.layers.empty_cache(count, length) for _ in self.layers.plan.layers]
        starts = np.minimum(np.arange(self.rows + 1, dtype=np.int32), count)
        tables = np.pad(page_tables(count, length), ((0, self.rows - count), (0, 0)))
        for position in range(length - 1):
            batch = Batch(*jax.device_put((starts, np.diff(starts) * np.int32(position), tables)))
            x = self.enter(self.first, tokens[:, position], batch)
            for layer, params in enumerate(self.params):
                x, caches[layer] = self.block(params, x, caches[layer], batch, layer)
            if position + 1 >= prompts.shape[1]:
                logits = np.asarray(self.head(self.last, x, batch))
                tokens[:count, position + 1] = list(map(_draw, logits, draws[:, position]))
            advance(count)
        return tokens[:count]


class _Copy:
    """Parameters as the kernels take them, each in a file of the work folder."""

    def __init__(self, layers: Layers, tensors: Tensors, work: Work) -> None:
        self.layers, self.tensors, self.work = layers, tensors, work
        self.declarations = layers.model.declarations()
        self.formats = {path: self._format(path) for path in self.declarations}

    def params(self, layer: int, places: tuple[str, ...]) -> Params:
        """Those of other places are None."""
        params: Params = dict.fromkeys(self.declarations)
        for path, slots in self.layers.slots_in(self.tensors, layer, places).items():
            if slots[0].columns:
                params[path] = self._matrix(slots, self.formats[path])
            else:
                params[path] = jnp.asarray(np.stack([slot.read() for slot in slots]))
        return params

    def _format(self, path: str) -> Format:
        """One for all layers, so that they share a program. What is quantized alike in all stays as it is."""
        declaration = self.declarations[path]
        layers = declaration.among(range(len(self.layers.plan.layers)))
        stored = {self.tensors.format(t.in_layer(layer).name) for t in declaration.tensors for layer in layers}
        if len(stored) == 1 and (format := stored.pop()).quantized:
            return format
        return INT8 if declaration.role else FLOAT32

    def _matrix(self, slots: list[Slot], format: Format) -> Matrix:
        kernels, layout = self.layers.kernels, slots[0].layout(format)
        name = f"copy/{kernels.name}-{slots[0].cuts[0].part.name}"
        if not self.work.has(name):
            packed = zip(*(kernels.pack(slot.read(format), layout) for slot in slots), strict=True)
            self.work.save(name, *map(np.stack, packed))
        return Matrix(tuple(jax.device_put(self.work.load(name), may_alias=True)), layout)


def _enter(layers: Layers, params: Params, ids: jax.Array, batch: Batch) -> jax.Array:
    model, shard = layers.model.bind(params), layers.shard(batch.starts[-1])
    return model.enter(model.vocabulary.embed(ids, shard), batch.positions, shard)


def _block(layers: Layers, params: Params, x: jax.Array, cache: jax.Array, batch: Batch, layer: jax.Array) -> tuple:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None = None) -> jax.Array:
        nonlocal cache
        out, cache = layers.attention(batch, layer)(cache, q, k, v, sinks)
        return out

    return layers.model.bind(params).block(x, attend, layers.shard(batch.starts[-1], 0, layer)), cache


def _head(layers: Layers, params: Params, x: jax.Array, batch: Batch) -> jax.Array:
    return layers.model.bind(params).head(x, layers.shard(batch.starts[-1]))


def _draw(logits: np.ndarray, uniform: float) -> int:
    if not math.isfinite(largest := logits.max()):
        raise InvalidArgument(
            "the model's logits are not finite, so it cannot write a calibration text; "
            "check its weights, or give --calibration-text"
        )
    sums = np.exp(logits - largest).cumsum(dtype=np.float64)
    return int(sums.searchsorted(uniform * sums[-1]))
