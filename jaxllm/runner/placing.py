"""Finds the mesh that the options name, or chooses one for the devices and links that are there."""

import contextlib
import logging
import os
from collections.abc import Sequence
from dataclasses import replace

import jax
from jax.sharding import Mesh
from msgspec.structs import astuple

from jaxllm.base.errors import OutOfMemory
from jaxllm.base.exhaustion import either, more_memory
from jaxllm.base.mesh_shape import parse_mesh
from jaxllm.base.options import Options
from jaxllm.mesh.devices import adopt_mesh, find_devices, free_on, make_mesh
from jaxllm.mesh.hosts import Hosts
from jaxllm.mesh.net.survey import Link, survey
from jaxllm.models.config import ModelConfig
from jaxllm.planning.capacity import USABLE, Device, Placement, choose_mesh, plan_for
from jaxllm.planning.speed import Cluster, Pace, quickest
from jaxllm.runner.opening import OpenedModel
from jaxllm.runner.probe import measure_pace
from jaxllm.weights.adapter import saved_tensors
from jaxllm.weights.tensors import Tensors

log = logging.getLogger(__name__)


def place_model(
    opened: OpenedModel, tensors: Tensors, hosts: Hosts, per_process: Sequence[int] | None
) -> tuple[Options, Mesh]:
    """Every process calls it. Returns the options with their mesh and layers, and that mesh's devices."""
    options, config = opened.options, tensors.model.config
    if options.mesh is None:
        stages = len(options.stage_layers or "1")
        local = [device for device in find_devices(stages) if device in jax.local_devices()]
        platform = local[0].platform
        if platform == "cpu":  # virtual devices beyond those that the stages need would only share the same cores
            local = local[:1] * -(-stages // hosts.count)
        sizes = plannable(local)
        sizes[0] = max(sizes[0] - opened.draft_bytes * (hosts.index == 0), 0)
        devices = [Device(size, host, platform) for host, own in enumerate(hosts.gather(sizes)) for size in own]
        placement = fitting_mesh(config, options, devices)
        weighed = platform == "cpu" and hosts.count > 1 and options.links != "xla" and not options.stage_layers
        if weighed and not any(hosts.gather(hosts.together(lambda: _lacks_files(opened, tensors)))):
            placement = quickest(config, options, _measure(options, hosts, devices, local), placement)
        options = replace(options, mesh=str(placement.shape), stage_layers=placement.stage_layers)
    if not isinstance(options.mesh, str):
        return options, adopt_mesh(options.mesh)
    shape = parse_mesh(options.mesh)
    plan_for(config, options, shape)  # a mesh that the model cannot use should not start JAX
    return options, make_mesh(shape, per_process)


def plannable(devices: Sequence[jax.Device]) -> list[int]:
    """Each one's memory for the planner, which leaves the runtime a share that a GPU's allocator has left already."""
    return [
        int(free / USABLE) if d.platform == "gpu" else free for d, free in zip(devices, free_on(devices), strict=True)
    ]


def fitting_mesh(config: ModelConfig, options: Options, devices: Sequence[Device]) -> Placement:
    """An estimate of scratch space refuses nothing: the compiler's figures decide, once the model is loaded."""
    try:
        return choose_mesh(config, options, devices)
    except OutOfMemory as error:
        if devices[0].platform != "cpu":
            with contextlib.suppress(OutOfMemory):
                return choose_mesh(config, replace(options, max_step_tokens=1, max_running=1), devices)
        raise OutOfMemory(either([str(error), *more_memory(devices[0].platform)])) from None


def _lacks_files(opened: OpenedModel, tensors: Tensors) -> bool:
    """A host's folder may hold only the files of its own layers, and then no stage can span hosts."""
    saved = saved_tensors(tensors)
    return os.path.isdir(os.path.expanduser(opened.options.model)) and not all(map(saved.at_hand, saved.held))


def _measure(options: Options, hosts: Hosts, devices: Sequence[Device], local: list[jax.Device]) -> Cluster:
    """Every process gets the same figures, and so makes the same choice."""
    own = survey(hosts.peers, hosts.processes)
    log.info("the slowest link of this process has %s", max(own.values(), key=lambda link: link.latency))
    links = hosts.gather([own.get(process) and astuple(own[process]) for process in hosts.processes])
    paces = hosts.gather(vars(hosts.together(lambda: measure_pace(options.threads, local[:1]))))
    slowest = Pace(**min(paces, key=lambda pace: pace["read"]))
    return Cluster(devices, slowest, lambda a, b: Link(*links[a][b]))  # type: ignore[call-overload]
