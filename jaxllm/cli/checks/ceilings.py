"""The most that a device reads and multiplies in a second, against which a model's speed is judged."""

import statistics
import timeit
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from jaxllm.base.host import usable_cores

if TYPE_CHECKING:
    import jax

_CALLS = 20  # queued together, so that launching them hides behind the work


def ceilings(read_bytes: int = 1 << 30, matrix: int | None = None) -> dict[str, float]:
    import jax

    device = jax.local_devices()[0]
    return {
        "bytes_per_second": read_rate(device, read_bytes),
        "operations_per_second": matmul_rate(device, matrix or (1024 if device.platform == "cpu" else 8192)),
    }


def read_rate(device: "jax.Device", size: int, threads: int | None = None) -> float:
    """Bytes a second of a plain reduction over `size` bytes."""
    import jax

    if device.platform != "cpu":
        array, total = jax.numpy.ones(size // 4, np.float32, device=device), jax.jit(jax.numpy.sum)
        best = min(timeit.repeat(lambda: jax.block_until_ready([total(array) for _ in range(_CALLS)]), number=1))
        return _CALLS * array.nbytes / best
    threads = threads or usable_cores()
    with ThreadPoolExecutor(threads) as pool:  # NumPy lets go of the interpreter's lock
        parts = list(pool.map(lambda _: np.ones(size // threads // 4, np.uint32), range(threads)))
        best = min(timeit.repeat(lambda: list(pool.map(np.max, parts)), number=1))
    return sum(part.nbytes for part in parts) / best


def matmul_rate(device: "jax.Device", size: int) -> float:
    """Operations a second of a square matmul, in the type that activations have there."""
    import jax

    dtype = "float32" if device.platform == "cpu" else "bfloat16"
    x = jax.device_put(jax.random.normal(jax.random.key(0), (size, size), dtype), device)  # zeros would run faster
    product = jax.jit(jax.numpy.inner)

    def run() -> None:
        for _ in range(_CALLS):
            last = product(x, x)
        last.block_until_ready()

    return _CALLS * 2 * size**3 / statistics.median(timeit.repeat(run, number=1, repeat=6)[1:])
