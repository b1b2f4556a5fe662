"""Separates a model's reasoning from the answer that follows it."""

import enum
from dataclasses import dataclass

from jaxllm.text.stream import before_partial

THOUGHT_MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("Here is my thought process:", "Here is my response:"),  # Granite 3.2
)
RESPONSE_OPENER, RESPONSE_CLOSER = "<response>", "</response>"  # Granite 3.3


@dataclass(frozen=True)
class Thought:
    """Reasoning between two markers, with which an answer may start."""

    opener: str
    closer: str
    begun: bool  # in the prompt
    wraps_answer: bool = False  # the answer after it may stand between the response tags


class _Place(enum.Enum):
    START = enum.auto()
    THOUGHT = enum.auto()
    BEFORE_TAG = enum.auto()
    BETWEEN_TAGS = enum.auto()
    ANSWER = enum.auto()


class ThoughtReader:
    """The markers are dropped, and so are the line breaks beside them."""

    def __init__(self, thought: Thought) -> None:
        self._thought, self._place, self._held = thought, _Place.START, ""
        self._after_marker = False

    def push(self, text: str, final: bool) -> tuple[str, str]:
        """The reasoning and the part of the answer that are settled now."""
        thought, reasoning = self._thought, ""
        self._held += text
        if self._place is _Place.START:
            start = self._held.lstrip()
            if start.startswith(thought.opener):
                self._enter(_Place.THOUGHT, start.removeprefix(thought.opener))
            elif not final and thought.opener.startswith(start):
                return "", ""
            elif thought.begun:
                self._enter(_Place.THOUGHT, self._held)
            else:
                self._place = _Place.ANSWER
        if self._place is _Place.THOUGHT:
            reasoning, closed, rest = self._trimmed().partition(thought.closer)
            if not closed:
                reasoning = reasoning if final else before_partial(reasoning, thought.closer)
                self._held = self._held[len(reasoning := reasoning.rstrip("\n")) :]
                return reasoning, ""
            self._enter(_Place.BEFORE_TAG if thought.wraps_answer else _Place.ANSWER, rest)
        return reasoning.rstrip("\n"), self._answer(final)

    def leave(self) -> None:
        """What comes next is the answer to the letter, even if it starts with a line break or a marker."""
        if self._place is not _Place.THOUGHT:
            self._place, self._after_marker = _Place.ANSWER, False

    def _answer(self, final: bool) -> str:
        if self._place is _Place.BEFORE_TAG:
            start = self._held.lstrip()
            if start.startswith(RESPONSE_OPENER):
                self._enter(_Place.BETWEEN_TAGS, start.removeprefix(RESPONSE_OPENER))
            elif not final and RESPONSE_OPENER.startswith(start):
                return ""
            else:
                self._place = _Place.ANSWER
        answer, self._held = self._trimmed(), ""
        if self._place is not _Place.BETWEEN_TAGS:
            return answer
        if (body := answer.rstrip()).endswith(RESPONSE_CLOSER):  # it is the closer only if nothing follows
            settled = body.removesuffix(RESPONSE_CLOSER)
        else:
            settled = answer if final else before_partial(answer, RESPONSE_CLOSER)
        self._held = answer[len(settled := settled.rstrip("\n")) :]
        return settled

    def _enter(self, place: _Place, rest: str) -> None:
        self._place, self._held, self._after_marker = place, rest, True

    def _trimmed(self) -> str:
        if self._after_marker:
            self._held = self._held.lstrip("\n")
            self._after_marker = not self._held
        return self._held
