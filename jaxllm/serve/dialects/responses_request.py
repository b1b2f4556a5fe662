"""The body of OpenAI's /v1/responses. Nothing is stored, so each request brings its whole conversation."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.intake import Ask
from jaxllm.engine.sampling import Sampling
from jaxllm.serve.body import EFFORTS, UNSUPPORTED, Effort, OpenAIOptions, thinks_at
from jaxllm.serve.dialects.dialect import Answering, AskingBody, Reply
from jaxllm.serve.dialects.parts import Turns, objects, string, text_of
from jaxllm.serve.dialects.responses_reply import ResponsesReply
from jaxllm.serve.fields import OBJECT, AnyObject, integer_field, not_supported, shown_as, without_nulls
from jaxllm.serve.structures import Structure, from_format
from jaxllm.text.tools import ToolCall, Tools, read_tools

_STORED = ("previous_response_id", "conversation", "prompt")
_TEXTS = ("input_text", "output_text", "text")
_ROLES = ("user", "assistant", "system", "developer")


class Reasoning(BaseModel, frozen=True):
    effort: Effort | None = Field(default=None, description=EFFORTS)


class Text(BaseModel, frozen=True):
    format: AnyObject = Field(default_factory=dict)


class ResponsesBody(OpenAIOptions, AskingBody):
    renamed = {"messages": "input", "template_kwargs": "chat_template_kwargs"}
    unsupported = {name: values for name, values in UNSUPPORTED.items() if name != "max_output_tokens"} | {
        **{"background": (False,), "top_logprobs": (0,), "echo": (False,), "n": (1,), "context_management": ([],)},
        **dict.fromkeys(("max_tool_calls", "logprobs", "messages", "image"), ()),
    }

    input: Annotated[Any, shown_as(str | list[dict])] = None
    instructions: str | None = Field(None, description="a string")
    max_output_tokens: int | None = integer_field(None, 0)
    reasoning: Annotated[Reasoning, *OBJECT] = Reasoning()
    text: Annotated[Text, *OBJECT] = Text()
    metadata: AnyObject = Field(default_factory=dict)
    chat_template_kwargs: AnyObject = Field(default_factory=dict)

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
        names = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
        settings = {name: getattr(self, name) for name in names} | {
            "text": {"format": self.text.format or {"type": "text"}}
        }
        return ResponsesReply(
            answering, settings | {"tools": self.tools or [], "tool_choice": self.tool_choice or "auto"}
        )

    def offered(self) -> Tools | None:
        """Here a function's fields lie beside the type."""
        tools = [*map(_nested, self.tools)] if isinstance(self.tools, list) else self.tools
        return read_tools(tools, _nested(self.tool_choice), self.parallel_tool_calls)

    def structures(self) -> list[Structure]:
        return super().structures() + from_format(self.text.format, "text.format")

    def thinking_switches(self) -> dict[str, bool | None]:
        return super().thinking_switches() | {"reasoning": thinks_at(self.reasoning.effort)}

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


def _nested(tool: Any) -> Any:
    if not isinstance(tool, dict) or tool.get("type") != "function" or "function" in tool:
        return tool
    function = {key: tool[key] for key in ("name", "description", "parameters", "strict") if key in tool}
    return {"type": "function", "function": function}


def _add_item(turns: Turns, item: dict[str, Any], name: str) -> None:
    match item.get("type") or "message":
        case "message":
            if (role := item.get("role")) not in _ROLES:
                raise refuse(f"{name}.role", f"one of {', '.join(_ROLES)}", role)
            text = text_of(item.get("content"), f"{name}.content", _TEXTS)
            turns.add("system" if role == "developer" else role, "content", text)
        case "reasoning":
            parts = item.get("content") or item.get("summary") or []
            text = text_of(parts, f"{name}.content", ("reasoning_text", "summary_text"))
            turns.add("assistant", "reasoning_content", text)
        case "function_call":
            call = ToolCall.of(*(string(item, key, name) for key in ("call_id", "name", "arguments")))
            turns.add("assistant", "tool_calls", call)
        case "function_call_output":
            turns.add_result(string(item, "call_id", name), text_of(item.get("output"), f"{name}.output", _TEXTS))
        case other:
            raise refuse(f"{name}.type", "message, reasoning, function_call or function_call_output", other)
