"""Models whose tensors differ in format, from layer to layer and within a fused matrix, as a GGUF file's do."""

import json
import zlib

import jax
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

import jaxllm
from jaxllm.cli.plan import command as plan_command
from jaxllm.kernels.formats import BFLOAT16, INT4_OFFSET, INT4_SYMMETRIC, INT8
from jaxllm.models.hf_config import read_config
from jaxllm.weights.convert import convert
from jaxllm.weights.locate import open_source
from jaxllm.weights.tensors import SavedTensors
from tests import tiny
from tests.models.families import CONFIGS
from tests.oracle import reference_logits
from tests.runner import test_gradient
from tests.weights import adapters

IDS = adapters.IDS
SMALL = {"max_step_tokens": 16, "kv_cache_tokens": 96}


def format_of(name):
    if "layers" not in name:
        return INT8 if "head" in name else INT4_OFFSET
    return (INT4_OFFSET, INT8, INT4_OFFSET, INT4_SYMMETRIC, BFLOAT16)[zlib.crc32(name.encode()) % 5]


def write_mixed(folder, config):
    """A checkpoint, and a float32 model with the same values."""
    twin = tiny.write_model(folder / "twin", config, tokenizer=False)
    source, stored = open_source(twin), SavedTensors.format
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SavedTensors, "format", lambda s, n: format_of(n) if s.declared[n].role else stored(s, n))
        convert(source, folder / "mixed")
    tensors = load_file(twin / "model.safetensors")
    for name, tensor in SavedTensors(read_config(source.file), source).declared.items():
        if tensor.role:
            values, format = tensors[tensor.saved_name].reshape(tensor.shape), format_of(name)
            values[...] = format.decode(format.encode(values), tensor.shape[1])
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    return folder / "mixed", twin


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_mixed(tmp_path_factory.mktemp("mixed"), tiny.LLAMA | {"num_hidden_layers": 3, "dtype": "bfloat16"})


def held_bytes(llm):
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(llm._runner.params))


def planned_bytes(model, *flags):
    planned = CliRunner().invoke(plan_command, [str(model), "--memory", "1GB", "--json", *flags])
    return json.loads(planned.stdout)["meshes"][0]["devices"][0]["weights"]


def test_each_tensor_keeps_its_format_and_the_planner_knows(llama):
    model, twin = llama
    tensors = {name.removeprefix("model."): values for name, values in load_file(twin / "model.safetensors").items()}
    stored = sum(format_of(name).nbytes(*x.shape) if x.ndim == 2 else x.nbytes for name, x in tensors.items())
    with jaxllm.LLM(model, mesh="1x1", kernels="xla", **SMALL) as llm:
        assert held_bytes(llm) == stored == planned_bytes(model)
        assert llm._runner.description.quantize == "int4_offset and int4_symmetric and int8"


@pytest.mark.parametrize(
    ("config", "mesh", "kernels"),
    [
        (None, "2x2", "xla"),
        pytest.param(None, "2x3", "xla", marks=pytest.mark.slow),
        (CONFIGS["qwen3_moe"], "2x2", "native"),
        pytest.param(None, "3x1", "native", marks=pytest.mark.slow),
        pytest.param(CONFIGS["qwen3_moe"], "3x2", "xla", marks=pytest.mark.slow),
        pytest.param(None, "2x1", "pallas", marks=pytest.mark.slow),
    ],
)
def test_logits_on_a_mesh(tmp_path, llama, config, mesh, kernels):
    model, twin = write_mixed(tmp_path, config) if config else llama
    with jaxllm.LLM(model, mesh=mesh, kernels=kernels, kv_dtype="float32", **SMALL) as llm:
        expected = reference_logits(twin, IDS)
        error = abs(llm.logits(IDS) - expected)
    assert np.median(error) < 0.03 * expected.std() if kernels == "native" else error.max() < 1e-3


def test_gradients_and_new_weights(llama):
    model, twin = llama
    x, _, expected = test_gradient.expected(twin)
    with jaxllm.LLM(model, mesh="1x1", kernels="xla", **SMALL) as llm:
        np.testing.assert_allclose(test_gradient.logits_and_gradient(llm, x)[1], expected, atol=1e-3)
        name = "model.layers.1.mlp.down_proj.weight"
        before, values = llm.logits(IDS), load_file(twin / "model.safetensors")[name]
        llm.load_weights({name: 0 * values})
        assert abs(llm.logits(IDS) - before).max() > 0.5


def test_what_an_adapter_changes_is_not_rounded_to_four_bits_again(llama, tmp_path):
    model, twin = llama
    expected = adapters.train(twin, tmp_path, target_modules=["q_proj", "down_proj"])
    with jaxllm.LLM(model, adapter=tmp_path, mesh="1x1", kernels="xla", **SMALL) as llm:
        assert held_bytes(llm) == planned_bytes(model, f"--adapter={tmp_path}") > planned_bytes(model)
        assert (llm.logits(IDS) - expected).std() < 0.02 * expected.std()
