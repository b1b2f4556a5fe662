"""Finds the request that crashes the runner again and again, so that it can fail alone."""

from collections.abc import Sequence

from jaxllm.engine.batch import Piece
from jaxllm.engine.request import Request

ALONE_FROM = 2  # crashes, after which a request gets steps of its own
MAX_CRASHES = 4


class Suspects:
    """Counts the crashes that a request was in flight for, until it gets past the place of the last one."""

    def __init__(self) -> None:
        self.alone: set[Request] = set()

    def accuse(self, in_flight: Sequence[Piece]) -> Request | None:
        """Count a crash, and return the request that is now known to cause them."""
        stops = {piece.request: piece.stop for piece in in_flight}
        for request, stop in stops.items():
            if request.done:
                continue
            request.crashes, request.crashed_before = request.crashes + 1, stop
            self.inherit(request)
            if request.crashes >= MAX_CRASHES and len(stops) == 1:
                return request
        return None

    def inherit(self, request: Request) -> None:
        """The count stays with a request, or it would go round the replicas and crash each for ever."""
        if request.crashes >= ALONE_FROM:
            self.alone.add(request)

    def isolate(self, pieces: Sequence[Piece]) -> None:
        """Give these requests steps of their own, until each gets past its piece."""
        for piece in pieces:
            piece.request.crashed_before = piece.stop
            self.alone.add(piece.request)

    def passed(self, piece: Piece) -> None:
        if 0 < piece.request.crashed_before <= piece.stop:
            self.forget(piece.request)

    def forget(self, request: Request) -> None:
        request.crashes = request.crashed_before = 0
        self.alone.discard(request)
