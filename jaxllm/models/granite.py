"""Granite: Llama with a factor on its embeddings, its attention scores, its residual branches and its logits."""

from dataclasses import dataclass, replace

import jax

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.decoder import Attend
from jaxllm.models.llama import Llama
from jaxllm.models.shard import Shard


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(ModelConfig):
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float  # a divisor


class Granite(Llama):
    config: GraniteConfig

    @classmethod
    def read_config(cls, settings: Settings) -> GraniteConfig:
        config = replace(super().read_config(settings), score_scale=settings.number("attention_multiplier", 1))
        return GraniteConfig(
            **vars(config),
            embedding_multiplier=settings.number("embedding_multiplier", 1),
            residual_multiplier=settings.number("residual_multiplier", 1),
            logits_scaling=settings.number("logits_scaling", 1),
        )

    def enter(self, x: jax.Array, positions: jax.Array, shard: Shard) -> jax.Array:
        return x * self.config.embedding_multiplier

    def block(self, x: jax.Array, attend: Attend, shard: Shard) -> jax.Array:
        x += self.attention(self.attention_norm(x, shard), attend, shard) * self.config.residual_multiplier
        return x + self.mlp(self.mlp_norm(x, shard), shard) * self.config.residual_multiplier

    def head(self, x: jax.Array, shard: Shard) -> jax.Array:
        return self.vocabulary.logits(self.leave(x, shard) / self.config.logits_scaling, shard)
