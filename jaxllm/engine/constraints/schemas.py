"""Mends or refuses the parts of a JSON Schema with which llguidance would allow an answer that does not fit."""

import math
from typing import Any, TypeGuard

from jaxllm.base.errors import InvalidArgument

_EXACT = 2**53  # llguidance reads numbers as floats, which hold every integer up to this
_ONE_OR_LISTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
# Each side's two keywords, and the way inwards from it.
_LOW, _HIGH = ("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1)

# llguidance's formats allow the year 0, a 29th of February in any year, and a 60th second. Parsers refuse those.
_BY_4 = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_DATE = f"({_YEAR}-(0[^2]-..|1.-..|02-[01].|02-2[0-8])|(..{_BY_4}|{_BY_4}00)-02-29)"
_FORMATS = {"date": f"^{_DATE}", "date-time": f"^{_DATE}.{{7}}[0-5]", "time": "^.{6}[0-5]"}


def made_safe(schema: Any, param: str) -> Any:
    """A copy. `param` is the field that it came from."""
    if isinstance(schema, list):
        return [made_safe(one, param) for one in schema]
    if not isinstance(schema, dict):
        return schema
    schema = schema | {key: made_safe(schema[key], param) for key in _ONE_OR_LISTED if key in schema}
    for key in _NAMED:
        if isinstance(schema.get(key), dict):
            schema[key] = {name: made_safe(one, param) for name, one in schema[key].items()}
    if problem := _problem(schema):
        raise InvalidArgument(f"cannot use {param}: {problem}", param=param)
    if isinstance(format := schema.get("format"), str) and format in _FORMATS:
        schema.setdefault("pattern", _FORMATS[format])
    for side, other in (_LOW, _HIGH), (_HIGH, _LOW):
        _move_inwards(schema, *side, others=other[:2])
    return schema


def _problem(schema: dict[str, Any]) -> str | None:
    if (number := _large_integer([schema.get("const"), schema.get("enum")])) is not None:
        return f"its constant {number} is past 2**53, and would be rounded; make it a string"
    least, required = schema.get("minProperties"), schema.get("required")
    free_keys = schema.get("additionalProperties") is not False or schema.get("patternProperties")
    if free_keys and _is_number(least) and least > 1 + (len(required) if isinstance(required, list) else 0):
        return f"minProperties is {least}, which a key that is repeated would meet; name the properties as required"
    return None


def _move_inwards(schema: dict[str, Any], inclusive: str, exclusive: str, way: int, others: tuple[str, str]) -> None:
    """A large integer may round to one past its bound. And a whole exclusive bound is lost if the other is near."""
    for key in (inclusive, exclusive):
        if isinstance(bound := schema.get(key), int) and _EXACT <= abs(bound) <= 2**64:
            schema[key] = int(math.nextafter(bound, way * math.inf))
    if _is_number(bound := schema.get(exclusive)) and bound % 1 == 0:
        for gap in [way * (schema[key] - bound) for key in others if _is_number(schema.get(key))]:
            if 0 < gap <= 1:
                digits = 6 - math.floor(math.log10(gap))
                schema[exclusive] = round(bound + way * 10**-digits, digits)


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) <= 2**64


def _large_integer(value: Any) -> int | None:
    if isinstance(value, dict | list):
        return next(filter(None, map(_large_integer, value.values() if isinstance(value, dict) else value)), None)
    return value if isinstance(value, int) and abs(value) > _EXACT else None
