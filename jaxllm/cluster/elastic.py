"""The policy for workers that come and go: the leader forms a new mesh after each loss, or for a better one.

The leader's process computes nothing and starts no JAX back end. The engine holds every request's tokens, so it
outlives a mesh: it is given the next one, and recomputes what was running. One thread here makes all the decisions, in
a cycle of `_form`, `_watch` and `_disband`.
"""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.host import is_loopback
from jaxllm.base.options import Options, Serving
from jaxllm.cluster.files import share, share_adapter
from jaxllm.cluster.leader import Leader
from jaxllm.cluster.members import Assignment, Member, assign
from jaxllm.cluster.messages import Build, FreePort, Surveyed
from jaxllm.cluster.options import LeaderOptions
from jaxllm.cluster.remote import CLOSED, Loss, RemoteRunner
from jaxllm.engine.engine import Engine, MeshLost
from jaxllm.mesh.hosts import describe_error
from jaxllm.planning.sizing import check_context
from jaxllm.runner.opening import open_model, open_tokenizer
from jaxllm.runner.startup import make_engine
from jaxllm.weights.locate import is_local

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_MAX_RETRY_SECONDS = 30
_MAX_RESPITE_SECONDS = 30
_ATTEMPTS = 3  # at a mesh of the same workers, before requests may be failed
_UNREACHABLE = "the workers could not all reach each other: check firewalls and --advertise-host"


class ElasticPolicy:
    _assignment: Assignment  # of the latest mesh

    def __init__(self, options: Options, leading: LeaderOptions, serving: Serving) -> None:
        self.leader = Leader("worker {!r}")
        self._options, self._leading, self._serving = options, leading, serving
        self._digest: str | None = None
        self._draft_bytes = 0
        self._engine: Engine | None = None
        self._respite_until = 0.0  # a mesh serves for as long as it took to form, so that pauses do not join up

    def start(self) -> Engine:
        """Return once the first mesh has loaded."""
        leader, leading = self.leader, self._leading
        opened = open_model(self._options)
        options, source, self._config, tokenizer = opened.options, opened.source, opened.config, open_tokenizer(opened)
        check_context(options, self._config)
        if options.adapter:
            leader.shared["adapter"] = share_adapter(options.adapter)
        if options.draft_model and is_local(options.draft_model):
            leader.shared["draft_model"] = share(options.draft_model)
        self._draft_bytes = opened.draft_bytes
        version = source.folder.root.name  # type: ignore[attr-defined]
        if is_local(options.model):
            leader.shared["model"] = share(options.model)
        elif "://" in options.model:  # an upload may be replaced, and a branch may move, while workers come and go
            self._digest = version
        else:
            options = replace(options, revision=version)
        self._options = options

        listener = leader.listen(leading.cluster_host, leading.cluster_port or 0, leading.cluster_token or "")
        if not leading.cluster_token and not is_loopback(listener.host):
            log.warning("anyone who can reach %s may join and read the model; set --cluster-token", listener.host)
        log.info("waiting for %d workers on %s port %d", leading.min_workers, listener.host, listener.port)
        with leader.changed:
            leader.changed.wait_for(lambda: len(leader.connected()) >= leading.min_workers)
        mesh = self._form([])
        # Requests were admitted under this limit, so every later mesh must hold it.
        self._options = replace(options, max_context=mesh.limits.max_context)
        intake = opened.intake(tokenizer, mesh.limits.max_context)
        engine = self._engine = make_engine(options, mesh, intake, self._serving)
        threading.Thread(target=self._supervise, args=(engine, mesh), name="jaxllm-leader", daemon=True).start()
        return engine

    def _supervise(self, engine: Engine, mesh: RemoteRunner) -> None:
        try:
            while self._watch(mesh) is not CLOSED:
                self._disband(mesh, mesh.members)
                engine.replace_runner(mesh := self._form(mesh.members))
        except Exception as error:
            log.exception("the leader met a bug")
            engine.close(Unavailable(f"the leader stopped: {describe_error(error)}"))

    def _watch(self, mesh: RemoteRunner) -> Loss:
        """Wait for the mesh to end, or end it once settled workers make a better one."""
        changed, considered = self.leader.changed, set(mesh.members)
        with changed:
            changed.wait_for(lambda: mesh.loss, self._respite_until - time.monotonic())
            while mesh.loss is None:
                settled = [member for member in self.leader.connected() if member.settled]
                if not considered.issuperset(settled):
                    with contextlib.suppress(InvalidArgument):
                        if self._assign(settled).cost < self._assignment.cost:
                            mesh.lose(Loss("a worker has joined", crash=False))
                considered = set(settled)
                changed.wait_for(lambda: mesh.loss, _POLL_SECONDS)
            return mesh.loss

    def _form(self, previous: list[Member]) -> RemoteRunner:
        """Try until a mesh has loaded. Only the first mesh may fail for good, over a wrong model or option."""
        began, retry, leading = time.monotonic(), 0.0, self._leading
        failures: Counter[frozenset[Member]] = Counter()
        while True:
            with self.leader.changed:
                self._adopt(self._await_assignment())
                seated = [seat.member for seat in self._assignment.seats]
                mesh = self.leader.start_mesh(seated, leading.load_timeout, leading.step_timeout)
            members = frozenset(mesh.members)
            if self._engine and failures[members] < _ATTEMPTS:
                self._engine.refuse(None)
            ordered = time.monotonic()
            try:
                self._load(mesh, ordered + leading.load_timeout)
                break
            except MeshLost:
                loss = self._disband(mesh, previous)
            if loss.failed and loss.failed.invalid and not self._engine:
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
        with self.leader.changed:
            for member in mesh.members:
                member.serving_since, member.unreachable = now if member.channel else None, False
        if not self._options.max_context:  # a later mesh may not take sliding windows as far beyond the pool
            pool = self._options.kv_cache_tokens or mesh.limits.kv_tokens  # the latter is rounded up to a page
            mesh.limits = replace(mesh.limits, max_context=min(mesh.limits.max_context, pool))
        log.info(
            "formed mesh %s in %.1f s: max_context %d, KV cache of %d tokens",
            *(mesh.description.mesh, now - began, mesh.limits.max_context, mesh.limits.kv_tokens),
        )
        return mesh

    def _assign(self, members: Sequence[Member]) -> Assignment:
        return assign(self._config, self._options, members, self._draft_bytes)

    def _adopt(self, assignment: Assignment) -> None:
        self._assignment, seats = assignment, assignment.seats
        for seat in seats:
            seat.member.layers = seat.layers
        held = ", ".join(f"{s.member.name!r} has layers {s.layers[0]} to {s.layers[-1]}" for s in seats)
        log.info("forming mesh %s: %s", assignment.options.mesh, held)

    def _load(self, mesh: RemoteRunner, deadline: float) -> None:
        """Once every worker's child process is up, tell each what to load and where to meet the others.

        Workers that have not met before first measure their links. No mesh is serving then, to disturb the figures.
        """
        port = mesh.hear_all(FreePort)[0].port
        if self._assignment.unsurveyed:
            self._order(mesh, port, deadline, survey=True)
            self._weigh_links(mesh.members, mesh.hear_all(Surveyed))
        self._order(mesh, port, deadline, survey=False)
        mesh.await_ready()

    def _order(self, mesh: RemoteRunner, port: int, deadline: float, survey: bool) -> None:
        seats = self._assignment.seats
        host, devices = seats[0].address, tuple(seat.devices for seat in seats)
        coordinator = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        # Workers tokenize nothing, and get the adapter from here, so they need not see either's URL.
        options = asdict(replace(self._assignment.options, tokenizer=None, chat_template=None, adapter=None))
        shared, left = self.leader.shared, max(deadline - time.monotonic(), 0)
        for index, seat in enumerate(seats):
            build = Build(options, shared, coordinator, seat.address, index, devices, self._digest, left, survey)
            mesh.send(index, build)

    def _weigh_links(self, members: list[Member], reports: list[Surveyed]) -> None:
        with self.leader.changed:
            for index, (member, report) in enumerate(zip(members, reports, strict=True)):
                for process, other in enumerate(members):
                    if link := report.links.get(process):
                        member.links[other.offer.instance] = link
                        if process > index:
                            log.info("the link between %r and %r has %s", member.name, other.name, link)
            before = self._assignment
            with contextlib.suppress(InvalidArgument):  # a worker has come back with less memory
                after = self._assign(before.offered)
                if after.options != before.options and after.seating == before.seating:
                    self._adopt(after)

    def _await_assignment(self) -> Assignment:
        """A worker that has failed repeatedly is left out for a while, unless the model needs it."""
        began, considered, reason = time.monotonic(), None, ""
        while True:
            if (connected := self.leader.connected()) != considered:
                for members in ([member for member in connected if member.trusted], connected):
                    try:
                        return self._assign(members)
                    except InvalidArgument as error:
                        reason = str(error)
                considered = connected
                log.warning("waiting for more workers: %s", reason)
            self._give_up_if_late(began, reason)
            self.leader.changed.wait(_POLL_SECONDS)

    def _give_up_if_late(self, began: float, reason: str) -> None:
        if self._engine and time.monotonic() - began >= (timeout := self._leading.recovery_timeout):
            self._engine.refuse(Unavailable(f"the cluster did not recover within {timeout:g} s: {reason}"))

    def _disband(self, mesh: RemoteRunner, previous: list[Member]) -> Loss:
        """Stop the runners of a mesh that has ended, and record whose fault that was.

        `previous` are known to reach each other, so if the processes could not meet, a newcomer is to blame.
        """
        loss = mesh.loss
        assert loss
        log.warning("mesh %s ended: %s", self._assignment.options.mesh, loss.reason)
        new = []
        if loss.failed and loss.failed.unreachable:
            log.warning(_UNREACHABLE)
            new = [member for member in mesh.members if member not in previous]
        culprits = new if new and loss.culprit not in new else [loss.culprit]
        with self.leader.changed:
            for member in mesh.members:
                member.order(None)
                member.stand_down(fault=member in culprits)
                if member in new and member in culprits:
                    member.unreachable = True
                    log.warning("%s is left out unless it is needed; restart it to try again", member)
        return loss
