"""Drafts from a small model. It draws with the request's own seed and settings, so it often draws the same token.

Its KV cache has the page numbers of the large model's first table, so it needs no pool of its own. But it runs only
when it is asked, and so may be behind: each request knows how far the small model has read, and each full page what it
holds there.
"""

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from jaxllm.engine.batch import MicroBatch
from jaxllm.engine.drafts.guess import Guess, HitRates
from jaxllm.engine.generation import Generation
from jaxllm.engine.pages import pages_for
from jaxllm.engine.step import PAGE_SIZE, Limits, Step
from jaxllm.engine.tables import PageTables

# A token's grade is by the probability that the small model gave it. The last rate is of tokens of any grade.
_BOUNDS = (0.2, 0.4, 0.6, 0.8, 0.95)
_PRIORS = (0.3, 0.5, 0.65, 0.8, 0.92, 0.98, 0.75)
_ANY = -1
RETRY_AFTER = 128  # tokens without a draft, after which past misses no longer count
_MAX_LOST = 2  # steps, after which a request is taken to crash the draft model, and goes on without it
_MAX_LAG = 32  # tokens to read first, for each one that the request may yet generate


@dataclass
class _Reader:
    """The small model's place in one request."""

    pages: PageTables  # the request's own, which a preemption replaces
    read: int  # positions that its cache holds
    offered: int  # pages that are in `_holds`
    known: int  # tokens that the request had at the last guess
    guessed: list[tuple[int, int]] = field(default_factory=list)  # tokens with their grades
    rates: HitRates = field(default_factory=lambda: HitRates(_PRIORS))


class DraftModel:
    def __init__(self, limits: Limits, run: Callable[[Step], np.ndarray]) -> None:
        self._limits, self._run = limits, run
        self._readers: WeakKeyDictionary[Generation, _Reader] = WeakKeyDictionary()
        self._holds: dict[int, bytes] = {}  # by page: the prefix cache's key for what the small model wrote there

    def room(self, request: Generation) -> int:
        """How many tokens it can guess. Call it first, whenever the request may have changed."""
        known, reader = len(request.tokens), self._follow(request)
        if request.lost_draft_steps >= _MAX_LOST or known - reader.read > _MAX_LAG * (request.max_length - known):
            return 0
        return max(self._limits.draft_context + 1 - known, 0)

    def hit_rate(self, request: Generation) -> float:
        return self._readers[request].rates[_ANY]

    def extend(self, guesses: Sequence[tuple[Generation, Guess]]) -> None:
        """Run one step. It adds a token to each guess, unless the small model has more to read than a step holds."""
        batch, answered = MicroBatch(guesses[0][0].kind, self._limits, for_draft=True), []
        for request, guess in guesses:
            reader, stop = self._readers[request], len(request.tokens) + len(guess.tokens)
            if stop - reader.read <= batch.room:
                request.ask_for_draft(batch, reader.read, guess.tokens)
                answered.append((reader, guess))
                self._wrote(request, reader, stop)
            elif batch.room:
                part = reader.read + batch.room
                batch.add(request, part, reader.read, tokens=request.tokens[reader.read : part])
                self._wrote(request, reader, part)
            request.lost_draft_steps += 1
        samples = self._run(batch.step())
        for request, _ in guesses:
            request.lost_draft_steps -= 1
        for (reader, guess), sample in zip(answered, samples, strict=True):
            if not math.isnan(logprob := sample["logprob"]):
                token, grade = int(sample["token"]), bisect(_BOUNDS, math.exp(logprob))
                guess.add(token, reader.rates[grade])
                reader.guessed.append((token, grade))

    def _follow(self, request: Generation) -> _Reader:
        """Score the last guess against the real tokens, and keep as read the part of it that was right."""
        tokens, reader = request.tokens, self._readers.get(request)
        if reader is None or reader.pages is not request.pages:
            keys = request.page_keys((len(tokens) - 1) // PAGE_SIZE)
            pages = request.pages.first_table(0, len(keys))
            held = next((i for i, key in enumerate(keys) if self._holds.get(pages[i]) != key), len(keys))
            reader = self._readers[request] = _Reader(request.pages, held * PAGE_SIZE, held, len(tokens))
        if request.steps_in_flight and len(tokens) == reader.known:
            return reader
        right = reader.known
        for (token, grade), real in zip(reader.guessed, tokens[reader.known :], strict=False):
            for index in (grade, _ANY):
                reader.rates.record(index, token == real)
            if token != real:
                break
            right += 1
        reader.read, reader.guessed = min(reader.read, right, len(tokens) - 1), []
        if len(tokens) - reader.known > RETRY_AFTER:
            reader.rates, reader.known = HitRates(_PRIORS), len(tokens)
        return reader

    def _wrote(self, request: Generation, reader: _Reader, stop: int) -> None:
        for page in request.pages.first_table(reader.read // PAGE_SIZE, pages_for(stop)):
            self._holds.pop(page, None)
        reader.read, reader.known = stop, len(request.tokens)
        full = min(stop, reader.known - 1) // PAGE_SIZE
        if full > reader.offered:
            pages, keys = request.pages.first_table(reader.offered, full), request.page_keys(full)[reader.offered :]
            self._holds.update(zip(pages, keys, strict=True))
            reader.offered = full
