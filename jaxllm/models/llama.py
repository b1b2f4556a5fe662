"""Llama: RMS norms, rotary positions, grouped queries and a gated MLP. Its descendants subclass it."""

from dataclasses import replace
from typing import Any, ClassVar

import jax

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.declarations import Stored
from jaxllm.models.decoder import Attend, Decoder
from jaxllm.models.layers import Linear, RMSNorm, Vocabulary
from jaxllm.models.rope import read_rope
from jaxllm.models.settings import MAX_HEAD_DIM, MAX_LAYERS, even_head_dim, read_activation, read_kv_heads
from jaxllm.models.shard import Shard

ATTENTION, MLP = "layers.{}.self_attn.", "layers.{}.mlp."


class Llama(Decoder):
    prefix = "model."
    ignored = ("*.rotary_emb.inv_freq", "*.rotary_emb.cos_cached", "*.rotary_emb.sin_cached")
    default_eos_token_ids: ClassVar[tuple[int, ...]] = (2,)
    norm: ClassVar[type[RMSNorm]] = RMSNorm

    @classmethod
    def read_config(cls, settings: Settings) -> ModelConfig:
        config = cls.read_family_config(settings, positions=settings.size("max_sequence_length", 2048))
        bias = settings.flag("attention_bias", False)
        return replace(config, qkv_bias=bias, out_bias=bias, mlp_bias=settings.flag("mlp_bias", False))

    @staticmethod
    def read_family_config(
        settings: Settings,
        positions: int,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        **rope_options: Any,
    ) -> ModelConfig:
        """What Llama and its descendants share. The arguments are the architecture's defaults, and `read_rope`'s."""
        hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        if head_dim is None and not settings.has("head_dim"):
            head_dim = even_head_dim(settings, hidden, heads)
        head_dim = settings.size("head_dim", head_dim, most=MAX_HEAD_DIM)
        rope, positions = read_rope(
            settings, head_dim, settings.size("max_position_embeddings", positions), **rope_options
        )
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
        self.vocabulary = Vocabulary("embed_tokens", config.tie_word_embeddings)
        self.attention_norm = self.norm("layers.{}.input_layernorm", eps)
        self.qkv = Linear(
            Stored(ATTENTION + "q_proj", "heads"),
            Stored(ATTENTION + "k_proj", "kv_heads"),
            Stored(ATTENTION + "v_proj", "kv_heads"),
            columns="hidden",
            role="qkv",
            bias=config.qkv_bias,
        )
        if config.qk_norm:
            self.q_norm = self.norm(ATTENTION + "q_norm", eps, axis="head_dim")
            self.k_norm = self.norm(ATTENTION + "k_norm", eps, axis="head_dim")
        self.out = Linear(Stored(ATTENTION + "o_proj", "hidden"), columns="heads", role="out", bias=config.out_bias)
        self.mlp_norm = self.norm("layers.{}.post_attention_layernorm", eps)
        self.declare_mlp()
        self.final_norm = self.norm("norm", eps, place="last")

    def declare_mlp(self) -> None:
        self.declare_plain_mlp(None)

    def declare_plain_mlp(self, layers: tuple[int, ...] | None) -> None:
        bias, gate, up = self.config.mlp_bias, Stored(MLP + "gate_proj", "mlp"), Stored(MLP + "up_proj", "mlp")
        self.gate_up = Linear(gate, up, columns="hidden", role="up", bias=bias, layers=layers)
        self.down = Linear(Stored(MLP + "down_proj", "hidden"), columns="mlp", role="down", bias=bias, layers=layers)

    def block(self, x: jax.Array, attend: Attend, shard: Shard) -> jax.Array:
        x += self.attention(self.attention_norm(x, shard), attend, shard)
        return x + self.mlp(self.mlp_norm(x, shard), shard)

    def attention(self, x: jax.Array, attend: Attend, shard: Shard) -> jax.Array:
        config = self.config
        q, k, v = self.split_heads(self.qkv.split(x, shard))
        if config.qk_norm:
            q, k = self.q_norm(q, shard), self.k_norm(k, shard)
        if config.score_scale:
            q *= config.score_scale * config.head_dim**0.5  # which `attend` divides by
        return self.out(attend(q, k, v), shard)

    def mlp(self, x: jax.Array, shard: Shard) -> jax.Array:
        return self.down(self.gate_up.gated(x, self.config.activation, shard), shard)

    def leave(self, x: jax.Array, shard: Shard) -> jax.Array:
        return self.final_norm(x, shard)
