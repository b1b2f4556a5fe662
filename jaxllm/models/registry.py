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
    "gpt_neox": "jaxllm.models.gpt_neox:GptNeox",
    "gemma2": "jaxllm.models.gemma2:Gemma2",
    "gemma3_text": "jaxllm.models.gemma3:Gemma3",
    "phi3": "jaxllm.models.phi3:Phi3",
    "granite": "jaxllm.models.granite:Granite",
    "smollm3": "jaxllm.models.smollm3:SmolLM3",
    "olmo2": "jaxllm.models.olmo2:Olmo2",
    "mixtral": "jaxllm.models.mixtral:Mixtral",
    "qwen3_moe": "jaxllm.models.qwen3_moe:Qwen3Moe",
    "granitemoe": "jaxllm.models.granite_moe:GraniteMoe",
    "gpt_oss": "jaxllm.models.gpt_oss:GptOss",
}
MULTIMODAL = {"gemma3": "gemma3_text", "mistral3": "mistral"}  # and the type of the text model that is read out of each


def architecture(model_type: str) -> type["Decoder"]:
    return pkgutil.resolve_name(ARCHITECTURES[model_type])


@functools.lru_cache(16)
def build_model(config: ModelConfig) -> "Decoder":
    """The model with no weights, which is never changed: `Decoder.bind` makes a copy that holds them."""
    return architecture(config.model_type)(config)
