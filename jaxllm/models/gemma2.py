"""Gemma 2: a norm on both sides of each branch, capped scores and logits, and a window in every other layer."""

from dataclasses import dataclass, replace

import jax

from jaxllm.base.jsonfile import Settings
from jaxllm.kernels.xla import capped
from jaxllm.models.config import ModelConfig
from jaxllm.models.decoder import Attend
from jaxllm.models.layers import RMSNorm, Vocabulary
from jaxllm.models.llama import Llama
from jaxllm.models.settings import read_activation, read_windows, require
from jaxllm.models.shard import Shard

_SIZES = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8}


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(ModelConfig):
    logit_cap: float  # 0 is none


class GemmaNorm(RMSNorm):
    offset = 1


class Gemma2(Llama):
    default_eos_token_ids = (1,)
    norm = GemmaNorm
    config: GemmaConfig

    @classmethod
    def read_config(cls, settings: Settings) -> GemmaConfig:
        settings = settings.over(vocab_size=256000, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
        return cls.read_gemma_config(settings, positions=8192, full_every=2)

    @classmethod
    def read_gemma_config(cls, settings: Settings, positions: int, full_every: int) -> GemmaConfig:
        def cap(key: str) -> float:
            return settings.number(key) if settings.has(key) else 0.0

        require(settings, "use_bidirectional_attention", False)
        settings = settings.over(**_SIZES, tie_word_embeddings=True)
        config = cls.read_family_config(settings, positions, kv_heads=4, head_dim=256)
        bias = settings.flag("attention_bias", False)
        config = replace(
            config,
            windows=read_windows(settings, config.num_hidden_layers, 4096, slides=lambda n: (n + 1) % full_every > 0),
            score_scale=settings.number("query_pre_attn_scalar", 256) ** -0.5,
            score_cap=cap("attn_logit_softcapping"),
            activation=read_activation(settings, "hidden_activation", "gelu_pytorch_tanh"),
            qkv_bias=bias,
            out_bias=bias,
        )
        return GemmaConfig(**vars(config), logit_cap=cap("final_logit_softcapping"))

    def __init__(self, config: GemmaConfig) -> None:
        super().__init__(config)
        self.vocabulary = Vocabulary("embed_tokens", config.tie_word_embeddings, scale=config.hidden_size**0.5)
        self.after_attention = GemmaNorm("layers.{}.post_attention_layernorm", config.norm_eps)
        self.mlp_norm = GemmaNorm("layers.{}.pre_feedforward_layernorm", config.norm_eps)
        self.after_mlp = GemmaNorm("layers.{}.post_feedforward_layernorm", config.norm_eps)

    def block(self, x: jax.Array, attend: Attend, shard: Shard) -> jax.Array:
        x += self.after_attention(self.attention(self.attention_norm(x, shard), attend, shard), shard)
        return x + self.after_mlp(self.mlp(self.mlp_norm(x, shard), shard), shard)

    def head(self, x: jax.Array, shard: Shard) -> jax.Array:
        return capped(super().head(x, shard), self.config.logit_cap)
