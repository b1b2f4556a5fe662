"""A small config of each newer family, with sizes that no mesh divides and every setting far off its default."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests import tiny
from tests.oracle import reference

BASE = {key: value for key, value in tiny.LLAMA.items() if key not in ("rms_norm_eps", "tie_word_embeddings")}
GEMMA = BASE | {"head_dim": 10, "sliding_window": 7, "query_pre_attn_scalar": 5, "attention_bias": True}
GRANITE = BASE | {"embedding_multiplier": 3, "residual_multiplier": 0.6, "attention_multiplier": 0.4}
GRANITE |= {"logits_scaling": 0.7, "attention_bias": True}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 2.0], "long_factor": [2.0, 5, 11.0]}
_CONFIGS = {
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
    | {"sliding_window_pattern": 3, "rope_local_base_freq": 30, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": BASE
    | {"partial_rotary_factor": 0.5, "sliding_window": 30, "original_max_position_embeddings": 64}
    | {"rope_scaling": LONGROPE},
    "granite": GRANITE | {"mlp_bias": True},
    "smollm3": BASE | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6},
    "olmo2": BASE | {"attention_bias": True, "rms_norm_eps": 0.1},
    "gpt_neox": tiny.ENDS
    | {"hidden_size": 60, "intermediate_size": 90, "num_hidden_layers": 3, "num_attention_heads": 5}
    | {"rotary_pct": 0.35, "rotary_emb_base": 50},
    "mixtral": BASE | {"num_local_experts": 5, "intermediate_size": 70, "sliding_window": 9},
    "qwen3_moe": BASE
    | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 41, "num_hidden_layers": 5}
    | {"mlp_only_layers": [0, 3], "head_dim": 20},
    "granitemoe": GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 4, "intermediate_size": 75},
    "gpt_oss": BASE
    | {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 5, "num_experts_per_tok": 2}
    | {"sliding_window": 5, "swiglu_limit": 1.5, "swiglu_alpha": 1.2, "max_position_embeddings": 131072},
}
CONFIGS = {family: config | {"model_type": family} for family, config in _CONFIGS.items()}


def published(folder, family, **changes):
    """As transformers saves it: under the names, and in the layout, that the family has on the hub."""
    written = tiny.write_model(folder / "written", CONFIGS[family], tokenizer=False, **changes)
    loaded = reference(written)
    fresh = type(loaded)(loaded.config)  # one that was loaded would keep the names that it came with
    fresh.load_state_dict(loaded.state_dict())
    fresh.save_pretrained(folder / family)
    (folder / family / "config.json").write_text((written / "config.json").read_text())
    return folder / family


def in_mxfp4(folder):
    """gpt-oss with random bytes for its experts, and a twin that has them as transformers decodes them."""
    torch, mxfp4 = pytest.importorskip("torch"), pytest.importorskip("transformers.integrations.mxfp4")
    twin, rng = tiny.write_model(folder / "twin", CONFIGS["gpt_oss"], tokenizer=False), np.random.default_rng(0)
    plain, packed = load_file(twin / "model.safetensors"), {}
    for name, values in plain.items():
        if values.ndim < 3:
            packed[name] = values
            continue
        shape = len(values), values.shape[2], values.shape[1] // 32
        codes, scales = rng.integers(256, size=(*shape, 16), dtype="u1"), rng.integers(121, 125, shape, dtype="u1")
        packed |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        plain[name] = mxfp4.convert_moe_packed_tensors(torch.tensor(codes), torch.tensor(scales)).float().numpy()
    save_file(plain, twin / "model.safetensors", metadata={"format": "pt"})
    (model := folder / "mxfp4").mkdir()
    save_file(packed, model / "model.safetensors")
    (model / "config.json").write_text(
        json.dumps(CONFIGS["gpt_oss"] | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    return model, twin
