"""Lowers the steps of large models for CUDA and TPU, from shapes alone, and looks for what would ruin a real run."""

import json
import math
import re
from typing import NamedTuple

import jax
import pytest
from click.testing import CliRunner

from jaxllm.base.mesh_shape import TENSOR
from jaxllm.cli.plan import command as plan_command
from jaxllm.engine.step import PAGE_SIZE
from jaxllm.runner.network import Network
from jaxllm.runner.packet import Bucket
from tests.configs import BLOOM_176B, GPT_OSS_120B, LLAMA_3_70B
from tests.runner.abstract import DECODE, PAGES, PREFILL, TARGETS, Shapes, abstract_mesh, control_flow, fused_kernels

MODELS = {"llama-70b": (LLAMA_3_70B, "2x4"), "bloom-176b": (BLOOM_176B, "4x8"), "gpt-oss": (GPT_OSS_120B, "2x4")}
CASES = [
    *(
        (model, target, tokens, None, "auto")
        for model in list(MODELS)[:2]
        for target in TARGETS
        for tokens in (DECODE, PREFILL)
    ),
    ("llama-70b", "cuda", 1, "int4", "auto"),
    ("llama-70b", "cuda", PREFILL, None, "float32"),
    ("gpt-oss", "cuda", DECODE, None, "auto"),
    ("llama-70b", "cuda", DECODE, None, "auto", "int8"),
    *(pytest.param(("gpt-oss", target, PREFILL, None, "auto", "int8"), marks=pytest.mark.slow) for target in TARGETS),
    *(pytest.param(("gpt-oss", target, PREFILL, None, "auto"), marks=pytest.mark.slow) for target in TARGETS),
]


class Step(NamedTuple):
    network: Network
    bucket: Bucket
    traced: jax.stages.Traced
    text: str  # StableHLO
    planned: dict  # what jaxllm plan prints
    params: dict
    cache: jax.ShapeDtypeStruct  # on one device


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(map(str, case)))
def step(request, tmp_path_factory):
    name, target, tokens, quantize, dtype, kv_dtype = (*request.param, None)[:6]
    (settings, mesh_name), platform = MODELS[name], TARGETS[target][0]
    folder = tmp_path_factory.mktemp(name)
    (folder / "config.json").write_text(json.dumps(settings))
    flags = f"--mesh {mesh_name} --memory 95GB --platform {platform} --dtype {dtype} --json".split()
    flags += ["--kv-dtype", kv_dtype] if kv_dtype else []
    reply = CliRunner().invoke(plan_command, [str(folder), *flags, *(["--quantize", quantize] if quantize else [])])
    planned = json.loads(reply.stdout)["meshes"][0]

    options = {"quantize": quantize, "dtype": dtype, "kv_dtype": kv_dtype, "stage_layers": planned["stage_layers"]}
    shapes = Shapes.of(settings, abstract_mesh(mesh_name, target), target, **options)
    traced = shapes.step(tokens)
    text = traced.lower(lowering_platforms=(target,)).as_text()
    return Step(shapes.network, shapes.bucket(tokens), traced, text, planned, shapes.params, shapes.cache)


def equations(jaxpr):
    """Each one, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns"):
                yield from equations(inner)


def collectives(jaxpr):
    return [e for e in equations(jaxpr) if re.match("psum|pmax|pmin|ppermute|all_|reduce_scatter", e.primitive.name)]


def test_a_device_holds_what_the_plan_says(step):
    weights = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(step.params))
    per_token = step.cache.size * step.cache.dtype.itemsize * step.network.layout.tables // (PAGES * PAGE_SIZE)
    assert {(d["weights"], d["kv_per_token"]) for d in step.planned["devices"]} == {(weights, per_token)}


def test_the_cache_is_donated(step):
    shape = "x".join(map(str, step.network.cache(PAGES).shape))
    (attributes,) = re.findall(rf"%arg\d+: tensor<{shape}x\w+> ([^%]*)", re.search("@main.*", step.text)[0])
    assert re.search("tf.aliasing_output|jax.buffer_donor = true", attributes)


def test_only_activations_travel(step):
    # All work is inside one manual region, so the compiler adds no collective of its own.
    (region,) = step.traced.jaxpr.eqns
    assert region.primitive.name == "shard_map"
    held = [leaf.sharding.spec for leaf in jax.tree.leaves(step.params)]
    assert list(region.params["in_specs"][-len(jax.tree.leaves(step.traced.in_avals)) :][: len(held)]) == held
    network, bucket = step.network, step.bucket
    activations, logits = (bucket.tokens, network.width), (bucket.rows, network.plan.splits["vocab"].width)
    moved = {operand.aval.shape for e in collectives(step.traced.jaxpr) for operand in e.invars}
    samples = set() if network.branchless else {step.traced.out_info[1].shape}
    assert moved == {activations, logits, *samples}


def test_a_layer_has_two_sums_and_no_other_collective(step):
    loops = [e for e in equations(step.traced.jaxpr) if e.primitive.name in ("while", "scan")]
    *ticks, layers = [loop for loop in loops if step.cache.shape in [out.aval.shape for out in loop.outvars]]
    assert len(ticks) == (not step.network.branchless)
    found = collectives(layers.params.get("body_jaxpr") or layers.params["jaxpr"])
    assert [(e.primitive.name, e.params["axes"], e.invars[0].aval.dtype) for e in found] == [
        ("psum", (TENSOR,), step.network.dtype)
    ] * 2


def test_matmuls_accumulate_in_float32_and_never_use_tf32(step):
    dots = [e for e in equations(step.traced.jaxpr) if e.primitive.name == "dot_general"]
    names = [e.params.get("name") for e in equations(step.traced.jaxpr)]
    fused = names.count("fused_linear") + names.count("fused_grouped") + 2 * names.count("paged_attention")
    assert len(dots) + fused >= 7  # four in a layer, two in attention, and the head
    for dot in dots:
        assert [operand.aval.dtype for operand in dot.invars] == [step.network.dtype] * 2
        assert dot.outvars[0].aval.dtype == "float32"
        assert not step.network.exact or dot.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2


def test_the_only_foreign_calls_are_the_fused_kernels(step):
    assert fused_kernels(step.text) == (step.network.platform == "gpu")


def test_a_gpu_reads_no_condition_back(step):
    if step.network.platform == "gpu":
        assert control_flow(step.text) in ([], *[["counted loop"]] * (step.bucket.tokens > DECODE))
