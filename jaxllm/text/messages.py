"""Checks OpenAI-style messages, and puts them in the form that chat templates expect."""

import enum
from collections.abc import Mapping
from typing import Any

from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.request_json import JsonReader, json_copy

MAX_MESSAGES = 20_000
MAX_TOOL_CALLS = 1024  # in one message
ROLES = ("system", "developer", "user", "assistant", "tool")
# Other servers act on these. They are refused, unless the template reads them.
_MEANINGFUL = ("function_call", "audio", "images", "prefix")
_REASONING = ("reasoning_content", "thinking", "reasoning")  # clients send any of these; templates read the first two


class _Null(str):
    """The content of a message that has only tool calls.

    Some templates look for the calls only where `content is none`. Others print or join the content whatever it is,
    and would write "None" or fail. This is none to a test, and an empty text to all else.
    """

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other is None or str.__eq__(self, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other


NULL = _Null()


class TrainedRole(str):
    """One that the model knows, though its template does not name it."""


class Arguments(dict[str, Any]):
    """A tool call's arguments that came as JSON text. Templates expect either that text or an object: this is both."""

    def __init__(self, values: dict[str, Any], text: str) -> None:
        super().__init__(values)
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __add__(self, other: str) -> str:
        return self._text + other

    def __radd__(self, other: str) -> str:
        return other + self._text


class CallForm(enum.Enum):
    """How a template is shown tool calls. They are tried in this order, until it raises nothing."""

    TWO_FACED = enum.auto()  # with NULL and Arguments
    PARSED = enum.auto()  # with NULL and a dict
    AS_GIVEN = enum.auto()  # with NULL and the text
    NO_NULL = enum.auto()  # with "" and a dict; last, since a template that tests for none then drops the calls


def check_messages(messages: Any, source: str) -> list[dict[str, Any]]:
    """Each has a role that the template `source` can take, and content that is a string, or None beside calls."""
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= MAX_MESSAGES:
        raise refuse("messages", f"a list of at least one message, and at most {MAX_MESSAGES}", messages)
    return [_check_message(message, f"messages[{i}]", source) for i, message in enumerate(messages)]


def read_messages(messages: Any, source: str, form: CallForm) -> list[dict[str, Any]]:
    """A copy for the template `source`."""
    copied, reader = json_copy(check_messages(messages, source), "messages"), JsonReader()
    for message in copied:
        if message["content"] is None:
            message["content"] = "" if form is CallForm.NO_NULL else NULL
        for call in message.get("tool_calls", ()):
            if isinstance(function := call.get("function"), dict) and isinstance(function.get("arguments"), str):
                function["arguments"] = _parse_arguments(function["arguments"] or "{}", reader, form)
    return copied


def _check_message(message: Any, name: str, source: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise refuse(name, "an object with a role and content", message)
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    known_to_template = isinstance(role, str) and role and (f"'{role}'" in source or f'"{role}"' in source)
    # Many templates would drop the message without a word.
    if role not in ROLES and not known_to_template and not isinstance(role, TrainedRole):
        raise refuse(f"{name}.role", f"one of {', '.join(ROLES)}", role)
    if role == "developer" and not known_to_template:
        role = "system"
    if key := next((key for key in _MEANINGFUL if message.get(key) and key not in source), None):
        raise InvalidArgument(f"{name}.{key} is not supported here; leave it out", param=f"{name}.{key}")
    listed = isinstance(calls, list | tuple) and len(calls) <= MAX_TOOL_CALLS
    if calls is not None and not (listed and all(isinstance(call, dict) for call in calls)):
        raise refuse(f"{name}.tool_calls", f"a list of at most {MAX_TOOL_CALLS} objects", calls)
    if isinstance(content, list | tuple):
        content = "\n".join(_part_text(part, f"{name}.content[{i}]") for i, part in enumerate(content))
    elif content is None and not calls and any(message.get(key) for key in _REASONING):  # cut short while thinking
        content = ""
    elif not isinstance(content, str) and not (content is None and calls):
        raise refuse(f"{name}.content", "a string or a list of text parts", content)
    # Templates test `'tool_calls' in message`, and clients send nulls or empty lists for fields that they do not use.
    checked = {key: value for key, value in message.items() if value is not None and (calls or key != "tool_calls")}
    if given := next((key for key in _REASONING if key in checked), None):
        checked = dict.fromkeys(_REASONING[:2], checked[given]) | checked
    return {**checked, "role": role, "content": content}


def _part_text(part: Any, name: str) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise refuse(name, 'only text, as {"type": "text", "text": "..."}', part)
    return part["text"]


def _parse_arguments(text: str, reader: JsonReader, form: CallForm) -> Any:
    if form is CallForm.AS_GIVEN:
        return text
    try:
        value = reader.value(text, "the arguments of the tool calls", "messages")
    except InvalidArgument:
        raise
    except ValueError:  # a model wrote them, and may have got them wrong
        return text
    return Arguments(value, text) if form is CallForm.TWO_FACED and isinstance(value, dict) else value
