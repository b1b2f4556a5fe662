"""The tiny models from which `make_samples` has llama.cpp write the files in samples/."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests import tiny

SAMPLES = Path(__file__).with_name("samples")
MIXED = SAMPLES / "mixed-Q4_K_M.gguf"

_ENDS = tiny.ENDS | {"vocab_size": 40}
_PLAIN = _ENDS | {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 20}
_BASE = _PLAIN | {"num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 0.01, "rope_theta": 70.0}
_GEMMA = _BASE | {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 5, "final_logit_softcapping": 4.0}
_GRANITE = _BASE | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.4}
_GRANITE |= {"logits_scaling": 0.7}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_OSS = _BASE | _EXPERTS | {"head_dim": 6, "sliding_window": 5, "rope_scaling": _YARN | {"truncate": False}}

# By the sample's name. Its first word is the model_type, and flags for the converter may follow.
CONFIGS = {
    "llama": _BASE | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "llama-3": _BASE
    | {"head_dim": 12, "rope_theta": 5e5, "tie_word_embeddings": True, "max_position_embeddings": 131072}
    | {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 8192}},
    "llama-factors": _BASE | {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 64}},
    "llama--fuse-qkv": _BASE | {"attention_bias": True},
    "mistral": _BASE | {"sliding_window": None},
    "mistral-3": _BASE | {"sliding_window": None, "head_dim": 4},
    "mixtral": _BASE | _EXPERTS,
    "qwen2": _BASE | {"rope_scaling": _YARN | {"beta_fast": 8.0, "attention_factor": 1.3}},
    "qwen3": _BASE | {"head_dim": 8, "rope_scaling": _YARN, "tie_word_embeddings": True},
    "qwen3_moe": _BASE | _EXPERTS | {"moe_intermediate_size": 10, "norm_topk_prob": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "rope_theta": 10000.0},
    "gemma3_text": _GEMMA
    | {"num_hidden_layers": 6, "rope_local_base_freq": 30.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": _BASE
    | {"hidden_size": 32, "partial_rotary_factor": 0.75, "sliding_window": 9, "original_max_position_embeddings": 16}
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.25, 2.0], "long_factor": [2.0, 5.0, 11.0]}},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS | {"tie_word_embeddings": True},
    "smollm3": _BASE | {"num_hidden_layers": 4},
    "olmo2": _BASE,
    "gpt_neox": _PLAIN | {"hidden_size": 32, "rotary_pct": 0.5, "use_parallel_residual": False},
    "bloom": _ENDS | {"hidden_size": 18, "n_layer": 2, "n_head": 3},
    "gpt2": _ENDS | {"n_embd": 18, "n_layer": 2, "n_head": 3, "n_positions": 64, "n_ctx": 48, "n_inner": 20},
    "gpt_oss": _OSS,
    "gpt_oss-mxfp4": _OSS | {"hidden_size": 32, "intermediate_size": 64},
}
MIXED_CONFIG = tiny.LLAMA | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 32}
MIXED_CONFIG |= {"num_attention_heads": 8, "tie_word_embeddings": True}


def write_original(folder, name):
    """Each tensor's values follow from its name, and 16 bits hold them exactly. MXFP4 does so for experts."""
    config = CONFIGS[name] | {"model_type": name.partition("-")[0]}
    weights = tiny.write_model(folder, config, tokenizer=False) / "model.safetensors"
    tensors = load_file(weights)
    for key, values in tensors.items():
        rng = np.random.RandomState(zlib.crc32(key.encode()))
        if values.ndim == 3:
            values[:] = rng.choice([-6, -4, -3, -2, -1.5, -1, -0.5, 0.5, 1, 1.5, 2, 3, 4, 6], values.shape) / 16
        else:
            values[:] = rng.randint(-64, 65, values.shape) / 128 + (values.ndim == 1 and key.endswith("weight"))
    save_file(tensors, weights, metadata={"format": "pt"})
    return folder


def as_floats(file, folder):
    """The model in a GGUF file of Llama, as transformers and the gguf package decode it."""
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=file.name, dtype=pytest.importorskip("torch").float32
    )
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(MIXED_CONFIG))
    return folder
