"""Finds the devices for a mesh."""

import contextlib
import glob
import logging
import os
from collections.abc import Sequence
from itertools import groupby, zip_longest

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.host import host_memory
from jaxllm.base.mesh_shape import AXES, DATA, MeshShape, read_axes, shapes_for

log = logging.getLogger(__name__)

MAX_VIRTUAL_DEVICES = 256


def has_started() -> bool:
    """JAX has no public call that tells, but from then on it refuses to change the number of CPU devices."""
    count = jax.config.jax_num_cpu_devices  # type: ignore[attr-defined]
    try:
        jax.config.update("jax_num_cpu_devices", max(count, 0) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def find_devices(wanted: int = 1) -> list[jax.Device]:
    """Start JAX, with `wanted` virtual CPU devices if it is not too late and the user has chosen no number."""
    chosen = jax.config.jax_num_cpu_devices > 0 or "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")  # type: ignore[attr-defined]
    if 1 < wanted <= MAX_VIRTUAL_DEVICES and not chosen:
        with contextlib.suppress(RuntimeError):  # JAX has started
            jax.config.update("jax_num_cpu_devices", wanted)
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    if devices[0].platform == "cpu" and not jax.config.jax_platforms and glob.glob("/dev/nvidia[0-9]*"):  # type: ignore[attr-defined]
        log.warning("JAX cannot see this machine's NVIDIA card, so it runs on the CPU; install jaxllm[cuda12]")
    return devices


def make_mesh(shape: MeshShape, per_process: Sequence[int] | None = None) -> Mesh:
    """Devices are taken in the order of their hosts, so a stage stays within a host where it can.

    `per_process` is how many each process gives. By default they give equally, as far as they can.
    """
    return make_meshes(shape, 1, per_process)[0]


def make_meshes(shape: MeshShape, replicas: int, per_process: Sequence[int] | None = None) -> list[Mesh]:
    """One for each replica, on devices of its own."""
    size, wanted = shape.size * replicas, f"mesh {shape}" + (f" with {replicas} replicas" if replicas > 1 else "")
    devices = find_devices(size)
    platform, found = devices[0].platform, len(devices)
    owned = [list(own) for _, own in groupby(devices, lambda device: device.process_index)]
    if size < len(owned):
        raise InvalidArgument(
            f"{wanted} has fewer devices than the {len(owned)} processes; "
            f"try {' or '.join(map(str, shapes_for(-(-len(owned) // replicas))))}"
        )
    if found < size:
        if platform != "cpu":
            way_out = "try " + (" or ".join(map(str, shapes_for(found // replicas))) or "fewer replicas")
        elif size > MAX_VIRTUAL_DEVICES:
            way_out = f"at most {MAX_VIRTUAL_DEVICES} virtual CPU devices are made"
        else:
            each = -(-size // len(owned))
            way_out = f"set JAX_NUM_CPU_DEVICES={each} before JAX starts, as none can be added later"
        kinds = ", ".join(sorted({device.device_kind for device in devices}))
        raise InvalidArgument(f"{wanted} needs {size} devices, found {found} ({kinds}); {way_out}")
    if platform == "cpu" and size > len(owned):
        log.info("no accelerator found: %s runs on %d virtual CPU devices", wanted, size)
    if per_process:
        chosen = [device for own, count in zip(owned, per_process, strict=True) for device in own[:count]]
    else:
        dealt = [device for turn in zip_longest(*owned) for device in turn if device is not None]
        chosen = sorted(dealt[:size], key=devices.index)
    return [Mesh(own, AXES) for own in np.array(chosen).reshape(replicas, shape.stages, shape.tensor)]


def adopt_mesh(mesh: Mesh) -> Mesh:
    """For a user's mesh of one replica."""
    (only,) = replica_meshes(mesh)
    return only


def replica_meshes(mesh: Mesh) -> list[Mesh]:
    """The devices of each replica in a user's mesh, under our names and with JAX's default axis types."""
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise InvalidArgument(f"mesh must be a jax.sharding.Mesh that has devices, got {mesh}", param="mesh")
    names = read_axes(mesh.shape)
    ordered = np.moveaxis(mesh.devices, list(map(mesh.axis_names.index, names.values())), range(len(names)))
    sizes = [mesh.shape[names[axis]] if axis in names else 1 for axis in (DATA, *AXES)]
    return [Mesh(own, AXES) for own in ordered.reshape(sizes)]


def join_meshes(meshes: Sequence[Mesh]) -> Mesh:
    """The replicas as one mesh, which has a data axis if they are several."""
    return Mesh(np.stack([mesh.devices for mesh in meshes]), (DATA, *AXES)) if meshes[1:] else meshes[0]


def free_memory(mesh: Mesh) -> int:
    """Bytes that each of this process's devices can still take."""
    return min(free_on(mesh.local_devices))


def free_on(devices: Sequence[jax.Device]) -> list[int]:
    """Bytes that each can still take. CPU devices share their host's memory."""
    reports = map(memory_stats, devices)
    return [each["bytes_limit"] - each["bytes_in_use"] if each else host_memory() // len(devices) for each in reports]


def free_in_one_piece(mesh: Mesh) -> int:
    """`free_memory` for one array, as far as the allocator tells. One that does not know its largest block says 0."""
    pieces = []
    for stats in filter(None, map(memory_stats, mesh.local_devices)):
        held = stats.get("pool_bytes", stats["bytes_limit"])  # which may yet grow to the limit, by another piece
        largest = stats.get("largest_free_block_bytes") or held - stats["bytes_in_use"]
        pieces.append(max(largest, stats["bytes_limit"] - held))
    return min([free_memory(mesh), *pieces])


def has_own_memory(mesh: Mesh) -> bool:
    return bool(memory_stats(mesh.local_devices[0]))


def memory_stats(device: jax.Device) -> dict[str, int] | None:
    """An accelerator's allocator's, or None for a CPU."""
    if device.platform == "cpu":
        return None
    if not (stats := device.memory_stats() or {}).get("bytes_limit"):
        allocator = os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR")
        raise InvalidArgument(
            f"JAX does not tell how much memory {device.device_kind} has, so the KV pool cannot be sized"
            + (f"; unset XLA_PYTHON_CLIENT_ALLOCATOR, which is {allocator}" if allocator else "")
        )
    at_once = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
    if device.platform == "gpu" and at_once and stats.get("pool_bytes"):
        return stats | {"bytes_limit": stats["pool_bytes"]}  # less than its share, if other programs hold the rest
    return stats
