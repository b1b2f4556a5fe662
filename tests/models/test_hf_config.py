"""Config parsing and position constants, against what transformers makes of the same file."""

import json

import numpy as np
import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.models.hf_config import read_config
from jaxllm.models.rope import alibi_slopes

SIZES = {"vocab_size": 100, "hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 32}
LLAMA = {**SIZES, "model_type": "llama", "intermediate_size": 40}
OPT = {**SIZES, "model_type": "opt", "ffn_dim": 40}
BLOOM = {"model_type": "bloom", "vocab_size": 100, "hidden_size": 48, "n_layer": 3, "n_head": 6}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
KINDS = ["sliding_attention", "full_attention", "sliding_attention"]


@pytest.fixture
def read(tmp_path):
    def read(config, **others):
        for name, values in {"config": config, **others}.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(values))
        return read_config(lambda name: tmp_path / name if (tmp_path / name).exists() else None)

    return read


@pytest.fixture
def oracle(tmp_path):
    transformers = pytest.importorskip("transformers")
    return lambda: transformers.AutoConfig.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        LLAMA,
        LLAMA | {"num_key_value_heads": 4, "head_dim": 10, "tie_word_embeddings": True, "rms_norm_eps": 1e-5},
        LLAMA | {"head_dim": None, "rope_scaling": None, "pretraining_tp": 2},
        LLAMA | {"model_type": "mistral"},
        LLAMA | {"model_type": "qwen2", "num_key_value_heads": None},
        LLAMA | {"model_type": "qwen3"},
        OPT,
        BLOOM,
    ],
)
def test_defaults_match_transformers_and_survive_its_saving(read, oracle, config):
    ours, theirs = read(config), oracle()
    shared = [name for name in vars(ours) if name != "dtype" and hasattr(theirs, name)]
    assert len(shared) >= 6
    assert {name: getattr(ours, name) for name in shared} == {name: getattr(theirs, name) for name in shared}
    assert ours.norm_eps == getattr(theirs, "rms_norm_eps", 1e-5)
    assert read(json.loads(theirs.to_json_string())) == ours


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rope_theta": 500000},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_scaling": {"type": "linear", "factor": 2.5}},
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "rope_theta": 5e5},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3, "factor": 32.0}},
        {"rope_scaling": YARN, "rope_theta": 1e6},
        {"rope_scaling": {"type": "yarn", "factor": 2.0}, "max_position_embeddings": 64},
        {"rope_scaling": YARN | {"factor": None}},
        {"rope_scaling": YARN | {"truncate": None, "beta_fast": None, "attention_factor": None}},
        {"rope_scaling": YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False, "attention_factor": 1.5}},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ],
)
@pytest.mark.parametrize("head_dim", [10, 128])
def test_rope_matches_transformers(read, oracle, settings, head_dim):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    rope = read(LLAMA | {"head_dim": head_dim, "max_position_embeddings": 131072} | settings).rope
    theirs = llama.LlamaRotaryEmbedding(oracle())
    assert np.float32(rope.frequencies).tolist() == list(rope.frequencies)
    np.testing.assert_array_max_ulp(np.float32(rope.frequencies), theirs.inv_freq.numpy(), maxulp=2)
    assert rope.magnitude == pytest.approx(theirs.attention_scaling, rel=1e-12)


def test_yarn_added_by_hand_keeps_the_base_and_extends_the_context(read):
    old = read(LLAMA | {"rope_theta": 1e6, "rope_scaling": YARN, "max_position_embeddings": 32768})
    assert old.max_position_embeddings == 131072
    assert old == read(LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_scaling": YARN})


@pytest.mark.parametrize("heads", [1, 4, 6, 12, 16, 112])
def test_alibi_matches_transformers(heads):
    torch = pytest.importorskip("torch")
    bloom = pytest.importorskip("transformers.models.bloom.modeling_bloom")
    theirs = bloom.build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    # transformers raises a rounded base to the head's number, so its own error grows with that.
    np.testing.assert_allclose(alibi_slopes(heads), theirs.numpy(), rtol=heads * 2**-23)


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"model_type": "mistral"}, (4096,) * 3),
        ({"model_type": "mistral", "sliding_window": None}, (0, 0, 0)),
        ({"model_type": "mistral", "sliding_window": 7, "layer_types": KINDS}, (7, 0, 7)),
        ({"model_type": "qwen2", "sliding_window": 7, "max_window_layers": 0}, (0, 0, 0)),
        ({"model_type": "qwen2", "sliding_window": 7, "max_window_layers": 1, "use_sliding_window": True}, (0, 7, 7)),
        ({"model_type": "qwen3", "sliding_window": 7, "layer_types": KINDS, "use_sliding_window": True}, (7, 0, 7)),
    ],
)
def test_windows(read, settings, windows):
    assert read(LLAMA | settings).windows == windows


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA | {"attention_bias": True}, {"qkv_bias": True, "out_bias": True, "mlp_bias": False}),
        (LLAMA | {"model_type": "qwen2"}, {"qkv_bias": True, "out_bias": False, "qk_norm": False}),
        (LLAMA | {"model_type": "qwen3"}, {"qkv_bias": False, "qk_norm": True}),
        (LLAMA | {"torch_dtype": "float16"}, {"dtype": "float16"}),
        (LLAMA | {"dtype": "bfloat16", "hidden_act": "gelu_new"}, {"dtype": "bfloat16", "activation": "gelu_tanh"}),
        (LLAMA | {"model_type": None, "architectures": ["LLaMAForCausalLM"]}, {"model_type": "llama"}),
        (BLOOM | {"architectures": ["BloomModel"]}, {"alibi": True, "rope": None, "intermediate_size": 192}),
        (BLOOM | {"apply_residual_connection_post_layernorm": True}, {"residual_from_norm": True}),
        (OPT | {"_remove_final_layer_norm": True, "enable_bias": False}, {"final_norm": False, "mlp_bias": False}),
        (
            OPT | {"word_embed_proj_dim": 24, "do_layer_norm_before": False},
            {"embedding_size": 24, "norm_first": False, "final_norm": False, "activation": "relu"},
        ),
    ],
)
def test_switches(read, config, expected):
    model = read(config)
    assert {name: getattr(model, name) for name in expected} == expected


def test_bloom_spellings(read):
    other = {"model_type": "bloom", "vocab_size": 100, "n_embed": 48, "num_hidden_layers": 3, "num_attention_heads": 6}
    assert read(other) == read(BLOOM)


def test_end_tokens(read):
    assert read(LLAMA).eos_token_ids == (2,)
    assert read(LLAMA | {"eos_token_id": None}).eos_token_ids == ()
    assert read(LLAMA | {"eos_token_id": [0, 5.0, 100, -1]}).eos_token_ids == (0, 5)
    assert read(LLAMA | {"eos_token_id": 7}, generation_config={"eos_token_id": [9, 7]}).eos_token_ids == (7, 9)
    with pytest.raises(InvalidArgument, match=r"generation_config\.json: eos_token_id"):
        read(LLAMA, generation_config={"eos_token_id": ["</s>"]})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "model_type is missing"),
        (LLAMA | {"model_type": "gemma3"}, "text_config is missing.*gemma3_text"),
        (LLAMA | {"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok .* from 1 to 8"),
        (LLAMA | {"model_type": "mixtral", "quantization_config": {"quant_method": "mxfp4"}}, "MXFP4"),
        (LLAMA | {"model_type": "mamba"}, "mamba is not supported.*llama"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "Classification.*not supported"),
        (LLAMA | {"quantization_config": {"quant_method": "bitsandbytes"}}, "BITSANDBYTES.*--quantize"),
        (LLAMA | {"quantization": {"bits": 4}}, "another tool"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}}, "llama3 or yarn.*dynamic"),
        (LLAMA | {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        (LLAMA | {"rope_scaling": {"factor": 2}}, "rope_type is missing"),
        (LLAMA | {"rope_scaling": {"type": "linear"}}, "factor is missing"),
        (LLAMA | {"rope_scaling": "yarn"}, "must be an object"),
        (LLAMA | {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "each kind of layer"),
        (LLAMA | {"rope_theta": float("nan")}, "rope_theta must be a positive number"),
        (LLAMA | {"rope_scaling": YARN | {"factor": 1e-320}}, "factor must be a positive number"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA | {"rope_interleaved": True}, "rope_interleaved must be false"),
        (LLAMA | {"head_dim": 7}, "even head_dim"),
        (LLAMA | {"hidden_size": 250}, "250 cannot be split into 32"),
        (LLAMA | {"hidden_size": "256"}, 'hidden_size must be a whole number.*"256"'),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads"),
        (LLAMA | {"vocab_size": True}, "vocab_size"),
        (LLAMA | {"num_key_value_heads": 5}, "divisor"),
        (LLAMA | {"tie_word_embeddings": "false"}, "true or false"),
        (LLAMA | {"hidden_act": "relu2"}, "relu2"),
        (LLAMA | {"model_type": "qwen2", "layer_types": KINDS}, "no window"),
        (LLAMA | {"model_type": "qwen3", "layer_types": ["linear_attention"] * 3}, "linear_attention"),
        (OPT | {"layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine"),
        (BLOOM | {"slow_but_exact": True, "pretraining_tp": 2}, "slow_but_exact"),
    ],
)
def test_refusals_name_the_file(read, config, message):
    with pytest.raises(InvalidArgument, match=rf"config\.json.*{message}"):
        read(config)


def test_early_gptq_folder(read):
    with pytest.raises(InvalidArgument, match=r"quantize_config\.json.*marlin"):
        read(LLAMA, quantize_config={"bits": 4, "is_marlin_format": True})


def test_no_config():
    with pytest.raises(InvalidArgument, match=r"no config\.json"):
        read_config(lambda name: None)
