"""Llama: RMS norms, rotary positions, grouped queries and a gated MLP. Its descendants subclass it."""

from dataclasses import replace
from typing import ClassVar

import jax

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.declarations import Stored
from jaxllm.models.decoder import Attend, Decoder
from jaxllm.models.layers import Linear, RMSNorm, Vocabulary
from jaxllm.models.rope import read_rope
from jaxllm.models.settings import MAX_HEAD_DIM, MAX_LAYERS, even_head_dim, read_activation, read_kv_heads
from jaxllm.models.shard import Shard


class Llama(Decoder):
    prefix = "model."
    ignored = ("*.rotary_emb.inv_freq", "*.rotary_emb.cos_cached", "*.rotary_emb.sin_cached")
    default_eos_token_ids: ClassVar[tuple[int, ...]] = (2,)

    @classmethod
    def read_config(cls, settings: Settings) -> ModelConfig:
        config = cls.read_family_config(settings, positions=settings.size("max_sequence_length", 2048))
        bias = settings.flag("attention_bias", False)
        return replace(config, qkv_bias=bias, out_bias=bias, mlp_bias=settings.flag("mlp_bias", False))

    @staticmethod
    def read_family_config(
        settings: Settings, positions: int, kv_heads: int | None = None, head_dim: int | None = None
    ) -> ModelConfig:
        """What Llama and its descendants share. The arguments are the architecture's defaults."""
        hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        if head_dim is None and not settings.has("head_dim"):
            head_dim = even_head_dim(settings, hidden, heads)
        head_dim = settings.size("head_dim", head_dim, most=MAX_HEAD_DIM)
        rope, positions = read_rope(settings, head_dim, settings.size("max_position_embeddings", positions))
        return ModelConfig(
            vocab_size=settings.size("vocab_size"),
            hidden_size=hidden,
            intermediate_size=settings.size("intermediate_size"),
            num_hidden_layers=settings.size("num_hidden_layers", most=MAX_LAYERS),
            num_attention_heads=heads,
            num_key_value_heads=read_kv_heads(settings, heads, kv_heads),
            head_dim=head_dim,
            max_position_embeddings=positions,
            tie_word_embeddings=settings.flag("tie_word_embeddings", False),
            rope=rope,
            norm_eps=settings.number("rms_norm_eps", 1e-6),
            activation=read_activation(settings, "hidden_act", "silu"),
            gated_mlp=True,
        )

    def __init__(self, config: ModelConfig) -> None:
        self.config, eps = config, config.norm_eps
        attention, mlp = "layers.{}.self_attn.", "layers.{}.mlp."
        self.vocabulary = Vocabulary("embed_tokens", config.tie_word_embeddings)
        self.attention_norm = RMSNorm("layers.{}.input_layernorm", eps)
        self.qkv = Linear(
            Stored(attention + "q_proj", "heads"),
            Stored(attention + "k_proj", "kv_heads"),
            Stored(attention + "v_proj", "kv_heads"),
            columns="hidden",
            role="qkv",
            bias=config.qkv_bias,
        )
        if config.qk_norm:
            self.q_norm = RMSNorm(attention + "q_norm", eps, axis="head_dim")
            self.k_norm = RMSNorm(attention + "k_norm", eps, axis="head_dim")
        self.out = Linear(Stored(attention + "o_proj", "hidden"), columns="heads", role="out", bias=config.out_bias)
        self.mlp_norm = RMSNorm("layers.{}.post_attention_layernorm", eps)
        self.gate_up = Linear(
            Stored(mlp + "gate_proj", "mlp"),
            Stored(mlp + "up_proj", "mlp"),
            columns="hidden",
            role="up",
            bias=config.mlp_bias,
        )
        self.down = Linear(Stored(mlp + "down_proj", "hidden"), columns="mlp", role="down", bias=config.mlp_bias)
        self.final_norm = RMSNorm("norm", eps, place="last")

    def block(self, x: jax.Array, attend: Attend, shard: Shard) -> jax.Array:
        q, k, v = self.split_heads(self.qkv.split(self.attention_norm(x, shard), shard))
        if self.config.qk_norm:
            q, k = self.q_norm(q, shard), self.k_norm(k, shard)
        x += self.out(attend(q, k, v), shard)
        return x + self.down(self.gate_up.gated(self.mlp_norm(x, shard), self.config.activation, shard), shard)

    def leave(self, x: jax.Array, shard: Shard) -> jax.Array:
        return self.final_norm(x, shard)
