"""The body of OpenAI's /v1/responses. Nothing is stored, so each request brings its whole conversation."""

import json
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator

from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.request_json import json_copy
from jaxllm.engine.intake import Ask
from jaxllm.engine.sampling import Sampling
from jaxllm.serve.body import EFFORTS, SPELLINGS, Effort, OpenAIOptions, thinks_at
from jaxllm.serve.dialects.dialect import Answering, AskingBody, Reply
from jaxllm.serve.dialects.openai_request import CHAT_ONLY
from jaxllm.serve.dialects.parts import Turns, check_no_calls, objects, string, text_of
from jaxllm.serve.dialects.responses_reply import ResponsesReply
from jaxllm.serve.dialects.responses_tools import full_name, read_choice, read_functions
from jaxllm.serve.fields import OBJECT, AnyObject, integer_field, not_supported, shown_as, without_nulls
from jaxllm.serve.structures import Structure, from_format
from jaxllm.text.tools import MAX_TOOLS_BYTES, ToolCall, Tools, read_tools

_OWN = ("max_output_tokens", "reasoning")
_STORED = ("previous_response_id", "conversation", "prompt")
_TEXTS = ("input_text", "output_text", "text")
_ROLES = ("user", "assistant", "system", "developer")


class Reasoning(BaseModel, frozen=True):
    effort: Effort | None = Field(default=None, description=EFFORTS)


class Text(BaseModel, frozen=True):
    format: AnyObject = Field(default_factory=dict)
    type: None = Field(default=None, description="inside text.format")


class ResponsesBody(OpenAIOptions, AskingBody):
    renamed = {"messages": "input", "template_kwargs": "chat_template_kwargs"}
    unsupported = {name: values for name, values in CHAT_ONLY.items() if name not in _OWN} | {
        **{"background": (False,), "context_management": ([],)},
        **dict.fromkeys(("max_tool_calls", "messages", "image"), ()),
    }
    spellings = (*SPELLINGS, "max_output_tokens", "instructions", "tool_choice", "stream")

    input: Annotated[Any, shown_as(str | list[dict])] = None
    instructions: str | None = Field(None, description="a string")
    max_output_tokens: int | None = integer_field(None, 0)
    reasoning: Annotated[Reasoning, *OBJECT] = Reasoning()
    text: Annotated[Text, *OBJECT] = Text()
    metadata: AnyObject = Field(default_factory=dict)
    chat_template_kwargs: AnyObject = Field(default_factory=dict)

    _repeated: dict[str, Any]

    @classmethod
    def respell(cls, values: dict[str, Any]) -> dict[str, Any]:
        if name := next((name for name in _STORED if name in values), None):
            raise InvalidArgument(f"this server stores nothing, so it has no {name}; send all of input", param=name)
        if isinstance(include := values.get("include"), list) and "message.output_text.logprobs" in include:
            raise not_supported("include", "message.output_text.logprobs")
        return super().respell(values)

    def ask(self) -> Ask:
        length = without_nulls({"max_tokens": self.max_output_tokens})
        sampling = Sampling(**{"max_tokens": None} | self.sampling_options() | length)
        return Ask([self._messages()], sampling, self.with_thinking(self.chat_template_kwargs), self.offered())

    def reply(self, answering: Answering) -> Reply:
        return ResponsesReply(answering, self._repeated, self._functions[1])

    def offered(self) -> Tools | None:
        return read_tools(self._functions[0], read_choice(self.tool_choice), self.parallel_tool_calls)

    @cached_property
    def _functions(self) -> tuple[list[dict[str, Any]], dict[str, dict[str, str]]]:
        return read_functions(self.tools)

    @model_validator(mode="after")
    def _keep_settings(self) -> Self:
        """A stream repeats them three times, so they have a limit. They are not all checked, and may hold a NaN."""
        names = "instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p"
        loose = {"metadata": self.metadata, "tools": self.tools or [], "tool_choice": self.tool_choice or "auto"}
        loose["text"] = {"format": self.text.format or {"type": "text"}}
        loose = {name: json_copy(value, name, MAX_TOOLS_BYTES) for name, value in loose.items()}
        finite = json.loads(json.dumps(loose), parse_constant=lambda name: None)
        self._repeated = {name: getattr(self, name) for name in names} | finite
        return self

    def structures(self) -> list[Structure]:
        return super().structures() + from_format(self.text.format, "text.format")

    def thinking_switches(self) -> dict[str, bool | None]:
        return super().thinking_switches() | {"reasoning": thinks_at(self.reasoning.effort)}

    def effort(self) -> Effort | None:
        return self.reasoning.effort or self.reasoning_effort

    def _messages(self) -> list[dict[str, Any]]:
        turns = Turns()
        if self.instructions:
            turns.add("system", "content", self.instructions)
        if self.input == []:
            raise refuse("input", "a string or a list of at least one item", self.input)
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for name, item in objects(items, "input"):
            _add_item(turns, item, name)
        return turns.messages()


def _add_item(turns: Turns, item: dict[str, Any], name: str) -> None:
    match item.get("type") or "message":
        case "message":
            if (role := item.get("role")) not in _ROLES:
                raise refuse(f"{name}.role", f"one of {', '.join(_ROLES)}", role)
            check_no_calls(item, name, "function_call items")
            text = text_of(item.get("content"), f"{name}.content", _TEXTS)
            turns.add("system" if role == "developer" else role, "content", text)
        case "reasoning":
            parts = item.get("content") or item.get("summary") or []
            text = text_of(parts, f"{name}.content", ("reasoning_text", "summary_text"))
            turns.add("assistant", "reasoning_content", text)
        case "function_call":
            call = ToolCall.of(string(item, "call_id", name), full_name(item, name), string(item, "arguments", name))
            turns.add("assistant", "tool_calls", call)
        case "function_call_output":
            turns.add_result(string(item, "call_id", name), text_of(item.get("output"), f"{name}.output", _TEXTS))
        case other:
            raise refuse(f"{name}.type", "message, reasoning, function_call or function_call_output", other)
