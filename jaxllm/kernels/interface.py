"""What every kernel set provides. All shapes are one device's own."""

from dataclasses import dataclass, field
from typing import Protocol

import jax
import numpy as np

from jaxllm.kernels.formats import Layout

SMALL_STEP = 256  # tokens. Up to here a GPU is bound by reading the weights, and past it by arithmetic
FEW_TOKENS = 64  # past this, XLA's tuned matmul takes the weights that need no unpacking from the fused kernel


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """A stack of matrices, one for each layer or for each of its experts, packed by a kernel set."""

    parts: tuple[jax.Array, ...]  # each [layers, a, b]: what `pack` gave, stacked
    layout: Layout = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mixed:
    """A parameter whose tensors differ in format, as several stacks. Kernels see one at a time.

    The stacks that serve the same layers lie end to end along the rows. A vocabulary's are the embedding and the head.
    """

    matrices: tuple[Matrix, ...]
    layers: tuple[tuple[int, ...] | None, ...] = field(metadata={"static": True})  # of each


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """Some adapters' factors for a stack of fused projections: float32, or bfloat16, which a CPU holds as uint16."""

    down: jax.Array  # [layers, adapters, projections, rank, columns]: each A. `rank` is a multiple of RANK_STEP
    up: jax.Array  # [layers, adapters, rank, rows]: the transposes of the projections' Bs, side by side
    ranks: jax.Array  # int32 [layers, adapters, projections]: from here on, both hold zeros
    widths: tuple[int, ...] = field(metadata={"static": True})  # the rows of each projection


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """The sequences of one step, laid end to end and padded to a bucket. All are int32.

    Sequence `s` owns tokens `starts[s]:starts[s + 1]`, at consecutive positions. Padding sequences come last
    and own none, so `starts[-1]` counts the live tokens.
    """

    starts: jax.Array  # [sequences + 1]
    positions: jax.Array  # [tokens]; 0 for padding
    page_tables: jax.Array  # [sequences, pages]: position p is slot p % page_size of page number p // page_size


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scoring:
    """How one layer turns the scaled products of queries and keys into weights."""

    slopes: jax.Array  # float32 [heads]: ALiBi adds slope * (key position - query position); 0 without
    window: jax.Array  # int32: how many tokens a token sees, itself included; 0 is all
    sinks: jax.Array | None = None  # float32 [heads]: one more score in each softmax, whose value is zero
    cap: float = field(default=0.0, metadata={"static": True})  # a product first becomes cap * tanh(product / cap)


class Kernels(Protocol):
    """Kernels are traced inside `shard_map`, `cond` and `fori_loop`, and may run on several devices at once.

    `layer` and `live` are int32 scalars. Rows from `live` on are padding: a kernel may skip them, and what
    it returns for them is finite but meaningless.
    """

    @property
    def name(self) -> str: ...

    def packed(self, layout: Layout) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The two-dimensional arrays that `pack` returns."""

    def pack(self, encoded: np.ndarray, layout: Layout) -> tuple[np.ndarray, ...]:
        """Arrange an encoded matrix for `linear` and `take`."""

    def linear(self, x: jax.Array, weight: Matrix, layer: jax.Array, live: jax.Array) -> jax.Array:
        """[tokens, columns] -> float32 [tokens, rows]: x times the transpose of that layer's matrix."""

    def grouped(self, x: jax.Array, weight: Matrix, chosen: jax.Array, most: int) -> jax.Array:
        """float32 [tokens, k, rows]: each token times the k matrices of the stack that int32 [tokens, k] names.

        x is [tokens, columns], or [tokens, k, columns] with an input for each choice. A choice of -1 gives zeros, and a
        token names no matrix twice. Only the matrices that are named are read, of which there are at `most` so many.
        """

    def low_rank(self, y: jax.Array, x: jax.Array, stack: LowRank, layer: jax.Array, chosen: jax.Array) -> jax.Array:
        """float32 y [tokens, rows], plus B A x for the adapter that int32 [tokens] names. -1 is none."""

    def route(self, logits: jax.Array, k: int, renormalize: bool, live: jax.Array) -> tuple[jax.Array, jax.Array]:
        """float32 [tokens, experts] -> the k largest, int32 [tokens, k], and their float32 weights.

        The weights are a softmax over those k if `renormalize`, and else over all. Of equals, the first is chosen.
        """

    def mix(self, x: jax.Array, weights: jax.Array, live: jax.Array) -> jax.Array:
        """float32 [tokens, k, width] and [tokens, k] -> their weighted sum, [tokens, width]."""

    def take(self, weight: Matrix, layer: jax.Array, ids: jax.Array) -> jax.Array:
        """The rows `ids`, all in range, of that layer's matrix: float32 [len(ids), columns]."""

    def normalize(self, x: jax.Array, eps: float, centred: bool, live: jax.Array) -> jax.Array:
        """float32 [tokens, ...]: the last axis, less its mean if `centred`, over its root mean square."""

    def swiglu(self, x: jax.Array, live: jax.Array) -> jax.Array:
        """[tokens, 2 * width] -> [tokens, width]: SiLU of the first half, times the second."""

    def cache(
        self, layers: int, pages: int, kv_heads: int, page_size: int, head_dim: int, format: str
    ) -> jax.ShapeDtypeStruct:
        """The KV pool, [layers, pages, kv_heads, ...], in one of the formats of kv.py. Its dtype tells which.

        It starts as zeros. A reused page holds stale values, possibly NaN, past its sequence's end.
        """

    def attention(
        self,
        q: jax.Array,  # [tokens, heads, head_dim]; head h uses KV head h // (heads // kv_heads)
        k: jax.Array,  # [tokens, kv_heads, head_dim]
        v: jax.Array,
        cache: jax.Array,
        layer: jax.Array,
        batch: Batch,
        rotation: jax.Array | None,  # float32 [tokens, 2, n]: cos and sin, for the halves of a head's first 2 n values
        scoring: Scoring,
    ) -> tuple[jax.Array, jax.Array]:
        """Rotate q and k, store the live k and v in place, and attend causally, scaled by head_dim ** -0.5.

        Returns the output, with the shape and dtype of q, and the cache.
        """
