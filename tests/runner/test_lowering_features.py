"""Every feature lowers for CUDA and TPU, and for CUDA with nothing that the host must read back."""

import re
import zlib
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from jaxllm.kernels.interface import Matrix, Mixed
from jaxllm.runner.adapters import abstract_adapters, fill_slot
from jaxllm.runner.endings import Sample, Spread, endings
from jaxllm.runner.program import specs_of, trace
from tests.configs import GPT_OSS_120B, LLAMA_3_8B, QWEN3_30B
from tests.runner.abstract import DECODE, PREFILL, TARGETS, Shapes, abstract_mesh, control_flow, fused_kernels

LLAMA = LLAMA_3_8B | {"num_hidden_layers": 4}
ADAPTERS = {"max_adapters": 4, "max_adapter_rank": 16}
every_target = pytest.mark.parametrize("target", TARGETS)


def q4_k_m(name):
    """As in such a file, some layers keep two of their matrices in more bits, and so does the head."""
    return "int8" if re.search(r"head|layers\.[03]\..*(v|down)_proj", name) else "int4_offset"


def any_format(name):
    return ("int4_symmetric", "int4_offset", "mxfp4", "bfloat16")[zlib.crc32(name.encode()) % 4]


MODELS = {
    "Q4_K_M with adapters and an 8-bit cache": (LLAMA, {"stored": q4_k_m, "kv_dtype": "int8", **ADAPTERS}),
    "experts in MXFP4, with windows and sinks": (GPT_OSS_120B | {"num_hidden_layers": 2}, {}),
    "GPTQ experts in some layers": (
        QWEN3_30B | {"num_hidden_layers": 2, "mlp_only_layers": [0]},
        {"stored": lambda name: "int4_symmetric" if "_proj" in name else "bfloat16"},
    ),
    "experts in mixed formats": (QWEN3_30B | {"num_hidden_layers": 2}, {"stored": any_format}),
}
Q4_K_M, MXFP4, GPTQ, MIXED_EXPERTS = MODELS
QUICK = {(Q4_K_M, "2x4", DECODE), (MXFP4, "1x1", 1), (GPTQ, "1x4", PREFILL)}
CASES = [
    pytest.param(model, mesh, tokens, marks=() if (model, mesh, tokens) in QUICK else pytest.mark.slow)
    for model in MODELS
    for mesh, tokens in [("1x1", 1), ("1x4", 256), ("2x4", DECODE), ("1x4", PREFILL)]
]


def shapes_of(model, mesh, target):
    settings, options = MODELS[model]
    return Shapes.of(settings, abstract_mesh(mesh, target), target, **options)


def lowered(traced, target):
    return traced.lower(lowering_platforms=(target,)).as_text()


def kernel_calls(jaxpr, times=1):
    """How many products a step makes."""
    count = 0
    for equation in jaxpr.eqns:
        count += equation.params.get("name") == "fused_linear"
        for inner in jax.tree.leaves(list(equation.params.values())):
            count += kernel_calls(inner, equation.params.get("length", 1)) if hasattr(inner, "eqns") else 0
    return count * times


@every_target
@pytest.mark.parametrize(("model", "mesh", "tokens"), CASES)
def test_a_step(model, mesh, tokens, target):
    """A step of 16 tokens is also what checks a draft: it has a row for each, with a mask and penalties of its own."""
    shapes = shapes_of(model, mesh, target)
    text, bucket = lowered(shapes.step(tokens), target), shapes.bucket(tokens)
    assert bucket.rows == bucket.masks == min(tokens, 256)
    assert fused_kernels(text) == (target == "cuda")
    if target == "cuda":
        assert set(control_flow(text)) <= ({"counted loop"} if tokens > 64 else set())


def test_on_one_stage_a_layer_multiplies_only_by_its_own_formats():
    shapes = shapes_of(Q4_K_M, "1x1", "cuda")
    assert isinstance(shapes.params["qkv.weight"], Mixed) and isinstance(shapes.params["out.weight"], Matrix)
    assert kernel_calls(shapes.step(DECODE).jaxpr) == 4 * 4 + 2 + 1  # two layers have v apart, and there is the head


@pytest.mark.parametrize("mesh", ["1x1", "2x4"])
def test_what_follows_a_gpus_step(mesh):
    """Masks, penalties, top_k, top_p and log-probabilities. On a TPU they are part of every step."""
    shapes = Shapes.of(LLAMA, abstract_mesh(mesh, "cuda"), "cuda")
    wanted = [Sample(1, False), Sample(DECODE, True), *([Spread(DECODE)] if mesh == "2x4" else [])]
    assert {*wanted} <= {*endings(shapes.network, shapes.buckets)}
    for ending in wanted:
        text = lowered(shapes.ending(ending), "cuda")
        assert not control_flow(text) and not fused_kernels(text)
        ranked = re.findall(r"(?:top_?k\(.*?|\}\)) : \(?tensor<\d+x(\d+)x\w+>\)? -> \(tensor<\d+x20x", text)
        assert all(int(width) < 4096 for width in ranked) and bool(ranked) == (ending == Sample(DECODE, True))


@every_target
def test_a_draft_model(target):
    """It is whole on one device, with the large model's limits."""
    small = LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True}
    text = lowered(Shapes.of(small, abstract_mesh("1x1", target), target, quantize="int8").step(1), target)
    assert fused_kernels(text) == (target == "cuda")
    assert target == "tpu" or not control_flow(text)


@every_target
def test_an_adapter_fills_its_slot_in_place(target):
    shapes = shapes_of(Q4_K_M, "2x4", target)
    network, limits = shapes.network, shapes.limits
    stacks, one = (abstract_adapters(network, replace(limits, adapters=count)) for count in (limits.adapters, 1))
    traced = trace(network, fill_slot, (stacks, one, network.everywhere(jnp.int32)), specs_of(stacks), (0,))
    donated = re.findall("tf.aliasing_output|jax.buffer_donor = true", lowered(traced, target))
    assert len(donated) == len(jax.tree.leaves(stacks)) == 4 * 3
