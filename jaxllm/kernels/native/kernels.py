"""The JAX side of the native kernels."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels import kv_formats
from jaxllm.kernels.formats import Layout
from jaxllm.kernels.interface import Batch, LowRank, Matrix, Scoring
from jaxllm.kernels.native import library, packing

PAGE = 16  # these mirror kernels.h
MAX_HEAD_DIM = 512


@dataclass(frozen=True)
class NativeKernels:
    path: str  # the instruction set
    threads: int  # for each device
    name: str = "native"

    def anonymous(self) -> "NativeKernels":
        """The same kernels, whose programs do not tell this host from another: the library holds the settings."""
        library.load().jaxllm_set_host(self.path.encode(), self.threads)
        return NativeKernels("", 0)

    def packed(self, layout: Layout) -> tuple[jax.ShapeDtypeStruct, ...]:
        return (jax.ShapeDtypeStruct(packing.packed_shape(layout), np.uint8),)

    def pack(self, encoded: np.ndarray, layout: Layout) -> tuple[np.ndarray, ...]:
        return (packing.pack(encoded, layout),)

    def linear(self, x: jax.Array, weight: Matrix, layer: jax.Array, live: jax.Array) -> jax.Array:
        call = native_call("linear", jax.ShapeDtypeStruct((len(x), weight.layout.rows), np.float32))
        operands = _floats(x), weight.parts[0], _ints(layer), _ints(live)
        return call(*operands, path=self.path, format=_format(weight), threads=np.int32(self.threads))

    def grouped(self, x: jax.Array, weight: Matrix, chosen: jax.Array, most: int) -> jax.Array:
        call = native_call("grouped", jax.ShapeDtypeStruct((*chosen.shape, weight.layout.rows), np.float32))
        operands = _floats(x).reshape(-1, x.shape[-1]), weight.parts[0], _ints(chosen)
        return call(*operands, path=self.path, format=_format(weight), threads=np.int32(self.threads))

    def low_rank(self, y: jax.Array, x: jax.Array, stack: LowRank, layer: jax.Array, chosen: jax.Array) -> jax.Array:
        call = native_call("low_rank", jax.ShapeDtypeStruct(y.shape, np.float32), input_output_aliases={0: 0})
        format = np.int32(library.FORMAT_CODES.index("float32" if stack.up.dtype == np.float32 else "bfloat16"))
        tables = stack.ranks, np.cumsum([0, *stack.widths]), layer, chosen
        operands = _floats(y), _floats(x), stack.down, stack.up, *map(_ints, tables)
        return call(*operands, path=self.path, format=format, threads=np.int32(self.threads))

    def route(self, logits: jax.Array, k: int, renormalize: bool, live: jax.Array) -> tuple[jax.Array, jax.Array]:
        call = native_call("route", [jax.ShapeDtypeStruct((len(logits), k), dtype) for dtype in (np.int32, np.float32)])
        chosen, weights = call(_floats(logits), _ints(live), path=self.path, renormalize=renormalize)
        return chosen, weights

    def mix(self, x: jax.Array, weights: jax.Array, live: jax.Array) -> jax.Array:
        call = native_call("mix", jax.ShapeDtypeStruct((len(x), x.shape[2]), np.float32))
        return call(_floats(x), _floats(weights), _ints(live), path=self.path, threads=np.int32(self.threads))

    def take(self, weight: Matrix, layer: jax.Array, ids: jax.Array) -> jax.Array:
        call = native_call("take", jax.ShapeDtypeStruct((len(ids), weight.layout.columns), np.float32))
        operands = weight.parts[0], _ints(layer), _ints(ids)
        return call(*operands, path=self.path, format=_format(weight), rows=np.int32(weight.layout.rows))

    def normalize(self, x: jax.Array, eps: float, centred: bool, live: jax.Array) -> jax.Array:
        rows = _floats(x).reshape(-1, x.shape[-1])
        call = native_call("normalize", jax.ShapeDtypeStruct(rows.shape, np.float32))
        settings = {"path": self.path, "threads": np.int32(self.threads), "eps": np.float32(eps), "centred": centred}
        return call(rows, _ints(live) * (len(rows) // len(x)), **settings).reshape(x.shape)

    def swiglu(self, x: jax.Array, live: jax.Array) -> jax.Array:
        call = native_call("swiglu", jax.ShapeDtypeStruct((len(x), x.shape[1] // 2), np.float32))
        return call(_floats(x), _ints(live), path=self.path, threads=np.int32(self.threads)).astype(x.dtype)

    def cache(
        self, layers: int, pages: int, kv_heads: int, page_size: int, head_dim: int, format: str
    ) -> jax.ShapeDtypeStruct:
        if page_size != PAGE or not 2 <= head_dim <= MAX_HEAD_DIM:
            raise InvalidArgument(
                f"the native kernels need pages of {PAGE} tokens and a head_dim from 2 to {MAX_HEAD_DIM}; "
                f"got {page_size} and {head_dim}. Use kernels='xla'"
            )
        shape = layers, pages, kv_heads, PAGE * kv_formats.entry_size(format, head_dim)
        return jax.ShapeDtypeStruct(shape, kv_formats.CPU_DTYPES[format])

    def attention(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        cache: jax.Array,
        layer: jax.Array,
        batch: Batch,
        rotation: jax.Array | None,
        scoring: Scoring,
    ) -> tuple[jax.Array, jax.Array]:
        results = jax.ShapeDtypeStruct(q.shape, np.float32), jax.ShapeDtypeStruct(cache.shape, cache.dtype)
        out, cache = native_call("attention", results, input_output_aliases={3: 1})(
            *map(_floats, (q, k, v)),
            cache,
            *map(_ints, (layer, batch.starts, batch.positions, batch.page_tables)),
            _floats(np.zeros((0, 2, 0)) if rotation is None else rotation),
            _floats(scoring.slopes),
            _floats(np.zeros(0) if scoring.sinks is None else scoring.sinks),
            _ints(scoring.window),
            path=self.path,
            format=np.int32(library.FORMAT_CODES.index(kv_formats.format_of(cache))),
            cap=np.float32(scoring.cap),
            threads=np.int32(self.threads),
        )
        return out.astype(q.dtype), cache

    def sample(self, logits: jax.Array, *tables: jax.Array, width: int) -> jax.Array:
        """The twin of `jaxllm.runner.sampler.sample_xla`. `width` is that of a SAMPLE."""
        call = native_call("sample", jax.ShapeDtypeStruct((len(logits), width), np.int32))
        return call(logits, *map(_ints, tables), path=self.path, threads=np.int32(self.threads))


def native_call(name: str, results: Any, **options: Any) -> Any:
    return jax.ffi.ffi_call(_register(f"jaxllm_{name}"), results, vmap_method="sequential", **options)


@functools.cache
def _register(target: str) -> str:
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library.load(), target)), platform="cpu")
    return target


def _floats(value: Any) -> jax.Array:
    return jnp.asarray(value, jnp.float32)


def _ints(value: Any) -> jax.Array:
    return jnp.asarray(value, jnp.int32)


def _format(weight: Matrix) -> np.int32:
    return np.int32(library.FORMAT_CODES.index(weight.layout.format.name))
