"""Puts a large model with random weights on a card in seconds, where writing and quantizing it would take minutes.

The model's file is one hole, so the loader plans everything as it would for a real one. In place of its reading, a few
slots of each stack are cut from a pool of encoded values and packed by the kernels, and the card repeats those.
"""

import functools
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxllm
from benchmarks.random_model import safetensors_header
from jaxllm.cli.checks.tiny import write_config
from jaxllm.kernels.formats import Format, Layout
from jaxllm.weights.formats import Stack
from jaxllm.weights.load import Loader
from jaxllm.weights.params import Params, abstract_stack, parameter
from jaxllm.weights.slicing import slot_count, slot_layout

_POOL = 1 << 20  # values
_DISTINCT_BYTES = 1 << 27  # of a stack, unless one slot is larger


def random_llm(settings: dict[str, Any], **options: Any) -> jaxllm.LLM:
    """On one device."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Loader, "load", _load):
        header, size = safetensors_header(write_config(Path(folder), settings))
        with Path(folder, "model.safetensors").open("wb") as file:
            file.truncate(file.write(header) + size)
        return jaxllm.LLM(folder, mesh="1x1", prefix_cache=False, speculate=False, **options)


def _load(loader: Loader) -> Params:
    rng = np.random.default_rng(0)
    return {path: parameter(own, [_stack(loader, stack, rng) for stack in own]) for path, own in loader.formats.items()}


def _stack(loader: Loader, stack: Stack, rng: np.random.Generator) -> Any:
    declared, depth = stack.declaration, loader.tensors.model.config.num_hidden_layers
    layout, slots = slot_layout(declared, loader.plan, stack.format), slot_count(declared, loader.plan)
    arrays, tree = jax.tree.flatten(abstract_stack(stack, loader.plan, loader.kernels, loader.mesh))
    if declared.columns is None:
        return jax.device_put(np.full(arrays[0].shape, not declared.name.endswith("bias"), "f4"), arrays[0].sharding)
    # A token's embedding outweighs what all the layers add, or tokens would grow alike and choose the same experts.
    deviation = 1 if declared.role == "vocab" else layout.columns**-0.5
    deviation /= 2 * depth**0.5 if declared.role in ("out", "down") else 1
    most = max(_DISTINCT_BYTES // stack.format.nbytes(layout.rows, layout.columns), 1)
    distinct = max(count for count in range(1, min(most, slots) + 1) if slots % count == 0)
    packed = [loader.kernels.pack(_matrix(layout, deviation, rng), layout) for _ in range(distinct)]
    few = [np.stack(own) if own[1:] else own[0][None] for own in zip(*packed, strict=True)]
    return jax.tree.unflatten(tree, jax.block_until_ready(list(map(repeated, few, arrays))))


def repeated(few: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    repeat = jax.jit(
        lambda few: jnp.tile(few, (like.shape[0] // len(few), *[1] * (few.ndim - 1))), out_shardings=like.sharding
    )
    return repeat(jax.device_put(few, like.sharding))


def _matrix(layout: Layout, deviation: float, rng: np.random.Generator) -> np.ndarray:
    """Each row is a run of the pool, from a random place."""
    format, width = layout.format, layout.format.nbytes(1, layout.columns)
    runs = np.lib.stride_tricks.sliding_window_view(_pool(format, deviation), width)[:: format.group_bytes]
    rows = runs[rng.integers(len(runs), size=layout.rows)]
    return rows.view(format.dtype).reshape(format.shape(layout.rows, layout.columns))


@functools.cache
def _pool(format: Format, deviation: float) -> np.ndarray:
    values = np.random.default_rng(1).standard_normal((1, _POOL), np.float32) * np.float32(deviation)
    return format.encode(values).view(np.uint8).ravel()
