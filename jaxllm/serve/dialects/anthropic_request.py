"""The bodies of Anthropic's /v1/messages and /v1/messages/count_tokens."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, InstanceOf

from jaxllm.base.declare import refuse
from jaxllm.engine.intake import Ask
from jaxllm.engine.sampling import Sampling
from jaxllm.serve.body import EFFORTS, SPELLINGS, Effort
from jaxllm.serve.dialects.anthropic_reply import AnthropicReply
from jaxllm.serve.dialects.dialect import Answering, AskingBody, Reply
from jaxllm.serve.dialects.openai_request import CHAT_ONLY, Conversation
from jaxllm.serve.dialects.parts import Turns, check_no_calls, objects, string, text_of
from jaxllm.serve.fields import OBJECT, AnyObject, Flag, shown_as
from jaxllm.serve.structures import Structure, from_format
from jaxllm.text.tools import ToolCall, Tools, read_tools

_MODES = {"auto": "auto", "any": "required", "none": "none"}
_OWN = ("stop_sequences", "system", "thinking")
_ROLES = ("user", "assistant", "system")


class ToolChoice(BaseModel, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = Field(default="auto", description="auto, any, tool or none")
    name: str = Field(default="", description="a string")
    disable_parallel_tool_use: Flag = False


class Thinking(BaseModel, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = Field(description="such as enabled or disabled")


class OutputConfig(BaseModel, frozen=True):
    effort: Effort | None = Field(default=None, description=EFFORTS)
    format: AnyObject = Field(default_factory=dict)


class MessagesBody(AskingBody):
    renamed = {"stop": "stop_sequences", "template_kwargs": "chat_template_kwargs"}
    unsupported = {name: values for name, values in CHAT_ONLY.items() if name not in _OWN} | {
        **dict.fromkeys(("container", "prompt", "instructions", "response_format", "structured_outputs"), ()),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "reasoning_effort"), ()),
        **{"mcp_servers": ([],), "stop": ([],), "parallel_tool_calls": (True,)},
    }
    spellings = (*SPELLINGS, "stop_sequences", "tool_choice", "thinking", "system", "stream")

    messages: Conversation
    system: Annotated[Any, shown_as(str | list[dict])] = ""
    stop_sequences: Annotated[Any, shown_as(str | list[str])] = ()
    tools: list[InstanceOf[dict]] = Field(default_factory=list, fail_fast=True, description="a list of objects")
    tool_choice: Annotated[ToolChoice, *OBJECT] = ToolChoice()
    thinking: Annotated[Thinking, *OBJECT] = Thinking(type="disabled")
    output_config: Annotated[OutputConfig, *OBJECT] = OutputConfig()
    output_format: AnyObject = Field(default_factory=dict)
    chat_template_kwargs: AnyObject = Field(default_factory=dict)

    def ask(self) -> Ask:
        """A last turn of the assistant's is continued."""
        messages = self._messages()
        continued = {"continue_final_message": True, "add_generation_prompt": False}
        last = messages[-1] if messages else {}
        template_kwargs = continued if last.get("role") == "assistant" and last["content"] else {}
        template_kwargs = {"enable_thinking": False} | self.with_thinking(template_kwargs | self.chat_template_kwargs)
        options: dict[str, Any] = {"max_tokens": None, **self.sampling_options(), "stop": self.stop_sequences}
        return Ask([messages], Sampling(**options), template_kwargs, self._offered())

    def reply(self, answering: Answering) -> Reply:
        return AnthropicReply(answering)

    def structures(self) -> list[Structure]:
        older = from_format(self.output_format, "output_format")
        return from_format(self.output_config.format, "output_config.format") + older

    def thinking_switches(self) -> dict[str, bool | None]:
        thinks = self.thinking.type != "disabled" if "thinking" in self.model_fields_set else None
        return super().thinking_switches() | {"thinking": thinks}

    def effort(self) -> Effort | None:
        return self.output_config.effort

    def _offered(self) -> Tools | None:
        functions = []
        for name, tool in objects(self.tools, "tools"):
            if tool.get("type") not in (None, "custom"):
                raise refuse(f"{name}.type", '"custom", as this server runs no tools itself', tool["type"])
            function = {key: tool.get(key) for key in ("name", "description")}
            functions.append(function | {"parameters": tool.get("input_schema"), "strict": tool.get("strict")})
        choice = self.tool_choice
        mode = _MODES.get(choice.type, {"function": {"name": choice.name}})
        return read_tools(functions, mode, not choice.disable_parallel_tool_use)

    def _messages(self) -> list[dict[str, Any]]:
        turns = Turns()
        if system := text_of(self.system, "system"):
            turns.add("system", "content", system)
        for name, message in objects(self.messages, "messages"):
            role, content = message.get("role"), message.get("content")
            if role not in _ROLES:
                raise refuse(f"{name}.role", "user or assistant", role)
            check_no_calls(message, name, "tool_use blocks")
            blocks = [{"type": "text", "text": content or ""}] if isinstance(content, str) or content == [] else content
            for place, block in objects(blocks, f"{name}.content"):
                _add_block(turns, role, block, place)
        return turns.messages()


def _add_block(turns: Turns, role: str, block: dict[str, Any], name: str) -> None:
    match role, block.get("type"):
        case _, "text":
            turns.add(role, "content", string(block, "text", name))
        case "assistant", "thinking":
            turns.add(role, "reasoning_content", string(block, "thinking", name))
        case "assistant", "redacted_thinking":
            turns.add(role, "reasoning_content", "")
        case "assistant", "tool_use":
            arguments = json.dumps(block.get("input", {}), ensure_ascii=False)
            turns.add(
                role, "tool_calls", ToolCall.of(string(block, "id", name), string(block, "name", name), arguments)
            )
        case "user", "tool_result":
            text = text_of(block.get("content") or "", f"{name}.content")
            turns.add_result(string(block, "tool_use_id", name), f"Error: {text}" if block.get("is_error") else text)
        case _, other:
            expected = "text, thinking or tool_use" if role == "assistant" else "text or tool_result"
            raise refuse(f"{name}.type", f"{expected}, as the model reads only text", other)
