"""Inference for Llama and BLOOM models in JAX. Importing it starts nothing, and does not import JAX."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from jaxllm.base import errors, options
from jaxllm.base.errors import InvalidArgument, JaxllmError, Overloaded, Unavailable
from jaxllm.base.version import VERSION
from jaxllm.engine.outputs import Chunk, Completion, Score, Timing, Usage
from jaxllm.engine.sampling import Sampling
from jaxllm.models import public as layers
from jaxllm.models.registry import register
from jaxllm.text.tools import ToolCall

if TYPE_CHECKING:
    from jaxllm.api.chain import Chain
    from jaxllm.api.client import Client
    from jaxllm.api.llm import LLM
    from jaxllm.api.oneshot import generate, unload

__version__ = VERSION
__all__ = [
    "LLM",
    "Chain",
    "Chunk",
    "Client",
    "Completion",
    "InvalidArgument",
    "JaxllmError",
    "Overloaded",
    "Sampling",
    "Score",
    "Timing",
    "ToolCall",
    "Unavailable",
    "Usage",
    "generate",
    "register",
    "unload",
]

_LAZY = {"LLM": "llm", "generate": "oneshot", "unload": "oneshot", "Client": "client", "Chain": "chain"}

# The public names of these modules.
sys.modules.update({"jaxllm.errors": errors, "jaxllm.layers": layers, "jaxllm.options": options})


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxllm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxllm.api.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
