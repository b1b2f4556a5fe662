"""Qwen3: Qwen2 with a norm on each query and key head, in place of the biases."""

from dataclasses import replace

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    @classmethod
    def read_config(cls, settings: Settings) -> ModelConfig:
        config = cls.read_family_config(settings, positions=32768, kv_heads=32, head_dim=128)
        bias, windows = (
            settings.flag("attention_bias", False),
            cls.read_late_windows(settings, config.num_hidden_layers),
        )
        return replace(config, qk_norm=True, qkv_bias=bias, out_bias=bias, windows=windows)
