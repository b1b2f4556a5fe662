"""Decides what each step computes: continuous batching, chunked prefill, prefix reuse and preemption."""

import time
from itertools import zip_longest

import numpy as np

from jaxllm.engine.adapters import AdapterSlots
from jaxllm.engine.batch import MicroBatch, Piece
from jaxllm.engine.drafts.speculator import Plan, Speculator
from jaxllm.engine.generation import MAX_DRAFT, Generation
from jaxllm.engine.pages import PagePool
from jaxllm.engine.queue import Queue
from jaxllm.engine.request import Pinned, Request
from jaxllm.engine.step import PAGE_SIZE, Limits
from jaxllm.engine.suspects import Suspects
from jaxllm.engine.tables import PageTables, pages_needed

PIECES_PER_STAGE = 16  # of a lone prompt on a pipeline, as long as each has a quarter of a step's tokens


class Scheduler:
    """Only a request that started earlier preempts another, so the oldest always makes progress.

    Sessions keep their pages, so a request that needs some of those is set aside, where it holds up nobody. A request
    that raises is put in `failed`, for the engine to end before the next step.
    """

    def __init__(self, limits: Limits, prefix_cache: bool, speculator: Speculator | None) -> None:
        self.limits, self.speculator = limits, speculator
        self.pool = PagePool(limits.pages)
        self.slots = AdapterSlots(limits.adapters)
        self.waiting = Queue()
        self.running: list[Request] = []  # in the order that they started
        self.set_aside: list[Request] = []
        self.sessions: set[Pinned] = set()
        self.failed: dict[Request, Exception] = {}
        self.suspects = Suspects()
        self.short_of_pages = False
        self.steps = self.preemptions = self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self._turn = 0  # of the next step. Turns go round the lanes, and skip those with no work
        self._prefix_cache = prefix_cache
        self._pinned_when_set_aside = 0  # pages

    def requests(self) -> list[Request]:
        return [*self.running, *self.waiting, *self.set_aside]

    def add(self, request: Request) -> None:
        if request.pinned:
            self.sessions.add(request.pinned)
        if request.pinned and request.pinned.pages:
            # A session has had its turn in the queue, whose head may be waiting for the very pages it holds.
            request.pages, request.scheduled = request.pinned.pages, request.pinned.length
            request.last_step = self._turn
            request.choose_rope(self.limits.short_length)
            self.running.insert(0, request)
        elif request.started:  # on another engine
            self.suspects.inherit(request)
            self.waiting.add_first(request)
        else:
            self.waiting.add(request)

    def give_up(self, requests: list[Request]) -> list[Request]:
        """Take out requests that have no step in flight. Returns them in the order in which `add` should get them."""
        for request in requests:
            self.remove(request)
            self.suspects.alone.discard(request)
            request.scheduled, request.last_step, request.leaving = 0, -1, False
        return [r for r in reversed(requests) if r.started] + [r for r in requests if not r.started]

    def remove(self, request: Request) -> None:
        """Take out a request that is done. Its pages are free once its last step is collected."""
        self.waiting.discard(request)
        if request in self.running:
            self.running.remove(request)
        elif request in self.set_aside:
            self.set_aside.remove(request)
        if not request.steps_in_flight:
            if not request.pinned or request.pinned.error:
                request.pages.release(self.pool)
            request.pages = PageTables()

    def unpin(self, pinned: Pinned) -> None:
        """Free the pages of a session that has no request in flight."""
        pinned.pages.release(self.pool)

    def restart(self, limits: Limits, speculator: Speculator | None) -> None:
        """Start over with an empty pool: steps in flight are void, and running requests will be recomputed."""
        for request in reversed(self.running):
            self._requeue(request)
        self.limits, self.speculator, self.pool, self.running = limits, speculator, PagePool(limits.pages), []
        self.slots = AdapterSlots(limits.adapters)

    def schedule(self) -> MicroBatch | None:
        """The next step, or None if nothing can run until one is collected.

        Running requests get their pages first, and newer ones are preempted if there are too few. A step serves one
        kind of request, and the kinds take turns: the request that has gone longest without a step chooses. One
        that is suspected of crashing the runner gets a step to itself, so that another crash proves it.
        """
        self.short_of_pages = False
        if self.set_aside and self._pinned_pages() < self._pinned_when_set_aside:
            while self.set_aside:
                self.waiting.add_first(self.set_aside.pop())
        ready = self._reserve() or self._admit() or self._skip_idle_lanes()
        if not ready or self._lane_is_held():
            return None
        lane = self._turn % self.limits.stages
        if suspect := next((request for request in ready if request in self.suspects.alone), None):
            batch = MicroBatch(suspect.kind, self.limits, lane, slots=self.slots)
            self._give(batch, suspect, others=bool(self.waiting))
        else:
            batch = MicroBatch(
                min(ready, key=lambda request: request.last_step).kind, self.limits, lane, slots=self.slots
            )
            self._fill(batch, [request for request in ready if request.kind == batch.kind])
        if not batch.pieces:
            return None
        for piece in batch.pieces:
            request = piece.request
            request.scheduled, request.last_step = piece.stop, self._turn
            request.steps_in_flight += 1
            request.started = request.started or time.monotonic()
        self.steps, self._turn = self.steps + 1, self._turn + 1
        return batch

    def take_back(self, batch: MicroBatch) -> None:
        """Undo `schedule`, for a batch that never reached the runner."""
        for piece in batch.pieces:
            piece.request.scheduled = piece.start
            piece.request.steps_in_flight -= 1

    def forget_prefixes(self) -> None:
        """Empty the prefix cache, and keep out the pages that running requests have already filled."""
        self.pool.forget()
        for request in self.running:
            if isinstance(request, Generation):
                request.cacheable = False

    def complete(self, batch: MicroBatch, result: np.ndarray) -> None:
        for piece in batch.pieces:
            request = piece.request
            request.steps_in_flight -= 1
            try:
                if not request.done:
                    self._deliver(piece, result[piece.output])
                    request.pages.slide(self.pool, min(piece.stop, request.scheduled))
            except Exception as error:
                self.failed[request] = error
                self.pool.forget_pages(request.pages)  # they may be the cause
            if request.done:
                self.remove(request)
            elif isinstance(request, Generation) and request.outgrown and not request.steps_in_flight:
                self._stop(request)

    def _deliver(self, piece: Piece, output: np.ndarray) -> None:
        if not isinstance(request := piece.request, Generation):
            request.receive(piece.start, piece.stop, output)
            self.generated_tokens += request.generated
            return
        known = len(request.tokens)
        request.receive(piece.start, piece.stop, output)
        self.generated_tokens += len(request.tokens) - known
        computed = min(piece.stop, request.scheduled, len(request.tokens) - 1)  # rejected drafts lie past `scheduled`
        self._remember(request, computed // PAGE_SIZE)

    def _lane_is_held(self) -> bool:
        """By a request that cannot run ahead. The rest wait with them, or two steps would do the work of one."""
        previous = self._turn - self.limits.stages
        return any(
            request.last_step == previous
            and request.steps_in_flight
            and isinstance(request, Generation)
            and request.holds_lane
            for request in self.running
        )

    def _skip_idle_lanes(self) -> list[Request]:
        """With fewer requests than stages, move on to the lane of the oldest in flight, and see what can run ahead."""
        turns = [request.last_step + self.limits.stages for request in self.running if request.steps_in_flight]
        if not turns or min(turns) <= self._turn:
            return []
        self._turn = min(turns)
        return self._reserve()

    def _fill(self, batch: MicroBatch, ready: list[Request]) -> None:
        """Decoding requests go first, with a token each, so that a long prompt never stalls a stream.

        The room that is left goes to prompts: those already begun, then waiting ones, which start here. If there are
        none, it goes to drafts. On a pipeline a step takes only its share of the requests, which leaves a micro-batch
        for each other stage.
        """
        lefts = {request: self._left(request) for request in ready}
        streams = {request: left for request, left in lefts.items() if _is_decoding(request, left)}
        decoding = sorted(streams, key=lambda request: request.last_step)[: -(-len(self.running) // self.limits.stages)]
        prefilling = [request for request, left in lefts.items() if left and request not in streams] or self._admit()
        drafts = [] if prefilling or any(streams[request] > 1 for request in decoding) else self._drafts(decoding)
        if drafts is None:  # they will pay, once the tokens in flight are known
            return
        for request, draft in zip_longest(decoding, drafts):
            self._give(batch, request, draft=draft)
        most = max(-(-(len(self.running) + len(self.waiting)) // self.limits.stages), len(batch.pieces) + 1)
        while batch.room and len(batch.pieces) < most and (prefilling := prefilling or self._admit()):
            request = prefilling.pop(0)
            if request.kind == batch.kind and request not in self.suspects.alone:
                self._give(batch, request, others=bool(prefilling or self.waiting))

    def _drafts(self, decoding: list[Request]) -> Plan:
        """A draft gets a block of pages of its own only if that leaves one for each running request."""
        generations = [request for request in decoding if isinstance(request, Generation)]  # all or none
        if not self.speculator or not generations or not self.speculator.has_ideas(generations):
            return []
        for request in generations:
            stop = min(request.scheduled + 1 + MAX_DRAFT, request.max_length - 1)
            if 0 < request.pages.missing(stop) <= self.pool.free - len(self.running) * self.limits.layout.tables:
                request.pages.grow(self.pool, stop)
        return self.speculator.plan(generations, len(self.running))

    def _give(self, batch: MicroBatch, request: Request, others: bool = False, draft: list[int] | None = None) -> None:
        """Give a request the room that it can use. A long prompt leaves a quarter to any `others` behind it.

        Stages idle while a prompt's first piece goes in and its last comes out, so a lone prompt is cut smaller.
        """
        room, left, most = batch.room, self._left(request), self.limits.max_step_tokens
        if others and left > 2 * most:
            room -= room // 4
        if not others and self.limits.stages > 1 and isinstance(request, Generation):
            room = min(room, max(len(request.tokens) // (PIECES_PER_STAGE * self.limits.stages), -(-most // 4)))
        try:
            if draft and isinstance(request, Generation):
                request.add_with_draft(batch, draft)
            elif room and left:
                request.add_to(batch, request.scheduled + min(left, room))
        except Exception as error:
            self.failed[request] = error

    def _left(self, request: Request) -> int:
        """How many of its positions the next step could take.

        A lane's previous step leaves the pipeline before its next one enters, so its samples are there in time.
        """
        runs_ahead = request.last_step == self._turn - self.limits.stages
        try:
            return 0 if request.resting or request.leaving else request.schedulable(runs_ahead) - request.scheduled
        except Exception as error:
            self.failed[request] = error
            return 0

    def _pinned_pages(self) -> int:
        return sum(len(session.pages) for session in self.sessions)

    def _blocked(self, request: Request, pages: int) -> bool:
        """Whether it could not have so many pages even if it ran alone. Notes since when."""
        held = self._pinned_pages() - len(request.pinned.pages if request.pinned else ())
        blocked = bool(held or request.pinned) and pages > self.pool.size - held
        request.blocked_since = (request.blocked_since or time.monotonic()) if blocked else None
        return blocked

    def _has_slot(self, request: Request) -> bool:
        """For its adapter. If not, no later request starts, or those of the adapters in use could keep it out."""
        found = not request.adapter or self.slots.take(request.adapter, (other.adapter for other in self.running))
        self.short_of_pages |= not found
        return found

    def _reserve(self) -> list[Request]:
        """Give the running requests pages for their next tokens, and return those that can go on."""
        ready, index = [], 0
        doomed: Request | None = None  # to be preempted as soon as its steps are collected
        while index < len(self.running):
            request = self.running[index]
            index += 1
            if request is doomed or (left := self._left(request)) <= 0 or not self._has_slot(request):
                continue
            missing = request.pages.missing(request.scheduled + left) if request.uses_pages else 0
            in_doubt = missing > self.pool.free or request.blocked_since
            if in_doubt and self._blocked(request, len(request.pages) + missing):
                if not request.pinned and not request.steps_in_flight:
                    self._preempt(request)  # and `_admit` sets it aside
                    index -= 1
                continue
            while missing > self.pool.free:
                self.short_of_pages = True
                victim = next((r for r in reversed(self.running[index:]) if not r.pinned), None)
                if victim is None or victim.steps_in_flight:
                    doomed = victim or doomed
                    break
                self._preempt(victim)
            else:
                if missing > 0:
                    request.pages.grow(self.pool, request.scheduled + left)
                ready.append(request)
        return ready

    def _preempt(self, request: Request) -> None:
        self._stop(request)
        self.preemptions += 1

    def _stop(self, request: Request) -> None:
        """Take the pages of a running request that has no step in flight."""
        self.running.remove(request)
        request.pages.release(self.pool)
        self._requeue(request)

    def _requeue(self, request: Request) -> None:
        """Its pages are gone, so it starts again from its tokens, ahead of the others that wait."""
        request.pages, request.scheduled, request.steps_in_flight = PageTables(), 0, 0
        request.leaving = False
        self.waiting.add_first(request)

    def _admit(self) -> list[Request]:
        """Start the first waiting request, if there are pages to take it through all of its input."""
        while self.waiting and not self.short_of_pages and len(self.running) < self.limits.max_running:
            if not self._has_slot(request := self.waiting.first()):
                break
            try:
                request.choose_rope(self.limits.short_length)
                length = request.schedulable(False)
                ahead = None if request.pinned else self.limits.ahead  # a session's layers may lag each other
                if not (request.uses_pages and self._blocked(request, pages_needed(self.limits.layout, length, ahead))):
                    return self._start(request, length, PageTables(self.limits.layout, ahead))
                self.set_aside.append(request)
                self._pinned_when_set_aside = self._pinned_pages()
            except Exception as error:
                self.failed[request] = error
            self.waiting.discard(request)
        return []

    def _start(self, request: Request, length: int, pages: PageTables) -> list[Request]:
        keys = []
        if self._prefix_cache and isinstance(request, Generation):
            keys = request.page_keys(min(request.reusable, length - 1) // PAGE_SIZE)
        if (shared := pages.start(self.pool, keys, length if request.uses_pages else 0)) is None:
            self.short_of_pages = True
            return []
        self.waiting.discard(request)
        self.running.append(request)
        request.pages, request.scheduled = pages, shared * PAGE_SIZE
        if request.pinned:
            request.pinned.pages = pages
        if isinstance(request, Generation):
            request.remembered = shared
            if request.started is None and request.counted:
                request.cached_tokens = request.scheduled
                self.prompt_tokens += len(request.tokens)
                self.cached_tokens += request.scheduled
        request.started = request.started or time.monotonic()
        return [request]

    def _remember(self, request: Generation, full: int) -> None:
        if self._prefix_cache and request.cacheable and full > request.remembered:
            request.pages.remember(self.pool, request.page_keys(full), request.remembered)
            request.remembered = full


def _is_decoding(request: Request, left: int) -> bool:
    """A stream has one token to read, or a few if its grammar has forced some."""
    answering = isinstance(request, Generation) and request.scheduled >= request.prompt_length
    return 0 < left <= (MAX_DRAFT + 1 if answering else 1)
