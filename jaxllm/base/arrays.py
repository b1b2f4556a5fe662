"""Users' arrays (NumPy, JAX, torch or nested lists) to NumPy, and results back to the same kind and place."""

import math
import sys
from typing import Any

import numpy as np

from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.lists import as_array

FLOATS = ("float32", "float16", "bfloat16", "float64")
FLOAT16_LIMIT = 65520  # which rounds to infinity


def named_dtype(name: str) -> np.dtype:
    if name.startswith(("bfloat16", "float8")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def to_host(x: Any, name: str) -> np.ndarray:
    """Integers or FLOATS. A JAX array that spans several processes is gathered, so all of them must call this."""
    if _is(x, "jax.core", "Tracer"):
        raise InvalidArgument(f"{name} is traced; under jax.jit or jax.grad, use LLM.differentiable()")
    if _is(x, "torch", "Tensor"):
        x = x.detach().cpu()
        if x.dtype == sys.modules["torch"].bfloat16:
            return x.float().numpy().astype(named_dtype("bfloat16"))
    elif _is(x, "jax", "Array") and not x.is_fully_addressable and not x.is_fully_replicated:
        from jax.experimental import multihost_utils

        x = multihost_utils.process_allgather(x, tiled=True)
    try:
        array = as_array(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgument(f"{name} cannot be read as an array: {error}") from None
    if array.dtype.kind not in "iu" and array.dtype.name not in FLOATS:
        raise refuse(name, "an array of integers or floats" + " (see tokenize)" * isinstance(x, str), x)
    return array


def narrowed(result: np.ndarray, dtype: Any) -> np.ndarray:
    """A result in the dtype of its input, which must be able to hold it."""
    if np.dtype(dtype) == np.float16 and (peak := float(np.abs(result).max())) >= FLOAT16_LIMIT:
        raise InvalidArgument(f"the result reaches {peak:g}, which float16 cannot hold; pass float32 or bfloat16")
    return result.astype(dtype, copy=False)


class Given:
    """One array from a user: a sequence of ids or hidden states, or a batch of such sequences of one length."""

    def __init__(self, x: Any, name: str) -> None:
        self._original, self._name = x, name
        self.values = to_host(x, name)
        if not self.values.size:
            raise InvalidArgument(f"{name} is empty; give at least one token")
        self._ids = self.values.dtype.kind in "iu"
        self._batch = self.values.shape[: -1 if self._ids else -2]

    def sequences(self) -> list[np.ndarray]:
        rank = 1 if self._ids else 2
        if self.values.ndim not in (rank, rank + 1):
            raise InvalidArgument(
                f"{self._name} must be token ids [tokens], hidden states [tokens, width], or a batch of either; "
                f"got {self.values.dtype.name} {list(self.values.shape)}"
            )
        return list(self.values) if self._batch else [self.values]

    def join(self, results: Any) -> list[np.ndarray]:
        """Take the results of its sequences from an iterator. Each is a list of arrays, and so is the whole."""
        own = [next(results) for _ in range(math.prod(self._batch))]
        return [np.stack(parts) for parts in zip(*own, strict=True)] if self._batch else own[0]

    def like(self, result: np.ndarray, dtype: Any = None) -> Any:
        """`result` in this array's kind, placement and, unless another is named, dtype. Ids give float32 NumPy."""
        x = self._original
        if self._ids or not hasattr(x, "dtype"):
            return result.astype(np.float32, copy=False)
        result = narrowed(result, dtype or self.values.dtype)
        if _is(x, "torch", "Tensor"):
            tensor = sys.modules["torch"].from_numpy(result.astype(np.float32))
            return tensor.to(x.device, tensor.dtype if dtype else x.dtype)
        return _placed_like(x, result) if _is(x, "jax", "Array") else result


def split_arrays(x: Any, name: str) -> tuple[list[Given], bool]:
    """The arrays, and whether a list of them was given. Nested lists of floats count as one array."""
    first = x[0] if isinstance(x, list | tuple) and x else None
    if isinstance(first, list | tuple):
        many = not first or not isinstance(first[0], float | np.floating)
    else:
        many = bool(getattr(first, "ndim", 0))
    return ([Given(one, f"{name}[{i}]") for i, one in enumerate(x)] if many else [Given(x, name)]), many


def _is(x: Any, module: str, kind: str) -> bool:
    """Imports nothing: whoever has such an array has imported its library."""
    return isinstance(x, getattr(sys.modules.get(module), kind, ()))


def _placed_like(x: Any, result: np.ndarray) -> Any:
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

    sharding = x.sharding
    if not x.committed:
        return jax.device_put(result)
    if isinstance(sharding, NamedSharding):
        axes = [None] * (result.ndim - x.ndim) + list(sharding.spec)
        if len(axes) == result.ndim and result.shape[-1] % (x.shape[-1] // sharding.shard_shape(x.shape)[-1]):
            axes[-1] = None  # a vocabulary that its devices cannot share equally
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*axes), memory_kind=sharding.memory_kind)
    return jax.make_array_from_callback(result.shape, sharding, result.__getitem__)
