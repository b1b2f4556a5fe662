"""One of a leader's replicas: its workers, its meshes and its engines, and the record of its losses."""

import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from jaxllm.cluster.forming import Formation
from jaxllm.cluster.members import Member
from jaxllm.engine.engine import Engine
from jaxllm.engine.router import total_load

ATTEMPTS = 3  # at a mesh of the same workers, before requests may be failed
_MAX_RETRY_SECONDS = _MAX_RESPITE_SECONDS = 30


@dataclass(eq=False)
class Replica:
    number: int
    group: list[Member] = field(default_factory=list)  # the workers that it should have
    engines: list[Engine] = field(default_factory=list)  # the last is its mesh's; another serves a mesh that leaves
    serving: Formation | None = None
    forming: Formation | None = None
    proven: list[Member] = field(default_factory=list)  # of its last mesh, and so known to reach each other
    formed_at: float = 0.0
    respite_until: float = 0.0  # a mesh serves for as long as it took to form, before it is ended for a newcomer
    rehearsed: bool = False
    # Since its last mesh formed:
    failures: Counter[frozenset[Member]] = field(default_factory=Counter)
    last_failure: str = ""
    retry_at: float = 0.0
    lost_at: float | None = None
    # Since the leader started:
    meshes: int = 0
    recoveries: int = 0
    paused_seconds: float = 0.0
    last_pause_seconds: float = 0.0

    @property
    def hopeful(self) -> bool:
        """Whether it has workers that have not failed to load time after time."""
        return bool(self.group) and self.failures[frozenset(self.group)] < ATTEMPTS

    def failed(self, formation: Formation, reason: str) -> None:
        self.retry_at = time.monotonic() + min(0.25 * (2 ** min(self.failures.total(), 10) - 1), _MAX_RETRY_SECONDS)
        self.failures[frozenset(formation.members)] += 1
        self.last_failure = reason

    def formed(self, formation: Formation, engine: Engine) -> None:
        self.engines = [*(other for other in self.engines if other is not engine), engine]
        self.serving, self.proven, self.formed_at = formation, formation.members, time.monotonic()
        self.respite_until = self.formed_at + min(self.formed_at - formation.began, _MAX_RESPITE_SECONDS)
        self.failures.clear()
        self.meshes, self.rehearsed = self.meshes + 1, False
        if self.lost_at is not None:
            self.recoveries, self.last_pause_seconds = self.recoveries + 1, self.formed_at - self.lost_at
            self.paused_seconds, self.lost_at = self.paused_seconds + self.last_pause_seconds, None

    def status(self) -> dict[str, Any]:
        """The fields of a Replica message. Any thread may ask."""
        serving, lost_at, mesh = self.serving, self.lost_at, self.serving or self.forming
        status = {
            "number": self.number,
            "state": "serving" if serving else "forming" if mesh else "waiting",
            "mesh": mesh.assignment.options.mesh if mesh else "",
            "workers": [member.name for member in mesh.members] if mesh else [],
            "meshes": self.meshes,
            "recoveries": self.recoveries,
            "paused_seconds": self.paused_seconds + (0 if lost_at is None else time.monotonic() - lost_at),
            "last_pause_seconds": self.last_pause_seconds,
            "rehearsed": self.rehearsed and bool(serving),
        }
        if engines := self.engines:
            status["load"] = asdict(total_load(engines, engines[-1:] if serving else []))
        return status | {"moved_requests": sum(engine.moved for engine in engines)}
