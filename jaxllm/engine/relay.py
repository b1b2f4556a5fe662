"""What an engine does as one hop of a chain of servers.

The last hop has the whole Generation or Embedding, but never schedules it. The hidden states of its tokens arrive
through a session, and each arrival is a `Turn`: a request that runs them through the last layers, and lets the whole
one choose its rows of logits and read the results. So nothing that a caller sends as hidden states is ever cached.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from jaxllm.base.errors import Aborted, InvalidArgument
from jaxllm.engine.batch import MicroBatch
from jaxllm.engine.embedding import Embedding
from jaxllm.engine.generation import Generation
from jaxllm.engine.intake import Intake
from jaxllm.engine.passes import Pass
from jaxllm.engine.request import Pinned, Request

EVICTED = "evicted"  # the code of an error


class Turn(Request):
    """Its sink gets one list, of what the sink of `whole` would have got."""

    pinned: Pinned

    def __init__(self, whole: Generation | Embedding, one: Pass, intake: Intake, pinned: Pinned) -> None:
        kind = replace(one, adapter=None).request(intake, pinned).kind  # which checks x and the layers
        if not kind.hidden_input or not kind.first_layer < kind.stop_layer == whole.kind.stop_layer or one.all_layers:
            raise InvalidArgument("the last hop of a chain takes hidden states, and runs them up to the last layer")
        super().__init__(replace(kind, output=whole.kind.output), whole.priority)
        self.pinned, self._whole, self._offset = pinned, whole, pinned.length
        self.adapter = whole.adapter
        self._x = one.x.astype(np.float32, copy=False)
        self._stop = min(self._offset + len(self._x), whole.schedulable(False))
        if whole.done or self._offset + len(self._x) > len(whole.tokens):
            left = 0 if whole.done else len(whole.tokens) - self._offset
            raise InvalidArgument(f"x has {len(self._x)} tokens, but the request has {left} left to run", param="x")
        self._results: list[Any] = []
        whole.sink = self._results.append

    def schedulable(self, runs_ahead: bool) -> int:
        return self._stop

    def add_to(self, batch: MicroBatch, stop: int) -> None:
        self._whole.scheduled = self.scheduled
        self._whole.add_to(cast(MicroBatch, _StandIn(batch, self, self._x[self.scheduled - self._offset :])), stop)

    def receive(self, start: int, stop: int, output: np.ndarray) -> None:
        whole, known = self._whole, len(self._whole.tokens)
        whole.started = whole.started or self.started
        whole.receive(start, stop, output)
        self.generated = len(whole.tokens) - known
        if stop == self._stop:
            self.done = True
            self.pinned.seen.update(dict.fromkeys(range(self.kind.first_layer, self.kind.stop_layer), len(self._x)))
            self.sink(self._results)


class _StandIn:
    """A batch as the whole request sees it. What that adds goes in as the turn's, with hidden states for its tokens."""

    def __init__(self, batch: MicroBatch, turn: Turn, hidden: np.ndarray) -> None:
        self.limits, self.lengths = batch.limits, batch.lengths
        self._batch, self._turn, self._hidden = batch, turn, hidden

    def add(self, whole: Request, stop: int, **entries: Any) -> None:
        self._batch.add(self._turn, stop, hidden=self._hidden[: len(entries["tokens"])], **entries)


def to_evict(requests: Sequence[Request], sessions: Iterable[Pinned], now: float) -> Pinned | None:
    """Of the sessions that can be replayed, one whose pages a request waits for.

    One whose caller has stopped reading goes first. Those that each wait for the others' pages would wait for ever, so
    the newest of them yields.
    """
    if not (blocked := [request for request in requests if request.blocked_since and not request.done]):
        return None
    holders, in_use = [one for one in sessions if one.replayable and one.pages], {r.pinned for r in requests}
    if idle := [one for one in holders if one not in in_use and 0 < one.patience < now - one.last_used]:
        return min(idle, key=lambda session: session.last_used)
    if len(holders) > 1 and any(request.pinned in holders for request in blocked):
        return max(holders, key=lambda session: session.opened)
    return None


def eviction() -> Aborted:
    return Aborted("this session gave its KV pages to another; send its input again in a new one", code=EVICTED)
