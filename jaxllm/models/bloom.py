"""BLOOM: ALiBi, a norm after the embedding, and q, k and v stored head by head in one tensor."""

import jax

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.declarations import Stored
from jaxllm.models.decoder import Attend, Decoder
from jaxllm.models.layers import ACTIVATIONS, LayerNorm, Linear, Vocabulary
from jaxllm.models.settings import MAX_LAYERS, even_head_dim, spelling
from jaxllm.models.shard import Shard


class Bloom(Decoder):
    prefix = "transformer."
    default_eos_token_ids = (2,)

    @classmethod
    def read_config(cls, settings: Settings) -> ModelConfig:
        if settings.flag("slow_but_exact", False) and settings.size("pretraining_tp", 1) > 1:
            raise settings.wrong("slow_but_exact", "false (with it, transformers leaves out two biases of each layer)")
        hidden = settings.size(spelling(settings, "n_embed", "hidden_size"))
        heads = settings.size(spelling(settings, "num_attention_heads", "n_head"))
        return ModelConfig(
            vocab_size=settings.size("vocab_size"),
            hidden_size=hidden,
            intermediate_size=4 * hidden,
            num_hidden_layers=settings.size(spelling(settings, "num_hidden_layers", "n_layer"), most=MAX_LAYERS),
            num_attention_heads=heads,
            num_key_value_heads=heads,
            head_dim=even_head_dim(settings, hidden, heads),
            max_position_embeddings=2048,  # its training length, which ALiBi can pass
            tie_word_embeddings=settings.flag("tie_word_embeddings", True),
            alibi=True,
            norm_eps=settings.number("layer_norm_epsilon", 1e-5),
            activation="gelu_tanh",
            qkv_bias=True,
            out_bias=True,
            mlp_bias=True,
            residual_from_norm=settings.flag("apply_residual_connection_post_layernorm", False),
        )

    def __init__(self, config: ModelConfig) -> None:
        self.config, eps = config, config.norm_eps
        qkv = Stored("h.{}.self_attention.query_key_value", ("heads", "kv_heads", "kv_heads"), interleaved=True)
        self.vocabulary = Vocabulary("word_embeddings", config.tie_word_embeddings)
        self.embedding_norm = LayerNorm("word_embeddings_layernorm", eps, place="first")
        self.attention_norm = LayerNorm("h.{}.input_layernorm", eps)
        self.qkv = Linear(qkv, columns="hidden", role="qkv", bias=True)
        self.out = Linear(Stored("h.{}.self_attention.dense", "hidden"), columns="heads", role="out", bias=True)
        self.mlp_norm = LayerNorm("h.{}.post_attention_layernorm", eps)
        self.up = Linear(Stored("h.{}.mlp.dense_h_to_4h", "mlp"), columns="hidden", role="up", bias=True)
        self.down = Linear(Stored("h.{}.mlp.dense_4h_to_h", "hidden"), columns="mlp", role="down", bias=True)
        self.final_norm = LayerNorm("ln_f", eps, place="last")

    def enter(self, x: jax.Array, positions: jax.Array, shard: Shard) -> jax.Array:
        return self.embedding_norm(x, shard)

    def block(self, x: jax.Array, attend: Attend, shard: Shard) -> jax.Array:
        from_norm, activation = self.config.residual_from_norm, ACTIVATIONS[self.config.activation]
        normed = self.attention_norm(x, shard)
        x = (normed if from_norm else x) + self.out(attend(*self.split_heads(self.qkv.split(normed, shard))), shard)
        normed = self.mlp_norm(x, shard)
        return (normed if from_norm else x) + self.down(activation(self.up(normed, shard)), shard)

    def leave(self, x: jax.Array, shard: Shard) -> jax.Array:
        return self.final_norm(x, shard)
