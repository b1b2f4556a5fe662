"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from dataclasses import replace

import jax

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.experts import Experts, read_mixture
from jaxllm.models.llama import MLP, Llama
from jaxllm.models.settings import read_windows
from jaxllm.models.shard import Shard


class Mixtral(Llama):
    renamed = ((".block_sparse_moe.", ".mlp."),)

    @classmethod
    def read_config(cls, settings: Settings) -> ModelConfig:
        config = cls.read_family_config(settings.over(rope_theta=1e6, rms_norm_eps=1e-5), positions=131072, kv_heads=8)
        mixture = read_mixture(settings, experts=8, chosen=2, size=config.intermediate_size)
        return replace(config, mixture=mixture, windows=read_windows(settings, config.num_hidden_layers, None))

    def declare_mlp(self) -> None:
        self.experts = Experts(self.config, MLP + "gate", MLP + "experts", apart=("w1", "w3", "w2"))

    def mlp(self, x: jax.Array, shard: Shard) -> jax.Array:
        return self.experts(x, shard)
