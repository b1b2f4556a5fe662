"""Readers for the settings of config.json that many architectures have. Each checks what it reads."""

import json
from collections.abc import Callable

from jaxllm.base.jsonfile import Settings

MAX_LAYERS = 4096
MAX_HEAD_DIM = 4096

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def spelling(settings: Settings, *keys: str) -> str:
    """The first of several names for one setting that the config has, or else the last."""
    return next((key for key in keys if settings.has(key)), keys[-1])


def require(settings: Settings, key: str, value: object) -> None:
    """Refuse a setting that changes the result, unless it is absent or has the one value that is implemented."""
    if settings.has(key) and settings.values[key] != value:
        raise settings.wrong(key, f"{json.dumps(value)} (nothing else is implemented)")


def read_activation(settings: Settings, key: str, default: str) -> str:
    name = settings.text(key, default)
    if name not in _ACTIVATIONS:
        raise settings.wrong(key, f"one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def read_layers(settings: Settings, key: str) -> list[int]:
    """A list of whole numbers, by default empty."""
    values = settings.get(key, [], list, "a list of whole numbers")
    if not all(isinstance(value, int) for value in values):
        raise settings.wrong(key, "a list of whole numbers")
    return values


def even_head_dim(settings: Settings, hidden: int, heads: int) -> int:
    """For a model whose heads share the hidden size equally."""
    if hidden % heads or hidden // heads > MAX_HEAD_DIM:
        raise settings.error(f"a hidden size of {hidden} cannot be split into {heads} attention heads; check both")
    return hidden // heads


def read_kv_heads(settings: Settings, heads: int, default: int | None = None) -> int:
    """A null means one for each query head. So does a missing value, unless the architecture has a `default`."""
    key = "num_key_value_heads"
    kv_heads = settings.size(key, heads if key in settings.values else default or heads)
    if heads % kv_heads:
        raise settings.wrong(key, f"a divisor of num_attention_heads ({heads})")
    return kv_heads


def read_windows(
    settings: Settings,
    layers: int,
    default: int | None,
    enabled: bool = True,
    slides: Callable[[int], bool] = lambda layer: True,
) -> tuple[int, ...]:
    """layer_types says which layers slide, or else `slides` does. A null window is none; a missing one is `default`."""
    enabled = enabled and settings.values.get("sliding_window", default) is not None
    window = settings.size("sliding_window", default) if enabled else 0
    if not settings.has("layer_types"):
        return tuple(window if slides(layer) else 0 for layer in range(layers))
    expected = f"a list of {layers} entries, each full_attention or sliding_attention"
    kinds = settings.get("layer_types", None, list, expected)
    if len(kinds) != layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise settings.wrong("layer_types", expected)
    if "sliding_attention" in kinds and not window:
        raise settings.error(
            "layer_types has sliding_attention, but there is no window; set sliding_window and enable it"
        )
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
