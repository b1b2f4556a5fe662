"""Decides which drafts a step checks.

A step that reads the weights for one token can work on a few more at little cost. So a request's last token is followed
by a draft, a guess at its next ones, and the step samples after each. A drafted token is accepted if it equals the
sample before it. Every token of the answer is therefore one that the model drew itself, and a draft decides only how
many come from one step.

Each drafted token has a chance of being accepted, and makes the step dearer. The speculator takes the likeliest tokens
of all the requests, as many as give the most tokens for the time. That may be none.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np

from jaxllm.engine.batch import MicroBatch
from jaxllm.engine.drafts.costs import ACCELERATOR_BALANCE, CPU_BALANCE, StepCosts
from jaxllm.engine.drafts.guess import Guess
from jaxllm.engine.drafts.lookup import Lookup
from jaxllm.engine.drafts.model import RETRY_AFTER, DraftModel
from jaxllm.engine.generation import MAX_DRAFT, Generation
from jaxllm.engine.step import Runner, Step

Plan = list[list[int]] | None  # a draft for each request, if any has one; None to wait for the tokens in flight
Decide = Callable[[Callable[[], Plan]], Plan]

_UNLIKELY = 0.2  # a lookup with less of a chance is not worth weighing
_SURE = 0.85  # with more, the draft model is not asked
_PLAIN_AFTER = 2, 128  # steps with drafts in a row, at first and at most, before a plain one is timed to compare
_DRAFT_SHARE = 0.1  # of a step's time, that a draft model's step is taken to cost until both are measured


class Speculator:
    """Plans depend on the clock. Where several engines must move in step, `decide` has one of them make the plan."""

    def __init__(self, runner: Runner, decide: Decide, clock: Callable[[], float] = time.perf_counter) -> None:
        self._runner, self._limits, self._decide, self._clock = runner, runner.limits, decide, clock
        balance = CPU_BALANCE if runner.description.platform == "cpu" else ACCELERATOR_BALANCE
        self._costs, self._draft_costs = (StepCosts(runner.limits.max_rows, balance) for _ in range(2))
        self._lookups: WeakKeyDictionary[Generation, Lookup] = WeakKeyDictionary()
        self._model = DraftModel(runner.limits, self._run_draft_model) if runner.limits.draft_context else None
        self._since: float | None = None  # when the step that is now being timed began
        self._undrafted = 0  # steps since the draft model last ran
        self._streak, self._longest_streak = 0, _PLAIN_AFTER[0]  # of steps with drafts

    def has_ideas(self, requests: Sequence[Generation]) -> bool:
        """Whether a plan is worth making. The answer follows from the tokens alone."""
        if len(requests) >= self._limits.max_rows:
            return False
        for request in requests:
            if request not in self._lookups:
                self._lookups[request] = Lookup()
            self._lookups[request].follow(request.tokens, request.prompt_length)
        return bool(self._model) or any(self._lookups[request].chance >= _UNLIKELY for request in requests)

    def plan(self, requests: Sequence[Generation], streams: int) -> Plan:
        """For a step that decodes just these requests, after `has_ideas`. On a pipeline it holds up all `streams`."""
        return self._decide(partial(self._plan, requests, streams))

    def collected(self, batches: Sequence[MicroBatch]) -> None:
        """Time a step. `batches` were in the pipeline as its result came out, and the widest of them set the pace."""
        began, self._since = self._since, self._clock()
        self._undrafted += 1
        if self._undrafted == RETRY_AFTER:
            self._draft_costs.forget_seconds()
        if any(batch.lengths["rows"] != batch.lengths["tokens"] for batch in batches):  # not all decode
            return
        widest = max(batches, key=lambda batch: batch.lengths["tokens"])
        self._streak = self._streak + 1 if widest.lengths["tokens"] > len(widest.pieces) else 0
        if began is not None and self._since > began:
            self._costs.record(len(widest.pieces), widest.lengths["tokens"], self._since - began)

    def _plan(self, requests: Sequence[Generation], streams: int) -> Plan:
        if self._streak >= self._longest_streak:
            self._streak, self._longest_streak = 0, min(2 * self._longest_streak, _PLAIN_AFTER[1])
            return []
        rooms = self._rooms(requests)
        guesses = []
        for request, room in zip(requests, rooms, strict=True):
            unseen = request.scheduled + 1 - len(request.tokens)  # 1 if its last token is still in flight
            guess = self._lookups[request].guess(request.tokens, room + unseen if room else 0)
            guesses.append(Guess(guess.tokens[unseen:], guess.chances[unseen:]))
        asked = self._to_ask(requests, guesses, rooms)
        if any(request.steps_in_flight for request in requests):
            hopeful = self._worth_a_step(requests, guesses, asked, streams, 0)
            return None if hopeful or any(self._choose(guesses, streams, 0)[1]) else []
        spent = 0.0
        while self._model and (wanted := self._worth_a_step(requests, guesses, asked, streams, spent)):
            if not spent:  # the draft model starts afresh, in place of a lookup
                guesses = [Guess() if index in wanted else guess for index, guess in enumerate(guesses)]
            before = {index: len(guesses[index].tokens) for index in wanted}
            self._model.extend([(requests[index], guesses[index]) for index in wanted])
            spent += self._draft_share(len(wanted), len(requests))
            asked = {i: asked[i] for i in wanted if before[i] < len(guesses[i].tokens) < asked[i]}
        counts = self._choose(guesses, streams, spent)[1]
        return [guess.tokens[:count] for guess, count in zip(guesses, counts, strict=True)]

    def _rooms(self, requests: Sequence[Generation]) -> list[int]:
        """The longest draft that each can take. They have equal shares of the room for penalties and biases."""
        spare = self._limits.max_adjustments - sum(request.adjustments.size() for request in requests)
        most = min(MAX_DRAFT, self._limits.max_rows - len(requests))
        return [max(min(request.draft_room(spare // len(requests)), most), 0) for request in requests]

    def _to_ask(self, requests: Sequence[Generation], guesses: list[Guess], rooms: list[int]) -> dict[int, int]:
        """How many tokens the draft model may guess for each request that has no sure lookup, by its index."""
        if not self._model:
            return {}
        unsure = [i for i, guess in enumerate(guesses) if rooms[i] and max(guess.chances, default=0) < _SURE]
        return {i: room for i in unsure if (room := min(rooms[i], self._model.room(requests[i])))}

    def _worth_a_step(
        self, requests: Sequence[Generation], guesses: list[Guess], asked: dict[int, int], streams: int, spent: float
    ) -> list[int]:
        """The requests for which one more step of the draft model is expected to pay.

        Its first token replaces a lookup, so that step is judged as the first of two.
        """
        if not self._model or not asked:
            return []
        first = not spent
        hoped, steps = list(guesses), 2 if first else 1
        kept = {index: [] if first else guesses[index].chances for index in asked}
        for index, room in asked.items():
            guess = hoped[index] = Guess([], list(kept[index]))
            for _ in range(min(steps, room)):
                guess.add(0, self._model.hit_rate(requests[index]))
        rate, counts = self._choose(hoped, streams, spent + steps * self._draft_share(len(asked), len(requests)))
        if rate <= self._choose(guesses, streams, spent)[0]:
            return []
        return [index for index in asked if counts[index] > len(kept[index])]

    def _choose(self, guesses: list[Guess], streams: int, spent: float) -> tuple[float, list[int]]:
        """The most tokens to be expected in a plain step's time, and how much of each guess gives that.

        `spent` is the draft model's time, in plain steps.
        """
        tokens = [(chance, index) for index, guess in enumerate(guesses) for chance in guess.chances]
        tokens = sorted(tokens, reverse=True)[: self._limits.max_rows - len(guesses)]
        expected = np.array([*accumulate((chance for chance, _ in tokens), initial=streams)])
        rates = expected / (spent + self._costs.relative(len(guesses), len(tokens)))
        counts = [0] * len(guesses)
        for _, index in tokens[: rates.argmax()]:
            counts[index] += 1
        return rates.max(), counts

    def _draft_share(self, drafted: int, width: int) -> float:
        small, large = self._draft_costs.seconds(drafted), self._costs.seconds(width)
        return small / large if small and large else _DRAFT_SHARE

    def _run_draft_model(self, step: Step) -> np.ndarray:
        began = self._clock()
        samples = self._runner.draft(step)
        seconds, self._undrafted = self._clock() - began, 0
        if self._since is not None:
            self._since += seconds
        if len(step.tokens) <= min(MAX_DRAFT * len(step.rows), self._limits.max_rows) and seconds > 0:
            self._draft_costs.record(len(step.rows), len(step.tokens), seconds)
        return samples
