"""Qwen3-MoE: Qwen3 with many small experts. Some layers may keep a plain MLP."""

from dataclasses import replace

import jax

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.experts import Experts, read_mixture
from jaxllm.models.llama import MLP, Llama
from jaxllm.models.settings import read_layers, read_windows, spelling
from jaxllm.models.shard import Shard


class Qwen3Moe(Llama):
    default_eos_token_ids = ()

    @classmethod
    def read_config(cls, settings: Settings) -> ModelConfig:
        config = cls.read_family_config(settings, positions=32768, kv_heads=4)
        layers, bias = config.num_hidden_layers, settings.flag("attention_bias", False)
        step, plain = settings.size("decoder_sparse_step", 1), read_layers(settings, "mlp_only_layers")
        sparse = tuple(layer for layer in range(step - 1, layers, step) if layer not in plain)
        if sparse and settings.size(spelling(settings, "num_local_experts", "num_experts"), 128, least=0):
            size, renormalize = settings.size("moe_intermediate_size", 768), settings.flag("norm_topk_prob", False)
            some = sparse if len(sparse) < layers else None
            config = replace(config, mixture=read_mixture(settings, 128, 8, size, renormalize=renormalize, layers=some))
        windows = read_windows(settings, layers, 4096, settings.flag("use_sliding_window", False))
        return replace(config, qk_norm=True, qkv_bias=bias, out_bias=bias, windows=windows)

    def declare_mlp(self) -> None:
        if not (mixture := self.config.mixture):
            return super().declare_mlp()
        self.experts = Experts(self.config, MLP + "gate", MLP + "experts", apart=("gate_proj", "up_proj", "down_proj"))
        if mixture.layers:
            self.declare_plain_mlp(tuple(n for n in range(self.config.num_hidden_layers) if n not in mixture.layers))

    def mlp(self, x: jax.Array, shard: Shard) -> jax.Array:
        plain, mixture = super().mlp, self.config.mixture
        if not mixture or not mixture.layers:
            return (self.experts if mixture else plain)(x, shard)
        return shard.by_layer({self.down.weight.declaration.layers: plain, mixture.layers: self.experts}, x)
