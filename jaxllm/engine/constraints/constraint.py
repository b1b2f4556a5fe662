"""One request's place in its grammars. It follows from the answer's tokens alone, and no runner holds any of it."""

import copy
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher

from jaxllm.engine.constraints.compiler import unusable
from jaxllm.engine.step import mask_words

T = TypeVar("T")


def allows(mask: np.ndarray, token: int) -> bool:
    return bool(int(mask[token >> 5]) >> (token & 31) & 1)


def mask_of(tokens: Sequence[int], vocab_size: int) -> np.ndarray:
    mask = np.zeros(mask_words(vocab_size), np.uint32)
    for token in tokens:
        mask[token >> 5] |= 1 << (token & 31)
    return mask.view(np.int32)


class Track:
    """The place in one grammar. It fails if one token takes over `max_seconds` of the processor, as others wait.

    `lead` is the grammar of a fixed text that comes first.
    """

    def __init__(
        self, compiled: LLMatcher, param: str, vocab_size: int, max_seconds: float, lead: LLMatcher | None = None
    ) -> None:
        self._source, self._own = lead or compiled, None  # a request that waits holds no copy
        self._after_lead = compiled if lead else None
        self._param, self._vocab_size, self._max_seconds = param, vocab_size, max_seconds
        self._forced: deque[int] | None = None
        self._mask: np.ndarray | None = None

    @property
    def matcher(self) -> LLMatcher:
        if self._own is None:
            self._own = self._source.deep_copy()  # type: ignore[assignment]
        return self._own  # type: ignore[return-value]

    def forced(self) -> int | None:
        """The next token, if there is no choice."""
        if self._forced is None:
            tokens = () if self.matcher.is_stopped() else self._timed(self.matcher.compute_ff_tokens)
            if max(tokens, default=0) >= self._vocab_size:
                raise unusable(self._param, f"it has the token {max(tokens)}, which the model lacks")
            self._forced = deque(tokens)
        return self._forced[0] if self._forced else None

    def mask(self) -> np.ndarray:
        if self._mask is None and (token := self.forced()) is not None:
            self._mask = mask_of([token], self._vocab_size)
        elif self._mask is None:
            words = np.frombuffer(self._timed(self.matcher.compute_bitmask), np.int32)
            words = words[: mask_words(self._vocab_size)].copy()
            self._check()
            if spare := self._vocab_size % 32:  # llguidance's own end token is there
                words[-1] &= (1 << spare) - 1
            self._mask = words
        return self._mask

    def accept(self, token: int) -> None:
        if self.forced() is not None and self._forced:
            self._forced.popleft()
        self._forced, self._mask = self._forced or None, None
        self.matcher.consume_token(token)
        self._check()
        if self._after_lead and self.matcher.is_stopped():
            self._source, self._own, self._after_lead = self._after_lead, None, None

    def fork(self) -> "Track":
        twin = copy.copy(self)
        twin._source, twin._own, twin._forced = self.matcher, None, copy.copy(self._forced)
        return twin

    def _timed(self, work: Callable[[], T]) -> T:
        start, result = time.thread_time(), work()
        if time.thread_time() - start > self._max_seconds:
            raise unusable(self._param, f"one token took over {self._max_seconds:g} s; simplify it")
        return result

    def _check(self) -> None:
        if self.matcher.is_error():
            raise unusable(self._param, self.matcher.get_error())


class Constraint:
    """An answer follows one of several grammars, such as that of a schema and that of tool calls.

    A thought may come before it. It has a grammar too, which only keeps the model from ending in the middle of it.
    """

    def __init__(self, answers: list[Track], thought: Track | None = None, must_think: bool = False) -> None:
        self._answers, self._thought, self._thinking = answers, thought, must_think
        self.answering = False  # the answer has taken a token, so any thought is behind it
        self._alike: list[Track] | None = None  # within the thought's opener: the answers that begin the same way

    @property
    def accepting(self) -> bool:
        """Whether the answer may end here."""
        return any(track.matcher.is_accepting() for track in self._open() if track is not self._thought)

    @property
    def complete(self) -> bool:
        """Whether it must."""
        return not self._thought and all(track.matcher.is_stopped() for track in self._answers)

    def forced(self) -> int | None:
        first, *others = self._open()
        return None if others else first.forced()

    def mask(self) -> np.ndarray:
        """Without the end tokens. Do not change it."""
        return reduce(np.bitwise_or, (track.mask() for track in self._open()))

    def accept(self, token: int) -> None:
        if len(takers := self._open()) > 1:
            takers = [track for track in takers if allows(track.mask(), token)]
        if (thought := self._thought) and thought in takers:
            thought.accept(token)
            self._thinking = self._thinking or not thought.matcher.compute_ff_bytes()
            self._alike = None if self._thinking else [track.fork() for track in takers if track is not thought]
            self._thought, takers = None if thought.matcher.is_stopped() else thought, self._alike or []
        else:
            self._thought, self._alike, self._answers, self.answering = None, None, takers, True
        for track in takers:
            track.accept(token)

    def fork(self) -> "Constraint":
        """A copy to try tokens on, until this one takes another."""
        twin = Constraint([t.fork() for t in self._answers], self._thought and self._thought.fork(), self._thinking)
        twin._alike = self._alike and [track.fork() for track in self._alike]
        return twin

    def _open(self) -> list[Track]:
        """Those that may take the next token."""
        if not (thought := self._thought):
            return self._answers
        if self._alike is not None:
            return [thought, *self._alike]
        return [thought] if self._thinking and not thought.matcher.is_accepting() else [thought, *self._answers]
