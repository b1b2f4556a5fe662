"""What compiled programs take of an accelerator's memory, as the compiler reports it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from jaxllm.base.exhaustion import lower, smaller_weights
from jaxllm.engine.step import Description, Limits
from jaxllm.mesh.devices import free_in_one_piece, has_own_memory


@dataclass(frozen=True)
class Needs:
    """Bytes on one device, beside the weights and adapters."""

    state: int  # the KV pool and the rest of what is donated, with any padding to the device's tiles
    scratch: int  # while steps run; 0 if the compiler does not tell

    def __add__(self, other: "Needs") -> "Needs":
        return Needs(self.state + other.state, self.scratch + other.scratch)


def needs_of(programs: Iterable[Any], state: Any, sent: Any, depth: int) -> Needs:
    """Programs run one at a time, but each of the `depth` steps in flight holds what it was `sent` and its results."""
    reports = [report for program in programs if (report := program.memory_analysis())]
    results = max((r.output_size_in_bytes - r.alias_size_in_bytes for r in reports), default=0)
    temporary = max((r.temp_size_in_bytes for r in reports), default=0)
    code = sum(r.generated_code_size_in_bytes for r in reports)
    held = max([device_bytes(state), *(r.alias_size_in_bytes for r in reports)])
    return Needs(held, temporary + code + depth * (device_bytes(sent) + results) if reports else 0)


def has_room_for(program: Any, mesh: Mesh) -> bool:
    return not has_own_memory(mesh) or needs_of([program], (), (), 1).scratch <= free_in_one_piece(mesh)


def device_bytes(arrays: Any) -> int:
    """On one device."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def ways_out(limits: Limits, description: Description) -> Iterator[str]:
    """For a runner that has too little memory. Nothing is worded until it is asked for."""
    sizes = {"kv_cache_tokens": limits.kv_tokens}
    sizes |= {name: getattr(limits, name) for name in ("max_step_tokens", "max_running", "max_context")}
    sizes |= {"max_adapters": limits.adapters, "max_adapter_rank": limits.adapter_rank}
    yield from (*lower(sizes), *smaller_weights(description.quantize))
