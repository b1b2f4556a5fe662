"""What XLA's CUDA compiler makes of Llama-3-8B's steps, with two layers. It needs JAX's CUDA plugin, but no card."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxllm.base.mesh_shape import AXES
from jaxllm.runner.endings import Sample
from tests.cards import described_cards, needs_cuda_compiler
from tests.configs import LLAMA_3_8B
from tests.runner.abstract import PREFILL, Shapes

pytestmark = needs_cuda_compiler

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%\S+ = (.*?) ([\w-]+)\((.*)", re.MULTILINE)
_NO_WORK = {"parameter", "get-tuple-element", "tuple", "bitcast", "while", "opt-barrier"}


def shapes_on(stages, tensor, **options):
    """With a pool of 50 GB, as a server would have."""
    mesh = jax.sharding.Mesh(np.reshape(described_cards(count=stages * tensor), (stages, tensor)), AXES)
    shapes = Shapes.of(
        LLAMA_3_8B | {"num_hidden_layers": 2 * stages}, mesh, "cuda", stage_layers=[2] * stages, **options
    )
    return replace(shapes, limits=replace(shapes.limits, pages=380_000 * tensor))


def launched(text):
    """(the shapes that it writes, its kind, the rest of its line) for each instruction that is not inside a fusion."""
    fused = set(re.findall(r" fusion(?:-start)?\(.*? calls=(%[\w.-]+)", text))
    bodies = [body for body in re.split(r"\n(?=%|ENTRY )", text) if body.split()[0] not in fused]
    for results, kind, rest in _INSTRUCTION.findall("\n".join(bodies)):
        shapes = re.findall(r"\w+\[([\d,]+)\]", results)
        yield [tuple(map(int, shape.split(","))) for shape in shapes], kind, rest


def assert_the_host_reads_nothing(text):
    assert not [rest for _, kind, rest in launched(text) if kind == "conditional"]
    assert all("known_trip_count" in rest for _, kind, rest in launched(text) if kind == "while")


LESS_USUAL = [((1, 1), 256, None), ((1, 1), PREFILL, "int4"), ((2, 4), 16, "int8"), ((2, 4), PREFILL, None)]


@pytest.mark.parametrize(
    ("mesh", "tokens", "quantize"),
    [((1, 1), 1, None), ((1, 1), PREFILL, None), *(pytest.param(*case, marks=pytest.mark.slow) for case in LESS_USUAL)],
    ids=str,
)
def test_a_step_copies_neither_weights_nor_pages(capfd, mesh, tokens, quantize):
    shapes = shapes_on(*mesh, quantize=quantize)
    compiled, pool = shapes.step(tokens).lower().compile(), shapes.cache
    text, memory = compiled.as_text(), compiled.memory_analysis()
    assert "rematerialization" not in capfd.readouterr().err
    assert_the_host_reads_nothing(text)
    assert sum(kind == "while" for _, kind, _ in launched(text)) == (
        tokens > 64 and bool(quantize or jax.__version_info__ >= (0, 11))
    )

    work = [(results, rest) for results, kind, rest in launched(text) if kind not in _NO_WORK]
    writers = [rest for results, rest in work if pool.shape in results]
    assert writers and all("scatter" in rest for rest in writers)
    assert memory.alias_size_in_bytes >= pool.size * pool.dtype.itemsize > memory.temp_size_in_bytes

    stacks = [
        part.sharding.shard_shape(part.shape)
        for part in jax.tree.leaves(shapes.params)
        if part.ndim == 3 and part.dtype != np.uint16
    ]
    matrices = {order for _, *sides in stacks for order in (tuple(sides), tuple(sides[::-1]))}
    matrices = {sides for sides in matrices if sides[0] != tokens}  # or activations would look like one
    assert not [rest for results, rest in work if matrices & {shape[-2:] for shape in results}]


@pytest.mark.parametrize("ranks", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_sampler_has_no_loop_and_little_scratch(ranks):
    compiled = shapes_on(1, 1).ending(Sample(256, ranks)).lower().compile()
    assert_the_host_reads_nothing(compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * (256 * LLAMA_3_8B["vocab_size"] * 4)
