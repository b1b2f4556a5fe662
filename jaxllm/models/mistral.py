"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.llama import Llama
from jaxllm.models.settings import read_windows


class Mistral(Llama):
    @classmethod
    def read_config(cls, settings: Settings) -> ModelConfig:
        config = cls.read_family_config(settings, positions=131072, kv_heads=8)
        return replace(config, windows=read_windows(settings, config.num_hidden_layers, 4096))
