"""What a chain knows of its servers.

Each question to a server has a thread, so one that does not answer holds up no other. Questions are asked when a
request finds the last answer old, and again and again while a request has no route.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from jaxllm.api.hops.routes import GivenRoute, Hop, Peer, follow, gaps, quickest
from jaxllm.api.hops.survey import Identity, ask_status, measure
from jaxllm.api.rpc.connection import Connection
from jaxllm.api.rpc.options import FailoverOptions
from jaxllm.api.rpc.roster import Patience
from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument, JaxllmError, Unavailable

log = logging.getLogger(__name__)

_FRESH = 30.0  # seconds for which the timings of a server hold
_RETRY = 0.1  # between two questions to one that is not serving


@dataclass(eq=False)
class _Member:
    address: str
    connection: Connection
    peer: Peer | None = None  # the last run of it that served
    problem: JaxllmError | None = None  # why it cannot be used now
    loading: bool = False
    asking: bool = False
    answered: float = -math.inf


class Peers:
    """Safe to share between threads."""

    def __init__(self, addresses: Sequence[str], options: FailoverOptions) -> None:
        """Returns once the servers cover the model. It waits only for those that are loading."""
        if not isinstance(addresses, list | tuple) or not addresses or not all(isinstance(a, str) for a in addresses):
            raise refuse("addresses", 'a list of HOST:PORT, such as ["a:50051", "b:50051"]', addresses)
        self._members = {a: _Member(a, Connection(a, options, watchful=True)) for a in dict.fromkeys(addresses)}
        self.addresses = [*self._members]
        self._changed = threading.Condition()  # guards the members, and all below
        self._identity = Identity()
        self.closed = False
        try:
            with self._changed:
                self._meet(Patience(options.failover_timeout))
        except BaseException:
            self.close()
            raise

    @property
    def layers(self) -> range:
        """Of the whole model."""
        return range(next((m.peer.runtime.model_layers for m in self._members.values() if m.peer), 0))

    @property
    def max_running(self) -> int:
        return min(member.peer.runtime.max_running for member in self._members.values() if member.peer)

    @property
    def connections(self) -> dict[str, Connection]:
        return {address: member.connection for address, member in self._members.items()}

    def quickest(self, layers: range, unfit: Collection[str] = ()) -> list[Hop] | None:
        with self._changed:
            self._ask_again()
            return quickest(self.serving(unfit), layers)

    def wait_for_route(
        self, layers: range, unfit: Collection[str], patience: Patience, check: Callable[[], None]
    ) -> list[Hop]:
        """`check` raises if the request has ended."""
        with self._changed:
            while not (route := self.quickest(layers, unfit)):
                check()
                if any(member.loading for member in self._members.values()):
                    patience.extend()
                if time.monotonic() >= patience.until:
                    raise Unavailable(self._gap(layers, unfit))
                self._changed.wait(_RETRY)
            return route

    def follow(self, given: GivenRoute, layers: range) -> list[Hop]:
        """A server that was lost keeps its place, and the request then goes round it."""
        members = [self._members[address] for address, _ in given]
        with self._changed:
            self._ask_again()
            self._changed.wait_for(lambda: all(member.peer or not member.asking for member in members))
            if unknown := next((member for member in members if not member.peer), None):
                raise Unavailable(f"route has a server that the chain cannot use: {unknown.problem}", param="route")
            return follow(given, {member.address: member.peer for member in members if member.peer}, layers)

    def is_lost(self, peer: Peer) -> bool:
        return self._members[peer.address].problem is not None

    def lost(self, peer: Peer, error: JaxllmError) -> None:
        with self._changed:
            member = self._members[peer.address]
            if member.peer and member.peer.instance == peer.instance and not member.problem:
                member.problem, member.answered = error.copy(), -math.inf

    def close(self) -> None:
        self.closed = True
        for member in self._members.values():
            member.connection.close()

    def _meet(self, patience: Patience) -> None:
        members = self._members.values()
        while True:
            self._ask_again()
            self._changed.wait_for(lambda: not any(member.asking for member in members))
            if wrong := next((m.problem for m in members if isinstance(m.problem, InvalidArgument)), None):
                raise wrong.copy()
            if self.layers and quickest(self.serving(), self.layers):
                break
            if not any(member.loading for member in members) or time.monotonic() >= patience.until:
                kind = Unavailable if any(member.problem for member in members) else InvalidArgument
                raise kind(self._gap(self.layers))
            patience.extend()
            self._changed.wait(_RETRY)
        for member in members:
            if member.problem:
                log.warning("the chain starts without one of its servers: %s", member.problem)

    def serving(self, unfit: Collection[str] = ()) -> list[Peer]:
        return [m.peer for m in self._members.values() if m.peer and not m.problem and m.address not in unfit]

    def _gap(self, layers: range, unfit: Collection[str] = ()) -> str:
        missing = gaps([peer.layers for peer in self.serving(unfit)], layers)
        problem = f"no server holds layers {missing}" if self.layers else "no server of the chain is serving"
        reasons = [str(member.problem) for member in self._members.values() if member.problem]
        reasons += [f"{address} has refused the request" for address in unfit]
        return f"{problem}: {'; '.join(reasons)}" if reasons else f"{problem}; add one that has those in its --layers"

    def _ask_again(self) -> None:
        for member in self._members.values():
            old = time.monotonic() - member.answered > (_RETRY if member.problem else _FRESH)
            if old and not member.asking and not self.closed:
                member.asking = True
                threading.Thread(target=self._ask, args=[member], name="jaxllm-chain", daemon=True).start()

    def _ask(self, member: _Member) -> None:
        peer, problem, state = member.peer, None, ""
        try:
            status = ask_status(member.connection)
            if (state := status.state) != "serving":
                raise Unavailable(f"{member.address} is {state}")
            with self._changed:
                self._identity.admit(member.address, status)
            peer = measure(member.address, member.connection, status)
        except JaxllmError as error:
            problem = error.copy()
            if member.address not in str(error):
                problem.args = (f"{member.address}: {error}",)
        finally:
            with self._changed:
                member.peer, member.problem, member.loading = peer, problem, state == "loading"
                member.asking, member.answered = False, time.monotonic()
                self._changed.notify_all()
