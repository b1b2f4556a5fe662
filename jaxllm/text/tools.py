"""The tools that a conversation offers, and the calls that a model makes of them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from jaxllm.base.declare import boolean, refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.request_json import json_copy

MAX_TOOLS = 1024
MAX_TOOLS_BYTES = 2**20
MAX_NAME_CHARS = 128
MODES = ("auto", "none", "required")

_NAME = re.compile(rf"[\w.:/-]{{1,{MAX_NAME_CHARS}}}")
_TOOL = '{"type": "function", "function": {"name": ..., "parameters": ...}}'


class ToolCall(dict[str, Any]):
    """A dict in OpenAI's shape, so that it goes back into a conversation as it is.

    In a stream, a call may come in several parts with the same id, each with the next piece of `arguments`.
    """

    @classmethod
    def of(cls, id: str, name: str, arguments: str) -> Self:
        return cls(id=id, type="function", function={"name": name, "arguments": arguments})

    @property
    def id(self) -> str:
        return self["id"]

    @property
    def name(self) -> str:
        return self["function"]["name"]

    @property
    def arguments(self) -> str:
        """A JSON object, as text."""
        return self["function"]["arguments"]


def is_object(text: str) -> bool:
    """Whether it can be a call's arguments."""
    try:
        msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def join_calls(parts: Iterable[ToolCall]) -> list[ToolCall]:
    by_id: dict[str, list[ToolCall]] = {}
    for part in parts:
        by_id.setdefault(part.id, []).append(part)
    return [ToolCall.of(id, own[0].name, "".join(part.arguments for part in own)) for id, own in by_id.items()]


@dataclass(frozen=True)
class Tools:
    definitions: list[dict[str, Any]]  # in OpenAI's shape
    mode: str = "auto"  # one of MODES
    named: str | None = None  # the one that is required
    parallel: bool = True  # whether an answer may make several calls

    @property
    def functions(self) -> dict[str, dict[str, Any]]:
        """Those that may be called, by name."""
        functions = (tool["function"] for tool in self.definitions if self.mode != "none")
        return {function["name"]: function for function in functions if self.named in (None, function["name"])}


def read_tools(tools: Any, tool_choice: Any = None, parallel_tool_calls: Any = None) -> Tools | None:
    """Check the arguments, which have OpenAI's names and shapes. None if there are no tools."""
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > MAX_TOOLS:
        raise refuse("tools", f"a list of at most {MAX_TOOLS} such as {_TOOL}", tools)
    definitions = [*map(_definition, json_copy(tools or [], "tools", MAX_TOOLS_BYTES), range(MAX_TOOLS))]
    names = [tool["function"]["name"] for tool in definitions]
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InvalidArgument(f"tools has two named {repeated!r}; give each a name of its own", param="tools")
    mode, named = _choice(tool_choice, names)
    parallel = parallel_tool_calls is None or boolean("parallel_tool_calls", parallel_tool_calls)
    return Tools(definitions, mode, named, parallel and not named) if definitions else None


def _definition(tool: Any, index: int) -> dict[str, Any]:
    def wrong(part: str, expected: str, value: Any) -> InvalidArgument:
        return InvalidArgument(str(refuse(f"tools[{index}]{part}", expected, value)), param="tools")

    if isinstance(tool, dict) and "name" in tool and "type" not in tool:  # the function alone
        tool = {"type": "function", "function": tool}
    if not isinstance(tool, dict) or tool.get("type") != "function" or not isinstance(tool.get("function"), dict):
        raise wrong("", f"a function, as {_TOOL}", tool)
    function = {key: value for key, value in tool["function"].items() if value is not None}
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise wrong("'s name", f"1 to {MAX_NAME_CHARS} letters, digits and characters of _.:/-", name)
    kinds = ("description", str, "a string"), ("parameters", dict, "a JSON Schema"), ("strict", bool, "true or false")
    for key, kind, expected in kinds:
        if not isinstance(function.get(key, kind()), kind):
            raise wrong(f"'s {key}", expected, function[key])
    if function.get("parameters", {}).get("type", "object") != "object":
        raise wrong("'s parameters", 'a schema of the type "object"', function["parameters"])
    return {"type": "function", "function": function}


def _choice(choice: Any, names: list[str]) -> tuple[str, str | None]:
    if choice == "required" and not names:
        raise InvalidArgument('tool_choice is "required", but there are no tools; give some', param="tool_choice")
    if choice is None or choice in MODES:
        return choice or "auto", None
    function = choice.get("function") if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else choice
    if name not in names:
        expected = '"auto", "none", "required", or one of the tools as {"type": "function", "function": {"name": ...}}'
        raise refuse("tool_choice", expected, name)
    return "required", name
