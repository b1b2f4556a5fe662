"""Position constants: RoPE frequencies and ALiBi slopes.

A frequency's rounding error is multiplied by the position, so each step rounds to float32 where transformers does.
"""

import math

import numpy as np

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import Rope


def read_rope(
    config: Settings, head_dim: int, positions: int, partial: bool = False, longrope: tuple[str, ...] = ("longrope",)
) -> tuple[Rope, int]:
    """The rotation that a config describes, and the model's context length with it.

    `partial` says whether the architecture can rotate only part of a head, and `longrope` what it calls LongRoPE.
    """
    scaling = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    settings = scaling if scaling.has("partial_rotary_factor") else config
    if (part := settings.number("partial_rotary_factor", 1)) > 1 or (part < 1 and not partial):
        raise settings.wrong("partial_rotary_factor", "at most 1" if partial else "1 in this architecture")
    if (rotated := int(head_dim * part)) % 2 or not rotated:
        what = "an even head_dim" if part == 1 else "partial_rotary_factor to leave an even part of head_dim"
        raise config.error(f"RoPE needs {what}, found {rotated}; check hidden_size and num_attention_heads")
    if any(isinstance(value, dict) for value in scaling.values.values()):
        raise scaling.error("RoPE settings for each kind of layer are not implemented; give one set for all layers")

    # A rope_scaling added by hand to a transformers 5 config must not lose the base, which is in rope_parameters.
    bases = [
        s.number("rope_theta") for s in (scaling, config.section("rope_parameters"), config) if s.has("rope_theta")
    ]
    theta = bases[0] if bases else 10000.0
    if theta <= 1:
        raise config.error(f"rope_theta must be above 1, found {theta}")
    exponents = np.arange(0, rotated, 2, dtype=np.float32) / rotated
    periods = (float(np.float32(theta)) ** exponents.astype(np.float64)).astype(np.float32)

    kind_key = "type" if scaling.has("type") and not scaling.has("rope_type") else "rope_type"
    kind = scaling.text(kind_key, None if scaling.has("factor") else "default")
    original_key = "original_max_position_embeddings"
    original = config.size(original_key, scaling.size(original_key, positions))
    if kind in longrope:
        return _longrope(scaling, periods, scaling.number("factor", positions / original), original), positions
    magnitude = 1.0
    if kind == "default":
        frequencies = 1 / periods
    elif kind == "linear":
        frequencies = 1 / periods / scaling.number("factor")
    elif kind == "llama3":
        frequencies = _llama3(scaling, 1 / periods, original)
    elif kind == "yarn":
        factor = scaling.number("factor", positions / original)
        frequencies, magnitude = _yarn(scaling, periods, theta, factor, original), _yarn_magnitude(scaling, factor)
        positions = max(positions, int(original * factor))  # Qwen's configs keep the unscaled length
    else:
        raise scaling.wrong(
            kind_key, "default, linear, longrope, llama3 or yarn (other kinds of RoPE are not implemented)"
        )
    return Rope(tuple(frequencies.tolist()), magnitude), positions


def _llama3(scaling: Settings, frequencies: np.ndarray, original: int) -> np.ndarray:
    factor, low, high = (scaling.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    if high < low:
        raise scaling.wrong("high_freq_factor", f"at least low_freq_factor ({low})")
    turns = original / (2 * math.pi / frequencies)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return (1 - kept) * frequencies / factor + kept * frequencies


def _longrope(scaling: Settings, periods: np.ndarray, factor: float, original: int) -> Rope:
    def frequencies(key: str) -> tuple[float, ...]:
        expected = f"a list of {len(periods)} positive numbers for longrope"
        factors = scaling.get(key, None, list, expected)
        if len(factors) != len(periods) or not all(type(f) in (int, float) and 1e-18 <= f <= 1e18 for f in factors):
            raise scaling.wrong(key, expected)
        return tuple((1 / (np.array(factors, np.float32) * periods)).tolist())

    grown = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    magnitude = scaling.number("attention_factor", grown)
    return Rope(frequencies("short_factor"), magnitude, frequencies("long_factor"), original)


def _yarn(scaling: Settings, periods: np.ndarray, theta: float, factor: float, original: int) -> np.ndarray:
    pairs = len(periods)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(original / (2 * math.pi * turns)) / math.log(theta)

    first, last = pair_that_makes(scaling.number("beta_fast", 32)), pair_that_makes(scaling.number("beta_slow", 1))
    if scaling.flag("truncate", "truncate" not in scaling.values):  # to transformers, a null is false
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    return 1 / (factor * periods) * (1 - kept) + 1 / periods * kept


def _yarn_magnitude(scaling: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    default = 1 + growth
    if scaling.values.get("mscale") and scaling.values.get("mscale_all_dim"):
        default = (1 + growth * scaling.number("mscale")) / (1 + growth * scaling.number("mscale_all_dim"))
    return scaling.number("attention_factor", default)


def alibi_slopes(heads: int) -> np.ndarray:
    """float32 [heads]. Heads past the last power of two take every other slope of the next one."""
    whole = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    return (2.0 ** (-8 * steps / whole)).astype(np.float32)
