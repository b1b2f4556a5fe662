"""RoPE as config.json describes it. A GGUF file has some of that in its metadata, and some as tensors of factors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm.base.jsonfile import Settings
from jaxllm.weights.gguf.views import ROPE_FACTORS

_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def rope_settings(
    settings: Settings, factors: Mapping[str, list[float]], head_dim: int, truncate: bool
) -> dict[str, Any]:
    """`factors` has those of ROPE_FACTORS that the file has. `truncate` is the family's default for YaRN."""
    theta, rotated = settings.number("rope.freq_base", 10000), settings.size("rope.dimension_count", head_dim)
    config: dict[str, Any] = {"rope_theta": theta}
    if rotated != head_dim:
        part = rotated / head_dim
        config["partial_rotary_factor"] = part if int(head_dim * part) == rotated else math.nextafter(part, 1)
    if scaling := _scaling(settings, factors, theta, truncate):
        config["rope_scaling"] = scaling
        if original := scaling.get("original_max_position_embeddings"):  # Phi-3 looks for it here
            config["original_max_position_embeddings"] = original
    return config


def _scaling(settings: Settings, factors: Mapping[str, list[float]], theta: float, truncate: bool) -> dict[str, Any]:
    kind, length = settings.text("rope.scaling.type", "linear"), settings.size("context_length")
    key = "rope.scaling.factor" if settings.has("rope.scaling.factor") else "rope.scale_linear"
    factor = settings.number(key) if settings.values.get(key) and kind != "none" else 1
    original = settings.size("rope.scaling.original_context_length", length)
    magnitude = settings.number("rope.scaling.attn_factor", 1)
    always, short, long = map(factors.get, ROPE_FACTORS)
    if factors and factor != 1:
        raise settings.wrong(key, f"1 in a file that has {min(factors)} (both at once are not implemented)")
    if always:
        if _are_llama3(always, theta):
            return {"rope_type": "llama3", "factor": always[-1], **_LLAMA3}
        short, long, original = always, always, length
    if short or long:
        return {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "attention_factor": magnitude,
            "original_max_position_embeddings": original,
        }
    if kind not in ("none", "linear", "yarn"):
        raise settings.wrong("rope.scaling.type", "none, linear or yarn, in a file that has no tensors of factors")
    if factor == 1:
        return {}
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    # One key serves transformers' attention_factor, and a factor on it that neither transformers nor llama.cpp applies.
    given = settings.number("rope.scaling.yarn_attn_factor") if settings.has("rope.scaling.yarn_attn_factor") else 0
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": magnitude * (given if given >= 1 else 1 + 0.1 * math.log(max(factor, 1))),
        "beta_fast": settings.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": settings.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": settings.flag("rope.scaling.yarn_truncate", truncate),
    }


def _are_llama3(factors: list[float], theta: float) -> bool:
    """Whether these divisors of the frequencies are what the settings of Llama 3.1 to 3.3 give."""
    if not factors[-1] > 0:
        return False
    low, high, original = _LLAMA3.values()
    turns = original / (2 * math.pi) * theta ** -(np.arange(len(factors)) / len(factors))
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.allclose(factors, 1 / ((1 - kept) / factors[-1] + kept), rtol=1e-5, atol=0)
