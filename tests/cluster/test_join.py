import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jaxllm.base.errors import InvalidArgument, JaxllmError, Unavailable
from jaxllm.cluster.join import ClusterOptions, find_cluster, join
from jaxllm.cluster.launch import free_port
from jaxllm.cluster.rollcall import Arrival, reach_coordinator, roll_call

HOST = "127.0.0.1"
SLURM = {
    "SLURM_JOB_ID": "4099",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_NODELIST": "rack[1-2]n[007,009],other",
    "SLURM_STEP_TASKS_PER_NODE": "1(x3)",
    "SLURM_PROCID": "2",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "0",
}
SHARED = SLURM | {"SLURM_STEP_TASKS_PER_NODE": "1,2", "SLURM_NODEID": "1", "SLURM_LOCALID": "1"}
MPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}


@pytest.mark.parametrize(
    ("environment", "flags", "expected"),
    [
        ({}, (), None),
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, (), None),  # a batch script, outside srun
        (SLURM | {"SLURM_STEP_NUM_TASKS": "1"}, (), None),
        ({"KUBERNETES_SERVICE_HOST": "api", "TPU_WORKER_HOSTNAMES": "localhost"}, (), None),
        (SLURM, (), ("rack1n007:61443", 3, 2)),  # a host's only task takes all its GPUs
        (SHARED, (), ("rack1n007:61443", 3, 2, [1])),
        (SHARED | {"CUDA_VISIBLE_DEVICES": "1"}, (), ("rack1n007:61443", 3, 2)),
        (SHARED, ("a:1", None, None, "2,3"), ("a:1", 3, 2, [2, 3])),
        (SLURM, ("[::1]:7", 2, 0), ("[::1]:7", 2, 0)),
        (MPI | {"OMPI_MCA_orte_hnp_uri": "20480.0;tcp://10.0.0.1,10.1.0.1:34911"}, (), ("10.0.0.1:61445", 4, 3)),
        (MPI, ("a:1",), ("a:1", 4, 3)),
        ({"KUBERNETES_SERVICE_HOST": "api", "JOB_COMPLETION_INDEX": "1"}, (), (None, None, 1)),
        ({"KUBERNETES_SERVICE_HOST": "api", "JOB_COMPLETION_INDEX": "1"}, (None, 1), None),
        (SLURM, (None, 1), None),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1"}, (), (None, None, 1)),
        ({"TPU_PROCESS_ADDRESSES": "a:8471,b:8471", "TPU_WORKER_ID": "1"}, (), (None, None, 1)),
        ({"TPU_PROCESS_ADDRESSES": "a:8471", "TPU_WORKER_HOSTNAMES": "a,b"}, (), None),  # JAX would count one
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, (), (None, None, 0)),
    ],
)
def test_finding_the_cluster(environment, flags, expected):
    assert find_cluster(ClusterOptions(*flags), environment) == (expected and ClusterOptions(*expected))


def slurm_task(rank):
    return SHARED | {"SLURM_STEP_NUM_TASKS": "5", "SLURM_STEP_TASKS_PER_NODE": "1,4", "SLURM_LOCALID": str(rank)}


def mpi_task(rank):
    return MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": str(rank)}


@pytest.mark.parametrize("task", [slurm_task, mpi_task])
@pytest.mark.parametrize(
    ("visible", "each", "expected"),
    [
        ("0,1", "", [(0,), (1,), (0,), (1,)]),
        ("GPU-a,GPU-b,GPU-c,GPU-d", "", [(0,), (1,), (2,), (3,)]),
        ("3", "", [None] * 4),
        ("", "", [None] * 4),
        ("0,1", "2", [None] * 4),  # both are its own
        ("0,1,2,3,4,5,6,7", "a100:2", [(0, 1), (2, 3), (4, 5), (6, 7)]),
    ],
)
def test_tasks_that_share_a_host_ask_for_devices_that_they_see(task, visible, each, expected):
    gpus = {"CUDA_VISIBLE_DEVICES": visible, "SLURM_GPUS_PER_TASK": each}
    assert [find_cluster(ClusterOptions("a:1"), task(rank) | gpus).local_device_ids for rank in range(4)] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("host",), "HOST:PORT"),
        (("host:70000", 2, 0), "HOST:PORT"),
        (("host:1",), "give num_processes and process_id"),
        ((None, 2, 0), "give coordinator"),
        (("host:1", 2, 2), "below num_processes"),
        (("host:1", 2, 0, "0,x"), "local_device_ids"),
        ((None, None, None, "0"), "needs coordinator"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(InvalidArgument, match=message):
        find_cluster(ClusterOptions(*flags), {})


def test_a_tpu_pod_is_left_to_jax_to_find(monkeypatch):
    def initialize(*place, cluster_detection_method, **options):
        raise RuntimeError(f"asked for {place} by {cluster_detection_method}")

    monkeypatch.setattr("jax.distributed.initialize", initialize)
    monkeypatch.setattr("jax.config.update", lambda name, value: None)
    monkeypatch.setattr("os.environ", {"TPU_PROCESS_ADDRESSES": "a:8471,b:8471", "TPU_WORKER_ID": "1"})
    with pytest.raises(Unavailable, match=r"\(None, None, None, None\) by None; give coordinator"):
        join(find_cluster(ClusterOptions(), os.environ))


def call(members, timeout=60, port=None):
    """What each of the processes (id, changes to its facts) is told."""
    port = port or free_port()

    def answer(member):
        facts = {"num_processes": 3, "jaxllm": "1"} | member[1]
        try:
            return roll_call(HOST, port, HOST, Arrival(member[0], facts.pop("num_processes"), facts), timeout)
        except JaxllmError as error:
            return str(error)

    with ThreadPoolExecutor(len(members)) as pool:
        return list(pool.map(answer, members))


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ((2, {}), HOST),
        ((2, {"jaxllm": "2"}), "jaxllm: process 0 has 1, but process 2 has 2"),
        ((2, {"num_processes": 4}), "num_processes: process 0 has 3, but process 2 has 4"),
        ((1, {}), "two processes have process_id 1"),
        ((7, {}), "a process has process_id 7"),
    ],
)
def test_all_hear_the_same(last, message):
    assert all(message in told for told in call([(0, {}), (1, {}), last]))


def test_a_process_that_never_arrives():
    assert all("process 2 of 3 did not arrive within 1 s" in told for told in call([(0, {}), (1, {})], timeout=1))


def test_no_coordinator():
    assert "cannot reach the coordinator 127.0.0.1:" in call([(1, {})], timeout=0.2)[0]


def test_a_port_in_use():
    with socket.create_server((HOST, 0), reuse_port=True) as other, ThreadPoolExecutor() as pool:  # as gRPC opens it
        port = other.getsockname()[1]
        assert f"port {port} (Address already in use" in call([(0, {})], port=port)[0]
        pool.submit(lambda: other.accept()[0].close())
        with pytest.raises(Unavailable, match="did not answer as a coordinator"):
            roll_call(HOST, port, HOST, Arrival(1, 2, {}), 60)


def test_a_health_check_is_not_a_process():
    port = free_port()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(call, [(0, {})], port=port)
        for line in (b"", b"GET / HTTP/1.1\r\n\r\n", b"[]\n"):
            with reach_coordinator(HOST, port, 60) as stray:
                stray.sendall(line)
        assert call([(1, {}), (2, {})], port=port) + first.result() == [HOST] * 3


def manifest(name):
    validator, yaml = pytest.importorskip("kubernetes_validate"), pytest.importorskip("yaml")
    documents = list(yaml.safe_load_all((Path(__file__).parents[2] / "examples" / name).read_text()))
    for document in documents:
        validator.validate(document, "1.32", strict=True)
    return documents


def test_the_kubernetes_job_has_what_jax_asks_for():
    parts = {document["kind"]: document for document in manifest("kubernetes-job.yaml")}
    job, service, binding = parts["Job"], parts["Service"], parts["RoleBinding"]
    pod = job["spec"]["template"]["spec"]
    assert job["spec"]["completionMode"] == "Indexed" and job["spec"]["parallelism"] == job["spec"]["completions"]
    assert (pod["subdomain"], service["spec"]["clusterIP"]) == (service["metadata"]["name"], "None")
    assert service["spec"]["selector"] == {"job-name": job["metadata"]["name"]}
    assert pod["serviceAccountName"] == binding["subjects"][0]["name"] == parts["ServiceAccount"]["metadata"]["name"]
    assert binding["roleRef"]["name"] == parts["Role"]["metadata"]["name"]
    rights = {(verb, kind) for rule in parts["Role"]["rules"] for verb in rule["verbs"] for kind in rule["resources"]}
    assert rights == {("list", "pods"), ("get", "jobs")}


def test_the_kubernetes_manifest():
    from jaxllm.cli.serve import command

    documents = manifest("kubernetes.yaml")
    (hosts,) = (document["spec"] for document in documents if document["kind"] == "StatefulSet")
    arguments = hosts["template"]["spec"]["containers"][0]["args"]
    flags = command.make_context("serve", [word.replace("$(POD_INDEX)", "1") for word in arguments]).params
    assert flags["num_processes"] == hosts["replicas"]
    assert flags["coordinator"].startswith(f"jaxllm-0.{hosts['serviceName']}:")
