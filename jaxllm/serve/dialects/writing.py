"""Writes JSON and server-sent events."""

import json
from collections.abc import Iterator
from typing import Any

from jaxllm.base.abandon import check_abandoned

encode = json.JSONEncoder(separators=(",", ":")).encode
SLICE = 512  # items of a list that are encoded in one call, during which no other thread runs


def event(value: dict[str, Any]) -> bytes:
    return f"data: {encode(value)}\n\n".encode()


def named_event(name: str, /, **fields: Any) -> bytes:
    return f"event: {name}\n".encode() + event({"type": name, **fields})


def pieces(value: Any) -> Iterator[bytes]:
    """JSON in pieces of a modest size. An iterator becomes a list, whose items are made as they are written."""
    if isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{encode(key)}:".encode()
            yield from pieces(item)
        yield b"}" if value else b"{}"
    elif isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            check_abandoned()
            yield b"," * bool(index)
            yield from pieces(item)
        yield b"]"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), SLICE):
            yield (("," if start else "[") + encode(value[start : start + SLICE])[1:-1]).encode()
        yield b"]"
    else:
        yield encode(value).encode()
