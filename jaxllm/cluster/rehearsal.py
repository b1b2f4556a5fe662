"""Forms, one at a time, the meshes that would follow the loss of a worker, and ends each as soon as it has loaded.

That leaves their packed slices and compiled programs on the workers' disks, which is most of what a recovery waits for.
"""

import logging
import time
from collections.abc import Callable, Hashable, Iterator, Sequence

from jaxllm.cluster.forming import Formation
from jaxllm.cluster.leader import Leader
from jaxllm.cluster.members import Assignment, Member
from jaxllm.cluster.replica import Replica

log = logging.getLogger(__name__)

# In a larger replica, only the losses of the first and the last worker are rehearsed. Among like workers those two give
# each one both of the places that it can come to have.
MAX_EACH = 4
BUSY = 10  # heartbeats for which a new mesh that is never idle is left alone
_MAX_REMEMBERED = 16  # for each worker, roughly what its disk still holds


class Rehearsals:
    def __init__(
        self,
        leader: Leader,
        without: Callable[[Member], Sequence[Assignment]],
        form: Callable[[Assignment], Formation],
    ) -> None:
        """`without` gives the meshes that there would be without a worker."""
        self._leader, self._without, self._form = leader, without, form
        self._current: Formation | None = None
        self._done: dict[Hashable, None] = {}  # oldest first

    def tend(self, replicas: Sequence[Replica]) -> None:
        """Call it again and again while no mesh is forming."""
        if current := self._current:
            if not (current.loaded or current.runner.loss):
                return
            loss = self._leader.end_mesh(current.runner, "it was rehearsed")
            if current.loaded:
                log.info("rehearsed %s in %.1f s", current, time.monotonic() - current.began)
            else:  # it is not tried again, as nothing depends on it
                log.warning("cannot rehearse %s: %s", current, loss.reason)
            self._current = None
            self._remember(current.assignment)
        meshes = [replica.serving for replica in replicas if replica.serving]
        for replica in replicas:
            if replica.rehearsed or not (mesh := replica.serving) or mesh.runner.compiling:
                continue
            self._remember(mesh.assignment)
            due = next((each for each in self._due(mesh) if all(m.leaves_room_for(each) for m in meshes)), None)
            replica.rehearsed = due is None
            idle = not any(engine.busy for other in replicas for engine in other.engines)
            age = (time.monotonic() - replica.formed_at) / mesh.members[0].offer.heartbeat_interval
            if due and (idle or age > BUSY):
                self._current = self._form(due)
                return

    def interrupt(self) -> None:
        """A real mesh needs the workers."""
        if self._current:
            self._leader.end_mesh(self._current.runner, "a real mesh is forming")
            self._current = None

    def _due(self, mesh: Formation) -> Iterator[Assignment]:
        members = mesh.members
        for member in members if len(members) <= MAX_EACH else (members[0], members[-1]):
            yield from (each for each in self._without(member) if _key(each) not in self._done)

    def _remember(self, assignment: Assignment) -> None:
        self._done.pop(key := _key(assignment), None)
        self._done[key] = None
        while len(self._done) > _MAX_REMEMBERED * (len(self._leader.connected()) + 1):
            del self._done[next(iter(self._done))]


def _key(assignment: Assignment) -> Hashable:
    options = assignment.options
    return options.mesh, options.stage_layers, tuple(member.offer.instance for member in assignment.members)
