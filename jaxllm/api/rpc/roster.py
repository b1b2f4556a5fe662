"""Which of a client's servers works.

The client stays with one until it fails. Then, while any call waits, a thread for each server asks for its status again
and again, so that one which does not answer holds up no other.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc.connection import Connection
from jaxllm.api.rpc.options import LOADING_PATIENCE, ClientOptions
from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument, JaxllmError, Unavailable

_STATUS_SECONDS = 5.0
_PAUSES = 0.05, 1.0  # between two questions to a server: the shortest and the longest
_PAUSE_SHARE = 0.02  # of the search so far, which is all that a pause adds to it
_HEAD_START = 0.25  # seconds in which a client's first choice keeps to the order of its list
_TICK = 0.25  # how often a call that waits looks at its clocks


@dataclass(eq=False)
class Server:
    address: str
    connection: Connection
    status: pb.StatusResponse | None = None  # what it said in this search
    error: JaxllmError | None = None  # or else what came of asking
    watched: bool = False

    @property
    def state(self) -> str:
        return self.status.state if self.status else ""


class Patience:
    """Runs out so many seconds from now. A server that is loading puts that off, but not for ever."""

    def __init__(self, seconds: float) -> None:
        now, self._seconds = time.monotonic(), seconds
        self.until, self._latest = now + seconds, now + LOADING_PATIENCE * seconds

    def extend(self) -> None:
        self.until = min(time.monotonic() + self._seconds, self._latest)


class Roster:
    """Safe to share between threads. It keeps to the model of the first server that it chose."""

    def __init__(self, addresses: Sequence[str], options: ClientOptions) -> None:
        if not addresses:
            raise refuse("address", "HOST:PORT, or a list of at least one", addresses)
        self._servers = [Server(address, Connection(address, options, watchful=True)) for address in addresses]
        self._changed = threading.Condition()  # guards the servers, and all below
        self._current: Server | None = None
        self._first: pb.StatusResponse | None = None
        self._waiting = 0
        self._closed = False

    @property
    def servers(self) -> list[Server]:
        return self._servers

    def choose(
        self, patience: Patience, deadline: float, unfit: Mapping[Server, str], cancelled: Callable[[], bool]
    ) -> Server:
        """Wait for a server that is serving. `unfit` are those that this call cannot use, with the reasons."""
        began = time.monotonic()
        with self._changed:
            self._waiting += 1
            try:
                while not self._closed and not cancelled():
                    if any(server.state == "loading" for server in self._servers if server not in unfit):
                        patience.extend()
                    now, end = time.monotonic(), min(patience.until, deadline)
                    if now >= end or len(unfit) == len(self._servers):
                        limit = "" if now < end else f" within {'timeout' if end == deadline else 'failover_timeout'}"
                        reasons = "; ".join(unfit.get(server) or self._reason(server) for server in self._servers)
                        raise Unavailable(f"no server took the request{limit}: {reasons}")
                    early = now - began < _HEAD_START
                    if chosen := self._pick(unfit, in_order=early and not self._first):
                        return chosen
                    for server in self._servers:
                        if isinstance(server.error, InvalidArgument) and not early:  # such as a wrong key
                            raise server.error.copy()
                        if not server.watched:
                            threading.Thread(target=self._watch, args=[server], daemon=True).start()
                            server.watched = True
                    self._changed.wait(min(end - now, _TICK))
            finally:
                self._waiting -= 1
        raise Unavailable("the client was closed" if self._closed else "the call was cancelled")

    def lost(self, server: Server, error: Unavailable) -> None:
        """What the others said before the client settled on this one is out of date too."""
        with self._changed:
            if server is self._current:
                self._current = None
                for other in self._servers:
                    other.status = other.error = None
            server.status, server.error = None, error.copy()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for server in self._servers:
            server.connection.close()

    def _pick(self, unfit: Mapping[Server, str], in_order: bool) -> Server | None:
        if self._current and self._current not in unfit:
            return self._current
        for server in self._servers:
            if server.state == "serving" and server not in unfit and not self._other_model(server):
                self._current, self._first = self._current or server, self._first or server.status
                return server
            if in_order and not server.status and not server.error:
                break
        return None

    def _other_model(self, server: Server) -> str | None:
        if not (first := self._first) or not (own := server.status):
            return None
        if own.model != first.model:
            return f"serves {own.model!r}, not {first.model!r} (if they are one model, set --served-model-name)"
        sizes = own.runtime.vocab_size, first.runtime.vocab_size  # 0 from a server that does not say
        return f"has a vocabulary of {sizes[0]}, not {sizes[1]}" if all(sizes) and sizes[0] != sizes[1] else None

    def _reason(self, server: Server) -> str:
        if server.status:
            return f"{server.address} {self._other_model(server) or f'is {server.state}'}"
        if not server.error:
            return f"{server.address} has not answered"
        return str(server.error) if isinstance(server.error, Unavailable) else f"{server.address}: {server.error}"

    def _watch(self, server: Server) -> None:
        began = time.monotonic()
        while True:
            status, error = _ask(server)
            with self._changed:
                news = not (server.status or server.error) or (status and status.state != server.state)
                server.status, server.error = status, error
                if news:
                    self._changed.notify_all()
            time.sleep(min(max((time.monotonic() - began) * _PAUSE_SHARE, _PAUSES[0]), _PAUSES[1]))
            with self._changed:
                if not self._waiting:
                    server.watched = False
                    return


def _ask(server: Server) -> tuple[pb.StatusResponse | None, JaxllmError | None]:
    try:
        with server.connection.translating_errors(_STATUS_SECONDS):
            return server.connection.start("Status", pb.StatusRequest(), _STATUS_SECONDS).result(), None
    except JaxllmError as error:
        return None, error
