"""One leader and two workers for each kind of links, shared by the cases. Each case starts from a whole cluster."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from click.testing import CliRunner

import jaxllm
from benchmarks.cluster import Cluster, Streams, until, workload
from jaxllm.base.errors import Aborted
from jaxllm.base.jsonfile import read_json
from jaxllm.cli import status as status_command
from tests.serve.servers import health

FLAGS = ("model", "--dtype=float32", "--max-step-tokens=4", "--min-workers=2", "--recovery-timeout=2")
FLAGS += ("--no-rehearse",)  # which would fetch more slices
WORKER = ("--heartbeat-interval=0.4", "--threads=1", "--memory=1GB")
REQUESTS = workload(4, 80)
REQUESTS[3][1]["regex"] = r"([0-9]{2} (fox|dog), )+\.{999}"  # it has forced tokens, and runs to its length


@pytest.fixture(scope="module", params=["native", pytest.param("xla", marks=pytest.mark.slow)])
def links(request):
    return f"--links={request.param}"


@pytest.fixture(scope="module")
def started(tiny_llama, tmp_path_factory, links):
    home = tmp_path_factory.mktemp("cluster")
    (home / "model").symlink_to(tiny_llama)  # which is not in the workers' folders, so they fetch from the leader
    with Cluster(home, *FLAGS, links, module="tests.cluster.eager_leader") as cluster:
        yield cluster


@pytest.fixture
def cluster(started):
    for name in "ab":
        if name not in started.workers or started.workers[name].poll() is not None:
            started.start_worker(name, *WORKER)
    started.serves_on("ab")
    yield started
    print(*started.leader.log[-300:], *((started.home / name / "log").read_text() for name in "ab"), sep="")


@pytest.fixture(scope="module")
def expected(llm):
    return [llm.generate(prompt, **options).token_ids for prompt, options in REQUESTS]


@contextmanager
def undisturbed(cluster, expected):
    """The block's fault must cost a mesh, and no stream may show it."""
    with jaxllm.Client(cluster.leader.address, timeout=500) as client, Streams(client, REQUESTS, expected) as streams:
        meshes = cluster.meshes()
        yield client
        until(lambda: cluster.meshes() > meshes)
        streams.flowing()
    assert streams.failures == []


def has_back_end(pid):
    """Importing JAX starts none of XLA's threads, and a back end does."""
    names = []
    for file in Path(f"/proc/{pid}/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended
            names.append(file.read_text())
    return any("XLA" in name for name in names)


def test_workers_fetch_their_slices_from_a_leader_that_starts_no_back_end(cluster, expected, tiny_llama):
    with jaxllm.Client(cluster.leader.address) as client:
        assert client.generate(REQUESTS[0][0], **REQUESTS[0][1]).token_ids == expected[0]
    assert has_back_end(cluster.runner("a").pid) and not has_back_end(cluster.leader.process.pid)
    for name in "ab":
        (part,) = (cluster.home / name).glob("cache/jaxllm/*/parts/model.safetensors.json")
        held = sum(stop - start for start, stop in read_json(part)["held"])
        assert held < 0.8 * (tiny_llama / "model.safetensors").stat().st_size

    until(lambda: all(worker.step_seconds for worker in cluster.status().workers))
    metrics = cluster.leader.metrics()
    layers = {"2x1": 2 + 2, "1x2": 4 + 4}[cluster.status().runtime.mesh]  # which follows the measured link
    assert (metrics["jaxllm_worker_layers"], metrics["jaxllm_worker_memory_bytes"]) == (layers, 2e9)
    assert metrics["jaxllm_worker_step_seconds"] > 0
    shown = CliRunner().invoke(status_command.command, [cluster.leader.address]).output
    assert "'a': online" in shown and "layers 0 to" in shown and "ms a step" in shown


def test_links_are_measured_when_workers_first_meet(cluster, links):
    measured = [line for line in cluster.leader.log if "the link between 'a' and 'b' has" in line]
    assert len(measured) == ("native" in links)


def test_a_killed_runner_ends_only_sessions(cluster, expected):
    with undisturbed(cluster, expected) as client, client.session() as session:
        session.forward([5, 6, 7])
        cluster.runner("b").kill()
        with pytest.raises(Aborted):
            until(lambda: session.forward([8]) is None)


def test_a_frozen_runner(cluster, expected):
    with undisturbed(cluster, expected):
        (frozen := cluster.runner("a")).suspend()
    assert frozen not in cluster.processes()


def test_a_killed_worker_and_its_return(cluster, expected):
    with undisturbed(cluster, expected):
        orphan = cluster.runner("b")
        cluster.workers["b"].kill()
        cluster.workers["b"].wait()
        assert cluster.serves_on("a").workers[1].state == "offline"
        assert orphan not in cluster.processes()
        cluster.start_worker("b", *WORKER)
        cluster.serves_on("ab")


def test_a_frozen_worker_that_wakes_with_an_old_mesh(cluster, expected):
    with undisturbed(cluster, expected):
        os.killpg(cluster.workers["a"].pid, signal.SIGSTOP)
        cluster.serves_on("b")
        os.killpg(cluster.workers["a"].pid, signal.SIGCONT)
        cluster.serves_on("ab")


def test_a_restarted_leader_a_kill_during_loading_a_tensor_split_and_a_draft_model(cluster, expected, links):
    runners = [cluster.runner(name) for name in "ab"]
    cluster.leader.stop()
    until(lambda: not set(runners) & set(cluster.processes()))
    drafts = ["--draft-model=model", "--max-step-tokens=16"] * ("native" in links)  # a step of 4 has no room for any
    cluster.start_leader(*FLAGS, links, "--mesh=1x2", *drafts)
    cluster.leader.wait_for("forming mesh 1x2")
    cluster.runner("a").kill()
    assert cluster.serves_on("ab").runtime.mesh == "1x2"
    assert "lost its runner" in "".join(cluster.leader.log).partition("formed mesh")[0]
    with undisturbed(cluster, expected):
        cluster.runner("b").kill()
    with jaxllm.Client(cluster.leader.address) as client:  # alone, since streams leave a step little room for drafts
        answer = client.generate(REQUESTS[0][0], **REQUESTS[0][1])
    assert answer.token_ids == expected[0] and (not drafts or answer.usage.accepted_tokens > len(expected[0]) / 2)


def test_without_workers_requests_wait_and_then_are_unavailable(cluster, expected):
    with jaxllm.Client(cluster.leader.address, timeout=500) as client:
        os.killpg(cluster.workers["a"].pid, signal.SIGINT)
        cluster.workers["b"].terminate()
        assert [cluster.workers[name].wait(60) for name in "ab"] == [130, 0]
        assert cluster.processes() == []
        for name in "ab":
            cluster.leader.wait_for(f"'{name}' is offline: it left")
        with pytest.raises(jaxllm.Unavailable, match="did not recover within 2 s: no worker is connected"):
            client.generate([5])
        until(lambda: health(cluster.leader) == ("NOT_SERVING", 503, "unavailable"))

        assert cluster.start_worker("a", "--cluster-token=another").wait(300) == 2
        assert "the cluster token is wrong" in (cluster.home / "a" / "log").read_text()
        cluster.start_worker("a", *WORKER)
        cluster.serves_on("a")
        assert client.generate(REQUESTS[1][0], **REQUESTS[1][1]).token_ids == expected[1]
        until(lambda: health(cluster.leader) == ("SERVING", 200, "serving"))
