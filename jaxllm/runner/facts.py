"""What the hosts of a mesh must have in common. Paths may differ, so a model is known by what is in it.

A hub's commit and a URL's manifest stand for all of a model's weights, at no cost. Other files carry no such digest, so
each host takes checksums, only of tensors that it has already: of as many whole ones as are quick to read, and of a row
of each other one at the model's ends. A difference stops the mesh. Agreement proves nothing, and changes no result.
"""

import dataclasses
import hashlib
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from itertools import accumulate

import numpy as np

from jaxllm.base.splits import held_layers
from jaxllm.base.version import VERSION
from jaxllm.runner.opening import OpenedModel
from jaxllm.weights.adapter import AdaptedTensors, saved_tensors
from jaxllm.weights.declared import bands
from jaxllm.weights.source import Slice
from jaxllm.weights.tensors import SavedTensors, Tensors

MAX_COMPARED = 1 << 26  # weights

_LOCAL = {"model", "revision", "tokenizer", "chat_template", "adapter", "adapters", "draft_model", "threads"}


def model_facts(opened: OpenedModel, tensors: Tensors) -> dict[str, str | None]:
    """None stands for what this host cannot tell."""
    options, folder = opened.options, opened.source.folder  # type: ignore[attr-defined]
    settings = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    saved, held = saved_tensors(tensors), held_layers(options.layers, opened.config.num_hidden_layers)
    return {
        "jaxllm": VERSION,
        "jaxlib": version("jaxlib"),
        **{name: str(value) for name, value in settings.items() if name not in _LOCAL},
        **{f"the model's {name}": _brief(value) for name, value in vars(opened.config).items()},
        "adapter": _brief(tensors.checksum()) if isinstance(tensors, AdaptedTensors) else "none",
        "adapters": _brief(sorted((name, one.digest.hex()) for name, one in opened.adapters.named.items())),
        "the model's commit on the hub": folder.commit,
        "the model's file on the hub": folder.commit and folder.gguf,
        "the checkpoint at the model's URL": folder.manifest_digest,
        "whether the model's weights have a head of their own": str(not saved.model.config.tie_word_embeddings),
        **{f"the model's weights in {name}": _checksum(saved, name, parts) for name, parts in _compared(saved, held)},
    }


def _brief(value: object) -> str:
    text = str(value)
    return text if len(text) <= 40 else f"checksum {hashlib.sha256(text.encode()).hexdigest()[:12]}"


def _compared(tensors: SavedTensors, layers: range) -> Iterator[tuple[str, Iterable[Slice]]]:
    """Whole are the smallest tensors, and of one size those nearest to the ends. Every host picks the same."""

    def depth(name: str) -> int:
        layer = int(match[1]) if (match := re.search(r"\.(\d+)\.", name)) else layers[0]
        return min(layer - layers[0], layers[-1] - layer)

    order = sorted((math.prod(tensors.declared[name].shape), depth(name), name) for name in tensors.held)
    totals = accumulate(size for size, _, _ in order)
    for (_, inward, name), total in zip(order, totals, strict=True):
        shape = tensors.declared[name].shape
        if total <= MAX_COMPARED:
            yield name, bands(name, shape)
        elif not inward:
            yield name, [Slice(name, range(shape[0])[-1:])]


def _checksum(tensors: SavedTensors, name: str, parts: Iterable[Slice]) -> str | None:
    if not tensors.at_hand(name):
        return None
    format, checksum = tensors.format(name), 0
    for part in parts:
        checksum = zlib.crc32(np.ascontiguousarray(tensors.read(part, format)).view(np.uint8).data, checksum)
    return f"{format.name} with checksum {checksum:08x}"
