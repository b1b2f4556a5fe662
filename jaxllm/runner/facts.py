"""What the hosts of a mesh must have in common. Paths may differ, so a model is known by what is in it."""

import dataclasses
import hashlib
import re
from importlib.metadata import version

from jaxllm.base.version import VERSION
from jaxllm.runner.opening import OpenedModel
from jaxllm.weights.adapter import AdaptedTensors
from jaxllm.weights.pretrained import Pretrained
from jaxllm.weights.source import Slice, Source
from jaxllm.weights.tensors import Tensors

_LOCAL = {"model", "revision", "tokenizer", "chat_template", "adapter", "threads"}


def model_facts(opened: OpenedModel, tensors: Tensors) -> dict[str, str | None]:
    options, source, config = opened.options, opened.source, opened.config
    settings = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    return {
        "jaxllm": VERSION,
        "jaxlib": version("jaxlib"),
        **{name: str(value) for name, value in settings.items() if name not in _LOCAL},
        **{f"the model's {name}": _brief(value) for name, value in vars(config).items()},
        "adapter": _brief(tensors.checksum()) if isinstance(tensors, AdaptedTensors) else "none",
        **{f"the model's weights in layer {i}": _sample_weights(source, i) for i in (0, config.num_hidden_layers - 1)},
    }


def _brief(value: object) -> str:
    text = str(value)
    return text if len(text) <= 40 else _checksum(text.encode())


def _sample_weights(source: Source, layer: int) -> str | None:
    """A row of each tensor tells a model from its fine-tuned kin. None on a host without that layer's file."""
    names = [name for name in source.names() if re.search(rf"\.{layer}\..*weight$", name)]
    if isinstance(source, Pretrained) and not all(map(source.at_hand, names)):
        return None
    shapes = {name: source.info(name).shape for name in names}
    parts = [Slice(name, range(1), range(shape[1]) if len(shape) == 2 else None) for name, shape in shapes.items()]
    source.fetch(parts)
    rows = [source.info(part.name).format.decode(source.read(part)) for part in parts]
    return _checksum(b"".join(sorted(row.tobytes() for row in rows)))


def _checksum(data: bytes) -> str:
    return f"checksum {hashlib.sha256(data).hexdigest()[:12]}"
