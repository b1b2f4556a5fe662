"""Forward and backward passes along a route. Servers keep nothing of them, so a failed hop is just run elsewhere."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxllm.api.hops.routes import Hop
from jaxllm.api.hops.trip import Trip
from jaxllm.api.rpc import wire_arrays
from jaxllm.base.errors import JaxllmError
from jaxllm.engine.passes import Pass


def pass_for(hop: Hop, whole: Pass, x: np.ndarray, grad: np.ndarray | None = None) -> Pass:
    """A hop's part of a pass."""
    return replace(whole, x=x, layers=None if whole.head else hop.layers, grad=grad)


def own_copy(x: np.ndarray) -> np.ndarray:
    """Hidden states become float32, which servers then answer in, so that nothing is rounded between hops."""
    with np.errstate(over="ignore"):
        return x.astype(np.int64 if x.dtype.kind in "iu" else np.float32)


def joined(before: list[np.ndarray], outputs: list[np.ndarray], whole: Pass) -> list[np.ndarray]:
    """With `all_layers`, each hop's first output is the last of the hop before."""
    return before[:-1] + outputs if whole.all_layers else outputs


def run_pass(whole: Pass, trip: Trip) -> list[np.ndarray]:
    trip.start_clock()
    count, whole = len(trip.all_layers), replace(whole, adapter=whole.adapter and trip.exactly(whole.adapter))
    route = trip.route(range(count, count) if whole.head else whole.layers)
    if whole.grad is None:
        return _forward(trip, route, whole, own_copy(whole.x))
    return [_backward(trip, route, whole, own_copy(whole.x), whole.grad)]


def call_any(trip: Trip, layers: range, method: str, request: Any) -> Any:
    """At the last server of a route for these layers."""
    trip.start_clock()
    hop = trip.route(layers)[-1]
    while True:
        try:
            return trip.call(hop, method, request)
        except JaxllmError as error:
            hop = trip.detour(hop, error)[-1]


def _forward(trip: Trip, route: list[Hop], whole: Pass, x: np.ndarray) -> list[np.ndarray]:
    outputs, route = [x], route.copy()
    while route:
        try:
            reply = trip.call(route[0], "Forward", wire_arrays.pack_forward(pass_for(route[0], whole, outputs[-1])))
        except JaxllmError as error:
            route[:1] = trip.detour(route[0], error)
        else:
            outputs, route = joined(outputs, wire_arrays.unpack_arrays(reply), whole), route[1:]
            trip.progressed()
    return outputs


def _backward(trip: Trip, route: list[Hop], whole: Pass, x: np.ndarray, grad: np.ndarray) -> np.ndarray:
    """Each hop needs its own input, so all but the last first run forward."""
    inputs, route = [x], route.copy()
    while route:
        hop = route[index := len(inputs) - 1]
        try:
            if index < len(route) - 1:
                reply = trip.call(hop, "Forward", wire_arrays.pack_forward(pass_for(hop, whole, inputs[-1])))
                inputs += wire_arrays.unpack_arrays(reply)
            else:
                reply = trip.call(hop, "Backward", wire_arrays.pack_backward(pass_for(hop, whole, inputs[-1], grad)))
                (grad,), inputs, route = wire_arrays.unpack_arrays(reply), inputs[:-1], route[:-1]
                trip.progressed()
        except JaxllmError as error:
            route[index : index + 1] = trip.detour(hop, error)
    return grad
