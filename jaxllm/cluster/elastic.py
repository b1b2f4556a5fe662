"""The policy for workers that come and go: the leader keeps each replica on the best mesh that its workers make.

The leader's process computes nothing and starts no JAX back end. An engine holds its requests' tokens, so it outlives a
mesh: it is given the next one, and recomputes what was running. Meanwhile the router takes its requests to the other
replicas. One thread here makes all the decisions. It never waits for a mesh, but compares again and again what there is
with what there should be.
"""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.host import is_loopback
from jaxllm.base.options import Options, Serving
from jaxllm.cluster.files import share_model
from jaxllm.cluster.forming import Formation, Purpose, Recipe
from jaxllm.cluster.grouping import Group, arrange
from jaxllm.cluster.leader import Leader
from jaxllm.cluster.members import Assignment, Member
from jaxllm.cluster.options import LeaderOptions
from jaxllm.cluster.rehearsal import Rehearsals
from jaxllm.cluster.remote import CLOSED, Loss
from jaxllm.cluster.replica import Replica
from jaxllm.engine.router import Router
from jaxllm.mesh.hosts import describe_error
from jaxllm.planning.sizing import check_context
from jaxllm.runner.opening import open_model, open_tokenizer
from jaxllm.runner.startup import make_engine

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_NEWS_SECONDS = 0.03  # for the death of a worker to show, after that of its runner
_FELLOWS = 2  # heartbeats that a second leader waits for the rest of the first one's workers
_UNREACHABLE = "the workers could not all reach each other: check firewalls and --advertise-host"


class ElasticPolicy:
    _recipe: Recipe

    def __init__(self, options: Options, leading: LeaderOptions, serving: Serving) -> None:
        self.leader = Leader("worker {!r}")
        self.replicas: list[Replica] = []
        self._options, self._leading, self._serving = options, leading, serving
        self._router: Router | None = None
        self._rehearsals = Rehearsals(self.leader, self._without, partial(self._form, purpose="rehearse"))
        self._hopeful_at = 0.0  # when a replica last served, or had workers to try
        self._complaint = ""  # the last about too few workers

    def status(self) -> dict[str, Any]:
        """Its fields of a StatusResponse. Any thread may ask."""
        return {"workers": self.leader.status(), "replicas": [replica.status() for replica in self.replicas.copy()]}

    def start(self) -> Router:
        """Return once the first mesh has loaded. Only that one may fail for good, over a wrong model or option."""
        leader, leading, opened = self.leader, self._leading, open_model(self._options)
        self._intake = partial(opened.intake, open_tokenizer(opened))
        check_context(opened.options, opened.config)
        options, leader.shared, digest = share_model(opened)
        self._recipe = Recipe(options, opened.config, opened.draft_bytes, digest)
        listener = leader.listen(leading.cluster_host, leading.cluster_port or 0, leading.cluster_token or "")
        if not leading.cluster_token and not is_loopback(listener.host):
            log.warning("anyone who can reach %s may join and read the model; set --cluster-token", listener.host)
        log.info("waiting for %d workers on %s port %d", leading.min_workers, listener.host, listener.port)
        while not self._has_quorum():
            self._wait()
        while not (router := self._decide()):
            self._wait()
        threading.Thread(target=self._supervise, args=(router,), name="jaxllm-leader", daemon=True).start()
        return router

    def _has_quorum(self) -> bool:
        """Workers that come from another leader have requests waiting, and some of their fellows may be gone."""
        connected = self.leader.connected()
        if not (moved := [member for member in connected if member.offer.fellows]):
            return len(connected) >= self._leading.min_workers
        first = min(moved, key=lambda member: member.since)
        late = time.monotonic() - first.since > _FELLOWS * first.offer.heartbeat_interval
        return late or len(connected) >= first.offer.fellows

    def _wait(self) -> None:
        due = (replica.retry_at - time.monotonic() for replica in self.replicas)
        self.leader.news.wait(min([_POLL_SECONDS, *(seconds for seconds in due if seconds > 0)]))
        self.leader.news.clear()

    def _supervise(self, router: Router) -> None:
        try:
            while not router.stopped.done() and not any(m.runner.loss is CLOSED for m in self._serving_meshes()):
                self._decide()
                self._wait()
        except Exception as error:
            log.exception("the leader met a bug")
            router.close(Unavailable(f"the leader stopped: {describe_error(error)}"))

    def _decide(self) -> Router | None:
        for replica in self.replicas:
            self._take_stock(replica)
        workers = self._usable()
        groups = self._arrange(workers)
        self.replicas += map(Replica, range(len(self.replicas), len(groups)))
        for replica, group in zip(self.replicas, groups, strict=True):
            replica.group = group
        for replica in self.replicas:
            self._steer(replica)
        if any(replica.forming or (replica.group and not replica.serving) for replica in self.replicas):
            self._rehearsals.interrupt()
        elif self._leading.rehearse:
            self._rehearsals.tend(self.replicas)
        self._note_seats()
        self._give_up_if_late(workers)
        return self._router

    # What there should be.

    def _usable(self) -> list[Member]:
        """Only a settled worker may change a mesh that serves. One that keeps failing is used only if it is needed."""
        connected = [member for member in self.leader.connected() if not member.draining]
        seated = {
            m for replica in self.replicas for mesh in (replica.serving, replica.forming) if mesh for m in mesh.members
        }
        urgent = not self._serving_meshes() or any(replica.group and not replica.serving for replica in self.replicas)
        usable = [member for member in connected if member in seated or member.settled or (urgent and member.trusted)]
        return usable if self._recipe.assign(usable) else connected

    def _arrange(self, workers: Sequence[Member]) -> list[Group]:
        wanted = self._leading.replicas
        groups = [replica.group for replica in self.replicas]
        return arrange(groups, workers, wanted if isinstance(wanted, int) else None, self._recipe.assign)

    def _without(self, member: Member) -> list[Assignment]:
        groups = self._arrange([other for other in self._usable() if other is not member])
        return [assignment for group in groups if (assignment := self._recipe.assign(group))]

    # The way there.

    def _serving_meshes(self) -> list[Formation]:
        return [replica.serving for replica in self.replicas if replica.serving]

    def _take_stock(self, replica: Replica) -> None:
        if replica.serving and replica.serving.runner.loss not in (None, CLOSED):
            replica.lost_at = time.monotonic()
            replica.retry_at = replica.lost_at + _NEWS_SECONDS
            self._stop(replica, "")
        if not (new := replica.forming) or not (new.loaded or new.runner.loss):
            return
        replica.forming = None
        if not new.runner.loss:
            return self._switch(replica, new)
        loss = self._disband(new, replica.proven, "")
        if loss.failed and loss.failed.invalid and not self._router:
            raise InvalidArgument(loss.reason)
        replica.failed(new, loss.reason)

    def _steer(self, replica: Replica) -> None:
        """Start the mesh that it should have. Where the workers have room for both, the old one serves meanwhile."""
        now, wanted, old = time.monotonic(), self._recipe.assign(replica.group), replica.serving
        if (new := replica.forming) and any(member.draining for member in new.members):
            replica.forming = None
            self._disband(new, [], "a worker is draining")
        if not wanted and old and (len(self._serving_meshes()) > 1 or not any(r.group for r in self.replicas)):
            self._stop(replica, "its workers are draining, or needed elsewhere")
        if not wanted or now < replica.retry_at or (old and old.assignment.seating == wanted.seating):
            return
        if replica.forming or any(_overlap(other.forming, wanted.members) for other in self.replicas):
            return
        cramped = [r for r in self.replicas if r.serving and not r.serving.leaves_room_for(wanted)]
        if old and replica in cramped and set(old.members) <= set(wanted.members) and now < replica.respite_until:
            return
        self._rehearsals.interrupt()
        for other in cramped:
            other.lost_at = now
            self._stop(other, "its workers have no room for the next beside it")
        waiting = not replica.serving and (self._router or any(member.offer.fellows for member in wanted.members))
        replica.forming = self._form(wanted, "hurry" if waiting else "serve")

    def _form(self, assignment: Assignment, purpose: Purpose) -> Formation:
        return Formation(self.leader, self._recipe, self._leading, assignment, purpose)

    def _switch(self, replica: Replica, new: Formation) -> None:
        """Give a mesh that has loaded to the replica's engine, and end those that had its workers."""
        runner, router = new.runner, self._router or self._make_router(new)
        if runner.limits.max_context < router.intake.max_context:  # it was ordered before the first had loaded
            self._disband(new, [], f"it holds a max_context of only {runner.limits.max_context}")
            return
        runner.limits = replace(runner.limits, max_context=router.intake.max_context)
        if replica.engine:
            replica.engine.replace_runner(runner)
        else:
            serving = replace(self._serving, max_queue=None)  # the router counts the queue
            replica.engine = make_engine(self._recipe.options, runner, router.intake, serving)
        old = replica.serving
        replica.formed(new)
        router.refuse(None)
        router.offer(replica.engine, True)
        self._router = router
        with self.leader.changed:
            for member in new.members:
                if member.channel:
                    member.serving_since, member.unreachable = member.serving_since or replica.formed_at, False
        if old:
            self._disband(old, [], "the next is ready")
        for other in self.replicas:
            if other is not replica and _overlap(other.serving, new.members):
                self._stop(other, "another replica has some of its workers")
        log.info(
            "formed %s in %.1f s for replica %d: max_context %d, KV cache of %d tokens",
            *(new, replica.formed_at - new.began, replica.number, runner.limits.max_context, runner.limits.kv_tokens),
        )

    def _make_router(self, first: Formation) -> Router:
        """Requests are admitted under the first mesh's `max_context`, so every later mesh must hold it."""
        options, limits = self._recipe.options, first.runner.limits
        context = limits.max_context
        if not options.max_context:  # a later mesh may not take sliding windows as far beyond the pool
            context = min(context, options.kv_cache_tokens or limits.kv_tokens)  # the latter is rounded up to a page
        self._recipe = replace(self._recipe, options=replace(options, max_context=context))
        return Router(self._intake(context), self._serving.max_queue)

    def _stop(self, replica: Replica, reason: str) -> None:
        assert self._router and replica.engine and replica.serving
        mesh, replica.serving = replica.serving, None
        self._router.offer(replica.engine, False)
        self._disband(mesh, mesh.members, reason)

    def _disband(self, mesh: Formation, proven: list[Member], reason: str) -> Loss:
        """End a mesh for this reason, unless it has ended by itself. Then record whose fault that was.

        `proven` are known to reach each other, so if the processes could not meet, a newcomer is to blame.
        """
        loss = self.leader.end_mesh(mesh.runner, reason)
        log.log(logging.INFO if loss.reason == reason else logging.WARNING, "%s ended: %s", mesh, loss.reason)
        new = []
        if loss.failed and loss.failed.unreachable:
            log.warning(_UNREACHABLE)
            new = [member for member in mesh.members if member not in proven]
        culprits = new if new and loss.culprit not in new else [loss.culprit]
        with self.leader.changed:
            for member in mesh.members:
                if any(member in other.members for other in self._serving_meshes()):
                    continue
                member.stand_down(fault=member in culprits)
                if member in new and member in culprits:
                    member.unreachable = True
                    log.warning("%s is left out unless it is needed; restart it to try again", member)
        return loss

    def _note_seats(self) -> None:
        """For status. A worker's seat in a mesh that serves goes before one in a mesh that forms."""
        meshes = [*(replica.forming for replica in self.replicas if replica.forming), *self._serving_meshes()]
        seats = {
            s.member: (s.layers, pid) for m in meshes for s, pid in zip(m.assignment.seats, m.runner.pids, strict=True)
        }
        for member, (layers, pid) in seats.items():
            member.layers, member.pid = layers, pid

    def _give_up_if_late(self, workers: Sequence[Member]) -> None:
        """Requests wait for any mesh that may yet load, and for `recovery_timeout` if there is none."""
        now, count, wanted = (
            time.monotonic(),
            sum(bool(replica.group) for replica in self.replicas),
            self._leading.replicas,
        )
        complaint = "" if count else self._recipe.why_not(workers)
        if count and isinstance(wanted, int) and count < wanted:
            complaint = f"those that are here make {count} of {wanted} replicas"
        if complaint and complaint != self._complaint:
            log.warning("waiting for more workers: %s", complaint)
        self._complaint = complaint
        if not self._router:
            return
        if any(replica.serving or replica.hopeful for replica in self.replicas):
            self._hopeful_at = now
            if self._router.refusal:
                self._router.refuse(None)
        elif now - self._hopeful_at >= (timeout := self._leading.recovery_timeout):
            reason = next((replica.last_failure for replica in self.replicas if replica.group), complaint)
            self._router.refuse(Unavailable(f"the cluster did not recover within {timeout:g} s: {reason}"))


def _overlap(mesh: Formation | None, members: Sequence[Member]) -> bool:
    return bool(mesh and set(mesh.members) & set(members))
