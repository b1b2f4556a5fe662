"""The leader of a changing cluster: it keeps the engine, and makes a new mesh when workers go or come. No JAX."""

import contextlib
import ipaddress
import itertools
import logging
import os
import threading
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.options import Options, Serving
from jaxllm.cluster.channel import Channel
from jaxllm.cluster.files import send_bytes, share, share_adapter
from jaxllm.cluster.handshake import Listener
from jaxllm.cluster.members import Member, Plan, make_plan
from jaxllm.cluster.messages import MISSED_HEARTBEATS, Attach, Heartbeat, Leaving, Offer, Read, SharedFolder
from jaxllm.cluster.options import LeaderOptions
from jaxllm.cluster.remote import CLOSED, Loss, RemoteRunner
from jaxllm.engine.engine import Engine, MeshLost
from jaxllm.engine.intake import Intake
from jaxllm.engine.step import PAGE_SIZE
from jaxllm.mesh.gloo import ADDRESS_ADVICE
from jaxllm.planning.sizing import check_context
from jaxllm.runner.opening import open_model, open_tokenizer
from jaxllm.runner.startup import make_engine

log = logging.getLogger(__name__)

MAX_OFFLINE = 100  # workers that status still lists
_POLL_SECONDS = 0.2
_MAX_RETRY_SECONDS = 30
_MAX_RESPITE_SECONDS = 30
_ATTEMPTS = 3  # at a mesh of the same workers, before requests may be failed
_APART = "the workers could not all reach each other: check firewalls and --advertise-host"


class Leader:
    """Each channel has a thread that reports what it hears. One more thread decides."""

    def __init__(self, options: Options, leading: LeaderOptions, serving: Serving) -> None:
        self._options, self._leading, self._serving = options, leading, serving
        self._shared: dict[str, SharedFolder] = {}
        self._digest: str | None = None
        self._engine: Engine | None = None
        self._changed = threading.Condition()  # guards the members and the runner
        self._members: dict[str, Member] = {}
        self._runner: RemoteRunner | None = None
        self._respite_until = 0.0  # a mesh serves for as long as it took to form, so that pauses do not join up

    def workers(self) -> list[dict[str, Any]]:
        return [member.status() for _, member in sorted(self._members.copy().items())]

    def start(self) -> Engine:
        """Return once the first mesh has loaded."""
        options, leading = self._options, self._leading
        opened = open_model(options)
        options, source, self._config, tokenizer = opened.options, opened.source, opened.config, open_tokenizer(opened)
        check_context(options, self._config)
        if options.adapter:
            self._shared["adapter"] = share_adapter(options.adapter)
        version = source.folder.root.name  # type: ignore[attr-defined]
        if os.path.isdir(os.path.expanduser(options.model)):
            self._shared["model"] = share(options.model)
        elif "://" in options.model:  # an upload may be replaced, and a branch may move, while workers come and go
            self._digest = version
        else:
            options = replace(options, revision=version)
        self._options = options

        listener = Listener(leading.cluster_host, leading.cluster_port or 0, leading.cluster_token or "", self._answer)
        if not leading.cluster_token and not ipaddress.ip_address(listener.host).is_loopback:
            log.warning("anyone who can reach %s may join and read the model; set --cluster-token", listener.host)
        log.info("waiting for %d workers on %s port %d", leading.min_workers, listener.host, listener.port)
        with self._changed:
            self._changed.wait_for(lambda: len(self._connected()) >= leading.min_workers)
        runner = self._form([])
        # Requests were admitted under this limit, so every later mesh must hold it.
        self._options = replace(self._options, max_context=runner.limits.max_context)
        intake = Intake(self._config, tokenizer, runner.limits.max_context)
        engine = self._engine = make_engine(options, runner, intake, self._serving)
        threading.Thread(target=self._supervise, args=(engine, runner), name="jaxllm-leader", daemon=True).start()
        return engine

    def _supervise(self, engine: Engine, runner: RemoteRunner) -> None:
        try:
            while self._watch(runner) is not CLOSED:
                self._dismiss(runner, runner.members)
                engine.replace_runner(runner := self._form(runner.members))
        except Exception as error:
            log.exception("the leader met a bug")
            engine.close(Unavailable(f"the leader stopped: {error}"))

    def _watch(self, runner: RemoteRunner) -> Loss:
        """Wait for the mesh to end, or end it once settled workers make a better one."""
        considered = set(runner.members)
        with self._changed:
            self._changed.wait_for(lambda: runner.loss, self._respite_until - time.monotonic())
            while runner.loss is None:
                settled = [member for member in self._connected() if member.settled]
                if not considered.issuperset(settled):
                    with contextlib.suppress(InvalidArgument):
                        if make_plan(self._config, self._options, settled).rank < runner.plan.rank:
                            runner.lose(Loss("a worker has joined", crash=False))
                considered = set(settled)
                self._changed.wait_for(lambda: runner.loss, _POLL_SECONDS)
            return runner.loss

    def _form(self, previous: list[Member]) -> RemoteRunner:
        began, retry = time.monotonic(), 0.0
        failures: Counter[frozenset[Member]] = Counter()
        while True:
            with self._changed:
                plan = self._await_plan()
                runner = self._runner = RemoteRunner(plan, self._leading.step_timeout, self._notify)
                for seat, ticket in zip(plan.seats, runner.tickets, strict=True):
                    seat.member.layers = seat.layers
                    seat.member.order(ticket)
            seats = ", ".join(f"{s.member.name!r} has layers {s.layers[0]} to {s.layers[-1]}" for s in plan.seats)
            log.info("forming mesh %s: %s", plan.options.mesh, seats)
            members = frozenset(runner.members)
            if self._engine and failures[members] < _ATTEMPTS:
                self._engine.refuse(None)
            ordered = time.monotonic()
            try:
                runner.form(self._shared, self._digest, self._leading.load_timeout)
                break
            except MeshLost:
                loss = self._dismiss(runner, previous)
            if loss.invalid and not self._engine:
                raise InvalidArgument(loss.reason)
            failures[members] += 1
            if failures[members] >= _ATTEMPTS:
                self._give_up_if_late(began, loss.reason)
            time.sleep(retry)
            retry = min(2 * retry + 0.25, _MAX_RETRY_SECONDS)
        if self._engine:
            self._engine.refuse(None)
        now = time.monotonic()
        self._respite_until = now + min(now - ordered, _MAX_RESPITE_SECONDS)
        with self._changed:
            for member in runner.members:
                member.serving_since, member.apart = now if member.channel else None, False
        log.info(
            "formed mesh %s in %.1f s: max_context %d, KV cache of %d tokens",
            *(plan.options.mesh, now - began, runner.limits.max_context, runner.limits.pages * PAGE_SIZE),
        )
        return runner

    def _await_plan(self) -> Plan:
        """A worker that has failed repeatedly is left out for a while, unless the model needs it."""
        began, considered, reason = time.monotonic(), None, ""
        while True:
            if (connected := self._connected()) != considered:
                for members in ([member for member in connected if member.trusted], connected):
                    try:
                        return make_plan(self._config, self._options, members)
                    except InvalidArgument as error:
                        reason = str(error)
                considered = connected
                log.warning("waiting for more workers: %s", reason)
            self._give_up_if_late(began, reason)
            self._changed.wait(_POLL_SECONDS)

    def _give_up_if_late(self, began: float, reason: str) -> None:
        if self._engine and time.monotonic() - began >= (timeout := self._leading.recovery_timeout):
            self._engine.refuse(Unavailable(f"the cluster did not recover within {timeout:g} s: {reason}"))

    def _dismiss(self, runner: RemoteRunner, previous: list[Member]) -> Loss:
        """`previous` are known to reach each other, so if the runners could not meet, a newcomer is to blame."""
        loss = runner.loss
        assert loss
        log.warning("mesh %s ended: %s", runner.plan.options.mesh, loss.reason)
        if loss.apart:
            log.warning(
                "%s%s", _APART, f". {ADDRESS_ADVICE}" if runner.members[0].offer.hardware.platform == "cpu" else ""
            )
        new = [member for member in runner.members if loss.apart and member not in previous]
        culprits = new if new and loss.culprit not in new else [loss.culprit]
        with self._changed:
            for member in runner.members:
                member.order(None)
                member.stand_down(fault=member in culprits)
                if member in new and member in culprits:
                    member.apart = True
                    log.warning("worker %r is left out unless it is needed; restart it to try again", member.name)
        return loss

    def _connected(self) -> list[Member]:
        return [member for member in self._members.values() if member.channel]

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    # The rest runs on the threads of the channels.

    def _answer(self, channel: Channel) -> None:
        message = channel.receive(Offer, Attach, Read)
        if isinstance(message, Offer):
            self._attend(channel, message)
        elif isinstance(message, Read):
            send_bytes(channel, message, self._shared)
        elif (runner := self._runner) and message.ticket in runner.tickets:
            runner.listen(channel, message)

    def _attend(self, channel: Channel, offer: Offer) -> None:
        channel.socket.settimeout(silence := MISSED_HEARTBEATS * offer.heartbeat_interval)
        member = self._admit(channel, offer)
        reason, crash = "lost its connection", True
        try:
            while isinstance(beat := channel.receive(Heartbeat, Leaving), Heartbeat):
                with self._changed:
                    member.step_seconds = beat.step_seconds if member.layers else 0.0
                    if self._runner and member.ticket and beat.ended == member.ticket:
                        self._runner.lose_runner(member)
                    member.order(member.ticket)
            reason, crash = "left", False
        except TimeoutError:
            reason = f"sent no heartbeat for {silence:g} s"
        finally:
            self._drop(member, channel, reason, crash)

    def _admit(self, channel: Channel, offer: Offer) -> Member:
        ends = [end[0].removeprefix("::ffff:") for end in (channel.socket.getsockname(), channel.socket.getpeername())]
        with self._changed:
            for old in self._connected():
                if old.channel and old.offer.instance == offer.instance:
                    self._drop(old, old.channel, "has reconnected", True)
            taken = {member.name for member in self._connected()}
            names = itertools.chain([offer.name], (f"{offer.name}-{number}" for number in itertools.count(2)))
            name = next(name for name in names if name not in taken)
            member = self._members.setdefault(name, Member(name, offer))
            member.offer, member.channel, member.ends = offer, channel, (ends[0], ends[1])
            member.since, member.apart = time.monotonic(), False
            for gone in [other for other in self._members.values() if not other.channel][:-MAX_OFFLINE]:
                del self._members[gone.name]
            self._changed.notify_all()
        log.info("worker %r joined from %s: %s", name, ends[1], offer.hardware)
        return member

    def _drop(self, member: Member, channel: Channel, reason: str, crash: bool) -> None:
        with self._changed:
            if member.channel is not channel:
                return
            channel.close()
            if self._runner and member.ticket:
                self._runner.lose(Loss(f"worker {member.name!r} {reason}", member, crash))
            member.channel = member.ticket = None
            member.stand_down(fault=True)
        log.warning("worker %r is offline: it %s", member.name, reason)
