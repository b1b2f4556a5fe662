"""A model that holds only some of its layers."""

import json
from itertools import pairwise

import jax
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

import jaxllm
from jaxllm.base.errors import InvalidArgument
from jaxllm.cli.plan import command as plan_command
from tests import tiny
from tests.models.families import CONFIGS
from tests.oracle import reference_embed, reference_layers, reference_logits
from tests.weights.test_mixed import held_bytes, planned_bytes, write_mixed

IDS = tiny.random_ids(40)
SMALL = {"max_step_tokens": 16, "kv_cache_tokens": 96}
MODELS = CONFIGS | {"llama": tiny.LLAMA, "bloom": tiny.BLOOM, "gpt2": tiny.GPT2}
MODELS["opt"] = tiny.OPT | {"word_embed_proj_dim": 34}
slow = pytest.mark.slow


def through(model, edges, meshes, **options):
    """The logits, from a model for each range of layers in turn."""
    x = IDS
    for ends, mesh in zip(pairwise(edges), meshes.split(), strict=True):
        with jaxllm.LLM(model, layers=range(*ends), mesh=mesh, **SMALL, **options) as llm:
            assert (llm._runner.description.first_layer, llm._runner.description.stop_layer) == ends
            llm._runner._buckets = llm._runner._buckets[-1:]
            x = llm.forward(x, range(*ends))
            if ends[1] == edges[-1]:
                return llm.head(x)


@pytest.mark.parametrize(
    ("family", "edges", "meshes"),
    [
        ("qwen3_moe", (0, 1, 3, 5), "1x1 1x1 2x1"),  # the first has no experts, and the second no plain MLP
        ("gemma3_text", (0, 1, 4), "1x1 1x2"),
        pytest.param("opt", (0, 1, 2, 3), "1x2 1x1 1x2", marks=slow),
        pytest.param("gpt2", (0, 2, 3), "2x1 1x2", marks=slow),
        pytest.param("bloom", (0, 1, 3), "1x1 2x2", marks=slow),
        pytest.param("smollm3", (0, 1, 4), "1x1 2x1", marks=slow),
        pytest.param("gpt_oss", (0, 1, 4), "1x2 1x1", marks=slow),
    ],
)
def test_the_parts_make_the_model(tmp_path, family, edges, meshes):
    model = tiny.write_model(tmp_path, MODELS[family], tokenizer=False)
    np.testing.assert_allclose(through(model, edges, meshes, dtype="float32"), reference_logits(model, IDS), atol=1e-3)


@pytest.mark.parametrize("quantize", ["int8", "int4", "mixed"])
@slow
def test_quantized_parts_make_the_quantized_model(tiny_llama, tmp_path, quantize):
    model, options = tiny_llama, {"quantize": quantize}
    if quantize == "mixed":
        model, options = write_mixed(tmp_path, tiny.LLAMA)[0], {}
    np.testing.assert_array_equal(
        *(through(model, *cut, **options) for cut in (((0, 4), "1x1"), ((0, 1, 2, 4), "1x1 " * 3)))
    )


@pytest.mark.parametrize(
    ("family", "layers", "mesh"),
    [("opt", range(1, 3), "2x1"), pytest.param("qwen3_moe", range(1, 3), "1x2", marks=slow)],
)
def test_backward(tmp_path, family, layers, mesh):
    model = tiny.write_model(tmp_path, MODELS[family], tokenizer=False)
    embeddings = reference_embed(model, IDS[:9])
    x = reference_layers(model, embeddings)[1][layers.start - 1].clone().requires_grad_()
    y = reference_layers(model, embeddings, layers, x)[1][layers.stop - 1]
    grad = np.random.default_rng(0).standard_normal(y.shape, np.float32)
    y.backward(y.new_tensor(grad))
    with jaxllm.LLM(model, layers=layers, mesh=mesh, dtype="float32", **SMALL) as llm:
        np.testing.assert_allclose(llm.backward(x.detach().numpy(), grad, layers), x.grad, atol=1e-3)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("layers", "own"),
    [("0:1", ("embed_tokens", ".0.")), ("1:3", (".1.", ".2.")), ("3:4", (".3.", "model.norm", "lm_head"))],
)
def test_only_its_own_files_are_needed_and_the_planner_counts_only_those(tiny_llama, tmp_path, layers, own, tied):
    """Some tied models save their head too."""
    tensors = load_file(tiny_llama / "model.safetensors")
    here = {name: values for name, values in tensors.items() if any(part in name for part in own)}
    save_file(here, tmp_path / "here.safetensors")
    files = {name: "here.safetensors" if name in here else "elsewhere.safetensors" for name in tensors}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "config.json").write_text(json.dumps(tiny.LLAMA | {"tie_word_embeddings": tied}))
    with jaxllm.LLM(tmp_path, layers=layers, dtype="float32", kernels="xla", **SMALL) as llm:
        planned = planned_bytes(tmp_path, "--layers", layers, "--dtype", "float32")
        assert held_bytes(llm) == planned == sum(values.nbytes for values in here.values())
        first, stop = map(int, layers.split(":"))
        assert jax.tree.leaves(llm._runner._state.cache)[0].shape[0] == stop - first


def test_plan_divides_the_range(tiny_llama):
    flags = [str(tiny_llama), "--memory", "1GB", "--devices", "4", "--layers", "1:3"]
    meshes = json.loads(CliRunner().invoke(plan_command, [*flags, "--json"]).stdout)["meshes"]
    layers = {mesh["mesh"]: [device["layers"] for device in mesh["devices"]] for mesh in meshes}
    assert layers == {"1x4": [[1, 2]] * 4, "2x2": [[1], [1], [2], [2]]}
    assert "(1:3 of 4 layers" in CliRunner().invoke(plan_command, flags).stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "2:5"}, "layers is 2:5, but the model has 4 layers"),
        ({"layers": "3:3"}, "layers must be FIRST:STOP"),
        ({"layers": "2:4", "mesh": "3x1"}, "3 stages, but the range 2:4 has 2 layers"),
        ({"layers": "1:4", "stage_layers": (2, 2)}, "add up to the range 1:4's 3 layers"),
        ({"layers": "0:3", "draft_model": "itself"}, "draft_model needs the whole model"),
    ],
)
def test_wrong_ranges(tiny_llama, options, message):
    with pytest.raises(InvalidArgument, match=message):
        jaxllm.LLM(tiny_llama, **{name: tiny_llama if v == "itself" else v for name, v in options.items()})


def test_a_part_takes_its_own_from_new_weights(tiny_llama, tmp_path):
    other = tiny.write_model(tmp_path, tiny.LLAMA, seed=1, tokenizer=False)
    logits, outputs = reference_layers(other, reference_embed(other, IDS[:4]))
    with jaxllm.LLM(tiny_llama, layers="3:4", dtype="float32", **SMALL) as llm:
        llm.load_weights(load_file(other / "model.safetensors"))
        np.testing.assert_allclose(llm.head(llm.forward(outputs[2].numpy(), range(3, 4))), logits, atol=1e-3)
        with pytest.raises(InvalidArgument, match="needs the whole model, but layers is 3:4"):
            llm.differentiable()
