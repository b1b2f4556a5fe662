"""Rewrites a conversation with tools, so that a template which knows less than OpenAI's API shows all of it."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

from jaxllm.base.declare import refuse
from jaxllm.text.call_formats import LLAMA3, MISTRAL, CallFormat
from jaxllm.text.harmony import HARMONY
from jaxllm.text.messages import TrainedRole
from jaxllm.text.tools import Tools

Message = dict[str, Any]

_SYSTEM = {"system", "developer"}
_DESCRIPTION = """\
You can call these tools:
<tools>{tools}</tools>

To use tools, reply with the calls and nothing else, in exactly this form:
{example}

If you need no tool, or have its result, answer in plain words."""
# A small model that was not trained on results calls again without this, and writes tags itself if it is shown any.
_AFTER_RESULTS = "\n\nUse this to answer in plain words, or call another tool if you need more."


def describe(tools: Tools, form: CallFormat) -> str:
    """For the system message of a template that presents no tools itself."""
    example = form.write([("tool_name", '{"argument": "value"}')])
    return _DESCRIPTION.format(tools=json.dumps(tools.definitions, ensure_ascii=False), example=example)


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def with_user_text(messages: list[Message], text: str) -> list[Message]:
    """For a template that takes no system message."""
    for at, message in enumerate(messages):
        if message["role"] == "user":
            return [*messages[:at], message | {"content": f"{text}\n\n{message['content']}"}, *messages[at + 1 :]]
    return [{"role": "user", "content": text}, *messages]


def with_listed_tools(messages: list[Message], tools: Tools) -> list[Message]:
    """For Phi-4-mini's template, which takes them as JSON text in a field of the system message."""
    if messages[0]["role"] != "system":
        messages = with_system_text(messages, "You are an assistant who can call tools.")
    listed = json.dumps([tool["function"] for tool in tools.definitions], ensure_ascii=False)
    return [messages[0] | {"tools": listed}, *messages[1:]]


def without_system(messages: list[Message]) -> list[Message]:
    """Each system message becomes the user's, and joins a user's message beside it."""
    merged: list[Message] = []
    for before, message in pairwise([{"role": ""}, *messages]):
        roles = {before["role"], message["role"]}
        if roles & _SYSTEM and roles <= {*_SYSTEM, "user"}:
            texts = merged.pop()["content"], message["content"]
            message = {"role": "user", "content": "\n\n".join(filter(None, texts))}
        merged.append(message | {"role": "user"} if message["role"] in _SYSTEM else message)
    return merged


def spelled_out(tools: Tools) -> list[dict[str, Any]]:
    """With what OpenAI's API lets a tool leave out, and some templates cannot do without."""

    def printable(schema: Any) -> Any:
        """gpt-oss's template joins the default of a choice to a text."""
        is_choice = isinstance(schema, dict) and ("enum" in schema or "oneOf" in schema)
        if is_choice and not isinstance(schema.get("default", ""), str):
            return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
        return schema

    def whole(function: dict[str, Any]) -> dict[str, Any]:
        parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
        if isinstance(properties := parameters["properties"], dict):
            parameters["properties"] = {name: printable(schema) for name, schema in properties.items()}
        return function | {"description": function.get("description", ""), "parameters": parameters}

    return [tool | {"function": whole(tool["function"])} for tool in tools.definitions]


def fit_history(messages: list[Message], source: str, form: CallFormat, own: bool) -> list[Message]:
    """The calls and results of earlier turns. `own` says that `form` is that of the template `source`."""
    calls = [_calls(message, index) for index, message in enumerate(messages)]
    if not (own and "tool_calls" in source):
        messages = [_written(message, form, made) for message, made in zip(messages, calls, strict=True)]
    elif form in (LLAMA3, HARMONY):
        messages = list(_one_call_a_turn(messages))
    elif form.opener == MISTRAL.opener:
        messages = list(map(_with_short_ids, messages))
    if own and re.search("[\"']tool[\"']", source):
        return messages
    if form.result_role:
        return [one | {"role": TrainedRole(form.result_role)} if one["role"] == "tool" else one for one in messages]
    return list(_results_from_the_user(messages, own))


def _calls(message: Message, index: int) -> list[tuple[str, str]]:
    calls = []
    for call in message.get("tool_calls", ()):
        function = call.get("function", call)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise refuse(f"messages[{index}].tool_calls", 'calls such as {"function": {"name": ...}}', call)
        arguments = function.get("arguments") or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append((function["name"], text))
    return calls


def _written(message: Message, form: CallFormat, calls: list[tuple[str, str]]) -> Message:
    if not calls:
        return message
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], form.write(calls)]))}


def _results_from_the_user(messages: list[Message], own: bool) -> Iterator[Message]:
    """In one message with whatever the user says next, as many templates want the two roles to take turns."""
    for _, group in groupby(messages, lambda message: message["role"] in ("tool", "user")):
        run = list(group)
        if all(message["role"] != "tool" for message in run):
            yield from run
            continue
        result = "<tool_response>\n{}\n</tool_response>" if own else "Tool result: {}"
        text = "\n".join(result.format(one["content"]) if one["role"] == "tool" else one["content"] for one in run)
        yield {"role": "user", "content": text + _AFTER_RESULTS * (not own and run[-1]["role"] == "tool")}


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Llama 3's template refuses more, and gpt-oss's drops them. So each of several comes just before its result."""
    waiting: list[dict[str, Any]] = []
    said: list[Message] = []  # the message that made them, whose text and reasoning go with the first

    def turn(call: dict[str, Any]) -> Message:
        return (said.pop() if said else {"role": "assistant", "content": None}) | {"tool_calls": [call]}

    for message in messages:
        if waiting:
            answered = [call for call in waiting if call.get("id") == message.get("tool_call_id")]
            for call in (answered or waiting)[:1] if message["role"] == "tool" else [*waiting]:
                waiting.remove(call)
                yield turn(call)
        if len(message.get("tool_calls", ())) > 1:
            waiting += message["tool_calls"]
            said.append(message)
        else:
            yield message
    yield from map(turn, waiting)


def _with_short_ids(message: Message) -> Message:
    """Mistral's template wants nine letters or digits."""

    def short(id: Any) -> str:
        fits = isinstance(id, str) and re.fullmatch("[A-Za-z0-9]{9}", id)
        return id if fits else hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    calls = [call | {"id": short(call.get("id"))} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
