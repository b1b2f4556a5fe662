"""Two leaders and three workers in two replicas, as real processes. The cases follow each other on one cluster."""

import os
import signal
from contextlib import contextmanager

import httpx
import pytest
from click.testing import CliRunner

import jaxllm
from benchmarks.cluster import Cluster, Streams, until, workload
from benchmarks.network import HERE
from jaxllm.cli import status as status_command

FLAGS = ("--dtype=float32", "--max-step-tokens=4", "--max-context=128", "--min-workers=2", "--replicas=2")
FLAGS += ("--no-rehearse",)
ENDLESS = {"prompt": [5], "max_tokens": 120, "n": 128, "ignore_eos": True, "stream": True}
WORKER = ("--heartbeat-interval=0.4", "--threads=1", "--memory=1GB")
REQUESTS = workload(4, 80)
REQUESTS[3][1]["regex"] = r"([0-9]{2} (fox|dog), )+\.{999}"


@pytest.fixture(scope="module")
def started(tiny_llama, tmp_path_factory):
    home = tmp_path_factory.mktemp("replicas")
    with Cluster(home, tiny_llama, *FLAGS, hosts=[HERE, HERE], module="tests.cluster.eager_leader") as cluster:
        yield cluster


@pytest.fixture
def cluster(started):
    for name in "ab":
        if name not in started.workers or started.workers[name].poll() is not None:
            started.start_worker(name, *WORKER)
    started.serves_on("a", "b")
    yield started
    lines = [line for leader in started.leaders for line in leader.log if "request=" not in line]
    print(*lines, *((started.home / name / "log").read_text() for name in started.workers), sep="")


@pytest.fixture(scope="module")
def expected(llm):
    return [llm.generate(prompt, **options).token_ids for prompt, options in REQUESTS]


@contextmanager
def undisturbed(cluster, expected):
    with jaxllm.Client(cluster.addresses, timeout=500) as client, Streams(client, REQUESTS, expected) as streams:
        yield streams
        streams.flowing()
    assert streams.failures == []


def test_both_replicas_serve_and_a_conversation_stays_with_its_prefix(cluster, expected):
    with undisturbed(cluster, expected):
        until(lambda: all(replica.load.generated_tokens for replica in cluster.status().replicas))
    with jaxllm.Client(cluster.leader.address) as client:
        prompts = [[seed] * 40 for seed in range(5, 9)]
        client.generate(prompts, max_tokens=20, ignore_eos=True)
        assert [client.generate([*prompt, 3], max_tokens=1).usage.cached_tokens for prompt in prompts] == [32] * 4
    metrics = cluster.leader.metrics()
    assert (
        metrics["jaxllm_replica_serving"] == 2
        and metrics["jaxllm_replica_steps_total"] == metrics["jaxllm_steps_total"]
    )
    shown = CliRunner().invoke(status_command.command, [cluster.leader.address]).output
    assert "replica 1     serving, 1x1 on 'b'" in shown


def test_the_requests_of_a_frozen_replica_go_on_at_the_other(cluster, expected):
    with undisturbed(cluster, expected) as streams:
        os.killpg(cluster.workers["a"].pid, signal.SIGSTOP)
        cluster.serves_on("b")
        streams.flowing()
        assert cluster.leader.metrics()["jaxllm_replica_moved_requests_total"] > 0
        os.killpg(cluster.workers["a"].pid, signal.SIGCONT)
        cluster.serves_on("a", "b")
    metrics = cluster.leader.metrics()
    assert metrics["jaxllm_replica_recoveries_total"] == 1 and metrics["jaxllm_replica_paused_seconds_total"] > 0


def test_a_worker_joins_and_is_drained_with_no_time_without_a_mesh(cluster, expected):
    before = cluster.leader.metrics()["jaxllm_replica_paused_seconds_total"]
    with undisturbed(cluster, expected):
        cluster.start_worker("c", *WORKER)
        cluster.serves_on("ac", "b")
        cluster.workers["c"].terminate()
        assert cluster.workers["c"].wait(300) == 0
        cluster.serves_on("a", "b")
    assert cluster.leader.metrics()["jaxllm_replica_paused_seconds_total"] == before
    assert "'c' is draining" in (log := "".join(cluster.leader.log)) and log.count("ended: the next is ready") == 2


def test_a_killed_leader_and_its_return(cluster, expected):
    with undisturbed(cluster, expected) as streams:
        with httpx.stream("POST", f"{cluster.leader.url}/v1/completions", json=ENDLESS, timeout=300) as plain:
            assert plain.status_code == 200, plain.read()
            cluster.leader.stop()
            with pytest.raises(httpx.TransportError):
                plain.read()
        cluster.swap_leaders()
        cluster.serves_on("a", "b")
        streams.flowing()
        cluster.restart_standby()
        cluster.workers["a"].kill()  # whose first leader answers again, but has no workers
        cluster.serves_on("b")
        cluster.start_worker("a", *WORKER)
        cluster.serves_on("a", "b")
    assert "joined" not in "".join(cluster.standby.log)
    assert httpx.post(f"{cluster.standby.url}/v1/completions", json=ENDLESS, timeout=300).status_code == 503


def test_a_frozen_leader_that_wakes_has_no_workers(cluster, expected):
    with undisturbed(cluster, expected) as streams:
        cluster.leader.process.send_signal(signal.SIGSTOP)
        cluster.swap_leaders()
        cluster.serves_on("a", "b")
        streams.flowing()
        cluster.standby.process.send_signal(signal.SIGCONT)
        until(lambda: cluster.standby.metrics()["jaxllm_replica_serving"] == 0)
    assert cluster.states() == {"a": "online", "b": "online"}


@pytest.mark.slow
def test_after_a_rehearsal_a_recovery_packs_and_compiles_nothing(cluster, expected):
    def kept(folder):
        return {str(path) for path in (cluster.home / "c" / "cache" / "jaxllm" / folder).iterdir()}

    cluster.standby.stop()
    cluster.leader.stop()
    cluster.start_leader(*cluster.leader.flags, "--replicas=1", "--rehearse")
    cluster.start_worker("c", *WORKER)
    cluster.serves_on("abc")
    cluster.rehearsed()
    slices, programs = kept("slices"), kept("programs")
    with undisturbed(cluster, expected):
        cluster.workers["b"].kill()
        cluster.serves_on("ac")
        assert slices and (kept("slices") == slices or "rehearsing mesh 1x1" in "".join(cluster.leader.log))
    assert programs and kept("programs") == programs
