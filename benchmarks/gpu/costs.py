"""What a row's work needs of a card, at the least."""

from benchmarks.gpu.shapes import Work
from jaxllm.base.mesh_shape import MeshShape
from jaxllm.base.options import Options
from jaxllm.models.config import ModelConfig
from jaxllm.planning.capacity import plan_model
from jaxllm.planning.footprint import Footprint


def footprint(config: ModelConfig, quantize: str | None) -> Footprint:
    return Footprint(config, Options(quantize=quantize), plan_model(config, MeshShape(1, 1)), cpu=False)


def step_bytes(cost: Footprint, work: Work) -> float:
    """Read in the average step of decoding: the layers, the experts that the streams choose, the head and the cache."""
    context = work.prompt + (work.steps + 1) / 2
    cache = work.streams * context * cost.kv() * cost.config.num_hidden_layers
    return cost.read(0, cost.experts_chosen(work.streams)) + cache


def prompt_operations(cost: Footprint, tokens: int) -> float:
    """The layers' matrices, the half of attention that the mask leaves, and the head for the last token."""
    config = cost.config
    head = config.vocab_size * config.embedding_size
    attention = config.num_hidden_layers * config.num_attention_heads * config.head_dim * (tokens + 1)
    return 2 * (tokens * (cost.multiplied(0, cost.experts_chosen()) - head + attention) + head)
