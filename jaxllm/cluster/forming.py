"""One mesh of workers, from the order to start its runners until it has loaded. That takes a thread of its own."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.cluster.leader import Leader
from jaxllm.cluster.members import Assignment, Member, Seat, assign
from jaxllm.cluster.messages import Build, FreePort, Surveyed
from jaxllm.cluster.options import LeaderOptions
from jaxllm.cluster.remote import Loss
from jaxllm.engine.engine import MeshLost
from jaxllm.mesh.hosts import describe_error
from jaxllm.models.config import ModelConfig

log = logging.getLogger(__name__)

Purpose = Literal["serve", "hurry", "rehearse"]

_MAX_REMEMBERED = 4096


@dataclass(frozen=True)
class Recipe:
    """What every mesh of one leader loads."""

    options: Options
    config: ModelConfig
    draft_bytes: int = 0
    digest: str | None = None  # of the manifest at the model's URL
    context: int | None = None  # that requests are admitted under, once a mesh has loaded
    _known: dict[frozenset, Assignment | str] = field(default_factory=dict, init=False)

    def assign(self, members: Sequence[Member]) -> Assignment | None:
        return None if isinstance(found := self._assign(members), str) else found

    def why_not(self, members: Sequence[Member]) -> str:
        return found if isinstance(found := self._assign(members), str) else ""

    def _assign(self, members: Sequence[Member]) -> Assignment | str:
        """Planning takes time, and the same groups are asked about again and again."""
        key = frozenset((m, m.offer.instance, m.ends, *m.links.copy().items()) for m in members)
        if (found := self._known.get(key)) is None:
            try:
                found = assign(self.config, self.options, members, self.draft_bytes)
            except InvalidArgument as error:
                found = str(error)
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            self._known[key] = found
        return found


class Formation:
    def __init__(
        self, leader: Leader, recipe: Recipe, leading: LeaderOptions, assignment: Assignment, purpose: Purpose
    ) -> None:
        self.assignment, self.purpose, self.members = assignment, purpose, assignment.members
        self.began = time.monotonic()
        self.loaded = False
        self._leader, self._recipe, self._deadline = leader, recipe, self.began + leading.load_timeout
        self._announce()
        self.runner = leader.start_mesh(self.members, leading.load_timeout, leading.step_timeout)
        threading.Thread(target=self._load, name="jaxllm-forming", daemon=True).start()

    def __str__(self) -> str:
        return f"mesh {self.assignment.options.mesh}"

    def seats_and_pids(self) -> Iterator[tuple[Seat, int]]:
        return zip(self.assignment.seats, self.runner.pids, strict=True)

    def leaves_room_for(self, assignment: Assignment, serving: bool = False) -> bool:
        """Whether the workers that the two have in common can load that one, or serve it, while this one serves."""
        held = {seat.member: seat for seat in self.assignment.seats}
        return all(self._both_fit(held[s.member], s, serving) for s in assignment.seats if s.member in held)

    def _both_fit(self, old: Seat, new: Seat, serving: bool) -> bool:
        """Slices that are mapped from the disk need no memory until they serve, and nor does a native KV pool."""
        hardware, tokens = old.member.hardware, self.runner.limits.kv_tokens
        needed = old.weights + old.kv_per_token * tokens
        needed += new.weights * (serving or old.weights + new.weights > hardware.disk)
        needed += new.kv_per_token * tokens * (serving or self.runner.description.kernels != "native")
        return hardware.platform == "cpu" and needed <= sum(hardware.memories)  # one process takes a whole accelerator

    def _announce(self) -> None:
        held = ", ".join(f"{s.member.name!r} has layers {s.layers[0]} to {s.layers[-1]}" for s in self.assignment.seats)
        log.info("%s %s: %s", "rehearsing" if self.purpose == "rehearse" else "forming", self, held)

    def _load(self) -> None:
        """Once every worker's child process is up, tell each what to load and where to meet the others.

        Workers that have not met before first measure their links.
        """
        try:
            port = self.runner.hear_all(FreePort)[0].port
            self._leader.notify()  # the runners' process ids are known
            if self.assignment.unsurveyed:
                self._order(port, survey=True)
                self._weigh_links(self.runner.hear_all(Surveyed))
            self._order(port, survey=False)
            self.runner.await_ready()
            self.loaded = True
        except MeshLost:
            pass
        except Exception as error:
            log.exception("the leader met a bug")
            self.runner.lose(Loss(describe_error(error), crash=False))
        self._leader.notify()

    def _order(self, port: int, survey: bool) -> None:
        seats = self.assignment.seats
        host, devices = seats[0].address, tuple(seat.devices for seat in seats)
        coordinator = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        # Workers tokenize nothing, and get adapters from here, so they need not see the URL of either.
        sent = replace(self.assignment.options, tokenizer=None, chat_template=None, adapter=None, adapters=None)
        options = asdict(sent)
        options["max_context"] = self._recipe.context or options["max_context"]
        options["layers"] = (layers := options["layers"]) and f"{layers.start}:{layers.stop}"
        rest = devices, self._recipe.digest, max(self._deadline - time.monotonic(), 0), survey, self.purpose
        for index, seat in enumerate(seats):
            code = self._recipe.config.code_checksum
            self.runner.send(index, Build(options, self._leader.shared, coordinator, seat.address, index, *rest, code))

    def _weigh_links(self, reports: list[Surveyed]) -> None:
        with self._leader.changed:
            for index, (member, report) in enumerate(zip(self.members, reports, strict=True)):
                for process, other in enumerate(self.members):
                    if link := report.links.get(process):
                        member.links[other.name] = link
                        if process > index:
                            log.info("the link between %r and %r has %s", member.name, other.name, link)
        before, after = self.assignment, self._recipe.assign(self.members)
        if after and after.options != before.options and after.seating == before.seating:
            self.assignment = after
            self._announce()
