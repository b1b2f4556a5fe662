"""Where each token lies in a completion's text, and which of the text's bytes are its own."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from jaxllm.text.stream import Speller, Utf8Decoder
from jaxllm.text.tokenizer import Tokenizer


class Span(NamedTuple):
    offset: int  # of the character that holds its first byte
    spelling: bytes  # less a space that SentencePiece drops at the start
    written: bytes  # the part that is in the text: none of an end token, and of a stop string


class _Characters:
    """Counts them as the text has them, where bytes that are not UTF-8 become U+FFFD."""

    def __init__(self, count: int = 0, unfinished: bytes = b"") -> None:
        self._count, self._utf8 = count, Utf8Decoder("replace")
        self._utf8.decode(unfinished)

    def place(self, data: bytes) -> tuple[int, Sequence[int]]:
        """Append bytes. Returns their offset, and the index of the character that holds each."""
        start, places = self._count, []
        if data.isascii() and not self._utf8.getstate()[0]:
            self._count += len(data)
            return start, range(start, self._count)
        for index in range(len(data)):
            self._count += len(self._utf8.decode(data[index : index + 1]))
            places.append(self._count + len(self._utf8.getstate()[0].decode(errors="replace")) - 1)
        return places[0] if places else start, places


def prompt_spans(tokenizer: Tokenizer, prompt_ids: Sequence[int], text: str | None) -> list[Span]:
    """In the echo of a prompt, which is its `text` if it was given as one."""
    spellings = [tokenizer.token_bytes(token) for token in prompt_ids]
    if text is None:
        if (first := next((index for index, data in enumerate(spellings) if data), None)) is not None:
            spellings[first] = tokenizer.opening_bytes(prompt_ids[first])
        characters = _Characters()
        return [Span(characters.place(data)[0], data, data) for data in spellings]
    starts = tokenizer.token_starts(text)
    for index, (data, start, stop) in enumerate(zip(spellings, starts, [*starts[1:], len(text)], strict=True)):
        if data.startswith(b" ") and not text.startswith(" " * (len(data) - len(data.lstrip(b" "))), start, stop):
            spellings[index] = data[1:]  # the tokenizer put it there
    spans: list[Span] = []
    for start, run in groupby(zip(starts, spellings, strict=True), key=itemgetter(0)):
        pieces = [data for _, data in run]
        stop = starts[after] if (after := len(spans) + len(pieces)) < len(starts) else len(text)
        spans += _spread(pieces, start, text[start:stop].encode())
    return spans


def _spread(pieces: list[bytes], start: int, written: bytes) -> Iterator[Span]:
    """The tokenizer gives one place to all the bytes of several characters that it lacks, and to a BOS before them."""
    joined, characters = b"".join(pieces), _Characters(start)
    added = len(joined) - len(written) if joined.endswith(written) else len(joined)
    for data in pieces:
        yield Span(characters.place(data)[0] if added <= 0 else start, data, data)
        added -= len(data)


class OutputSpans:
    """Follows a TextStream. While text may yet turn out to be a stop string, the spans of its tokens are held too."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], echoed: int, has_stops: bool) -> None:
        self._tokenizer, self._speller = tokenizer, Speller(tokenizer, prompt_ids)
        self._characters = _Characters(echoed, self._speller.unfinished)
        self._has_stops = has_stops
        self._held: deque[tuple[int, Sequence[int], bytes]] = deque()  # offset, the characters of its bytes, spelling
        self._length = 0  # of the text so far

    def add(self, token_id: int, ends: bool) -> None:
        """`ends` says that it is an end token, which adds no text."""
        silent = ends or token_id in self._tokenizer.special_ids
        spelling = self._tokenizer.token_bytes(token_id) if silent else self._speller.spell(token_id)
        self._held.append((*self._characters.place(b"" if silent else spelling), spelling))

    def settle(self, text: str, finished: bool) -> list[Span]:
        """The spans that are certain, once `text` is added."""
        self._length += len(text)
        spans = []
        while self._held:
            offset, places, spelling = self._held[0]
            in_doubt = (places[-1] + 1 if places else offset) > self._length and self._has_stops
            if in_doubt and not finished:
                break
            self._held.popleft()
            written = sum(place < self._length for place in places) if in_doubt else len(places)
            spans.append(Span(min(offset, self._length) if in_doubt else offset, spelling, spelling[:written]))
        return spans
