"""Divides an answer in the harmony format into its reasoning, its text and its call.

Each of the format's tokens comes as a mark of one character, a lone surrogate, which no decoded text has. So a token is
never cut in two, and a model that only spells one out, as in an answer about this format, has written text.
"""

import enum
import re
from collections.abc import Callable

from jaxllm.text.harmony import CALL, CHANNEL, CONSTRAIN, END, MESSAGE, NAMESPACE, RETURN, START, TOKENS, Opening
from jaxllm.text.reply import Parts, ReplyReader
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tools import ToolCall, Tools, is_object, join_calls

MARKS = {token: chr(0xD800 + index) for index, token in enumerate(TOKENS)}

_TOKEN_OF_MARK = {mark: token for token, mark in MARKS.items()}
_MARK = re.compile(f"([{''.join(MARKS.values())}])")
_TO = "to="


def marks_by_id(tokenizer: Tokenizer) -> dict[int, str]:
    return {tokenizer.added_ids[token]: mark for token, mark in MARKS.items()}


class _Place(enum.Enum):
    START = enum.auto()  # of the answer, where a header should go on
    HEADER = enum.auto()
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


class HarmonyReader(ReplyReader):
    """`shaped` says that a grammar makes every call valid, so that it can be passed on as it grows.

    Any other call is held until it is whole. If it then is not valid, its body counts as that of its channel.
    """

    def __init__(self, opening: Opening, tools: Tools | None, new_id: Callable[[int], str], shaped: bool) -> None:
        self._names, self._parallel = set(tools.functions if tools else ()), not tools or tools.parallel
        self._new_id, self._shaped = new_id, shaped
        self._place = _Place.TEXT if opening is Opening.IN_FINAL else _Place.START
        self._channel = _Place.TEXT  # that of the message, whether or not it is a call
        self._held = ""  # a header, or a call's arguments
        self._name, self._count, self._whole = "", 0, False  # of the latest call, and of all so far
        self._gaps = {_Place.REASONING: "", _Place.TEXT: ""}  # what parts the next piece from an earlier message
        self._pieces: dict[_Place, list[str]] = {_Place.REASONING: [], _Place.TEXT: []}
        self._has_written = False  # in this message
        self._calls: list[ToolCall] = []

    @property
    def called(self) -> bool:
        return self._whole

    @property
    def finished(self) -> bool:
        return self._whole and not self._parallel

    def is_header(self, text: str) -> bool:
        if self._place is _Place.START:  # where only a recipient comes before the first token
            return _TO.startswith((self._held + text).lstrip()[: len(_TO)])
        return self._place is _Place.HEADER

    def push(self, text: str, final: bool) -> Parts:
        for piece in filter(None, _MARK.split(text)):
            if piece in _TOKEN_OF_MARK and not self.finished:
                self._take_token(_TOKEN_OF_MARK[piece])
            elif not self.finished:
                self._take_text(piece)
        if final:
            self._end_message()
        parts = Parts(
            "".join(self._pieces[_Place.TEXT]), "".join(self._pieces[_Place.REASONING]), join_calls(self._calls)
        )
        self._pieces, self._calls = {place: [] for place in self._pieces}, []
        return parts

    def _take_token(self, token: str) -> None:
        in_header = self._place in (_Place.START, _Place.HEADER)
        if token in (START, END, RETURN, CALL) or (token == CHANNEL and not in_header):
            self._end_message()
        elif in_header and token == MESSAGE:
            self._begin_body()
        elif in_header and token in (CHANNEL, CONSTRAIN):
            self._place, self._held = _Place.HEADER, self._held + " "

    def _take_text(self, text: str) -> None:
        if self._place in self._pieces:
            return self._write(text)
        self._held += text
        if self._place is _Place.CALL and self._shaped:
            self._add_to_call(text)
        elif self._place is _Place.START and not self.is_header(""):
            self._place, text, self._held = _Place.TEXT, self._held, ""
            self._write(text)

    def _begin_body(self) -> None:
        words, self._held = self._held.split(), ""
        self._place = self._channel = _Place.REASONING if "analysis" in words else _Place.TEXT
        recipient = next((word.removeprefix(_TO) for word in words if word.startswith(_TO)), "")
        if (name := recipient.removeprefix(NAMESPACE)) in self._names:
            self._place, self._name = _Place.CALL, name
            if self._shaped:
                self._add_to_call("")

    def _end_message(self) -> None:
        if self._place is _Place.CALL and is_object(self._held):
            if not self._shaped:
                self._add_to_call(self._held.strip())
            self._count, self._whole = self._count + 1, True
        elif self._place is _Place.CALL and not self._shaped and self._held:
            self._place = self._channel
            self._write(self._held)
        if self._has_written:
            self._gaps[self._place] = "\n\n"
        self._place, self._held, self._has_written = _Place.HEADER, "", False

    def _add_to_call(self, arguments: str) -> None:
        self._calls.append(ToolCall.of(self._new_id(self._count), self._name, arguments))

    def _write(self, text: str) -> None:
        self._pieces[self._place] += self._gaps[self._place], text
        self._gaps[self._place], self._has_written = "", True
