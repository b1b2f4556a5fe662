"""Phi-3 and Phi-4: Llama with its projections saved fused, LongRoPE, and RoPE on part of a head."""

from dataclasses import replace

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.declarations import Stored
from jaxllm.models.layers import Linear
from jaxllm.models.llama import ATTENTION, MLP, Llama
from jaxllm.models.settings import read_windows


class Phi3(Llama):
    default_eos_token_ids = (32000,)

    @classmethod
    def read_config(cls, settings: Settings) -> ModelConfig:
        settings = settings.over(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
        config = cls.read_family_config(settings, positions=4096, partial=True, longrope=("longrope", "su", "yarn"))
        return replace(config, windows=read_windows(settings, config.num_hidden_layers, None))

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.qkv = Linear(
            Stored(ATTENTION + "qkv_proj", ("heads", "kv_heads", "kv_heads")), columns="hidden", role="qkv"
        )
        self.gate_up = Linear(Stored(MLP + "gate_up_proj", ("mlp", "mlp")), columns="hidden", role="up")
