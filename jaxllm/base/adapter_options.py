"""The limits on adapters that requests name, and the checks of their options."""

import os
import re
from collections.abc import Mapping
from typing import Any

from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument

MAX_ADAPTERS = 1024
MAX_ADAPTER_RANK = 512
DEFAULT_SLOTS, DEFAULT_RANK = 8, 16

_SOURCE = "a folder, a hub id, or a mapping from peft's names to arrays"


class _Arrays(dict[str, Any]):
    """Options are hashed and compared. These equal others that hold the very same arrays."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, dict) and self.keys() == other.keys() and all(self[k] is other[k] for k in self)


def adapter_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w./:@+-]{0,127}", value):
        raise refuse(name, "an adapter's name: up to 128 letters, digits and . / : @ + - _", value)
    return value


def adapter_choice(name: str, value: Any) -> str:
    """NAME, or NAME#CHECKSUM to insist on those very factors."""
    adapter_name(name, re.sub(r"#[\da-f]{64}\Z", "", value) if isinstance(value, str) else value)
    return value


def optional_adapter(value: Any) -> str | None:
    return None if value is None else adapter_choice("adapter", value)


def adapter_source(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return _Arrays(value)
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise refuse(name, _SOURCE, value)
    return value


def named_adapters(name: str, value: Any) -> tuple[tuple[str, Any], ...]:
    """As pairs, from a mapping or from NAME=SOURCE."""
    entries = list(value.items()) if isinstance(value, Mapping) else [value] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple):
        raise refuse(name, "a mapping from names to sources", value)
    named: dict[str, Any] = {}
    for entry in entries:
        pair = entry.split("=", 1) if isinstance(entry, str) else entry
        if not isinstance(pair, list | tuple) or len(pair) != 2 or "://" in str(pair[0]):  # which may hold a secret
            raise InvalidArgument(f"each of {name} needs a name and a source, as in NAME=SOURCE or {{name: source}}")
        if adapter_name(f"each name in {name}", pair[0]) in named:
            raise InvalidArgument(f"{name} has {pair[0]!r} twice; give each adapter a name of its own")
        named[pair[0]] = adapter_source(f"the source of {pair[0]!r} in {name}", pair[1])
    return tuple(named.items())


def picks_by_name(options: Mapping[str, Any]) -> bool:
    """Where a model's options and a request's are given together: whether `adapter` is one of `adapters`.

    If not, it is the source of one to merge.
    """
    named = named_adapters("adapters", options.get("adapters") or ())
    return any(name == options.get("adapter") for name, _ in named)


def room_for(rank: int) -> int:
    """The rank to make room for, where none is stated."""
    return max(1 << max(rank - 1, 0).bit_length(), DEFAULT_RANK)
