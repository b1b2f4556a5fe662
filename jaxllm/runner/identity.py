"""What tells one model from another, for the servers of a chain: facts that they compare where both can tell them.

Paths and names may differ, and so may what a server does to the weights as it loads them. A server may have no more
files than its own layers need, so it takes checksums only of what it has, and of a large tensor only of a sample.
"""

import dataclasses
import hashlib
import math
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np

from jaxllm.base.errors import JaxllmError
from jaxllm.kernels.formats import FLOAT32
from jaxllm.models.config import ModelConfig
from jaxllm.weights.adapter import AdaptedTensors, saved_tensors
from jaxllm.weights.source import Slice
from jaxllm.weights.tensors import SavedTensors, Tensors

_MOST_VALUES, _ALL_VALUES = 2**15, 2**24  # that are read of one tensor, and of the model
_BANDS = 4  # of rows, spread over a tensor
_COLUMNS = 256  # whole groups of any format
_STORAGE = ("dtype", "stored_formats")


def model_identity(config: ModelConfig, folder: Any, tensors: Tensors) -> dict[str, str]:
    names = [field.name for field in dataclasses.fields(config) if field.name not in _STORAGE]
    facts = {f"config's {name}": _setting(getattr(config, name)) for name in names}
    facts["merged adapter"] = tensors.checksum()[:16] if isinstance(tensors, AdaptedTensors) else "none"
    if folder.commit:
        facts["revision on the hub"] = f"{folder.commit} {folder.gguf or ''}".strip()
    if folder.manifest_digest:
        facts["revision at its URL"] = folder.manifest_digest
    saved, groups = saved_tensors(tensors), defaultdict(list)
    for name in sorted(saved.declared):
        groups[f"layer {match[1]}" if (match := re.search(r"\.(\d+)\.", name)) else name].append(name)
    for group, own in groups.items():
        with suppress(JaxllmError):  # what is wrong with the files of other layers is no concern of this server's
            if all(map(saved.at_hand, own)):
                facts[f"weights' checksum in {group}"] = _digest(b"".join(_sample(saved, name) for name in own))
    return facts


def _setting(value: object) -> str:
    """To three digits, as the last bits of RoPE's frequencies depend on the processor."""
    text = re.sub(r"\d+\.\d+(e-?\d+)?", lambda number: f"{float(number[0]):.3g}", str(value))
    return text if len(text) <= 40 else _digest(text.encode())


def _sample(tensors: SavedTensors, name: str) -> bytes:
    shape, most = tensors.declared[name].shape, min(_MOST_VALUES, _ALL_VALUES // len(tensors.declared))
    parts = [Slice(name, rows := range(shape[0]))]
    if len(shape) == 2 and math.prod(shape) > most:
        count, columns = max(most // shape[1] // _BANDS, 1), range(min(shape[1], _COLUMNS))
        parts = [Slice(name, rows[: -(-len(rows) * n // _BANDS)][-count:], columns) for n in range(1, _BANDS + 1)]
    return b"".join(np.ascontiguousarray(tensors.read(part, FLOAT32)).tobytes() for part in parts)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
