"""One request on its way along a route, and round the servers that fail it."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from jaxllm.api.hops.peers import Peers
from jaxllm.api.hops.routes import GivenRoute, Hop
from jaxllm.api.hops.survey import ask_status
from jaxllm.api.rpc.options import FailoverOptions
from jaxllm.api.rpc.roster import Patience
from jaxllm.base.errors import Aborted, JaxllmError, Overloaded, Unavailable
from jaxllm.engine.adapters import NO_ADAPTER, OTHER_ADAPTER
from jaxllm.engine.intake import OTHER_PROMPT
from jaxllm.engine.passes import check_range

_PAUSE = 0.05  # seconds between two failures with no progress between them
# Codes of refusals that another server might not make.
_UNFIT = (OTHER_PROMPT, NO_ADAPTER, OTHER_ADAPTER, "context_length_exceeded")


class Trip:
    """Another thread may cancel it."""

    def __init__(self, peers: Peers, options: FailoverOptions, given: GivenRoute | None) -> None:
        self._peers, self._options, self._given = peers, options, given
        self.all_layers = peers.layers
        self._deadline = math.inf
        self._patience: Patience | None = None  # since the first failure after its last progress
        self._unfit: set[str] = set()
        self._adapters: dict[str, str] = {}
        self._busy: set[str] = set()  # those that were overloaded since its last progress
        self.calls: set[Any] = set()  # gRPC's, that are in progress
        self._cancelled = threading.Event()

    def start_clock(self) -> None:
        self._deadline = time.monotonic() + (math.inf if self._options.timeout is None else self._options.timeout)
        self._unfit.clear()
        self.progressed()

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline == math.inf else self._deadline - time.monotonic()

    def route(self, layers: range | None = None) -> list[Hop]:
        layers = self.all_layers if layers is None else check_range(layers, len(self.all_layers))
        self.check()
        if not self._given:
            return self._search(layers)
        hops = self._peers.follow(self._given, layers)
        return [own for hop in hops for own in (self._search(hop.layers) if self._peers.is_lost(hop.peer) else [hop])]

    def detour(self, hop: Hop, error: JaxllmError) -> list[Hop]:
        """What takes the place of a hop that failed. It raises the error if that is the request's own."""
        self.check()
        if isinstance(error, Overloaded) or error.code in _UNFIT:
            (self._busy if isinstance(error, Overloaded) else self._unfit).add(hop.peer.address)
            if route := self._peers.quickest(hop.layers, self._unfit | self._busy):
                return route
        if not isinstance(error, Unavailable):
            raise error
        if not isinstance(error, Aborted):  # which ends a session, not its server
            self._peers.lost(hop.peer, error)
        if self._patience:
            if time.monotonic() >= self._patience.until:
                raise error
            self._cancelled.wait(_PAUSE)
        self._patience = self._patience or Patience(self._options.failover_timeout)
        return self._search(hop.layers)

    def progressed(self) -> None:
        self._patience = None
        self._busy.clear()

    @contextmanager
    def calling(self, hop: Hop, method: str, request: Any) -> Iterator[Any]:
        with hop.peer.connection.translating_errors():
            call = hop.peer.connection.start(method, request, self.seconds_left)
            try:
                self.watch(call)
                yield call
            finally:
                self.calls.discard(call)
                call.cancel()

    def call(self, hop: Hop, method: str, request: Any) -> Any:
        with self.calling(hop, method, request) as call:
            reply = call.result()
        return reply

    def exactly(self, name: str) -> str:
        """An adapter's name with its checksum, so that no two hops run different factors. It is asked for once."""
        for peer in () if "#" in name or name in self._adapters else self._peers.serving():
            with suppress(Unavailable):
                status = ask_status(peer.connection)
                if checksum := next((one.checksum for one in status.adapters if one.name == name), None):
                    self._adapters[name] = f"{name}#{checksum}"
                    break
        return self._adapters.get(name, name)  # if none has it, the first hop says so

    def watch(self, call: Any) -> None:
        self.calls.add(call)
        if self._cancelled.is_set():
            call.cancel()

    def check(self) -> None:
        if self._peers.closed or self._cancelled.is_set():
            raise Unavailable("the client was closed" if self._peers.closed else "the call was cancelled")
        if time.monotonic() >= self._deadline:
            raise Unavailable(f"the chain did not finish within the timeout of {self._options.timeout} s")

    def cancel(self) -> None:
        self._cancelled.set()
        self.hang_up()

    def hang_up(self) -> None:
        for call in [*self.calls]:
            call.cancel()

    def _search(self, layers: range) -> list[Hop]:
        patience = self._patience or Patience(self._options.failover_timeout)
        return self._peers.wait_for_route(layers, self._unfit, patience, self.check)
