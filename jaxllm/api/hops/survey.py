"""Asking a server what it holds, which model it is of, and how quick it is."""

import logging
import time
from dataclasses import replace

import numpy as np

from jaxllm.api.hops.routes import Peer
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc import wire_arrays
from jaxllm.api.rpc.connection import Connection
from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.engine.passes import Pass

log = logging.getLogger(__name__)

_PATIENCE = 5.0  # seconds for each answer
_TRIES, _ENOUGH = 3, 1.0  # timings to take the best of, unless they add up to so many seconds
_EVIDENCE = ("weights", "revision")  # how those facts start that tell a fine-tune from its base


def ask_status(connection: Connection) -> pb.StatusResponse:
    with connection.translating_errors(_PATIENCE):
        return connection.start("Status", pb.StatusRequest(identity=True), _PATIENCE).result()


def measure(address: str, connection: Connection, status: pb.StatusResponse) -> Peer:
    """Time one token through none of its layers, and through all of them."""
    runtime, layers = status.runtime, range(status.runtime.first_layer, status.runtime.stop_layer)
    context = min(runtime.max_context, status.load.kv_tokens or runtime.max_context)
    peer = Peer(address, connection.only_to(status.instance), layers, runtime, context, instance=status.instance)
    x = np.ones((1, runtime.hidden_size), np.float32) if layers.start else np.zeros(1, np.int32)
    none, every = (_seconds(peer.connection, Pass(x, own)) for own in (layers[:0], layers))
    return replace(peer, hop_seconds=none, layer_seconds=max(every - none, 0) / len(layers))


def _seconds(connection: Connection, one: Pass) -> float:
    """One that is too busy to answer counts as slow."""
    request, times = wire_arrays.pack_forward(one), list[float]()
    while len(times) < _TRIES and sum(times) < _ENOUGH:
        began = time.perf_counter()
        try:
            with connection.translating_errors():
                connection.start("Forward", request, _PATIENCE).result()
        except JaxllmError:
            return _PATIENCE
        times.append(time.perf_counter() - began)
    return min(times)


class Identity:
    """All that the servers so far have said of the chain's model."""

    def __init__(self) -> None:
        self._facts: dict[str, tuple[str, str]] = {}  # the value, and who gave it

    def admit(self, address: str, status: pb.StatusResponse) -> None:
        facts, who = dict(status.identity.facts), f"{address} ({status.model})"
        if not status.instance:
            raise InvalidArgument(f"{who} runs jaxllm {status.version}, which is too old for a chain; upgrade it")
        if not facts:
            raise InvalidArgument(f"{who} cannot tell what its model is; its log has the reason")
        shared = sorted(facts.keys() & self._facts.keys())
        for name in shared:
            value, witness = self._facts[name]
            if facts[name] != value:
                raise InvalidArgument(
                    f"{who} has another model or revision than {'it had' if witness == who else witness}: "
                    f"its {name} is {facts[name]}, not {value}; start all servers of a chain from the same files",
                    code="other_model",
                )
        if self._facts and not any(name.startswith(_EVIDENCE) for name in shared):
            log.warning("%s has no weights or revision in common with the other servers, to compare", who)
        self._facts = {name: (value, who) for name, value in facts.items()} | self._facts
