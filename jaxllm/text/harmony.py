"""The harmony format of gpt-oss: its tokens, and how a conversation is put to it.

An answer is a row of messages, each `<|start|>assistant<|channel|>NAME<|message|>BODY<|end|>`. The channel `analysis`
holds reasoning, `final` the text, and `commentary` a call or a remark before one. A call has `to=functions.NAME` in its
header. The last message ends with `<|return|>` or `<|call|>`. A prompt ends within the first header, after the role.
"""

import enum
from typing import Any

from jaxllm.text.call_formats import CallFormat
from jaxllm.text.thoughts import Thought
from jaxllm.text.tokenizer import Tokenizer

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, RETURN, CALL = "<|end|>", "<|return|>", "<|call|>"
TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, RETURN, CALL)
NAMESPACE = "functions."

NEXT = f"{END}{START}assistant"  # between two messages
FINAL, REMARK = f"{CHANNEL}final{MESSAGE}", f"{CHANNEL}commentary{MESSAGE}"
ANALYSIS = Thought(f"{CHANNEL}analysis{MESSAGE}", NEXT, begun=False)
HARMONY = CallFormat(
    f"{CHANNEL}commentary to={NAMESPACE}", "", "", "", before_name="", after_name=f" {CONSTRAIN}json{MESSAGE}", tail=""
)

_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # it knows low, medium and high


class Opening(enum.Enum):
    """Where a prompt leaves the model."""

    IN_HEADER = enum.auto()
    IN_FINAL = enum.auto()


def speaks_harmony(tokenizer: Tokenizer) -> bool:
    has_tokens = tokenizer.special_ids.issuperset(map(tokenizer.added_ids.get, TOKENS))
    return has_tokens and tokenizer.template.mentions(CHANNEL)


def with_effort(options: dict[str, Any]) -> dict[str, Any]:
    """The template's variables, with an effort that the model knows, and `enable_thinking` false if there is none."""
    options = dict(options)
    effort = options.pop("reasoning_effort", None)
    if effort == "none" or options.get("enable_thinking") is False:
        options["enable_thinking"], effort = False, effort or "none"
    return options if effort is None else options | {"reasoning_effort": _EFFORTS.get(str(effort), effort)}


def fit_conversation(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The template drops instructions after the first message, and refuses a call that has both reasoning and text."""
    instructions, others = [], []
    for message in messages:
        if message["role"] in ("system", "developer"):
            instructions.append(message["content"] or "")
        elif "tool_calls" in message and message["content"] and message.get("thinking"):
            others.append(message | {"content": None, "thinking": f"{message['thinking']}\n{message['content']}"})
        else:
            others.append(message)
    return [{"role": "system", "content": "\n\n".join(instructions)}] * bool(instructions) + others
