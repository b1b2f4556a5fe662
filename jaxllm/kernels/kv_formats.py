"""The formats of the KV cache, and their sizes. Imports no JAX, since the planner counts these bytes too."""

from typing import Any

import numpy as np

SCALE_BYTES = 4  # in int8: the key's scale, then the value's
# What a pool is made of on a CPU, and so how a kernel tells the format. XLA:CPU widens a whole array of 16-bit floats
# to float32 to touch any part of it, but leaves integers alone.
CPU_DTYPES = {"float32": np.float32, "float16": np.uint16, "bfloat16": np.int16, "int8": np.int8}


def kv_format(kv_dtype: str | None, exact: bool, cpu: bool) -> str:
    """A CPU's activations are float32, of which float16 keeps more bits than bfloat16 does."""
    return kv_dtype or ("float32" if exact else "float16" if cpu else "bfloat16")


def format_of(cache: Any) -> str:
    return next((name for name, dtype in CPU_DTYPES.items() if cache.dtype == dtype), cache.dtype.name)


def entry_size(format: str, head_dim: int) -> int:
    """How many of the pool's elements one head of one token takes."""
    return 2 * head_dim + SCALE_BYTES * (format == "int8")


def entry_bytes(format: str, head_dim: int) -> int:
    return entry_size(format, head_dim) * np.dtype(CPU_DTYPES[format]).itemsize
