"""Checks of the options that say how a model is divided. What depends on the model is checked by the shard plan."""

import re
from collections.abc import Mapping
from typing import Any

from jaxllm.base.declare import one_of, refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.mesh_shape import TENSOR


def check_layers(name: str, value: Any) -> range:
    match = re.fullmatch(r"\s*(\d{1,9}):(\d{1,9})\s*", value) if isinstance(value, str) else None
    layers = range(*map(int, match.groups())) if match else value
    if not isinstance(layers, range) or layers.step != 1 or not 0 <= layers.start < layers.stop < 2**31:
        raise refuse(name, "FIRST:STOP, such as 0:15 for the first 15 layers", value)
    return layers


def held_layers(layers: range | None, depth: int) -> range:
    """Those that the option `layers` leaves of a model that has `depth`."""
    if layers and layers.stop > depth:
        raise InvalidArgument(
            f"layers is {layers.start}:{layers.stop}, but the model has {depth} layers; give a range within 0:{depth}",
            param="layers",
        )
    return layers or range(depth)


def check_rules(name: str, value: Any) -> tuple[tuple[str, str | None], ...]:
    """As pairs, since options are hashed."""
    if isinstance(value, list | tuple) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        value = {str(axis): rule for axis, rule in value}
    if not isinstance(value, Mapping):
        raise refuse(name, 'a mapping such as {"experts": "tensor"}', value)
    rules = {one_of("experts", "expert_mlp")(f"each axis of {name}", axis): rule for axis, rule in value.items()}
    for axis, rule in rules.items():
        if not (rule is None or (isinstance(rule, str) and rule == TENSOR)):
            raise refuse(f"{axis} in {name}", f"{TENSOR!r} or None (null)", rule)
    if rules.get("experts") and rules.get("expert_mlp"):
        raise InvalidArgument(f"{name} divides both experts and expert_mlp over the same devices; choose one")
    return tuple(sorted(rules.items()))
