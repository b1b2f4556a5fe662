"""How each family of models writes a tool call, and which family a chat template belongs to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as `opener`, `begin`, each call with `separator` between them, and `end`.

    A call is `before_name`, its name, `after_name`, its arguments as a JSON object, and `tail`.
    """

    opener: str
    begin: str
    separator: str
    end: str
    closer: str = ""  # the marker with which `end` ends
    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '
    tail: str = "}"
    bare: bool = False  # calls that make up the whole answer have no opener
    alias: str = ""  # another opener, which models write in place of the one that their template asks for
    result_role: str = ""  # of a tool's result, where the template prints any role that it is given
    xml: bool = False  # the template asks for <function=name><parameter=key>; that is read too, but grammars write JSON

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, self.alias) if self.alias else (self.opener,)

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """From each call's name and arguments."""
        written = (self.before_name + name + self.after_name + arguments + self.tail for name, arguments in calls)
        return self.opener * (not self.bare) + self.begin + self.separator.join(written) + self.end


HERMES = CallFormat("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", "</tool_call>")
SMOLLM2 = CallFormat("<tool_call>", "[", ", ", "]</tool_call>", "</tool_call>")
LLAMA3 = CallFormat("<|python_tag|>", "", "; ", "", after_name='", "parameters": ', bare=True)
MISTRAL = CallFormat("[TOOL_CALLS]", "[", ", ", "]")
MISTRAL_V11 = CallFormat("[TOOL_CALLS]", "", "[TOOL_CALLS]", "", before_name="", after_name="[ARGS]", tail="")
CALL_ID = "[CALL_ID]"  # in that format, an id may follow the name
GRANITE = CallFormat("<|tool_call|>", "[", ", ", "]", alias=HERMES.opener, result_role="tool_response")
PHI4_MINI = CallFormat("<|tool_call|>", "[", ", ", "]<|/tool_call|>", "<|/tool_call|>", result_role="tool_response")
QWEN_CODER = replace(HERMES, xml=True)

CALL_MARKERS = (
    *(HERMES.opener, HERMES.closer, LLAMA3.opener, MISTRAL.opener, MISTRAL_V11.after_name, CALL_ID),
    *(PHI4_MINI.opener, PHI4_MINI.closer),
)


def own_format(source: str) -> CallFormat | None:
    """That of a template which presents tools itself. None if it does not, or asks for calls in some other way."""
    if not re.search(r"\btools\b", source) or "<arg_key>" in source:
        return None
    if "<function=" in source:
        return QWEN_CODER if HERMES.opener in source and "<parameter=" in source else None
    if MISTRAL.opener in source:
        spaced = replace(MISTRAL, begin=" [") if "[TOOL_CALLS] [" in source else MISTRAL
        return MISTRAL_V11 if MISTRAL_V11.after_name in source else spaced
    if HERMES.opener in source:
        return HERMES
    if GRANITE.opener in source and "<|start_of_role|>" in source:
        return GRANITE
    if "<|/tool|>" in source:
        return PHI4_MINI
    llama = any(mark in source for mark in ("<|start_header_id|>", LLAMA3.opener, "ipython"))
    return LLAMA3 if llama and re.search(r'"parameters\\?":', source) else None


def taught_format(source: str) -> CallFormat:
    """The one to describe to a model whose template has none. SmolLM2 was trained on its own all the same."""
    return SMOLLM2 if "SmolLM" in source else HERMES
