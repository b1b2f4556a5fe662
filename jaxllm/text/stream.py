"""Turns a request's tokens into text as they come, and watches for its stop strings."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence
from itertools import islice

from jaxllm.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """The pieces join to what decoding the prompt and the new tokens together adds to the prompt's text."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = sorted(filter(None, stop))
        self._initials = {stop[0] for stop in self._stops}
        self._held = ""  # may yet turn out to begin a stop string
        self._utf8 = _Utf8Decoder("replace")
        # A prompt given as ids may end inside a character, of which at most three bytes can be waiting.
        pieces = (tokenizer.token_bytes(i) for i in reversed(prompt_ids) if i not in tokenizer.special_ids)
        tail = list(islice(filter(None, pieces), 3))
        self._utf8.decode(b"".join(reversed(tail)))
        self._at_start = not tail  # of the whole text, where a token may lose its leading space

    def push(self, token_id: int) -> str:
        """The new text that is safe to emit."""
        if self.stopped:
            return ""
        data = self._tokenizer.token_bytes(token_id)
        if token_id in self._tokenizer.special_ids:
            # It is never part of the text, but a stop string that spells it means it.
            if data.decode(errors="replace") not in self._stops:
                return ""
            text, self.stopped = self.finish(), True
            return text
        if self._at_start and data:
            self._at_start = False
            data = self._tokenizer.opening_bytes(token_id)
        return self._release(self._utf8.decode(data))

    def finish(self) -> str:
        """What was held back. A character that was cut short comes out as U+FFFD, as it does from `decode`."""
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        text = self._held + new
        if self._initials.isdisjoint(text):
            return text
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            # The first to be completed wins, so that the result does not depend on how the text was tokenized.
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = 0
        while safe < len(text) and not (text[safe] in self._initials and self._begins_stop(text[safe:])):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def _begins_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
