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
        self._crashes: dict[Request, tuple[int, int]] = {}  # how many, and the position that it was to reach

    def accuse(self, in_flight: Sequence[Piece]) -> Request | None:
        """Count a crash, and return the request that is now known to cause them."""
        stops = {piece.request: piece.stop for piece in in_flight}
        for request, stop in stops.items():
            if request.done:
                continue
            count = self._crashes.get(request, (0, 0))[0] + 1
            self._crashes[request] = count, stop
            if count >= ALONE_FROM:
                self.alone.add(request)
            if count >= MAX_CRASHES and len(stops) == 1:
                return request
        return None

    def isolate(self, pieces: Sequence[Piece]) -> None:
        """Give these requests steps of their own, until each gets past its piece."""
        for piece in pieces:
            self._crashes[piece.request] = self._crashes.get(piece.request, (0, 0))[0], piece.stop
            self.alone.add(piece.request)

    def passed(self, piece: Piece) -> None:
        if (crashes := self._crashes.get(piece.request)) and piece.stop >= crashes[1]:
            self.forget(piece.request)

    def forget(self, request: Request) -> None:
        self._crashes.pop(request, None)
        self.alone.discard(request)
