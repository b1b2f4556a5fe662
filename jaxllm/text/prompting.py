"""From a conversation and its tools to a prompt's text, and to the markers that the answer may have."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.request_json import json_copy
from jaxllm.text.call_formats import CallFormat, own_format, taught_format
from jaxllm.text.chat import ChatTemplate, Refused, check_kwargs
from jaxllm.text.messages import check_messages
from jaxllm.text.sandbox import CheckLength
from jaxllm.text.thoughts import THOUGHT_MARKERS, Thought
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tool_messages import Message, describe, fit_history, spelled_out, with_system_text, with_user_text
from jaxllm.text.tools import Tools


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # with every special token that the template wants, BOS included
    thought: Thought | None  # if the answer may start with one
    call_format: CallFormat | None  # if it may call tools
    banned: int | None = None  # the token that opens a thought, where only this switches thinking off


def chat_prompt(
    tokenizer: Tokenizer,
    messages: Any,
    template_kwargs: Mapping[str, Any] | None = None,
    tools: Tools | None = None,
    check_length: CheckLength | None = None,
) -> ChatPrompt:
    options = check_kwargs({} if template_kwargs is None else template_kwargs)
    template, raw_tools = tokenizer.template, options.get("tools") is not None
    if tools and raw_tools:
        raise InvalidArgument("the template's variables have tools too; give them once", param="tools")
    if tools:
        text, form = _with_tools(template, messages, options, tools, check_length)
    else:
        messages = messages if raw_tools else _fitted(template, messages)
        text, form = template.render(messages, options, check_length), None
    source = template.source(with_tools=raw_tools or form is not None)
    markers = next((pair for pair in THOUGHT_MARKERS if pair[1] in source or pair[1] in tokenizer.added_ids), None)
    if markers is None and text.rstrip().endswith(THOUGHT_MARKERS[0][0]):
        markers = THOUGHT_MARKERS[0]
    if markers is None or text.rstrip().endswith(markers[1]):
        return ChatPrompt(text, None, form)
    opener, closer = markers
    begun = text.rstrip().endswith(opener)
    if options.get("continue_final_message"):
        written = check_messages(messages, source)[-1]["content"] or ""
        if not (begun := begun or written.rfind(opener) > written.rfind(closer)):
            return ChatPrompt(text, None, form)
    if options.get("enable_thinking") is False:  # and the template has taken no notice
        if begun:
            return ChatPrompt(f"{text}\n{closer}\n\n", None, form)
        if opener in tokenizer.added_ids:
            return ChatPrompt(text, None, form, tokenizer.added_ids[opener])
    return ChatPrompt(text, Thought(opener, closer, begun), form)


def _fitted(template: ChatTemplate, messages: Any) -> list[Message]:
    """For a request without tools, which may yet have earlier calls. A template may have its own way with them."""
    source = template.source()
    messages, own = check_messages(messages, source), own_format(source)
    if not any("tool_calls" in message for message in messages) or (not own and "tool_calls" in source):
        return messages
    return fit_history(json_copy(messages, "messages"), source, own or taught_format(source), bool(own))


def _with_tools(
    template: ChatTemplate, messages: Any, options: dict[str, Any], tools: Tools, check_length: CheckLength | None
) -> tuple[str, CallFormat | None]:
    def render(messages: list[Message], **variables: Any) -> str:
        return template.render(messages, options | variables, check_length)

    offered = tools.mode != "none"
    source = template.source(with_tools=offered)
    own = own_format(source)
    form = own or taught_format(source)
    messages = fit_history(json_copy(check_messages(messages, source), "messages"), source, form, bool(own))
    if not offered:
        return render(messages), None
    if own:
        try:
            text = render(messages, tools=tools.definitions)
        except Refused:
            text = render(messages, tools=spelled_out(tools))
        try:  # a template may leave tools out, as SmolLM3's does after /system_override
            if text != render(messages, tools=[]):
                return text, form
        except Refused:
            return text, form
    description = describe(tools, form)
    with suppress(Refused):  # some templates take no system message, and some drop it
        if description in (text := render(with_system_text(messages, description))):
            return text, form
    return render(with_user_text(messages, description)), form
