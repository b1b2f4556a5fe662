"""Gathers pieces of requests into a Step, within a runner's limits."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxllm.engine.adapters import AdapterSlots
from jaxllm.engine.pages import pages_for
from jaxllm.engine.step import ARRAYS, Limits, Output, Step

if TYPE_CHECKING:
    from jaxllm.engine.request import Request


@dataclass(frozen=True)
class Kind:
    """Requests of one kind can share a step."""

    first_layer: int
    stop_layer: int
    output: Output = Output.SAMPLES
    hidden_input: bool = False


@dataclass(frozen=True)
class Piece:
    request: "Request"
    start: int  # positions in the request
    stop: int
    output: slice  # its part of the step's result


class MicroBatch:
    def __init__(
        self, kind: Kind, limits: Limits, lane: int = 0, for_draft: bool = False, slots: AdapterSlots | None = None
    ) -> None:
        self.kind, self.limits, self.lane, self._for_draft, self._slots = kind, limits, lane, for_draft, slots
        self.pieces: list[Piece] = []
        self.lengths = dict.fromkeys(ARRAYS, 0)  # how many entries the pieces have given each array
        self._parts: dict[str, list[Any]] = {name: [] for name in ARRAYS}

    @property
    def room(self) -> int:
        """How many more tokens fit."""
        sequences = 1 if self.kind.output in (Output.GRADIENT, Output.COMPILED) else self.limits.max_running
        return self.limits.max_step_tokens - self.lengths["tokens"] if len(self.pieces) < sequences else 0

    def add(self, request: "Request", stop: int, start: int | None = None, **entries: Any) -> None:
        """Add the request's positions up to `stop`, with their entries of the Step's arrays: `tokens` at least.

        By default they start after those that are scheduled.
        """
        start, count = request.scheduled if start is None else start, len(entries["tokens"])
        entries["starts"] = [self.lengths["tokens"] + count]
        entries["positions"] = range(start, stop) if request.uses_pages else [0] * count
        pages = request.pages
        entries["page_tables"] = [pages.first_table(0, pages_for(stop)) if self._for_draft else pages.full_row(stop)]
        if self.limits.layout.sliding and not self._for_draft:
            entries["sliding_tables"] = [pages.sliding_row(start, stop)]
        if self.limits.short_length:
            entries["long"] = [request.long]
        if self.limits.adapters and self._slots:
            entries["adapters"] = [self._slots[request.adapter] + 1 if request.adapter else 0]
        results = "rows" if self.kind.output == Output.SAMPLES else "tokens"
        first = self.lengths[results]
        for name in [name for name, part in entries.items() if len(part)]:  # what raises must leave no part behind
            self._parts[name].append(entries[name])
            self.lengths[name] += len(entries[name])
        self.pieces.append(Piece(request, start, stop, slice(first, self.lengths[results])))

    def step(self) -> Step:
        arrays = {name: spec.join(self._parts[name]) for name, spec in ARRAYS.items()}
        return Step(self.kind.first_layer, self.kind.stop_layer, self.kind.output, **arrays, lane=self.lane)
