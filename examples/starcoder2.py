"""An architecture in a file of your own, StarCoder2: python examples/starcoder2.py [MODEL]

To serve it: jaxllm serve bigcode/starcoder2-3b --import examples/starcoder2.py
"""

import sys
from dataclasses import dataclass

import jaxllm
from jaxllm import layers

ATTENTION, MLP = "layers.{}.self_attn.", "layers.{}.mlp."


@dataclass(frozen=True, kw_only=True)
class Starcoder2Config(layers.ModelConfig):
    use_bias: bool


@jaxllm.register
class Starcoder2(layers.Decoder):
    model_type = "starcoder2"
    prefix = "model."
    default_eos_token_ids = (50256,)

    @classmethod
    def read_config(cls, settings):
        hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim, depth = settings.size("head_dim", hidden // heads), settings.size("num_hidden_layers")
        rope, positions = layers.read_rope(settings, head_dim, settings.size("max_position_embeddings", 4096))
        return Starcoder2Config(
            vocab_size=settings.size("vocab_size"),
            hidden_size=hidden,
            intermediate_size=settings.size("intermediate_size"),
            num_hidden_layers=depth,
            num_attention_heads=heads,
            num_key_value_heads=layers.read_kv_heads(settings, heads, default=2),
            head_dim=head_dim,
            max_position_embeddings=positions,
            tie_word_embeddings=settings.flag("tie_word_embeddings", True),
            rope=rope,
            windows=layers.read_windows(settings, depth, default=None),
            norm_eps=settings.number("norm_epsilon", 1e-5),
            activation=layers.read_activation(settings, "hidden_act", "gelu_pytorch_tanh"),
            use_bias=settings.flag("use_bias", True),
        )

    def __init__(self, config):
        self.config, eps, bias = config, config.norm_eps, config.use_bias
        self.vocabulary = layers.Vocabulary("embed_tokens", config.tie_word_embeddings)
        self.attention_norm = layers.LayerNorm("layers.{}.input_layernorm", eps)
        self.qkv = layers.Linear(
            layers.Stored(ATTENTION + "q_proj", "heads"),
            layers.Stored(ATTENTION + "k_proj", "kv_heads"),
            layers.Stored(ATTENTION + "v_proj", "kv_heads"),
            columns="hidden",
            role="qkv",
            bias=bias,
        )
        out = layers.Stored(ATTENTION + "o_proj", "hidden")
        self.out = layers.Linear(out, columns="heads", role="out", bias=bias)
        self.mlp_norm = layers.LayerNorm("layers.{}.post_attention_layernorm", eps)
        self.up = layers.Linear(layers.Stored(MLP + "c_fc", "mlp"), columns="hidden", role="up", bias=bias)
        self.down = layers.Linear(layers.Stored(MLP + "c_proj", "hidden"), columns="mlp", role="down", bias=bias)
        self.final_norm = layers.LayerNorm("norm", eps, place="last")

    def block(self, x, attend, shard):
        q, k, v = self.split_heads(self.qkv.split(self.attention_norm(x, shard), shard))
        x += self.out(attend(q, k, v), shard)
        inner = self.up(self.mlp_norm(x, shard), shard)
        return x + self.down(layers.ACTIVATIONS[self.config.activation](inner), shard)

    def leave(self, x, shard):
        return self.final_norm(x, shard)


if __name__ == "__main__":
    with jaxllm.LLM(sys.argv[1] if sys.argv[1:] else "bigcode/starcoder2-3b", mesh="1x2", quantize="int8") as llm:
        print(llm.generate("def fibonacci(n):", max_tokens=32, temperature=0).text)
