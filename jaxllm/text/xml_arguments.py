"""Qwen3-Coder's arguments are bare text between tags, and only a tool's schema says which of them are strings."""

import json
from collections.abc import Mapping
from typing import Any

_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as its template prints them


def as_json(written: Mapping[str, str], function: Mapping[str, Any]) -> str:
    """From what stands between each parameter's tags."""
    properties = function.get("parameters", {}).get("properties")
    schemas = properties if isinstance(properties, dict) else {}
    values = {
        key: _value(text.removeprefix("\n").removesuffix("\n"), schemas.get(key)) for key, text in written.items()
    }
    return json.dumps(values, ensure_ascii=False)


def _value(text: str, schema: Any) -> Any:
    types = _types(schema)
    try:
        value = json.loads(_PYTHON.get(text.strip(), text))
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # Python reads more than JSON can hold
    except (ValueError, RecursionError):
        return text
    if "string" not in types:
        return value
    fitting = {type(None): ["null"], bool: ["boolean"], int: ["integer", "number"], float: ["number"]}
    fitting |= {list: ["array"], dict: ["object"]}
    return value if any(name in types for name in fitting.get(type(value), ())) else text


def _types(schema: Any) -> list[Any]:
    """Those that it names, itself or in its alternatives."""
    if not isinstance(schema, dict):
        return []
    lists = (schema.get(key) for key in ("anyOf", "oneOf"))
    alternatives = [one for listed in lists if isinstance(listed, list) for one in listed if isinstance(one, dict)]
    named = [one.get("type") for one in (schema, *alternatives)]
    return [name for entry in named for name in (entry if isinstance(entry, list) else [entry])]
