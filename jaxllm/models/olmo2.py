"""OLMo 2: the norms follow the branches, and queries and keys are each normalized over all their heads."""

from dataclasses import replace

import jax

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.decoder import Attend
from jaxllm.models.layers import RMSNorm, Vector
from jaxllm.models.llama import ATTENTION, Llama
from jaxllm.models.shard import Shard


class Olmo2(Llama):
    default_eos_token_ids = (50279,)

    @classmethod
    def read_config(cls, settings: Settings) -> ModelConfig:
        config = cls.read_family_config(settings.over(rms_norm_eps=1e-5), positions=2048)
        bias = settings.flag("attention_bias", False)
        return replace(config, qkv_bias=bias, out_bias=bias)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.q_scale = Vector(ATTENTION + "q_norm.weight", "heads")
        self.k_scale = Vector(ATTENTION + "k_norm.weight", "kv_heads")
        self.attention_norm = RMSNorm("layers.{}.post_attention_layernorm", config.norm_eps)
        self.mlp_norm = RMSNorm("layers.{}.post_feedforward_layernorm", config.norm_eps)

    def block(self, x: jax.Array, attend: Attend, shard: Shard) -> jax.Array:
        q, k, v = self.qkv.split(x, shard)
        q, k = shard.normalize_whole((q, k), ("heads", "kv_heads"), self.config.norm_eps)
        q, k = (q * self.q_scale(shard)).astype(v.dtype), (k * self.k_scale(shard)).astype(v.dtype)
        x += self.attention_norm(self.out(attend(*self.split_heads([q, k, v])), shard), shard)
        return x + self.mlp_norm(self.mlp(x, shard), shard)
