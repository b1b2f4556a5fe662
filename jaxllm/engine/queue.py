"""The order in which waiting requests start."""

from collections import OrderedDict
from collections.abc import Iterator

from jaxllm.engine.request import Request

MAX_OVERTAKES = 16


class Queue:
    """Preempted requests first, then by priority. Within a priority, callers take turns in the order that they came.

    So that none starves, the oldest goes next once MAX_OVERTAKES others have passed it.
    """

    def __init__(self) -> None:
        self._preempted: OrderedDict[Request, None] = OrderedDict()
        self._arrivals: OrderedDict[Request, None] = OrderedDict()
        self._by_priority: dict[int, OrderedDict[object, OrderedDict[Request, None]]] = {}  # and then by caller
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._preempted) + len(self._arrivals)

    def __iter__(self) -> Iterator[Request]:
        return iter([*self._preempted, *self._arrivals])

    def add(self, request: Request) -> None:
        self._arrivals[request] = None
        callers = self._by_priority.setdefault(request.priority, OrderedDict())
        callers.setdefault(request.caller, OrderedDict())[request] = None

    def add_first(self, request: Request) -> None:
        self._preempted[request] = None
        self._preempted.move_to_end(request, last=False)

    def first(self) -> Request:
        if self._preempted:
            return next(iter(self._preempted))
        if self._overtakes >= MAX_OVERTAKES:
            return next(iter(self._arrivals))
        return next(iter(next(iter(self._by_priority[min(self._by_priority)].values()))))

    def discard(self, request: Request) -> None:
        self._preempted.pop(request, None)
        if request in self._arrivals:
            self._overtakes = 0 if request is next(iter(self._arrivals)) else self._overtakes + 1
            callers = self._by_priority[request.priority]
            del self._arrivals[request], callers[request.caller][request]
            callers.move_to_end(request.caller)
            if not callers[request.caller]:
                del callers[request.caller]
            if not callers:
                del self._by_priority[request.priority]
