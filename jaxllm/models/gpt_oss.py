"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a short window in every other layer."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.decoder import Attend
from jaxllm.models.experts import Experts, read_mixture
from jaxllm.models.layers import Vector
from jaxllm.models.llama import ATTENTION, MLP, Llama
from jaxllm.models.settings import read_windows
from jaxllm.models.shard import Shard

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(ModelConfig):
    swiglu_alpha: float
    swiglu_limit: float


class GptOssExperts(Experts):
    transposed = interleaved = bias = True

    def __init__(self, config: GptOssConfig) -> None:
        super().__init__(config, MLP + "router", MLP + "experts")
        self.alpha, self.limit = config.swiglu_alpha, config.swiglu_limit

    def gated(self, x: jax.Array, shard: Shard) -> jax.Array:
        gate, up = jnp.split(jnp.minimum(x, self.limit), 2, axis=1)
        return gate * jax.nn.sigmoid(gate * self.alpha) * (jnp.maximum(up, -self.limit) + 1)


class GptOss(Llama):
    quantized_with = "mxfp4"
    default_eos_token_ids = ()
    config: GptOssConfig

    @classmethod
    def read_config(cls, settings: Settings) -> GptOssConfig:
        settings = settings.over(rope_theta=150000.0, rms_norm_eps=1e-5, rope_parameters=_YARN)
        config = cls.read_family_config(settings, positions=131072, kv_heads=8, head_dim=64)
        format = cls.quantized_with if settings.values.get("quantization_config") else None
        bias = settings.flag("attention_bias", True)
        config = replace(
            config,
            mixture=read_mixture(settings, experts=128, chosen=4, size=config.intermediate_size, format=format),
            windows=read_windows(settings, config.num_hidden_layers, 128, slides=lambda layer: layer % 2 == 0),
            qkv_bias=bias,
            out_bias=bias,
        )
        alpha, limit = settings.number("swiglu_alpha", 1.702), settings.number("swiglu_limit", 7)
        return GptOssConfig(**vars(config), swiglu_alpha=alpha, swiglu_limit=limit)

    def __init__(self, config: GptOssConfig) -> None:
        super().__init__(config)
        self.sinks = Vector(ATTENTION + "sinks", "head_count")

    def declare_mlp(self) -> None:
        self.experts = GptOssExperts(self.config)

    def attention(self, x: jax.Array, attend: Attend, shard: Shard) -> jax.Array:
        return super().attention(x, partial(attend, sinks=self.sinks(shard)), shard)

    def mlp(self, x: jax.Array, shard: Shard) -> jax.Array:
        return self.experts(x, shard)
