"""GPT-2: learned positions, q, k and v in one tensor, and matrices that are saved as [inputs, outputs]."""

from dataclasses import dataclass

import jax

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.declarations import Stored
from jaxllm.models.decoder import Attend, Decoder
from jaxllm.models.layers import ACTIVATIONS, LayerNorm, Linear, Positions, Vocabulary
from jaxllm.models.settings import MAX_LAYERS, even_head_dim, read_activation, spelling
from jaxllm.models.shard import Shard


@dataclass(frozen=True, kw_only=True)
class Gpt2Config(ModelConfig):
    scale_attn_weights: bool  # whether scores are divided by the root of head_dim
    scale_attn_by_inverse_layer_idx: bool  # and by the layer's number, counted from 1


class Gpt2(Decoder):
    prefix = "transformer."
    ignored = ("*.attn.bias", "*.attn.masked_bias")  # the causal mask
    default_eos_token_ids = (50256,)
    config: Gpt2Config

    @classmethod
    def read_config(cls, settings: Settings) -> Gpt2Config:
        hidden = settings.size(spelling(settings, "hidden_size", "n_embd"))
        heads = settings.size(spelling(settings, "num_attention_heads", "n_head"))
        return Gpt2Config(
            vocab_size=settings.size("vocab_size"),
            hidden_size=hidden,
            intermediate_size=settings.size("n_inner", 4 * hidden),
            num_hidden_layers=settings.size(spelling(settings, "num_hidden_layers", "n_layer"), most=MAX_LAYERS),
            num_attention_heads=heads,
            num_key_value_heads=heads,
            head_dim=even_head_dim(settings, hidden, heads),
            max_position_embeddings=settings.size(spelling(settings, "max_position_embeddings", "n_positions"), 1024),
            tie_word_embeddings=settings.flag("tie_word_embeddings", True),
            norm_eps=settings.number("layer_norm_epsilon", 1e-5),
            activation=read_activation(settings, "activation_function", "gelu_new"),
            scale_attn_weights=settings.flag("scale_attn_weights", True),
            scale_attn_by_inverse_layer_idx=settings.flag("scale_attn_by_inverse_layer_idx", False),
        )

    def __init__(self, config: Gpt2Config) -> None:
        def linear(name: str, rows: str | tuple[str, ...], columns: str, role: str) -> Linear:
            return Linear(Stored("h.{}." + name, rows, transposed=True), columns=columns, role=role, bias=True)

        self.config, eps = config, config.norm_eps
        self.vocabulary = Vocabulary("wte", config.tie_word_embeddings)
        self.positions = Positions("wpe")
        self.attention_norm = LayerNorm("h.{}.ln_1", eps)
        self.qkv = linear("attn.c_attn", ("heads", "kv_heads", "kv_heads"), "hidden", role="qkv")
        self.out = linear("attn.c_proj", "hidden", "heads", role="out")
        self.mlp_norm = LayerNorm("h.{}.ln_2", eps)
        self.up = linear("mlp.c_fc", "mlp", "hidden", role="up")
        self.down = linear("mlp.c_proj", "hidden", "mlp", role="down")
        self.final_norm = LayerNorm("ln_f", eps, place="last")

    def enter(self, x: jax.Array, positions: jax.Array, shard: Shard) -> jax.Array:
        return x + self.positions(positions, shard)

    def block(self, x: jax.Array, attend: Attend, shard: Shard) -> jax.Array:
        q, k, v = self.split_heads(self.qkv.split(self.attention_norm(x, shard), shard))
        if not self.config.scale_attn_weights:
            q *= self.config.head_dim**0.5  # which `attend` divides by
        if self.config.scale_attn_by_inverse_layer_idx:
            q /= (shard.layer + 1).astype(q.dtype)
        x += self.out(attend(q, k, v), shard)
        return x + self.down(ACTIVATIONS[self.config.activation](self.up(self.mlp_norm(x, shard), shard)), shard)

    def leave(self, x: jax.Array, shard: Shard) -> jax.Array:
        return self.final_norm(x, shard)
