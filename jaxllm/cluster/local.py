"""A server's replicas on its own devices, with no workers."""

from dataclasses import asdict
from typing import Any

from jaxllm.base.options import Options, Serving
from jaxllm.engine.engine import Engine
from jaxllm.engine.router import Router, Served
from jaxllm.runner.startup import start_engine


class LocalReplicas:
    def __init__(self, options: Options, serving: Serving) -> None:
        self._options, self._serving = options, serving
        self._replicas: list[Engine] = []

    def start(self) -> Served:
        served = start_engine(self._options, self._serving)
        self._replicas = served.engines if isinstance(served, Router) else []
        return served

    def status(self) -> dict[str, Any]:
        """Its fields of a StatusResponse. Any thread may ask."""
        replicas = [
            {
                "number": number,
                "state": "serving",
                "mesh": engine.runner.description.mesh,
                "load": asdict(engine.load()),
            }
            for number, engine in enumerate(self._replicas)
        ]
        return {"replicas": replicas}
