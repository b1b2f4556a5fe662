"""From a conversation and its tools to a prompt's text, and to the markers that the answer may have."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.request_json import json_copy
from jaxllm.text.call_formats import PHI4_MINI, CallFormat, own_format, taught_format
from jaxllm.text.chat import ChatTemplate, Refused, check_kwargs
from jaxllm.text.harmony import ANALYSIS, FINAL, HARMONY, Opening, fit_conversation, speaks_harmony, with_effort
from jaxllm.text.messages import check_messages
from jaxllm.text.sandbox import CheckLength
from jaxllm.text.thoughts import RESPONSE_CLOSER, THOUGHT_MARKERS, Thought
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tool_messages import (
    Message,
    describe,
    fit_history,
    spelled_out,
    with_listed_tools,
    with_system_text,
    with_user_text,
    without_system,
)
from jaxllm.text.tools import Tools

_READS_MESSAGE_TOOLS = re.compile(r"""message(\.tools\b|\[["']tools["']\])""")
_TESTS_THINKING = re.compile(r"if thinking\b")  # Granite's name for enable_thinking


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # with every special token that the template wants, BOS included
    thought: Thought | None  # if the answer may start with one
    call_format: CallFormat | None  # if it may call tools
    banned: int | None = None  # the token that opens a thought, where only this switches thinking off
    harmony: Opening | None = None  # if the answer is in that format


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
    source = template.source(with_tools=raw_tools or bool(tools and tools.mode != "none"))
    messages, own = check_messages(messages, source), own_format(source)
    if harmony := speaks_harmony(tokenizer):
        messages, options, own = fit_conversation(messages), with_effort(options), HARMONY
    elif options.get("enable_thinking") and _TESTS_THINKING.search(source) and "enable_thinking" not in source:
        options = {"thinking": True} | options
    renderer = _Renderer(template, source, own, options, check_length)
    if tools:
        text, form = renderer.with_tools(messages, tools)
    else:
        text, form = renderer.render(messages if raw_tools else renderer.fitted(messages)), None
    if harmony:
        return _in_channels(text, form, options, must_call=bool(tools and tools.mode == "required"))
    return _with_thought(tokenizer, source, text, form, options, written=messages[-1]["content"] or "")


def _with_thought(
    tokenizer: Tokenizer, source: str, text: str, form: CallFormat | None, options: dict[str, Any], written: str
) -> ChatPrompt:
    """`written` is the last message."""
    markers = next((pair for pair in THOUGHT_MARKERS if pair[1] in source or pair[1] in tokenizer.added_ids), None)
    if markers is None and text.rstrip().endswith(THOUGHT_MARKERS[0][0]):
        markers = THOUGHT_MARKERS[0]
    if markers is None or text.rstrip().endswith(markers[1]):
        return ChatPrompt(text, None, form)
    opener, closer = markers
    begun = text.rstrip().endswith(opener)
    if options.get("continue_final_message"):
        begun = begun or written.rfind(opener) > written.rfind(closer)
        if not begun:
            return ChatPrompt(text, None, form)
    if options.get("enable_thinking") is False:  # and the template has taken no notice
        if begun:
            return ChatPrompt(f"{text}\n{closer}\n\n", None, form)
        if opener in tokenizer.added_ids:
            return ChatPrompt(text, None, form, tokenizer.added_ids[opener])
    return ChatPrompt(text, Thought(opener, closer, begun, RESPONSE_CLOSER in source), form)


def _in_channels(text: str, form: CallFormat | None, options: dict[str, Any], must_call: bool) -> ChatPrompt:
    """The harmony format has no switch for thinking. Instead the prompt goes past the place of the analysis."""
    if options.get("continue_final_message"):  # no call follows a final message, unless a grammar forces it
        return ChatPrompt(text, None, form if must_call else None, harmony=Opening.IN_FINAL)
    if options.get("enable_thinking") is not False or not options.get("add_generation_prompt", True):
        return ChatPrompt(text, ANALYSIS, form, harmony=Opening.IN_HEADER)
    if form or options.get("tools"):  # the model must still choose between a call and text
        return ChatPrompt(text + ANALYSIS.opener + ANALYSIS.closer, None, form, harmony=Opening.IN_HEADER)
    return ChatPrompt(text + FINAL, None, None, harmony=Opening.IN_FINAL)


@dataclass(frozen=True)
class _Renderer:
    """Gives checked messages to a template in a way that it takes."""

    template: ChatTemplate
    source: str
    own: CallFormat | None  # the template's format of calls
    options: dict[str, Any]
    check_length: CheckLength | None

    @property
    def form(self) -> CallFormat:
        return self.own or taught_format(self.source)

    def render(self, messages: list[Message], **variables: Any) -> str:
        """Some templates refuse system messages, and some all but a first."""
        try:
            return self.template.render(messages, self.options | variables, self.check_length)
        except Refused:
            if (merged := without_system(messages)) != messages:
                with suppress(Refused):
                    return self.template.render(merged, self.options | variables, self.check_length)
            raise

    def fitted(self, messages: list[Message]) -> list[Message]:
        """For a request without tools, which may yet have earlier calls. A template may have its own way with them."""
        if not any("tool_calls" in message for message in messages) or (not self.own and "tool_calls" in self.source):
            return messages
        return self._history(messages)

    def with_tools(self, messages: list[Message], tools: Tools) -> tuple[str, CallFormat | None]:
        messages = self._history(messages)
        if tools.mode == "none":
            return self.render(messages), None
        if self.own and (text := self._presented(messages, tools)) is not None:
            return text, self.form
        description = describe(tools, self.form)
        with suppress(Refused):  # some templates drop a system message
            if description in (text := self.render(with_system_text(messages, description))):
                return text, self.form
        return self.render(with_user_text(messages, description)), self.form

    def _history(self, messages: list[Message]) -> list[Message]:
        return fit_history(json_copy(messages, "messages"), self.source, self.form, bool(self.own))

    def _presented(self, messages: list[Message], tools: Tools) -> str | None:
        """With the tools as the template shows them. None if it does not, as SmolLM3's after /system_override."""
        if self.own is PHI4_MINI and _READS_MESSAGE_TOOLS.search(self.source):
            return self.render(with_listed_tools(messages, tools))
        try:
            text = self.render(messages, tools=tools.definitions)
        except Refused:
            text = self.render(messages, tools=spelled_out(tools))
        with suppress(Refused):
            if text == self.render(messages, tools=[]):
                return None
        return text
