"""Divides what a model writes into its reasoning, its text and its tool calls, as the tokens come."""

import abc
from typing import NamedTuple

from jaxllm.text.call_formats import CALL_MARKERS
from jaxllm.text.call_reader import CallReader
from jaxllm.text.thoughts import THOUGHT_MARKERS, ThoughtReader
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tools import ToolCall, join_calls

_MARKERS = (*CALL_MARKERS, *(marker for pair in THOUGHT_MARKERS for marker in pair))


class Parts(NamedTuple):
    text: str
    reasoning: str
    calls: list[ToolCall]


class ReplyReader(abc.ABC):
    @property
    @abc.abstractmethod
    def called(self) -> bool:
        """Whether there are calls, and the last is whole."""

    @property
    @abc.abstractmethod
    def finished(self) -> bool:
        """Whether nothing more that the model writes would be used."""

    @abc.abstractmethod
    def push(self, text: str, final: bool) -> Parts:
        """What is settled now."""

    def is_header(self, text: str) -> bool:
        """Whether this text, if it came next, would only say what kind of message follows."""
        return False

    def leave_thought(self) -> None:  # noqa: B027
        """For a grammar, which knows where the answer begins."""


class InlineReader(ReplyReader):
    """For an answer that is one text, which may start with a thought and have calls in it."""

    def __init__(self, thoughts: ThoughtReader | None, calls: CallReader | None) -> None:
        self._thoughts, self._calls = thoughts, calls

    @property
    def called(self) -> bool:
        return bool(self._calls and self._calls.count and not self._calls.in_arguments)

    @property
    def finished(self) -> bool:
        return bool(self._calls and self._calls.finished)

    def leave_thought(self) -> None:
        if self._thoughts:
            self._thoughts.leave()

    def push(self, text: str, final: bool) -> Parts:
        reasoning, text = self._thoughts.push(text, final) if self._thoughts else ("", text)
        text, calls = self._calls.push(text, final) if self._calls else (text, [])
        return Parts(text, reasoning, join_calls(calls))


def marker_ids(tokenizer: Tokenizer) -> frozenset[int]:
    """The special tokens that some models mark thoughts and calls with. Readers and grammars take them as text."""
    return tokenizer.special_ids.intersection(map(tokenizer.added_ids.get, _MARKERS))
