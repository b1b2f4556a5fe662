"""GPT-NeoX and Pythia: attention and the MLP side by side, and RoPE on part of a head."""

from dataclasses import dataclass

import jax

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.declarations import Stored
from jaxllm.models.decoder import Attend, Decoder
from jaxllm.models.layers import ACTIVATIONS, LayerNorm, Linear, Vocabulary
from jaxllm.models.rope import read_rope
from jaxllm.models.settings import MAX_LAYERS, even_head_dim, read_activation
from jaxllm.models.shard import Shard


@dataclass(frozen=True, kw_only=True)
class GptNeoxConfig(ModelConfig):
    use_parallel_residual: bool  # the MLP reads the layer's input, not attention's result


class GptNeox(Decoder):
    prefix = "gpt_neox."
    ignored = ("*.attention.bias", "*.attention.masked_bias", "*rotary_emb.inv_freq")
    renamed = (("embed_out.", "lm_head."),)
    default_eos_token_ids = (2,)
    config: GptNeoxConfig

    @classmethod
    def read_config(cls, settings: Settings) -> GptNeoxConfig:
        hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim, bias = even_head_dim(settings, hidden, heads), settings.flag("attention_bias", True)
        base, part = settings.number("rotary_emb_base", 10000), settings.number("rotary_pct", 0.25)
        rotary = settings.changed(rope_theta=base, partial_rotary_factor=part)
        rope, positions = read_rope(rotary, head_dim, settings.size("max_position_embeddings", 2048), partial=True)
        return GptNeoxConfig(
            vocab_size=settings.size("vocab_size"),
            hidden_size=hidden,
            intermediate_size=settings.size("intermediate_size"),
            num_hidden_layers=settings.size("num_hidden_layers", most=MAX_LAYERS),
            num_attention_heads=heads,
            num_key_value_heads=heads,
            head_dim=head_dim,
            max_position_embeddings=positions,
            tie_word_embeddings=settings.flag("tie_word_embeddings", False),
            rope=rope,
            norm_eps=settings.number("layer_norm_eps", 1e-5),
            activation=read_activation(settings, "hidden_act", "gelu"),
            qkv_bias=bias,
            out_bias=bias,
            use_parallel_residual=settings.flag("use_parallel_residual", True),
        )

    def __init__(self, config: GptNeoxConfig) -> None:
        self.config, eps = config, config.norm_eps
        attention, mlp = "layers.{}.attention.", "layers.{}.mlp."
        qkv = Stored(attention + "query_key_value", ("heads", "kv_heads", "kv_heads"), interleaved=True)
        self.vocabulary = Vocabulary("embed_in", config.tie_word_embeddings)
        self.attention_norm = LayerNorm("layers.{}.input_layernorm", eps)
        self.qkv = Linear(qkv, columns="hidden", role="qkv", bias=config.qkv_bias)
        self.out = Linear(Stored(attention + "dense", "hidden"), columns="heads", role="out", bias=config.out_bias)
        self.mlp_norm = LayerNorm("layers.{}.post_attention_layernorm", eps)
        self.up = Linear(Stored(mlp + "dense_h_to_4h", "mlp"), columns="hidden", role="up", bias=True)
        self.down = Linear(Stored(mlp + "dense_4h_to_h", "hidden"), columns="mlp", role="down", bias=True)
        self.final_norm = LayerNorm("final_layer_norm", eps, place="last")

    def block(self, x: jax.Array, attend: Attend, shard: Shard) -> jax.Array:
        y = x + self.out(attend(*self.split_heads(self.qkv.split(self.attention_norm(x, shard), shard))), shard)
        normed = self.mlp_norm(x if self.config.use_parallel_residual else y, shard)
        return y + self.down(ACTIVATIONS[self.config.activation](self.up(normed, shard)), shard)

    def leave(self, x: jax.Array, shard: Shard) -> jax.Array:
        return self.final_norm(x, shard)
