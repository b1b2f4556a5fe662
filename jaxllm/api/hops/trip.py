"""One request on its way along a route, and round the servers that fail it."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxllm.api.hops.peers import Peers
from jaxllm.api.hops.routes import GivenRoute, Hop
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc.options import FailoverOptions
from jaxllm.api.rpc.roster import Patience
from jaxllm.api.rpc.wire import unpack_adapter
from jaxllm.base.errors import Aborted, InvalidArgument, JaxllmError, Overloaded, Unavailable
from jaxllm.engine.adapters import NO_ADAPTER
from jaxllm.engine.intake import OTHER_PROMPT
from jaxllm.engine.passes import check_range

_PAUSE = 0.05  # seconds between two failures with no progress between them
_OTHER_ADAPTER = "other_adapter"
# Codes of refusals that another server might not make.
_UNFIT = (OTHER_PROMPT, NO_ADAPTER, _OTHER_ADAPTER, "context_length_exceeded")


class Trip:
    """Another thread may cancel it."""

    def __init__(self, peers: Peers, options: FailoverOptions, given: GivenRoute | None) -> None:
        self._peers, self._options, self._given = peers, options, given
        self.all_layers = peers.layers
        self._deadline = math.inf
        self._patience: Patience | None = None  # since the first failure after its last progress
        self._unfit: set[str] = set()
        self._adapter: tuple[str, str] | None = None  # the first server to run its adapter, and the checksum there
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
            self._unfit.add(hop.peer.address)
            if route := self._peers.quickest(hop.layers, self._unfit):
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

    @contextmanager
    def calling(self, hop: Hop, method: str, request: Any) -> Iterator[Any]:
        self.check_adapter(hop, unpack_adapter(request))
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

    def check_adapter(self, hop: Hop, name: str | None) -> None:
        """A name must stand for the same factors at every hop. If a server lacks it, that server will say so."""
        adapters = self.call(hop, "Status", pb.StatusRequest()).adapters if name else ()
        for checksum in (adapter.checksum for adapter in adapters if adapter.name == name):
            first, known = self._adapter = self._adapter or (hop.peer.address, checksum)
            if checksum != known:
                raise InvalidArgument(
                    f"the adapter {name!r} at {hop.peer.address} is not the one that {first} ran; add one to both",
                    param="adapter",
                    code=_OTHER_ADAPTER,
                )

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
