"""Drafts from a request's own text: what followed the last time that it ended in these tokens."""

import sys

from jaxllm.engine.drafts.guess import Guess, HitRates

# A match's grade, by its length. Longer matches count as the last.
_GRADES = (0, 1, 2, 3, 4, 4, 5, 5, 5, 5, 6, 6, 6, 6, 6, 6, 7)
_PRIORS = (0.0, 0.15, 0.3, 0.45, 0.6, 0.72, 0.85, 0.93)
_LONGEST = len(_GRADES) - 1
_SCORED = 32  # of the tokens that came since the last look, at most so many count for the hit rates


class Lookup:
    """Follows one request. Checking a guess against the real token is free, so it learns even while nothing is drafted.

    Tokens are kept as the characters of a string, which Python searches quickly, with no index to build or hold.
    """

    def __init__(self) -> None:
        self._text = ""
        self._source = 0  # where the token after the match is
        self._length = 0  # of the match
        self._rates = HitRates(_PRIORS)

    @property
    def chance(self) -> float:
        """That the next token is the one after the match."""
        return self._rates[_GRADES[self._length]]

    def follow(self, tokens: list[int], prompt_length: int) -> None:
        if (unscored := max(prompt_length, len(tokens) - _SCORED)) > len(self._text):
            self._text += "".join(map(_letter, tokens[len(self._text) : unscored]))
            self._search()
        for token in tokens[len(self._text) :]:
            self._text += _letter(token)
            right = self._length > 0 and token == tokens[self._source]
            self._rates.record(_GRADES[self._length], right)
            if right:
                self._source, self._length = self._source + 1, min(self._length + 1, _LONGEST)
            else:
                self._search()

    def guess(self, tokens: list[int], count: int) -> Guess:
        """A match near the end runs on into the guess itself, as a repeating pattern does."""
        guess = Guess()
        for index in range(count if self._length else 0):
            token = tokens[self._source + index % (len(tokens) - self._source)]
            guess.add(token, self._rates[_GRADES[min(self._length + index, _LONGEST)]])
        return guess

    def _search(self) -> None:
        """Find the longest ending that came before, at its latest place. A longer one can only lie further back."""
        text, end, self._length = self._text, len(self._text) - 1, 0
        while self._length < _LONGEST and (start := text.rfind(text[-self._length - 1 :], 0, end)) >= 0:
            self._length += 1
            self._source = end = start + self._length


def _letter(token: int) -> str:
    return chr(token % (sys.maxunicode + 1))
