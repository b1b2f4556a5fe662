"""Reads the loose parts of a conversation, with errors that say where the fault is."""

from collections.abc import Iterator
from typing import Any

from jaxllm.base.declare import refuse
from jaxllm.text.messages import MAX_MESSAGES


def objects(items: Any, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with its name."""
    if not isinstance(items, list) or len(items) > MAX_MESSAGES:
        raise refuse(name, f"a string or a list of at most {MAX_MESSAGES} objects", items)
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise refuse(f"{name}[{index}]", "an object", item)
        yield f"{name}[{index}]", item


def string(item: dict[str, Any], key: str, name: str) -> str:
    if not isinstance(value := item.get(key), str):
        raise refuse(f"{name}.{key}", "a string", value)
    return value


def text_of(content: Any, name: str, types: tuple[str, ...] = ("text",)) -> str:
    """A string, or parts of these types."""
    if isinstance(content, str):
        return content
    texts = []
    for place, part in objects(content, name):
        if part.get("type") not in types:
            raise refuse(f"{place}.type", f"{' or '.join(types)}, as the model reads only text", part.get("type"))
        texts.append(string(part, "text", place))
    return "\n".join(texts)


def check_no_calls(message: dict[str, Any], name: str, instead: str) -> None:
    if calls := message.get("tool_calls"):
        raise refuse(f"{name}.tool_calls", f"given as {instead} on this route", calls)


class Turns:
    """Builds chat messages. Consecutive parts of one role make one message."""

    def __init__(self) -> None:
        self._turns: list[tuple[dict[str, Any], dict[str, list[Any]]]] = []  # a message, and the parts of its fields

    def add(self, role: str, key: str, value: Any) -> None:
        if not self._turns or self._turns[-1][0]["role"] != role:
            self._turns.append(({"role": role}, {}))
        self._turns[-1][1].setdefault(key, []).append(value)

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(({"role": "tool", "tool_call_id": call_id}, {"content": [text]}))

    def messages(self) -> list[dict[str, Any]]:
        return [
            message
            | {"content": None if "tool_calls" in parts else ""}
            | {key: values if key == "tool_calls" else "\n".join(values) for key, values in parts.items()}
            for message, parts in self._turns
        ]
