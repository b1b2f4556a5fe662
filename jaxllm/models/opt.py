"""OPT: learned positions. The 350m layout has narrower embeddings, and its norms follow the residual sums."""

from collections.abc import Callable

import jax

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.declarations import Stored
from jaxllm.models.decoder import Attend, Decoder
from jaxllm.models.layers import ACTIVATIONS, LayerNorm, Linear, Positions, Vocabulary
from jaxllm.models.settings import MAX_LAYERS, even_head_dim, read_activation, require
from jaxllm.models.shard import Shard

_POSITION_OFFSET = 2  # the table of positions starts with two unused rows


class Opt(Decoder):
    prefix = "model."
    default_eos_token_ids = (2,)

    @classmethod
    def read_config(cls, settings: Settings) -> ModelConfig:
        require(settings, "layer_norm_elementwise_affine", True)
        hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        bias, norm_first = settings.flag("enable_bias", True), settings.flag("do_layer_norm_before", True)
        return ModelConfig(
            vocab_size=settings.size("vocab_size"),
            hidden_size=hidden,
            embedding_size=settings.size("word_embed_proj_dim", hidden),
            intermediate_size=settings.size("ffn_dim"),
            num_hidden_layers=settings.size("num_hidden_layers", most=MAX_LAYERS),
            num_attention_heads=heads,
            num_key_value_heads=heads,
            head_dim=even_head_dim(settings, hidden, heads),
            max_position_embeddings=settings.size("max_position_embeddings", 2048),
            tie_word_embeddings=settings.flag("tie_word_embeddings", True),
            activation=read_activation(settings, "activation_function", "relu"),
            qkv_bias=bias,
            out_bias=bias,
            mlp_bias=bias,
            norm_first=norm_first,
            final_norm=norm_first and not settings.flag("_remove_final_layer_norm", False),
        )

    def __init__(self, config: ModelConfig) -> None:
        self.config, eps = config, config.norm_eps
        layer = "decoder.layers.{}."
        self.vocabulary = Vocabulary("decoder.embed_tokens", config.tie_word_embeddings)
        self.positions = Positions("decoder.embed_positions")
        self.projects = config.embedding_size != config.hidden_size
        if self.projects:
            into, out_of = Stored("decoder.project_in", "hidden"), Stored("decoder.project_out", "embedding")
            self.project_in = Linear(into, columns="embedding", role="projection", place="first")
            self.project_out = Linear(out_of, columns="hidden", role="projection", place="last")
        self.attention_norm = LayerNorm(layer + "self_attn_layer_norm", eps)
        self.qkv = Linear(
            Stored(layer + "self_attn.q_proj", "heads"),
            Stored(layer + "self_attn.k_proj", "kv_heads"),
            Stored(layer + "self_attn.v_proj", "kv_heads"),
            columns="hidden",
            role="qkv",
            bias=config.qkv_bias,
        )
        self.out = Linear(
            Stored(layer + "self_attn.out_proj", "hidden"), columns="heads", role="out", bias=config.out_bias
        )
        self.mlp_norm = LayerNorm(layer + "final_layer_norm", eps)
        self.up = Linear(Stored(layer + "fc1", "mlp"), columns="hidden", role="up", bias=config.mlp_bias)
        self.down = Linear(Stored(layer + "fc2", "hidden"), columns="mlp", role="down", bias=config.mlp_bias)
        if config.final_norm:
            self.final_norm = LayerNorm("decoder.final_layer_norm", eps, place="last")

    def axis_sizes(self) -> dict[str, int]:
        return super().axis_sizes() | {"positions": self.config.max_position_embeddings + _POSITION_OFFSET}

    def enter(self, x: jax.Array, positions: jax.Array, shard: Shard) -> jax.Array:
        return (self.project_in(x, shard) if self.projects else x) + self.positions(positions + _POSITION_OFFSET, shard)

    def block(self, x: jax.Array, attend: Attend, shard: Shard) -> jax.Array:
        def attention(x: jax.Array) -> jax.Array:
            return self.out(attend(*self.split_heads(self.qkv.split(x, shard))), shard)

        def mlp(x: jax.Array) -> jax.Array:
            return self.down(ACTIVATIONS[self.config.activation](self.up(x, shard)), shard)

        def residual(x: jax.Array, branch: Callable[[jax.Array], jax.Array], norm: LayerNorm) -> jax.Array:
            return x + branch(norm(x, shard)) if self.config.norm_first else norm(x + branch(x), shard)

        return residual(residual(x, attention, self.attention_norm), mlp, self.mlp_norm)

    def leave(self, x: jax.Array, shard: Shard) -> jax.Array:
        if self.config.final_norm:
            x = self.final_norm(x, shard)
        return self.project_out(x, shard) if self.projects else x
