"""Turns a request's tokens into text as they come, and watches for its stop strings."""

import codecs
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence, Set
from itertools import islice

from jaxllm.text.tokenizer import Tokenizer

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Speller:
    """The bytes that each new token adds to a prompt's text."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int] | None, shown: Set[int] = frozenset()) -> None:
        """With no prompt, each token has the bytes that it has within a text. The special tokens in `shown` do too."""
        self._tokenizer, self._shown = tokenizer, shown
        self._at_start, self.unfinished = False, b""
        if prompt_ids is None:
            return
        ordinary = (i for i in reversed(prompt_ids) if i not in tokenizer.special_ids)
        self._at_start = not any(map(tokenizer.token_bytes, ordinary))  # where a token may lose its leading space
        tail = islice(filter(None, map(tokenizer.token_bytes, reversed(prompt_ids))), 3)
        utf8 = Utf8Decoder("replace")
        utf8.decode(b"".join(reversed([*tail])))
        self.unfinished = utf8.getstate()[0]  # a prompt given as ids may end inside a character

    def is_silent(self, token_id: int) -> bool:
        return token_id in self._tokenizer.special_ids and token_id not in self._shown

    def spell(self, token_id: int) -> bytes:
        data = b"" if self.is_silent(token_id) else self._tokenizer.token_bytes(token_id)
        if self._at_start and data:
            self._at_start = False
            return self._tokenizer.opening_bytes(token_id)
        return data


class TextStream:
    """The pieces join to what decoding the prompt and the new tokens together adds to the prompt's text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int] | None,
        stop: Sequence[str],
        shown: Set[int] = frozenset(),
        marks: Mapping[int, str] | None = None,
        is_header: Callable[[str], bool] | None = None,
    ) -> None:
        """For a reader, the special tokens in `shown` are spelled out, and those in `marks` become these.

        `is_header` says whether it would drop the next piece as part of a header. Stop strings do not see that.
        """
        self._marks, self._is_header = marks or {}, is_header
        self.stopped: str | None = None  # the stop string that ended it
        self._tokenizer, self._speller = tokenizer, Speller(tokenizer, prompt_ids, shown)
        self._stops = sorted(filter(None, stop))
        self._initials = {stop[0] for stop in self._stops}
        self._held = ""  # may yet turn out to begin a stop string
        self._utf8 = Utf8Decoder("replace")
        self._utf8.decode(self._speller.unfinished)

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def push(self, token_id: int) -> str:
        """The new text that is safe to emit."""
        if self.stopped:
            return ""
        if self._speller.is_silent(token_id):
            # It is never part of the text, but a stop string that spells it means it.
            if (spelled := self._tokenizer.token_bytes(token_id).decode(errors="replace")) not in self._stops:
                mark = self._marks.get(token_id)
                return self._release(self._utf8.decode(b"", final=True) + mark) if mark else ""
            text, self.stopped = self.finish(), spelled
            return text
        return self._release(self._utf8.decode(self._speller.spell(token_id)))

    def finish(self) -> str:
        """What was held back. A character that was cut short comes out as U+FFFD, as it does from `decode`."""
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        text = self._held + new
        if self._initials.isdisjoint(text) or (self._is_header and not self._held and self._is_header(text)):
            return text
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            # The first to be completed wins, so that the result does not depend on how the text was tokenized.
            stop, start = min(found)
            self.stopped, self._held = text[start:stop], ""
            return text[:start]
        safe = 0
        while safe < len(text) and not (text[safe] in self._initials and self._begins_stop(text[safe:])):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def _begins_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


def before_partial(text: str, marker: str) -> str:
    """The text, less an end that may be the start of a marker."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    return text[: next((start for start in starts if marker.startswith(text[start:])), len(text))]


def echo_of(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> str:
    """The text of a prompt's ids, less a last character that is unfinished: a TextStream writes that one."""
    return tokenizer.decode(prompt_ids).removesuffix(Speller(tokenizer, prompt_ids).unfinished.decode(errors="replace"))
