"""Reads a file of settings: YAML, JSON or TOML.

YAML's own types would make numbers of `0x4`, `1:30` and `012`, and false of `no`. So a value stays the text that was
written, for its flag to parse. Any value may be a secret, and parsers quote their input, so errors give only a place.
"""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import read_text


class Pairs(list[tuple[str, Any]]):
    """A mapping that keeps its repeated keys."""


def read_settings(path: Path) -> Pairs:
    """A value is text, None, a boolean, a list or Pairs. TOML's may be integers and dates too."""
    if not (parse := _PARSERS.get(path.suffix.lower())):
        raise InvalidArgument(f"{path} must end in one of {', '.join(_PARSERS)}, which gives its format")
    if not (text := read_text(path)).strip():  # more likely a failed copy than a wish for every default
        raise InvalidArgument(f"{path} is empty; put settings in it, or leave it out")
    try:
        settings = parse(text)
    except RecursionError:
        raise InvalidArgument(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise InvalidArgument(f"{path}: {error}{unseen(text)}") from None
    if not isinstance(settings, Pairs):
        raise InvalidArgument(f"{path} must map keys to values, as `port: 50051` does in YAML")
    return settings


def unseen(text: str) -> str:
    """For an error, whose cause may be a character that an editor does not show."""
    odd = next((letter for letter in text if not letter.isprintable() and letter != "\n"), None)
    return f" (it has the invisible character U+{ord(odd):04X})" if odd else ""


def _yaml(text: str) -> Any:
    import yaml

    def plain(node: yaml.Node, depth: int) -> Any:
        line = node.start_mark.line + 1
        if not node.tag.startswith("tag:yaml.org,2002:"):
            raise ValueError(f"line {line} has a value that starts with !; put it in quotes")
        if isinstance(node, yaml.ScalarNode):
            return None if node.value and node.tag.endswith(":null") else node.value
        if depth > 1:  # which also bounds what aliases expand to
            raise ValueError(f"line {line} is nested too deeply; put text that has brackets in quotes")
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, depth + 1) for item in node.value]
        return Pairs((str(plain(key, 2)), plain(value, depth + 1)) for key, value in node.value)

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        marks = filter(None, (getattr(error, name, None) for name in ("context_mark", "problem_mark")))
        lines = " to ".join(map(str, sorted({mark.line + 1 for mark in marks})))
        problem = f"not valid YAML at line {lines}" if lines else "not valid YAML, as it has a control character"
        raise ValueError(
            f"{problem}; write one document of `key: value` lines, with no tabs, and quote values that have punctuation"
        ) from None
    return Pairs() if root is None or root.value == "" else plain(root, 0)


def _json(text: str) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=Pairs)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON at line {error.lineno}, column {error.colno} ({error.msg})") from None


def _toml(text: str) -> Pairs:
    try:
        table = tomllib.loads(text, parse_float=str)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+), column \d+", str(error))
        lines = text.split("\n")
        key = re.match(r"""\s*["']?([\w-]+)["']?\s*=""", lines[int(place[1]) - 1 if place else -1])
        if key and str(error).startswith("Cannot overwrite"):
            raise ValueError(f"{key[1]} is set twice; keep one") from None
        hint = 'write `key = "text"`, with quotes, or `key = 1` or `key = true`'
        raise ValueError(f"not valid TOML {place[0] if place else 'at its end'}; {hint}") from None
    return Pairs((key, Pairs(value.items()) if isinstance(value, dict) else value) for key, value in table.items())


_PARSERS: dict[str, Callable[[str], Any]] = {".yaml": _yaml, ".yml": _yaml, ".json": _json, ".toml": _toml}
