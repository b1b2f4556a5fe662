"""The policy for a fixed mesh: its members cannot change, so there is one mesh, and a loss ends the server.

Every process was started with the same command and has joined jax.distributed. Process 0 leads, and computes too. It
tells the others its port and a new token through `Hosts`, so neither needs a flag. That token is as private as `Hosts`,
which $JAXLLM_MESH_TOKEN encrypts. Each process loads the model with its own options, and a signal to any of them is
a signal to the server.
"""

import contextlib
import logging
import secrets
import signal
import threading
from functools import partial

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.options import Options, Serving
from jaxllm.cluster.follower import exchange_heartbeats, follow
from jaxllm.cluster.join import Joined
from jaxllm.cluster.leader import Leader
from jaxllm.cluster.members import Member
from jaxllm.cluster.messages import Heartbeat, Offer, Order, Signalled, silent_for
from jaxllm.cluster.remote import Loss
from jaxllm.cluster.shutdown import Shutdown
from jaxllm.engine.engine import Engine, MeshLost
from jaxllm.engine.step import Runner
from jaxllm.mesh.hosts import all_hosts
from jaxllm.mesh.net.channel import Channel
from jaxllm.mesh.net.handshake import HANDSHAKE_SECONDS, connect
from jaxllm.runner.startup import load_model, make_engine

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 6.0  # longer than a worker's, since taking a busy process for lost ends the server


class FixedPolicy:
    """Process 0's side. Its collectives pair with those of `run_member`."""

    def __init__(self, joined: Joined, options: Options, serving: Serving) -> None:
        self.shutdown = Shutdown()
        self.leader = leader = Leader("process {}", self.shutdown.signal)
        self._options, self._serving = options, serving
        hosts, token = all_hosts(), secrets.token_hex(16)
        listener = hosts.together(lambda: leader.listen(joined.address, 0, token))
        hosts.gather([listener.host, listener.port, token])
        hosts.together(lambda: None)  # the others connect
        with leader.changed:
            leader.changed.wait_for(lambda: len(leader.connected()) == joined.num_processes - 1, HANDSHAKE_SECONDS)
            members = {0: Member("0", "process 0", _offer(0))} | {int(m.name): m for m in leader.connected()}
            if missing := set(range(joined.num_processes)) - members.keys():
                raise _lost(f"process {min(missing)}")
            self._mesh = leader.start_mesh([members[process] for process in sorted(members)])
        self._mesh.ended.add_done_callback(lambda ended: self._end(ended.result()))

    def start(self) -> Engine:
        """Return once every process has loaded."""
        try:
            runner, intake = self._mesh.locally(load_model, self._options, True)
            self._mesh.await_ready(runner)
        except MeshLost:
            raise self.shutdown.failed.result() from None
        return make_engine(self._options, self._mesh, intake, self._serving)

    def _end(self, loss: Loss) -> None:
        """The server is told directly, because the engine's thread may be stuck in a collective."""
        if loss.failed:
            self.shutdown.fail((InvalidArgument if loss.failed.invalid else Unavailable)(loss.reason))
        elif loss.culprit:  # otherwise the server has closed the mesh itself
            self.shutdown.fail(_lost(loss.culprit.title, loss.culprit.gone))


def run_member(joined: Joined, options: Options) -> int:
    """Any other process's side. Returns the exit status when the server stops, and raises if it failed or was lost."""
    hosts, signals, threads = all_hosts(), list[int](), dict[str, threading.Thread]()
    hosts.together(lambda: None)  # process 0 listens
    host, port, token = hosts.gather(None)[0]
    call_leader = partial(connect, (host, port), token)

    def register() -> Channel:
        control = call_leader()
        control.send(_offer(joined.process_id))
        return control

    def pass_on(number: int, frame: object) -> None:
        signals.append(number)
        with contextlib.suppress(OSError):
            control.send(Signalled(number))

    def load(steps: Channel) -> Runner:
        runner, _ = load_model(options, True)
        log.info("ready: process 0 serves")
        return runner

    def obey(order: Order) -> Heartbeat:
        for ticket in set(order.tickets) - threads.keys():
            threads[ticket] = threading.Thread(target=follow, args=(call_leader, ticket, load), daemon=True)
            threads[ticket].start()
        return Heartbeat(ended=tuple(ticket for ticket in order.tickets if not threads[ticket].is_alive()))

    control = hosts.together(register)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    try:
        failed = exchange_heartbeats(control, HEARTBEAT_SECONDS, obey).failed
    except OSError as error:
        raise _lost("process 0", silent_for(HEARTBEAT_SECONDS) if isinstance(error, TimeoutError) else "") from None
    if failed:
        where = "" if failed.culprit is None else f"process {failed.culprit} failed: "
        raise (InvalidArgument if failed.invalid else Unavailable)(f"process 0 stopped: {where}{failed.reason}")
    log.info("stopped")
    return 130 if signal.SIGINT in signals else 0


def _offer(process: int) -> Offer:
    return Offer(str(process), str(process), HEARTBEAT_SECONDS)


def _lost(process: str, how: str = "") -> Unavailable:
    how = how or "ended"
    return Unavailable(f"{process} was lost (it {how}), and a fixed mesh needs all of them; restart them all")
