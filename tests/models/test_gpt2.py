"""GPT-2 against transformers. It also stands for every model whose matrices are saved transposed."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxllm
from jaxllm.weights.convert import convert
from jaxllm.weights.locate import open_source
from tests import tiny
from tests.models.parity import PROMPTS, check
from tests.weights.adapters import IDS, train

OPTIONS = {
    "n_inner": 70,
    "activation_function": "relu",
    "scale_attn_weights": False,
    "scale_attn_by_inverse_layer_idx": True,
    "tie_word_embeddings": False,
}
SMALL = {"mesh": "2x2", "dtype": "float32", "max_step_tokens": 16, "kv_cache_tokens": 96}


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("gpt2"), tiny.GPT2, tokenizer=False)


@pytest.mark.parametrize("mesh", ["1x1", "2x5"])
@pytest.mark.parametrize("model", [pytest.param("gpt2", marks=pytest.mark.slow), "distilbert/distilgpt2"])
def test_the_published_models(model, mesh):
    """gpt2 names its tensors without the prefix, and both hold saved masks. 12 heads do not divide by 5."""
    check(model, [[464, 3139, 286, 4881, 318]], 4, mesh=mesh)  # The capital of France is


def test_every_setting(tmp_path):
    check(tiny.write_model(tmp_path, tiny.GPT2 | OPTIONS, tokenizer=False), PROMPTS, 8, mesh="2x2")


def test_converting_and_replacing_weights_equal_quantizing_at_load(tmp_path, tiny_gpt2):
    with jaxllm.LLM(tiny_gpt2, quantize="int8", **SMALL) as llm:
        expected = llm.logits(IDS)
        llm.load_weights({name: -array for name, array in load_file(tiny_gpt2 / "model.safetensors").items()})
        assert np.abs(llm.logits(IDS) - expected).max() > 0.1
        llm.load_weights(load_file(tiny_gpt2 / "model.safetensors"))
        np.testing.assert_array_equal(llm.logits(IDS), expected)
    convert(open_source(tiny_gpt2), tmp_path / "floats")
    convert(open_source(tmp_path / "floats"), tmp_path / "int8", "int8")
    with jaxllm.LLM(tmp_path / "int8", **SMALL) as llm:
        np.testing.assert_array_equal(llm.logits(IDS), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("modules", "dora"), [(["c_attn", "wpe"], False), (["c_attn", "c_proj"], True)])
def test_an_adapter_equals_peft(tmp_path, tiny_gpt2, modules, dora):
    expected = train(tiny_gpt2, tmp_path, target_modules=modules, use_dora=dora)
    with jaxllm.LLM(tiny_gpt2, adapter=tmp_path, **SMALL) as llm:
        np.testing.assert_allclose(llm.logits(IDS), expected, atol=1e-3)
