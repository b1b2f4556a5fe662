"""Replicas of one model: which devices each has, and its share of the host's threads and memory."""

from collections.abc import Sequence
from dataclasses import replace

from jax.sharding import Mesh

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.host import host_memory, usable_cores
from jaxllm.base.mesh_shape import AXES, MeshShape, parse_mesh
from jaxllm.mesh.devices import find_devices, free_memory, make_meshes, replica_meshes
from jaxllm.mesh.hosts import Hosts
from jaxllm.planning.capacity import Device
from jaxllm.planning.replicas import beside_draft
from jaxllm.runner.build import Lent, build_runner
from jaxllm.runner.device import DeviceRunner
from jaxllm.runner.facts import model_facts
from jaxllm.runner.opening import OpenedModel, open_tensors
from jaxllm.runner.placing import fitting_mesh, plannable


def build_replicas(opened: OpenedModel, serving: bool, hosts: Hosts) -> tuple[list[Mesh], list[DeviceRunner]]:
    """Every process calls it. Returns the mesh of every replica, and the runners of those that this process is in."""
    if hosts.count > 1:
        facts = hosts.together(lambda: model_facts(opened, open_tensors(opened)))
        hosts.check_same(facts, "give every process the same model and options")
    if (asked := opened.options.mesh) is None:
        opened, meshes = _choose_meshes(opened, hosts)
    elif isinstance(asked, str):
        meshes = make_meshes(parse_mesh(asked), opened.options.replica_count)
    else:
        meshes = replica_meshes(asked)
    _check_processes(meshes)
    own = [mesh for mesh in meshes if mesh.local_devices]
    threads = max((opened.options.threads or usable_cores()) // len(own), 1)
    cpu, each = own[0].local_devices[0].platform == "cpu", len(own[0].local_devices)
    memory = host_memory() // len(own) if cpu else min(map(free_memory, own)) * each  # before any has taken some
    draft = opened.draft and replace(opened.draft, options=replace(opened.draft.options, threads=threads))
    runners: list[DeviceRunner] = []

    def build() -> None:
        for mesh in own:
            options = replace(opened.options, mesh=mesh, replicas=None, threads=threads)
            runners.append(build_runner(replace(opened, options=options, draft=draft), serving, Lent((), memory)))
            if serving:
                runners[-1].compile_all()

    try:
        hosts.together(build)
    except BaseException:
        for runner in runners:
            runner.close()
        raise
    return meshes, runners


def _choose_meshes(opened: OpenedModel, hosts: Hosts) -> tuple[OpenedModel, list[Mesh]]:
    """The best mesh of an equal share of the devices. Virtual ones are made only as far as they are needed."""
    options, count = opened.options, opened.options.replica_count
    stages = len(options.stage_layers or "1")
    found = find_devices(count * stages)
    platform = found[0].platform
    each = max(stages, hosts.count // count) if platform == "cpu" else max(len(found) // count, 1)
    meshes = make_meshes(MeshShape(each, 1), count)
    local = [device for mesh in meshes for device in mesh.local_devices]
    memory = min(hosts.gather(min(plannable(local), default=0)))
    devices = [Device(memory, device.process_index, platform) for device in meshes[0].devices.flat]
    placement = fitting_mesh(opened.config, options, beside_draft(devices, opened.draft_bytes))
    meshes = [Mesh(mesh.devices.reshape(placement.shape.stages, placement.shape.tensor), AXES) for mesh in meshes]
    return replace(opened, options=replace(options, stage_layers=placement.stage_layers)), meshes


def _check_processes(meshes: Sequence[Mesh]) -> None:
    """The processes of one mesh take each step together, so they could not run a second replica beside it.

    And new weights are gathered once for each of a process's replicas, by all processes at once.
    """
    spans, held = [{device.process_index for device in mesh.devices.flat} for mesh in meshes], dict[int, list[int]]()
    for number, span in enumerate(spans):
        for process in span:
            held.setdefault(process, []).append(number)
    for process, numbers in held.items():
        if numbers[1:] and any(len(spans[number]) > 1 for number in numbers):
            raise InvalidArgument(
                f"process {process} has devices of replicas {numbers[0]} and {numbers[1]}, but a replica that spans "
                "processes must have them to itself; lay the data axis across the processes, or use fewer replicas"
            )
    if len({len(numbers) for numbers in held.values()}) > 1:
        raise InvalidArgument(
            f"{len(meshes)} replicas do not fall evenly on {len(held)} processes; give each process as many"
        )
