"""`Chain.session`: a relay for each range of layers that the caller runs."""

import threading
from dataclasses import replace

import numpy as np

from jaxllm.api.hops.passes import own_copy, run_pass
from jaxllm.api.hops.relay import Relay
from jaxllm.api.hops.trip import Trip
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.passes import Pass


class ChainSession:
    def __init__(self, trip: Trip, timeout: float, idle_timeout: float) -> None:
        self._trip, self._opening = trip, pb.SessionRequest(timeout=timeout, idle_timeout=idle_timeout)
        self._relays: dict[range, tuple[Relay, tuple[int, ...]]] = {}  # each with the shape of one token's input

    def run(self, one: Pass) -> list[np.ndarray]:
        layers = self._trip.all_layers if one.layers is None else one.layers
        if not layers:
            return run_pass(one, self._trip)
        self._trip.start_clock()
        relay, shape = self._relays.get(layers) or (self._open(layers), one.x.shape[1:])
        if one.x.shape[1:] != shape:
            raise InvalidArgument(
                f"x has the shape {list(one.x.shape)}, but these layers have had {'hidden states' if shape else 'ids'}"
                f" {['tokens', *shape]} in this session of a chain; keep to one kind, with embed() for ids"
            )
        one = replace(one, adapter=one.adapter and self._trip.exactly(one.adapter))
        timer = threading.Timer(self._trip.seconds_left or 0, self._trip.hang_up)  # a deadline would end the sessions
        try:
            if self._trip.seconds_left is not None:
                timer.start()
            outputs = relay.run(replace(one, x=own_copy(one.x)))  # the caller may change its arrays before a replay
        finally:
            timer.cancel()
        self._relays[layers] = relay, shape
        return [output.copy() for output in outputs]

    def close(self) -> None:
        self._trip.cancel()
        for relay, _ in self._relays.values():
            relay.close()

    def _open(self, layers: range) -> Relay:
        for other in self._relays:
            if other.start < layers.stop and layers.start < other.stop:
                raise InvalidArgument(
                    f"layers is {layers}, but this session has run {other}; "
                    "in a chain, a session's ranges must be the same or apart",
                    param="layers",
                )
        return Relay(self._trip, self._trip.route(layers), self._opening)
