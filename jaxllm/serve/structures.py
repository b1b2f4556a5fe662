"""From the ways in which other servers are asked for structured output to the options of `Sampling`."""

from typing import Any, NamedTuple

from jaxllm.base.declare import refuse
from jaxllm.serve.fields import not_supported

ANY_OBJECT = {"type": "object"}
_VLLM = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}
_VLLM_IDLE = ("disable_fallback", "disable_any_whitespace")  # there is one back end, and one way to write JSON


class Structure(NamedTuple):
    field: str  # as the caller wrote it
    option: str  # of Sampling
    value: Any


def from_format(format: dict[str, Any], field: str) -> list[Structure]:
    """OpenAI's chat has the schema one level down. Its responses, and Anthropic, have it beside the type."""
    inner = format.get("json_schema", format)
    schema = inner.get("schema") if isinstance(inner, dict) else None
    if not format or format.get("type") == "text":
        return []
    if format.get("type") == "json_object":  # llama.cpp's clients may add a schema
        return [Structure(field, "json_schema", ANY_OBJECT if schema is None else schema)]
    if format.get("type") != "json_schema" or not isinstance(schema, dict):
        raise refuse(field, 'of the type "text", "json_object", or "json_schema" with a "schema"', format)
    return [Structure(field, "json_schema", schema)]


def from_vllm(values: dict[str, Any], prefix: str) -> list[Structure]:
    structures = []
    for key, value in values.items():
        if key in _VLLM:
            structures.append(Structure(prefix + key, _VLLM[key], value))
        elif key == "json_object" and value is True:
            structures.append(Structure(prefix + key, "json_schema", ANY_OBJECT))
        elif value is not False and key not in _VLLM_IDLE:
            raise not_supported(prefix + key[:64].encode("ascii", "backslashreplace").decode(), value)
    return structures
