"""Gemma 3: Gemma 2 with a norm on each query and key head. Five layers in six slide, and have a RoPE of their own."""

from dataclasses import replace

from jaxllm.base.jsonfile import Settings
from jaxllm.models.gemma2 import Gemma2, GemmaConfig
from jaxllm.models.rope import read_rope


class Gemma3(Gemma2):
    @classmethod
    def read_config(cls, settings: Settings) -> GemmaConfig:
        by_kind, settings = settings.section("rope_parameters"), settings.over(vocab_size=262208, rope_theta=1e6)
        if not by_kind.values.keys() <= {"full_attention", "sliding_attention"}:
            raise settings.wrong("rope_parameters", "an object with full_attention and sliding_attention")
        full = settings.changed(rope_parameters=by_kind.section("full_attention").values)
        config = cls.read_gemma_config(full, positions=131072, full_every=settings.size("sliding_window_pattern", 6))
        sliding = settings.changed(
            rope_parameters=by_kind.section("sliding_attention").values,
            rope_theta=settings.number("rope_local_base_freq", 10000),
            rope_scaling=None,
        )
        local, _ = read_rope(sliding, config.head_dim, config.max_position_embeddings)
        ropes = tuple(local if window else config.rope for window in config.windows)
        return replace(config, qk_norm=True, layer_ropes=ropes, score_cap=0.0)  # transformers never applies that cap
