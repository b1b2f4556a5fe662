"""`jaxllm.layers`: what a user's architecture is written against. JAX loads only once a name is used."""

import importlib
from typing import Any

_NAMES = {
    "base.jsonfile": ("Settings",),
    "models.config": ("Mixture", "ModelConfig", "Rope"),
    "models.declarations": ("Stored",),
    "models.decoder": ("Attend", "Decoder"),
    "models.experts": ("Experts", "read_mixture"),
    "models.layers": ("ACTIVATIONS", "LayerNorm", "Linear", "Positions", "RMSNorm", "Vector", "Vocabulary"),
    "models.llama": ("Llama",),
    "models.rope": ("read_rope",),
    "models.settings": (
        *("MAX_HEAD_DIM", "MAX_LAYERS", "even_head_dim", "read_activation"),
        *("read_kv_heads", "read_windows", "require", "spelling"),
    ),
    "models.shard": ("Shard",),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxllm.layers' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxllm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
