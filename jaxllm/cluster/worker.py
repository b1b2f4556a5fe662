"""A worker: a member that outlives its meshes, and its leaders too. It follows one leader at a time."""

import contextlib
import logging
import math
import secrets
import signal
import socket
import sys
import time
from typing import NoReturn

from jaxllm.base.errors import InvalidArgument
from jaxllm.cluster.child import preload
from jaxllm.cluster.children import Children, measure
from jaxllm.cluster.follower import exchange_heartbeats
from jaxllm.cluster.messages import MISSED_HEARTBEATS, Following, Heartbeat, Inquiry, Offer, Order, Signalled
from jaxllm.cluster.options import WorkerOptions
from jaxllm.mesh.net.handshake import connect

log = logging.getLogger(__name__)

Address = tuple[str, int]

STRANDED = 30  # heartbeats with nothing to run, after which it asks whether another leader has more workers


class _Moving(ConnectionError):
    """To another leader."""


def work(options: WorkerOptions) -> NoReturn:
    """Runs until a signal comes, or its leaders refuse it."""
    _Worker(options).run()


class _Worker:
    def __init__(self, options: WorkerOptions) -> None:
        self._options, self._token = options, options.cluster_token or ""
        self._interval = options.heartbeat_interval
        self._instance = secrets.token_hex(8)
        self._last = Order()  # that came from a leader
        self._leave_at = math.inf
        self._said: dict[Address, str] = {}  # why each leader cannot be reached

    def run(self) -> NoReturn:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
        preload(self._options)
        self._find_leader()  # a refusal should come at once
        self._hardware = measure(self._options)
        self._children = children = Children(self._options, self._hardware)
        signal.signal(signal.SIGTERM, self._drain)
        with contextlib.closing(children):
            leader = None
            while True:
                leader = leader or self._find_leader()
                try:
                    self._follow(leader)
                except _Moving as moving:
                    leader = moving.args[0]
                except OSError as error:
                    self._report(leader, error)
                    leader = None
                children.keep((), self._options.join[0])
                if self._leave_at < math.inf:
                    sys.exit(0)

    def _drain(self, number: int, frame: object) -> None:
        """The next heartbeat tells the leader. A second SIGTERM waits for nothing."""
        if self._leave_at < math.inf or not self._children.running:
            sys.exit(0)
        self._leave_at = time.monotonic() + self._options.grace_period

    def _find_leader(self) -> Address:
        """The first that answers, unless a later one has more workers. So a leader that returns gets none back."""
        while not (following := self._ask(self._options.join)):
            time.sleep(min(self._interval, 1))
        return max(following, key=following.__getitem__)

    def _ask(self, leaders: tuple[Address, ...]) -> dict[Address, int]:
        """How many workers each has, if it answers. Where there is a choice, a dead one is not waited for long."""
        seconds = max(self._interval, 1) if len(self._options.join) > 1 else MISSED_HEARTBEATS * self._interval
        following, refusals = {}, 0
        for leader in leaders:
            try:
                with contextlib.closing(connect(leader, self._token, seconds)) as channel:
                    channel.send(Inquiry())
                    following[leader] = channel.receive(Following).workers
            except (OSError, UnicodeError) as error:
                self._report(leader, error)
            except InvalidArgument as refusal:
                if (refusals := refusals + 1) == len(self._options.join):
                    raise
                self._report(leader, refusal)
        return following

    def _report(self, leader: Address, error: Exception) -> None:
        if self._said.get(leader) != str(error):
            log.warning("no contact with a leader at %s port %d (%s); trying again", *leader, error)
        self._said[leader] = str(error)

    def _follow(self, leader: Address) -> None:
        options, children, busy_at = self._options, self._children, time.monotonic()

        def obey(order: Order) -> Heartbeat:
            nonlocal busy_at
            self._last, now = order if order.workers else self._last, time.monotonic()
            if self._leave_at < math.inf and (not order.tickets or now >= self._leave_at):
                sys.exit(0)
            children.keep(order.tickets, leader)
            if stranded := not order.tickets and now - busy_at > STRANDED * self._interval:
                self._move_if_outnumbered(leader, order.workers)
            busy_at = now if order.tickets or stranded else busy_at
            return Heartbeat(children.step_seconds, children.ended, self._leave_at < math.inf)

        name, fellows = options.name or socket.gethostname(), self._last.workers * (len(options.join) > 1)
        with contextlib.closing(connect(leader, self._token, MISSED_HEARTBEATS * self._interval)) as channel:
            facts = self._interval, self._hardware, options.advertise_host, fellows, self._last.links
            channel.send(Offer(name, self._instance, *facts))
            log.info("joined the leader at %s port %d: %s", *leader, self._hardware)
            self._said.pop(leader, None)
            try:
                exchange_heartbeats(channel, self._interval, obey, children.sentinels)
            except (KeyboardInterrupt, SystemExit) as stop:
                with contextlib.suppress(OSError):  # before the children end, or the leader would take that for a crash
                    channel.send(Signalled(signal.SIGTERM if isinstance(stop, SystemExit) else signal.SIGINT))
                raise

    def _move_if_outnumbered(self, leader: Address, workers: int) -> None:
        """After a partition, the workers that are of no use to their leader go to the larger side."""
        following = self._ask(tuple(other for other in self._options.join if other != leader)) | {leader: workers}
        best = max((each for each in self._options.join if each in following), key=following.__getitem__)
        if best != leader:
            log.info("leaving for the leader at %s port %d, which has %d workers", *best, following[best])
            raise _Moving(best)
