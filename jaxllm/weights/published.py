"""What the planner and the log are told of a model that comes quantized."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from jaxllm.kernels.formats import INT8
from jaxllm.models.config import ModelConfig
from jaxllm.models.registry import build_model
from jaxllm.weights.declared import declared_tensors
from jaxllm.weights.source import EVERY_LAYER, Source, TensorInfo

log = logging.getLogger(__name__)


def with_stored_formats(config: ModelConfig, source: Source) -> ModelConfig:
    if not (quantized := source.quantized()):
        return config
    model, stored = build_model(config), []
    saved = {model.declared_name(name): format for name, format in quantized.items()}
    for name, tensor in declared_tensors(model).items():
        usual = None if tensor.role in (None, "vocab") else quantized.get(EVERY_LAYER)
        if format := next((saved[each] for each in (name, *tensor.pieces[:1]) if each in saved), usual):
            stored.append((name, format.name))
    return replace(config, stored_formats=tuple(stored))


def log_imports(model: str, tensors: Collection[TensorInfo], quantize: str | None) -> None:
    """Says where a model takes more memory than its file, or than was asked for."""
    if widened := Counter((info.imported, info.format) for info in tensors if info.widened):
        listed = ", ".join(f"{count} in {name} to {format}" for (name, format), count in widened.items())
        log.warning("%s: widened the tensors whose types the kernels lack, to keep their values: %s", model, listed)
    if quantize == "int4" and any(info.imported and info.format == INT8 for info in tensors):
        log.warning("%s: quantize applies only to tensors that are stored as floats; none is rounded twice", model)
