"""Granite MoE: Granite with a mixture of experts in place of each MLP."""

from dataclasses import replace

import jax

from jaxllm.base.jsonfile import Settings
from jaxllm.models.experts import Experts, read_mixture
from jaxllm.models.granite import Granite, GraniteConfig
from jaxllm.models.shard import Shard


class GraniteMoe(Granite):
    renamed = (
        ("input_linear.weight", "experts.gate_up_proj"),
        ("output_linear.weight", "experts.down_proj"),
        ("router.layer.", "router."),
    )

    @classmethod
    def read_config(cls, settings: Settings) -> GraniteConfig:
        config = super().read_config(settings)
        return replace(config, mixture=read_mixture(settings, experts=8, chosen=2, size=config.intermediate_size))

    def declare_mlp(self) -> None:
        self.experts = Experts(self.config, "layers.{}.block_sparse_moe.router", "layers.{}.block_sparse_moe.experts")

    def mlp(self, x: jax.Array, shard: Shard) -> jax.Array:
        return self.experts(x, shard)
