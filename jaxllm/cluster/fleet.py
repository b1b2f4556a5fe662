"""A leader's replicas, and the steps that take each from the mesh that it has to the one that it should have.

A mesh *forms*, then *serves*, and then, if it is not lost, *leaves*: it runs on while its engine passes the requests to
the others. Where their workers have room, those stages of one mesh and the next overlap, and no stream pauses.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Serving
from jaxllm.cluster.forming import Formation, Purpose, Recipe
from jaxllm.cluster.leader import Leader
from jaxllm.cluster.members import Assignment, Member
from jaxllm.cluster.options import LeaderOptions
from jaxllm.cluster.remote import CLOSED, Loss
from jaxllm.cluster.replica import Replica
from jaxllm.engine.engine import Engine
from jaxllm.engine.intake import Intake
from jaxllm.engine.router import Router
from jaxllm.runner.startup import make_engine

log = logging.getLogger(__name__)

_NEWS_SECONDS = 0.03  # for the death of a worker to show, after that of its runner
_UNREACHABLE = "the workers could not all reach each other: check firewalls and --advertise-host"


class _Leaving(NamedTuple):
    engine: Engine
    reason: str


class Fleet:
    """Only the policy's thread calls it."""

    recipe: Recipe
    intake: Callable[[int], Intake]  # for a max_context

    def __init__(self, leader: Leader, leading: LeaderOptions, serving: Serving) -> None:
        self.replicas: list[Replica] = []
        self.router: Router | None = None  # once a mesh has loaded
        self._leader, self._leading, self._serving = leader, leading, serving
        self._leaving: dict[Formation, _Leaving] = {}

    @property
    def at_rest(self) -> bool:
        return not self._leaving and not any(r.forming or (r.group and not r.serving) for r in self.replicas)

    def serving(self) -> list[Formation]:
        return [replica.serving for replica in self.replicas if replica.serving]

    def form(self, assignment: Assignment, purpose: Purpose) -> Formation:
        return Formation(self._leader, self.recipe, self._leading, assignment, purpose)

    def take_stock(self) -> None:
        """Deal with the meshes that have been lost, have loaded, or have no requests left."""
        for replica in self.replicas:
            if replica.serving and replica.serving.runner.loss not in (None, CLOSED):
                self._stop(replica, "")
                replica.retry_at = time.monotonic() + _NEWS_SECONDS
            if (new := replica.forming) and (new.loaded or new.runner.loss):
                self._fail(replica, new) if new.runner.loss else self._switch(replica, new)
                replica.forming = None
        for mesh, leaving in list(self._leaving.items()):
            if mesh.runner.loss or not leaving.engine.busy:
                self._end_leaving(mesh)

    def steer(self, replica: Replica) -> None:
        """Start the mesh that its group should have."""
        now, wanted, old = time.monotonic(), self.recipe.assign(replica.group), replica.serving
        if (new := replica.forming) and any(member.draining for member in new.members):
            replica.forming = None
            self._disband(new, [], "a worker is draining")
        draining = old and any(member.draining for member in old.members)
        if old and not wanted and len(self.serving()) > 1:
            self._retire(replica, "its workers are draining, or needed elsewhere")
        elif draining and not any(other.group for other in self.replicas):
            self._stop(replica, "a worker that the model needs is draining")
        if not wanted or (old and old.assignment.seating == wanted.seating):
            return
        busy = [other.forming for other in self.replicas] + list(self._leaving if old else ())
        if replica.forming or now < replica.retry_at or any(_overlap(mesh, wanted.members) for mesh in busy):
            return
        cramped = [other for other in self.replicas if other.serving and not other.serving.leaves_room_for(wanted)]
        if draining and not replica.hopeful and replica not in cramped:  # the old mesh may be what is in the way
            cramped.append(replica)
        if old and replica in cramped and set(old.members) <= set(wanted.members) and now < replica.respite_until:
            return
        for other in cramped:
            self._stop(other, "its workers have no room for the next beside it")
        self._make_room(wanted, serving=False)
        waiting = not replica.serving and (self.router or any(member.offer.fellows for member in wanted.members))
        replica.forming = self.form(wanted, "hurry" if waiting else "serve")

    def note_seats(self) -> None:
        """For status. A worker's seat in a mesh that serves goes before any other."""
        meshes = [*self._leaving, *(replica.forming for replica in self.replicas if replica.forming), *self.serving()]
        seats = {seat.member: (seat.layers, pid) for mesh in meshes for seat, pid in mesh.seats_and_pids()}
        for member, (layers, pid) in seats.items():
            member.layers, member.pid = layers, pid

    def _fail(self, replica: Replica, mesh: Formation) -> None:
        """Only the first mesh may fail for good, over a wrong model or option."""
        loss = self._disband(mesh, replica.proven, "")
        if loss.failed and loss.failed.invalid and not self.router:
            raise InvalidArgument(loss.reason)
        replica.failed(mesh, loss.reason)

    def _switch(self, replica: Replica, new: Formation) -> None:
        """Give a mesh that has loaded to an engine, and retire those that had its workers."""
        runner, router = new.runner, self.router or self._make_router(new)
        if runner.limits.max_context < router.intake.max_context:  # it was ordered before the first had loaded
            self._disband(new, [], f"it holds a max_context of only {runner.limits.max_context}")
            return
        runner.limits = replace(runner.limits, max_context=router.intake.max_context)
        engine = self._engine_for(replica, new, router)
        router.refuse(None)
        router.offer(engine, True)
        self.router = router
        for other in self.replicas:
            if other.serving and (other is replica or _overlap(other.serving, new.members)):
                self._retire(other, "the next is ready")
        replica.formed(new, engine)
        with self._leader.changed:
            for member in new.members:
                if member.channel:
                    member.serving_since, member.unreachable = member.serving_since or replica.formed_at, False
        self._make_room(new.assignment, serving=True)
        log.info(
            "formed %s in %.1f s for replica %d: max_context %d, KV cache of %d tokens",
            *(new, replica.formed_at - new.began, replica.number, runner.limits.max_context, runner.limits.kv_tokens),
        )

    def _engine_for(self, replica: Replica, mesh: Formation, router: Router) -> Engine:
        """One of the replica's that has no mesh. The latest goes first, as requests may be waiting there."""
        taken = [leaving.engine for leaving in self._leaving.values()] + replica.engines[-1:] * bool(replica.serving)
        if engine := next((engine for engine in reversed(replica.engines) if engine not in taken), None):
            engine.replace_runner(mesh.runner)
            return engine
        serving = replace(self._serving, max_queue=None)  # the router counts the queue
        return make_engine(self.recipe.options, mesh.runner, router.intake, serving)

    def _make_router(self, first: Formation) -> Router:
        """Requests are admitted under the first mesh's `max_context`, so every later mesh must hold it.

        The planner leaves more memory free than a runner does. It is asked for no more than it saw room for in this
        mesh, or it would refuse these very workers.
        """
        options, limits = self.recipe.options, first.runner.limits
        context = limits.max_context
        if not options.max_context:  # a later mesh may not take sliding windows as far beyond the pool
            context = min(context, options.kv_cache_tokens or limits.kv_tokens)  # the latter is rounded up to a page
        planned = options.max_context or min(context, first.assignment.kv_tokens)
        self.recipe = replace(self.recipe, options=replace(options, max_context=planned), context=context)
        return Router(self.intake(context), self._serving.max_queue)

    def _retire(self, replica: Replica, reason: str) -> Formation:
        assert self.router and replica.serving
        mesh, engine, replica.serving = replica.serving, replica.engines[-1], None
        self.router.offer(engine, False)
        engine.retire()
        self._leaving[mesh] = _Leaving(engine, reason)
        return mesh

    def _stop(self, replica: Replica, reason: str) -> None:
        replica.lost_at = time.monotonic()
        self._end_leaving(self._retire(replica, reason))

    def _make_room(self, assignment: Assignment, serving: bool) -> None:
        for mesh in [mesh for mesh in self._leaving if not mesh.leaves_room_for(assignment, serving)]:
            self._end_leaving(mesh)

    def _end_leaving(self, mesh: Formation) -> None:
        self._disband(mesh, mesh.members, self._leaving.pop(mesh).reason)

    def _disband(self, mesh: Formation, proven: list[Member], reason: str) -> Loss:
        """End a mesh for this reason, unless it has ended by itself. Then record whose fault that was.

        `proven` are known to reach each other, so if the processes could not meet, a newcomer is to blame.
        """
        loss = self._leader.end_mesh(mesh.runner, reason)
        log.log(logging.INFO if loss.reason == reason else logging.WARNING, "%s ended: %s", mesh, loss.reason)
        new = []
        if loss.failed and loss.failed.unreachable:
            log.warning(_UNREACHABLE)
            new = [member for member in mesh.members if member not in proven]
        culprits = new if new and loss.culprit not in new else [loss.culprit]
        serving = [member for other in self.serving() for member in other.members]
        if loss.reason != reason and set(serving) & set(mesh.members) and loss.culprit in (None, *serving):
            culprits += mesh.members  # so the newcomers wait longer each time, before they disturb those that serve
        with self._leader.changed:
            for member in mesh.members:
                if member in serving:
                    continue
                member.stand_down(fault=member in culprits)
                if member in new and member in culprits:
                    member.unreachable = True
                    log.warning("%s is left out unless it is needed; restart it to try again", member)
        return loss


def _overlap(mesh: Formation | None, members: Sequence[Member]) -> bool:
    return bool(mesh and set(mesh.members) & set(members))
