"""The config.json of a GGUF file's model. Where the file does not say, a setting is what llama.cpp takes it to be."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm.base.jsonfile import Settings
from jaxllm.kernels.formats import FLOAT16
from jaxllm.models.settings import MAX_LAYERS, require
from jaxllm.weights.gguf.families import Family
from jaxllm.weights.gguf.header import Entry
from jaxllm.weights.gguf.rope import rope_settings
from jaxllm.weights.gguf.types import FLOATS

_GEMMA_27B = {"gemma2": 46, "gemma3_text": 62}  # layers. Only that size scales its scores by another width


def model_settings(metadata: Mapping[str, Any], where: str) -> Settings:
    """The architecture's own keys, without its name. A float32 becomes the short decimal that it was made from."""
    prefix = f"{metadata['general.architecture']}."
    with np.errstate(over="ignore"):
        values = {
            key.removeprefix(prefix): float(str(np.float32(value))) if isinstance(value, float) else value
            for key, value in metadata.items()
            if key.startswith(prefix)
        }
    return Settings(values, f"{where}, in {prefix}*")


def make_config(
    family: Family, settings: Settings, entries: Mapping[str, Entry], factors: Mapping[str, list[float]]
) -> dict[str, Any]:
    require(settings, "attention.causal", True)
    require(settings, "attention.temperature_scale", 0)
    if "token_embd.weight" not in entries:
        raise settings.error("the file has no tensor token_embd.weight; give one that has the model's weights")
    hidden, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    config = {
        "model_type": family.model_type,
        "dtype": _usual_floats(entries),
        "vocab_size": entries["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": settings.size("block_count", most=MAX_LAYERS),
        "num_attention_heads": heads,
        "max_position_embeddings": settings.size("context_length"),
        "tie_word_embeddings": "output.weight" not in entries,
    }
    if family.model_type in ("bloom", "gpt2"):
        return config | _before_rope(config, settings, entries)
    head_dim = settings.size("attention.key_length", hidden // heads)
    rope = rope_settings(settings, factors, head_dim, truncate=family.model_type != "gpt_oss")
    config["attention_bias"] = "blk.0.attn_output.bias" in entries
    if family.model_type == "gpt_neox":
        return config | {
            "rotary_emb_base": rope.pop("rope_theta"),
            "rotary_pct": rope.pop("partial_rotary_factor", 1.0),
            "layer_norm_eps": settings.number("attention.layer_norm_epsilon"),
            "use_parallel_residual": settings.flag("use_parallel_residual", True),
            **rope,
        }
    config |= rope | {
        "num_key_value_heads": settings.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "mlp_bias": "blk.0.ffn_down.bias" in entries,
    }
    if settings.values.get("expert_count"):
        config["num_local_experts"] = settings.size("expert_count")
        config["num_experts_per_tok"] = settings.size("expert_used_count")
    return config | _particular(config, settings, entries)


def _usual_floats(entries: Mapping[str, Entry]) -> str:
    """The format that most weights are in. A quantized file has 16 bits for any large matrix that was left out."""
    counts: Counter = Counter()
    for entry in entries.values():
        counts[entry.type] += math.prod(entry.shape)
    return FLOATS.get(counts.most_common(1)[0][0], FLOAT16).name


def _before_rope(config: Mapping[str, Any], settings: Settings, entries: Mapping[str, Entry]) -> dict[str, Any]:
    own: dict[str, Any] = {"layer_norm_epsilon": settings.number("attention.layer_norm_epsilon")}
    if config["model_type"] == "gpt2":  # the converter writes these two sizes from other settings
        for key, name in ("max_position_embeddings", "position_embd.weight"), ("n_inner", "blk.0.ffn_up.weight"):
            if name in entries:
                own[key] = entries[name].shape[0]
    return own


def _particular(config: Mapping[str, Any], settings: Settings, entries: Mapping[str, Entry]) -> dict[str, Any]:
    """What each descendant of Llama adds."""
    layers = range(config["num_hidden_layers"])
    match config["model_type"]:
        case "mistral" | "mixtral" | "phi3":
            return {"sliding_window": _window(settings, 0)}
        case "qwen3_moe":
            stack = entries.get("blk.0.ffn_down_exps.weight")
            size = settings.size("expert_feed_forward_length", stack.shape[-1] if stack else None)
            return {"moe_intermediate_size": size, "norm_topk_prob": True}
        case "gemma2" | "gemma3_text":
            return _gemma(config, settings)
        case "granite" | "granitemoe":
            require(settings, "rope.scaling.finetuned", True)  # here, false turns RoPE off
            return {
                "attention_multiplier": settings.values.get("attention.scale") or config["head_dim"] ** -0.5,
                "embedding_multiplier": settings.values.get("embedding_scale") or 1.0,
                "residual_multiplier": settings.values.get("residual_scale") or 1.0,
                "logits_scaling": settings.values.get("logit_scale") or 1.0,
            }
        case "smollm3":
            usual = [(layer + 1) % 4 > 0 for layer in layers]
            rotates = settings.get("attention.rope_pattern", usual, list, "a list with a flag for each layer")
            return {"no_rope_layers": [int(bool(flag)) for flag in rotates]}
        case "olmo2":
            require(settings, "attention.sliding_window", 0)  # OLMo 3
        case "gpt_oss":
            packed = all(entry.type.name == "MXFP4" for name, entry in entries.items() if "_exps.weight" in name)
            published = {"quantization_config": {"quant_method": "mxfp4"}} if packed else {}
            size = settings.size("expert_feed_forward_length", config["intermediate_size"])
            return {"intermediate_size": size, **_windows(settings, layers, 128, full_every=2), **published}
    return {}


def _gemma(config: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    layers = range(config["num_hidden_layers"])
    wide = len(layers) == _GEMMA_27B[config["model_type"]]
    own = {
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"] if wide else config["head_dim"]
    }
    if config["model_type"] == "gemma2":
        caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        own |= _windows(settings, layers, 4096, full_every=2)
    else:
        caps = {"final_logit_softcapping": 0.0}
        own |= _windows(settings, layers, 0, full_every=6)
        own["rope_local_base_freq"] = settings.number("rope.freq_base_swa", 10000)
    return own | {key: settings.values.get(key, default) or None for key, default in caps.items()}


def _window(settings: Settings, default: int) -> int | None:
    return settings.size("attention.sliding_window", default, least=0) or None


def _windows(settings: Settings, layers: range, default: int, full_every: int) -> dict[str, Any]:
    """The pattern is a flag for each layer, or how often a layer sees everything."""
    window, key = _window(settings, default), "attention.sliding_window_pattern"
    slides = settings.values.get(key)
    if not isinstance(slides, list):
        slides = [(layer + 1) % settings.size(key, full_every) for layer in layers]
    kinds = ["sliding_attention" if window and flag else "full_attention" for flag in slides]
    return {"sliding_window": window, "layer_types": kinds}
