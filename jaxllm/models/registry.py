"""Which class runs each model type. They are named, not imported, so JAX loads only once a model is opened."""

import functools
import pkgutil
from typing import TYPE_CHECKING

from jaxllm.models.config import ModelConfig

if TYPE_CHECKING:
    from jaxllm.models.decoder import Decoder

ARCHITECTURES = {
    "llama": "jaxllm.models.llama:Llama",
    "mistral": "jaxllm.models.mistral:Mistral",
    "qwen2": "jaxllm.models.qwen2:Qwen2",
    "qwen3": "jaxllm.models.qwen3:Qwen3",
    "bloom": "jaxllm.models.bloom:Bloom",
    "opt": "jaxllm.models.opt:Opt",
    "gpt2": "jaxllm.models.gpt2:Gpt2",
}


def architecture(model_type: str) -> type["Decoder"]:
    return pkgutil.resolve_name(ARCHITECTURES[model_type])


@functools.lru_cache(16)
def build_model(config: ModelConfig) -> "Decoder":
    """The model with no weights, which is never changed: `Decoder.bind` makes a copy that holds them."""
    return architecture(config.model_type)(config)
