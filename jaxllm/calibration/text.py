"""A user's own calibration text, as samples of tokens."""

import logging
from pathlib import Path

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import read_text
from jaxllm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MIN_TOKENS = 2048
PIECE = 1 << 14  # characters. Of a long text, only so many are tokenized for each sample
WAY_OUT = "or leave --calibration-text out, and the model writes its own"


def read_samples(path: Path, tokenizer: Tokenizer, prefix: list[int], count: int, length: int) -> np.ndarray:
    """int32 [at most count, length], from places that are spread evenly over the text. Each starts with `prefix`."""
    text = read_text(path).replace("\r", "\n").strip()
    if "\0" in text:
        raise InvalidArgument(
            f"{path} has NUL bytes, so it is binary, or UTF-16 without a byte-order mark; save the text as UTF-8"
        )
    if not text:
        raise InvalidArgument(f"{path} is empty; give a file with {MIN_TOKENS:,} tokens of text or more, {WAY_OUT}")
    if len(text) > count * PIECE:
        text = "\n".join(text[start : start + PIECE] for start in _spread(len(text), count, PIECE))
    ids, size = tokenizer.encode(text, add_special_tokens=False), length - len(prefix)
    if len(ids) < MIN_TOKENS:
        raise InvalidArgument(
            f"{path} is too short: it has {len(ids):,} tokens, and calibration needs {MIN_TOKENS:,}; "
            f"add text, {WAY_OUT}"
        )
    if len(ids) < count * size:
        log.warning("%s has %d tokens; calibration does better with %d", path, len(ids), count * size)
    starts = _spread(len(ids), min(count, len(ids) // size), size)
    return np.array([prefix + ids[start : start + size] for start in starts], np.int32)


def _spread(total: int, count: int, size: int) -> list[int]:
    return [(total - size) * index // max(count - 1, 1) for index in range(count)]
