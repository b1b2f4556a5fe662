"""Measures the pace of this host's devices, for the planner."""

import math
import time

import jax
import jax.numpy as jnp

from jaxllm.kernels.formats import BFLOAT16, Layout
from jaxllm.kernels.interface import Matrix
from jaxllm.kernels.select import select_kernels
from jaxllm.planning.speed import Pace

_SECONDS = 0.2  # for each figure
_FEW, _MANY = 4, 32  # tokens: with few a step waits for memory, and with many for arithmetic


def measure_pace(threads: int | None, devices: list[jax.Device]) -> Pace:
    """Of the first of this process's `devices`, on matrices too large for its caches."""
    platform = devices[0].platform
    kernels = select_kernels("auto", platform, threads, len(devices))
    layout, layers = Layout(BFLOAT16, 4096, 4096), 4 if platform == "cpu" else 32

    @jax.jit
    def run(weights: Matrix, x: jax.Array) -> jax.Array:
        for layer in range(layers):
            x = kernels.linear(x, weights, jnp.int32(layer), jnp.int32(len(x))).astype(x.dtype)
        return x

    def runs_a_second(weights: Matrix, tokens: int) -> float:
        x = jnp.zeros((tokens, layout.columns), jnp.float32 if platform == "cpu" else jnp.bfloat16)
        run(weights, x).block_until_ready()
        began, runs = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < _SECONDS:
            run(weights, x).block_until_ready()
            runs += 1
        return runs / seconds

    with jax.set_mesh(jax.sharding.Mesh(devices[:1], ("device",))):  # in place of any that a script has set
        weights = Matrix(tuple(jnp.ones((layers, *part.shape), part.dtype) for part in kernels.packed(layout)), layout)
        return Pace(
            runs_a_second(weights, _FEW) * sum(part.nbytes for part in weights.parts),
            runs_a_second(weights, _MANY) * math.prod((_MANY, layers, layout.rows, layout.columns)),
        )
