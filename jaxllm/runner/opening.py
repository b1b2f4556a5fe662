"""From options to a model's files, config and tokenizer. Nothing here starts JAX's devices."""

from dataclasses import dataclass, replace

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.models.config import ModelConfig
from jaxllm.models.generation_defaults import warn_of_generation_defaults
from jaxllm.models.hf_config import read_config
from jaxllm.text.adapter_tokenizer import load_adapted_tokenizer
from jaxllm.text.tokenizer import Tokenizer, load_tokenizer
from jaxllm.weights.adapter import AdaptedTensors
from jaxllm.weights.adapter_config import open_adapter
from jaxllm.weights.locate import open_source
from jaxllm.weights.source import Source
from jaxllm.weights.tensors import SavedTensors, Tensors


@dataclass(frozen=True)
class OpenedModel:
    options: Options  # whose `quantize` is settled: a quantized checkpoint brings its own
    source: Source
    config: ModelConfig


def open_model(options: Options, source: Source | None = None) -> OpenedModel:
    """`source` stands in for `options.model`, where the files are reached in another way."""
    source = source or open_source(options.model, options.revision)
    if options.quantize and source.quantize not in (None, options.quantize):
        raise InvalidArgument(
            f"quantize is {options.quantize!r}, but {source.name} was converted to {source.quantize}; "
            "leave quantize out, or convert the original model again"
        )
    config = read_config(source.file)
    warn_of_generation_defaults(source.file)
    return OpenedModel(replace(options, quantize=options.quantize or source.quantize), source, config)


def open_tensors(opened: OpenedModel) -> Tensors:
    """With the adapter, if there is one. Only the list of tensors is read."""
    tensors = SavedTensors(opened.config, opened.source)
    return AdaptedTensors(opened.options.adapter, tensors) if opened.options.adapter else tensors


def open_tokenizer(opened: OpenedModel) -> Tokenizer | None:
    options = opened.options
    if options.tokenizer is None and options.adapter:
        return load_adapted_tokenizer(opened.source.file, open_adapter(options.adapter).file, options.chat_template)
    if options.tokenizer is None:
        return load_tokenizer(opened.source.file, options.chat_template)
    source = open_source(options.tokenizer)
    if (tokenizer := load_tokenizer(source.file, options.chat_template)) is None:
        raise InvalidArgument(f"tokenizer {source.name!r} has no tokenizer.json or tokenizer.model")
    return tokenizer
