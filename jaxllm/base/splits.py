"""The options that say how a model is divided: a range of layers, and partition rules over one table of defaults."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.mesh_shape import STAGE, TENSOR

Rules = Mapping[str, str | None]

# Logical axis -> the mesh axis that divides it. An axis that is not listed is whole on every device.
RULES: Rules = {
    "layers": STAGE,
    "ends": STAGE,  # what the first stage holds before the layers, and the last stage after them
    "heads": TENSOR,
    "head_count": TENSOR,  # the same heads, with one entry for each
    "kv_heads": TENSOR,
    "mlp": TENSOR,
    "experts": None,  # the shard plan divides this or the next
    "expert_mlp": None,
    "vocab": TENSOR,
    "positions": None,
    "hidden": None,
    "embedding": None,
    "head_dim": None,
    "router": None,
    "pages": None,
}
DIVISIBLE = ("heads", "kv_heads", "mlp", "experts", "expert_mlp", "vocab", "positions")  # among a stage's devices
TWINS = (("layers", "ends"), ("heads", "head_count"))  # a rule for one is a rule for both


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
    """As pairs, since options are hashed. An axis that is kept whole may be an architecture's own."""
    if isinstance(value, list | tuple) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        value = {str(axis): rule for axis, rule in value}
    if not isinstance(value, Mapping) or not all(isinstance(axis, str) for axis in value):
        raise refuse(name, 'a mapping such as {"heads": None, "mlp": "tensor"}', value)
    rules = {axis: _check_rule(name, axis, rule) for axis, rule in value.items()}
    for one, other in TWINS:
        if one in rules and other in rules and rules[one] != rules[other]:
            raise InvalidArgument(f"{name} has different rules for {one} and {other}, which go together; give one")
    if rules.get("kv_heads") and not settled(rules)["heads"]:
        raise InvalidArgument(
            f"{name} divides kv_heads but keeps heads whole, and a head needs its keys and values on its own device; "
            "divide both, or leave kv_heads out"
        )
    if rules.get("experts") and rules.get("expert_mlp"):
        raise InvalidArgument(f"{name} divides both experts and expert_mlp over the same devices; choose one")
    return tuple(sorted(rules.items()))


def settled(given: Rules) -> dict[str, str | None]:
    """The defaults, with a user's rules over them, and what follows from those."""
    rules = {**RULES, **given}
    for one, other in TWINS:
        rules[one] = rules[other] = given.get(one, rules[other])
    if not rules["heads"]:
        rules["kv_heads"] = None
    return rules


def check_axes(axes: Iterable[str], own: Iterable[str] = ()) -> None:
    """Of a user's rules. `own` are the model's."""
    known = list(dict.fromkeys([*RULES, *own]))
    for axis in axes:
        if axis not in known:
            close = difflib.get_close_matches(axis[:100], known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"those that can be divided are {', '.join(DIVISIBLE)}"
            raise InvalidArgument(
                f"partition_rules cannot set the axis {reprlib.repr(axis)}; {hint}", param="partition_rules"
            )


def _check_rule(name: str, axis: str, rule: Any) -> str | None:
    if rule is None or (isinstance(rule, str) and rule.lower() in ("none", "null")):  # TOML has no null
        return None
    check_axes([axis])
    allowed = [STAGE] if RULES[axis] == STAGE else [TENSOR, "model"] if axis in DIVISIBLE or RULES[axis] else []
    if not isinstance(rule, str) or rule not in allowed:
        expected = f"{allowed[0]!r} or None (null)" if allowed else "None (null), as every device needs all of it"
        raise refuse(f"{axis} in {name}", expected, rule)
    return allowed[0]
