"""Adapters that peft wrote, against peft's own logits."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxllm
from tests import tiny
from tests.oracle import reference_logits
from tests.weights.adapters import IDS, train

SMALL = {"dtype": "float32", "max_step_tokens": 16, "kv_cache_tokens": 96}
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("config", "mesh", "settings"),
    [
        (tiny.LLAMA, "1x1", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1, 3]}),
        (tiny.LLAMA, "2x2", {"target_modules": "all-linear", "use_dora": True}),
        (
            tiny.LLAMA,
            "2x2",
            {
                "target_modules": ["embed_tokens", "down_proj", "k_proj"],
                "use_rslora": True,
                "rank_pattern": {"down_proj": 2},
                "alpha_pattern": {"layers.2.self_attn.k_proj": 20},
                "modules_to_save": ["lm_head", "norm"],
            },
        ),
        (tiny.LLAMA | {"tie_word_embeddings": True}, "1x1", {"target_modules": ["lm_head"]}),
        (tiny.BLOOM, "2x2", {"target_modules": ["query_key_value", "dense"], "bias": "all"}),
    ],
    ids=["lora", "dora", "patterns", "tied", "bloom"],
)
def test_an_adapter_equals_peft(tmp_path, config, mesh, settings):
    base = tiny.write_model(tmp_path / "base", config, tokenizer=False)
    expected = train(base, tmp_path / "adapter", **settings)
    assert np.abs(expected - reference_logits(base, IDS)).max() > 0.05
    with jaxllm.LLM(base, adapter=tmp_path / "adapter", mesh=mesh, **SMALL) as llm:
        np.testing.assert_allclose(llm.logits(IDS), expected, atol=1e-3)


def lora(a=(2, 72), b=(72, 2), module=Q, value=1.0):
    shapes = {"A": a, "B": b}
    return {f"{module}.lora_{k}.weight": np.full(shape, value, np.float32) for k, shape in shapes.items() if shape}


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        (None, lora(), "no adapter_config.json"),
        ({}, None, "no adapter_model.safetensors"),
        ({"peft_type": "IA3"}, lora(), "only LORA"),
        ({"init_lora_weights": "pissa"}, lora(), "changes the original weights"),
        ({"r": 0}, lora(), r"\br\b"),
        ({"r": 4}, lora(), "r and rank_pattern give .*q_proj the rank 4, but its tensors have 2"),
        ({}, lora(a=(2, 64)), r"\[2, 64\], but this model needs \[2, 72\]"),
        ({}, lora(b=None), "lacks lora_A or lora_B"),
        ({}, lora(module=Q.replace("0", "9")), "matches nothing"),
        ({}, lora(value=np.nan), "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_adapters(tmp_path, tiny_llama, settings, tensors, message):
    if settings is not None:
        (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2} | settings))
    if tensors is not None:
        save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(jaxllm.InvalidArgument, match=message):
        jaxllm.LLM(tiny_llama, adapter=tmp_path)


def test_an_adapter_that_is_not_there(tmp_path, tiny_llama):
    with pytest.raises(jaxllm.InvalidArgument, match="cannot open the adapter"):
        jaxllm.LLM(tiny_llama, adapter=tmp_path / "missing")
