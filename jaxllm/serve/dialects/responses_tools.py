"""The tools of /v1/responses, in chat's shape. Here a function's fields lie beside its type, perhaps in a namespace."""

from typing import Any

from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.request_json import json_copy
from jaxllm.serve.dialects.parts import objects, string
from jaxllm.text.tools import MAX_TOOLS_BYTES

_FUNCTION = ("name", "description", "parameters", "strict")


def full_name(item: dict[str, Any], name: str) -> str:
    """What the model calls the function that a call or a choice names."""
    own = string(item, "name", name)
    return f"{string(item, 'namespace', name)}.{own}" if item.get("namespace") else own


def read_functions(tools: Any) -> tuple[list[dict[str, Any]], dict[str, dict[str, str]]]:
    """Also, by the full name of each that is in a namespace, the fields that name it in a call."""
    if not isinstance(tools, list | None):
        raise refuse("tools", "a list of objects", tools)
    functions, names = [], {}
    for place, tool in objects(json_copy(tools or [], "tools", MAX_TOOLS_BYTES), "tools"):
        if tool.get("type") != "namespace":
            functions.append(_function(tool, place))
            continue
        for inner, member in objects(tool.get("tools"), f"{place}.tools"):
            parts = {"namespace": string(tool, "name", place), "name": string(member, "name", inner)}
            names[name := full_name(parts, inner)] = parts
            functions.append(_function(member | {"name": name}, inner))
    return functions, names


def read_choice(choice: Any) -> Any:
    named = isinstance(choice, dict) and choice.get("type") == "function" and "function" not in choice
    return {"function": {"name": full_name(choice, "tool_choice")}} if named else choice


def _function(tool: dict[str, Any], place: str) -> dict[str, Any]:
    if tool.get("type") != "function":
        problem = refuse(f"{place}.type", "function or namespace; switch other tools off", tool.get("type"))
        raise InvalidArgument(str(problem), param="tools")
    return {
        "type": "function",
        "function": tool.get("function") or {key: tool[key] for key in _FUNCTION if key in tool},
    }
