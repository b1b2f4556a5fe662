"""Joins jax.distributed, from flags or from a job's environment. Only `join` imports JAX."""

import contextlib
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from jaxllm.base.declare import check_fields, integer, option, real, refuse
from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.host import is_loopback
from jaxllm.base.mesh_shape import parse_mesh
from jaxllm.base.version import VERSION
from jaxllm.cluster.proxy import direct_to_all
from jaxllm.cluster.rollcall import Arrival, reach_coordinator, roll_call
from jaxllm.mesh.hosts import all_hosts

log = logging.getLogger(__name__)

_PATIENCE = 0.6  # with a silent peer, as a share of JAX's


def split_address(name: str, value: Any) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})", str(value).strip(), re.ASCII)
    if not match or not 0 < int(match[3]) < 65536:
        raise refuse(name, "HOST:PORT, such as 10.0.0.1:7000", value)
    return match[1] or match[2], int(match[3])


def _address(name: str, value: Any) -> str:
    split_address(name, value)
    return value.strip()


def _ids(name: str, value: Any) -> tuple[int, ...]:
    parts = [part.strip() for part in value.split(",")] if isinstance(value, str) else list(map(str, value))
    if not all(part.isdecimal() for part in parts):
        raise refuse(name, "device numbers, such as 0,1", value)
    return tuple(map(int, parts))


@dataclass(frozen=True)
class ClusterOptions:
    coordinator: str | None = option(None, "HOST:PORT at which process 0 waits for the others.", _address)
    num_processes: int | None = option(
        None, "How many share the mesh. 1 ignores a job's other tasks.", integer(1, 4096), int
    )
    process_id: int | None = option(None, "Which of them this is, from 0.", integer(0), int)
    local_device_ids: Sequence[int] | None = option(
        None, "This process's GPUs, such as 0,1. By default all, or one each for a job's tasks that share a host.", _ids
    )
    join_timeout: float = option(300.0, "Seconds to wait for the other processes to start.", real(1, 86400), float)

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class Joined:
    """This process's place in jax.distributed."""

    process_id: int
    num_processes: int
    address: str  # at which the other processes reach this one


def find_cluster(flags: ClusterOptions, environment: Mapping[str, str] = os.environ) -> ClusterOptions | None:
    """The flags, completed from the environment, or None for a plain start. Nothing is probed.

    What only the API of Kubernetes or of a TPU pod knows stays None, for JAX to ask.
    """
    given = {name: value for name, value in vars(flags).items() if value is not None}
    needed = ("coordinator", "num_processes", "process_id")
    if all(name in given for name in needed):
        cluster = flags
    elif given.keys() & needed == {"num_processes"} and flags.num_processes == 1:
        return None
    else:
        if not (found := _from_job(environment)) and not given.keys() & needed:
            if (index := _index_in_pod(environment)) is not None:
                return replace(flags, process_id=index)
            if flags.local_device_ids:
                raise InvalidArgument("local_device_ids needs coordinator; alone, set CUDA_VISIBLE_DEVICES")
            return None
        cluster = ClusterOptions(**found | given)
    if missing := [name for name in needed if getattr(cluster, name) is None]:
        raise InvalidArgument(f"several hosts need {', '.join(needed)}; give {' and '.join(missing)} too")
    if cluster.process_id >= cluster.num_processes:  # type: ignore[operator]
        raise refuse("process_id", f"below num_processes, which is {cluster.num_processes}", cluster.process_id)
    return cluster


def join(
    cluster: ClusterOptions,
    mesh: str | None = None,
    *,
    replicas: int = 1,
    cpu_devices: int | None = None,
    heartbeat: int = 100,
    address: str | None = None,
    token: str = "",
) -> Joined:
    """Return once every process has its devices, and has heard from the others.

    JAX ends this process when another has been silent for `heartbeat` seconds, so our own error comes sooner.
    """
    import jax

    from jaxllm.mesh import distributed, gloo
    from jaxllm.mesh.devices import find_devices

    bind, port, process = "", 0, cluster.process_id or 0
    if cluster.coordinator:
        host, port = split_address("coordinator", cluster.coordinator)
        bind = "127.0.0.1" if host == "localhost" else host if is_loopback(host) else ""
        arrival = Arrival(process, cluster.num_processes or 1, {"jaxllm": VERSION, "jaxlib": version("jaxlib")})
        if process == 0:
            log.info("waiting at %s for %d processes", cluster.coordinator, cluster.num_processes)
        facing = roll_call(host, port, bind, arrival, cluster.join_timeout)
        address = address or (None if is_loopback(facing) else facing)
        if process:  # wait for JAX's coordinator here: after a refusal, JAX would sleep for a second or more
            reach_coordinator(host, port, cluster.join_timeout).close()
    jax.config.update("jax_enable_preemption_service", False)  # it swallows SIGTERM
    os.environ.update(direct_to_all(os.environ))
    with contextlib.suppress(AttributeError):
        jax.config.update("jax_check_proxy_envs", False)  # its warning no longer applies
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.num_processes,
            cluster.process_id if cluster.coordinator else None,
            cluster.local_device_ids,
            cluster_detection_method="deactivate" if cluster.coordinator else None,
            initialization_timeout=round(cluster.join_timeout),
            heartbeat_timeout_seconds=heartbeat,
            shutdown_timeout_seconds=heartbeat,
            coordinator_bind_address=(f"[{bind}]:{port}" if ":" in bind else f"{bind}:{port}") if bind else None,
        )
    except (RuntimeError, ValueError) as error:
        raise Unavailable(
            f"cannot join the cluster: {error}; give coordinator, num_processes and process_id, or num_processes 1 "
            "to run alone"
        ) from error
    wanted = cpu_devices or -(-parse_mesh(mesh or "1x1").size * replicas // (cluster.num_processes or 1))
    distributed.settings = distributed.Settings(address, token, _PATIENCE * heartbeat)
    gloo.listen_where_reachable(always=True)
    find_devices(wanted)
    hosts = all_hosts()
    hosts.gather(None)  # a host that the others cannot reach should show now
    return Joined(hosts.index, hosts.count, distributed.own_address())


def _from_job(environment: Mapping[str, str]) -> dict[str, Any]:
    """What Open MPI, `jaxllm launch` or srun tell a task of several. The ports are those that JAX would choose."""
    get = environment.get
    if int(get("OMPI_COMM_WORLD_SIZE", "1")) > 1:
        count, process = environment["OMPI_COMM_WORLD_SIZE"], environment["OMPI_COMM_WORLD_RANK"]
        local, alone = get("OMPI_COMM_WORLD_LOCAL_RANK"), get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"
        uri = re.match(r"(\d+)\.\d+;tcp://([\d.]+)", get("OMPI_MCA_orte_hnp_uri", ""))  # Open MPI 5 has none
        host, job = (uri[2], int(uri[1]) >> 12) if uri else (None, 0)
    elif int(get("SLURM_STEP_NUM_TASKS", "1")) > 1:  # the batch script itself is no step
        count, process = environment["SLURM_STEP_NUM_TASKS"], environment["SLURM_PROCID"]
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", get("SLURM_STEP_TASKS_PER_NODE", ""))  # such as 2(x3),1
        tasks = [int(each) for each, nodes in runs for _ in range(int(nodes or 1))]
        node = int(get("SLURM_NODEID", "0"))
        local, alone = get("SLURM_LOCALID"), tasks[node : node + 1] == [1]
        host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environment["SLURM_STEP_NODELIST"]).split(",")[0]
        job = int(environment["SLURM_JOB_ID"])
    else:
        return {}
    port = get("JAX_COORDINATOR_PORT") or 61440 + job % 4096
    own = None if alone or local is None else _own_devices(int(local), environment)
    return {
        "coordinator": get("JAX_COORDINATOR_ADDRESS") or (host and f"{host}:{port}"),
        "num_processes": int(count),
        "process_id": int(process),
        "local_device_ids": get("JAX_LOCAL_DEVICE_IDS") or own,
    }


def _own_devices(local_rank: int, environment: Mapping[str, str]) -> list[int] | None:
    """The GPUs of a task that shares its host, numbered among those that it sees. None is all of them."""
    each = int(environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] or 1) or 1  # such as 2, or a100:2
    share = range(local_rank * each, (local_rank + 1) * each)
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(share)
    count = len(visible.replace(",", " ").split())
    # A launcher that confines a task to its GPUs numbers them from 0, so a rank may lie beyond what the task sees.
    return [device % count for device in share] if count > each else None


def _index_in_pod(environment: Mapping[str, str]) -> int | None:
    """The process's number in a TPU pod of several hosts or slices, or in an indexed Kubernetes Job."""
    peers = environment.get("TPU_PROCESS_ADDRESSES", environment.get("TPU_WORKER_HOSTNAMES", ""))  # in JAX's order
    if "," in peers or (peers and int(environment.get("MEGASCALE_NUM_SLICES") or 1) > 1):
        return int(environment.get("TPU_WORKER_ID", "0"))
    if "KUBERNETES_SERVICE_HOST" in environment and "JOB_COMPLETION_INDEX" in environment:
        return int(environment["JOB_COMPLETION_INDEX"])
    return None
