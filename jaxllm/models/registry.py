"""Which class runs each model type. Ours are named, not imported, so JAX loads only once a model is opened."""

import functools
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from jaxllm.base.errors import InvalidArgument
from jaxllm.models.config import ModelConfig, UserCode

if TYPE_CHECKING:
    from jaxllm.models.decoder import Decoder

A = TypeVar("A", bound=type)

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
REGISTERED: dict[str, UserCode] = {}  # users' own, which go before both

_BARE: Any = object()


@overload
def register(architecture: A, *, replace: bool = False) -> A: ...
@overload
def register(*, replace: bool = False) -> Callable[[A], A]: ...
def register(architecture: Any = _BARE, *, replace: bool = False) -> Any:
    """Run the models of its `model_type` with a subclass of `jaxllm.layers.Decoder`. It can be used as a decorator.

    A class takes the place of an earlier one with its module and name, as when a notebook's cell runs again. To take
    that of any other, or of a built-in one, it needs `replace=True`. Models that are open stay as they are.
    """
    if architecture is _BARE:
        return functools.partial(register, replace=replace)
    from jaxllm.models.own import accept  # imports JAX

    code, model_type = accept(architecture), architecture.model_type.lower()
    if known := REGISTERED.get(model_type):
        holder = None if _full_name(known.decoder) == _full_name(architecture) else _full_name(known.decoder)
    else:
        holder = "a built-in architecture" if model_type in ARCHITECTURES | MULTIMODAL else None
    if holder and not replace:
        raise InvalidArgument(
            f"cannot register {_full_name(architecture)}: the model_type {model_type} belongs to {holder}; "
            "set another model_type, or use register(replace=True)",
            param="architecture",
        )
    REGISTERED[model_type] = code
    return architecture


def _full_name(architecture: type) -> str:
    return f"{architecture.__module__}.{architecture.__qualname__}"


def architecture(model_type: str, code: UserCode | None = None) -> type["Decoder"]:
    return code.decoder if code else pkgutil.resolve_name(ARCHITECTURES[model_type])


@functools.lru_cache(16)
def build_model(config: ModelConfig) -> "Decoder":
    """The model with no weights, which is never changed: `Decoder.bind` makes a copy that holds them."""
    return architecture(config.model_type, config.user_code)(config)
