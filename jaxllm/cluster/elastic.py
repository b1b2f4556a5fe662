"""The policy for workers that come and go: the leader keeps each replica on the best mesh that its workers make.

The leader's process computes nothing and starts no JAX back end. An engine holds its requests' tokens, so it outlives a
mesh: it is given the next one, and recomputes what was running. Meanwhile the router takes its requests to the other
replicas. One thread here makes all the decisions. It never waits for a mesh, but compares again and again what there is
with what there should be, and has `fleet.py` take the next step.
"""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxllm.base.errors import Unavailable
from jaxllm.base.host import is_loopback
from jaxllm.base.options import Options, Serving
from jaxllm.cluster.files import share_model
from jaxllm.cluster.fleet import Fleet
from jaxllm.cluster.forming import Recipe
from jaxllm.cluster.grouping import Group, arrange
from jaxllm.cluster.leader import Leader
from jaxllm.cluster.members import Assignment, Member
from jaxllm.cluster.options import LeaderOptions
from jaxllm.cluster.rehearsal import Rehearsals
from jaxllm.cluster.remote import CLOSED
from jaxllm.cluster.replica import Replica
from jaxllm.engine.router import Router
from jaxllm.mesh.hosts import describe_error
from jaxllm.planning.sizing import check_context
from jaxllm.runner.opening import open_model, open_tokenizer

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_FELLOWS = 2  # heartbeats that a second leader waits for the rest of the first one's workers


class ElasticPolicy:
    def __init__(self, options: Options, leading: LeaderOptions, serving: Serving) -> None:
        self.leader = Leader("worker {!r}")
        self._fleet = Fleet(self.leader, leading, serving)
        self.replicas = self._fleet.replicas
        self._options, self._leading = replace(options, replicas=None), leading  # those of one replica
        self._wanted = None if options.replicas == "auto" else options.replica_count
        self._rehearsals = Rehearsals(self.leader, self._without, partial(self._fleet.form, purpose="rehearse"))
        self._hopeful_at = 0.0  # when a replica last served, or had workers to try
        self._complaint = ""  # the last about too few workers

    def status(self) -> dict[str, Any]:
        """Its fields of a StatusResponse. Any thread may ask."""
        return {"workers": self.leader.status(), "replicas": [replica.status() for replica in self.replicas.copy()]}

    def start(self) -> Router:
        """Return once the first mesh has loaded. A second leader waits here until the workers come to it."""
        leader, leading, opened = self.leader, self._leading, open_model(self._options)
        self._fleet.intake = partial(opened.intake, open_tokenizer(opened))
        check_context(opened.options, opened.config)
        options, leader.shared, digest = share_model(opened)
        self._fleet.recipe = Recipe(options, opened.config, opened.draft_bytes, digest)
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
            while not router.stopped.done() and not any(m.runner.loss is CLOSED for m in self._fleet.serving()):
                self._decide()
                self._wait()
        except Exception as error:
            log.exception("the leader met a bug")
            router.close(Unavailable(f"the leader stopped: {describe_error(error)}"))

    def _decide(self) -> Router | None:
        self._fleet.take_stock()
        workers = self._usable()
        groups = self._arrange(workers)
        self.replicas += map(Replica, range(len(self.replicas), len(groups)))
        for replica, group in zip(self.replicas, groups, strict=True):
            replica.group = group
        for replica in self.replicas:
            self._fleet.steer(replica)
        if not self._fleet.at_rest:
            self._rehearsals.interrupt()
        elif self._leading.rehearse:
            self._rehearsals.tend(self.replicas)
        self._fleet.note_seats()
        self._give_up_if_late(workers)
        return self._fleet.router

    def _usable(self) -> list[Member]:
        """Only a settled worker may change a mesh that serves. One that keeps failing is used only if it is needed."""
        connected = [member for member in self.leader.connected() if not member.draining]
        seated = {
            m for replica in self.replicas for mesh in (replica.serving, replica.forming) if mesh for m in mesh.members
        }
        urgent = not self._fleet.serving() or any(replica.group and not replica.serving for replica in self.replicas)
        usable = [member for member in connected if member in seated or member.settled or (urgent and member.trusted)]
        return usable if self._fleet.recipe.assign(usable) else connected

    def _arrange(self, workers: Sequence[Member]) -> list[Group]:
        groups = [replica.group for replica in self.replicas]
        return arrange(groups, workers, self._wanted, self._fleet.recipe.assign)

    def _without(self, member: Member) -> list[Assignment]:
        groups = self._arrange([other for other in self._usable() if other is not member])
        return [assignment for group in groups if (assignment := self._fleet.recipe.assign(group))]

    def _give_up_if_late(self, workers: Sequence[Member]) -> None:
        """Requests wait for any mesh that may yet load, and for `recovery_timeout` if there is none."""
        now, count, wanted = time.monotonic(), sum(bool(replica.group) for replica in self.replicas), self._wanted
        complaint = "" if count else self._fleet.recipe.why_not(workers)
        if count and wanted and count < wanted:
            complaint = f"those that are here make {count} of {wanted} replicas"
        if complaint and complaint != self._complaint:
            log.warning("waiting for more workers: %s", complaint)
        self._complaint = complaint
        if not (router := self._fleet.router):
            return
        if any(replica.serving or replica.hopeful for replica in self.replicas):
            self._hopeful_at = now
            if router.refusal:
                router.refuse(None)
        elif now - self._hopeful_at >= (timeout := self._leading.recovery_timeout):
            reason = next((replica.last_failure for replica in self.replicas if replica.group), complaint)
            router.refuse(Unavailable(f"the cluster did not recover within {timeout:g} s: {reason}"))
