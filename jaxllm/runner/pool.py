"""Sizes the KV pool, and makes the runner that holds it.

A pool's size is part of every program, and changes what the compiler makes of them. So on an accelerator the programs
are compiled first, for a size that comes from an estimate of their scratch space, while the compiler's trial runs have
the free memory to themselves. The pool is made only when the compiler's own figures show that both fit. If they do not,
the programs are compiled again for a smaller one.
"""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from jaxllm.base.errors import OutOfMemory
from jaxllm.base.exhaustion import either, lower, more_memory, naming_exhaustion
from jaxllm.base.options import Options
from jaxllm.base.sizes import format_size
from jaxllm.engine.step import ONE_TABLE, PAGE_SIZE, Description, Limits
from jaxllm.kernels.pallas.kernels import PallasKernels, gave_way
from jaxllm.mesh.devices import free_in_one_piece, has_own_memory
from jaxllm.mesh.hosts import Hosts, all_hosts
from jaxllm.planning.sizing import ROOMY_TOKENS, choose_limits, scratch_bytes, step_sizes
from jaxllm.runner.adapters import abstract_adapters
from jaxllm.runner.device import DeviceRunner
from jaxllm.runner.draft import DraftRunner
from jaxllm.runner.network import Network
from jaxllm.runner.scratch import device_bytes, ways_out
from jaxllm.weights.params import Params

log = logging.getLogger(__name__)
T = TypeVar("T")

Loaded = tuple[Network, Params]

_AMPLE = 4  # a script that leaves this many times the estimate free compiles each program when it first needs it


@dataclass(frozen=True)
class RunnerStart:
    """Every process of the mesh has one, and all return or raise together."""

    options: Options
    network: Network
    params: Params
    draft: Loaded | None  # in the first process
    draft_context: int
    description: Description
    hosts: Hosts
    serving: bool
    offered: int | None  # the bytes that a worker or a replica has, over its devices

    def runner(self) -> DeviceRunner:
        """On CPUs, a worker or a replica decides itself when to compile."""
        shared = not has_own_memory(self.network.mesh)
        runner = self._without_pool(self._limits(self._room(0))) if shared else self._beside_scratch()
        self._together("making the KV pool", runner.limits, runner.make_pool)
        if shared and self.serving and self.offered is None:
            self._together("compiling", runner.limits, runner.compile_all)
        return runner

    def _beside_scratch(self) -> DeviceRunner:
        network, options = self.network, self.options
        estimate = sum(
            scratch_bytes(replace(options, kernels=each.kernels.name), each.model.config, each.plan)
            for each in ([network, self.draft[0]] if self.draft else [network])
        )
        ample, likely, most = (self._room(times * estimate) for times in (_AMPLE, 1, 0))
        try:  # an estimate refuses nothing, and does not cut a context short
            limits = self._limits(max(likely, min(most, ROOMY_TOKENS)))
        except OutOfMemory:
            limits = self._limits(most)
        runner = self._without_pool(limits)
        self._agree_on_kernels(runner)
        runner.scratch = estimate
        if limits.kv_tokens <= ample and not self.serving:
            return runner
        try:
            room = self._room_once_compiled(runner, estimate)
        except OutOfMemory:  # a TPU's compiler counts the pool, padded, and gives no figures if it does not fit
            if (room := limits.kv_tokens // 2) < (options.kv_cache_tokens or options.max_context or PAGE_SIZE):
                raise
        while limits.kv_tokens > room:
            limits = self._limits(room, runner.scratch)
            del runner  # with its slots for adapters
            runner = self._without_pool(limits)
            room = self._room_once_compiled(runner, estimate)
        return runner

    def _room_once_compiled(self, runner: DeviceRunner, estimate: int) -> int:
        """In tokens of KV cache, by the compiler's figures if it gives any."""
        self._together("compiling", runner.limits, runner.compile_all)
        needs = runner.needs()
        runner.scratch = needs.scratch or estimate
        free = max(min(free_in_one_piece(self.network.mesh), self._left_of_offer()) - runner.scratch, 0)
        room = min(self.hosts.gather(runner.limits.kv_tokens * free // needs.state // PAGE_SIZE * PAGE_SIZE))
        log.info("steps take %s, which leaves room for %d tokens of KV cache", format_size(runner.scratch), room)
        return room

    def _agree_on_kernels(self, runner: DeviceRunner) -> None:
        """Processes tune their programs together, so a kernel that fails in one must give way in all."""
        if self.hosts.count > 1 and isinstance(kernels := self.network.kernels, PallasKernels) and kernels.checked:
            self._together("checking the kernels", runner.limits, runner.check_kernels)
            gave_way.update(*self.hosts.gather(sorted(gave_way)))

    def _without_pool(self, limits: Limits) -> DeviceRunner:
        def make() -> DeviceRunner:
            untouched = self.offered is not None and self.network.kernels.name == "native"
            alone = replace(limits, stages=1, layout=ONE_TABLE, adapters=0)
            small = DeviceRunner(*self.draft, alone, self.description, None, untouched) if self.draft else None
            drafter = DraftRunner(small, small.network.model.config, self.network.model.config) if small else None
            return DeviceRunner(self.network, self.params, limits, self.description, drafter, untouched)

        return self._together("making the slots for adapters", limits, make)

    def _limits(self, room: int, scratch: int = 0) -> Limits:
        options, network, shared = self.options, self.network, not has_own_memory(self.network.mesh)
        config, stages = network.model.config, network.plan.shape.stages
        try:
            limits = choose_limits(options, config, stages, shared, room, self.serving, network.layout)
        except OutOfMemory as error:
            ways = [str(error), *more_memory(network.platform)]
            steps = f". A step takes {format_size(scratch)} beside it; {either(lower(step_sizes(options, shared)))}"
            raise OutOfMemory(either(ways) + (steps if scratch else "")) from None
        slots, rank = options.max_adapters or 0, options.max_adapter_rank or 0
        return replace(
            limits, draft_context=min(self.draft_context, limits.max_context), adapters=slots, adapter_rank=rank
        )

    def _room(self, scratch: int) -> int:
        """How many tokens of KV cache would fill the fullest device.

        A CPU worker goes by the memory that it offered alone. Another mesh may still hold some, and the same answer
        each time means the same programs.
        """
        network, free = self.network, self._left_of_offer()
        if self.offered is None or has_own_memory(network.mesh):
            free = min(free, free_in_one_piece(network.mesh) - self._slot_bytes())
        page = device_bytes(network.cache(1)) + (device_bytes(self.draft[0].cache(1)) if self.draft else 0)
        return min(self.hosts.gather(max(free - scratch, 0) // (page * network.layout.tables) * PAGE_SIZE))

    def _left_of_offer(self) -> int:
        """On each device, beside weights and adapters. The layer slots of a short stage take no memory on a CPU."""
        if self.offered is None:
            return sys.maxsize
        mesh, plan = self.network.mesh, self.network.plan
        stage = np.argwhere(mesh.devices == mesh.local_devices[0])[0, 0]
        used = len(plan.layers[stage]) / plan.slots if self.network.platform == "cpu" else 1
        weights = used * device_bytes(self.params) + (device_bytes(self.draft[1]) if self.draft else 0)
        return int(self.offered / len(mesh.local_devices) - weights - self._slot_bytes())

    def _slot_bytes(self) -> int:
        return _slot_bytes(self.network, self.options.max_adapters or 0, self.options.max_adapter_rank or 0)

    def _together(self, doing: str, limits: Limits, action: Callable[[], T]) -> T:
        guard = naming_exhaustion(doing, self.network.platform, ways_out(limits, self.description))
        return self.hosts.together(guard(action))


def add_slots(runner: DeviceRunner, adapters: int, rank: int) -> None:
    """`make_room`, unless the slots would take what the steps need. Every process of the mesh calls it."""
    network, mesh = runner.network, runner.network.mesh
    ways = [
        "load the model with max_adapters and max_adapter_rank",
        *lower({"kv_cache_tokens": runner.limits.kv_tokens}),
    ]
    if has_own_memory(mesh):
        needed = _slot_bytes(network, adapters, rank)
        if needed > (free := min(all_hosts(mesh).gather(max(free_in_one_piece(mesh) - runner.scratch, 0)))):
            raise OutOfMemory(
                f"{adapters} slots for adapters of rank {rank} take {format_size(needed)}, but the steps leave "
                f"{format_size(free)} free; {either(ways)}"
            )
    with naming_exhaustion("making the slots for adapters", network.platform, ways):
        runner.make_room(adapters, rank)


def _slot_bytes(network: Network, adapters: int, rank: int) -> int:
    return device_bytes(abstract_adapters(network, Limits(1, 1, 1, 1, adapters=adapters, adapter_rank=rank)))
