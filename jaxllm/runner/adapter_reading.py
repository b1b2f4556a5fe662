"""From a folder, a hub id or arrays to an adapter that requests may name. Nothing here starts JAX's devices."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm.base.arrays import to_host
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.engine.adapters import Adapter
from jaxllm.models.config import ModelConfig
from jaxllm.models.registry import build_model
from jaxllm.text.adapter_tokenizer import has_own_text, load_adapted_tokenizer
from jaxllm.weights.adapter import read_factors
from jaxllm.weights.adapter_config import open_adapter
from jaxllm.weights.factors import match_factors
from jaxllm.weights.source import Source


def read_adapter(options: Options, base: Source, config: ModelConfig, source: Any) -> Adapter:
    model, tokenizer = build_model(config), None
    if isinstance(source, Mapping):
        factors = match_factors(model, source)
    else:
        folder = open_adapter(source)
        factors = read_factors(folder, model, base.name)
        if options.tokenizer is None and has_own_text(folder.file):
            merged = [open_adapter(options.adapter).file] if options.adapter else []
            tokenizer = load_adapted_tokenizer(base.file, [*merged, folder.file], options.chat_template)
    # In one order, since the processes of a script gather an array together.
    return Adapter({name: (_copy(a, name), _copy(b, name)) for name, (a, b) in sorted(factors.items())}, tokenizer)


def _copy(factor: Any, name: str) -> np.ndarray:
    """The caller may go on training its own."""
    values = to_host(factor, f"the adapter's factor of {name}")
    with np.errstate(over="ignore"):
        copy = np.array(values, np.float32, order="C")
    if values.dtype.kind in "iu" or not np.isfinite(copy).all():
        found = values.dtype.name if values.dtype.kind in "iu" else "NaN or infinity"
        raise InvalidArgument(f"the adapter's factors of {name} must hold finite floats, found {found}")
    return copy
