"""Qwen2: Llama with biases on q, k and v, and a sliding window in its later layers if that is switched on."""

from dataclasses import replace

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.llama import Llama
from jaxllm.models.settings import read_windows


class Qwen2(Llama):
    default_eos_token_ids = ()

    @classmethod
    def read_config(cls, settings: Settings) -> ModelConfig:
        config = cls.read_family_config(settings, positions=32768, kv_heads=32)
        return replace(config, qkv_bias=True, windows=cls.read_late_windows(settings, config.num_hidden_layers))

    @staticmethod
    def read_late_windows(settings: Settings, layers: int) -> tuple[int, ...]:
        first = settings.size("max_window_layers", 28, least=0)
        return read_windows(
            settings, layers, 4096, settings.flag("use_sliding_window", False), lambda layer: layer >= first
        )
