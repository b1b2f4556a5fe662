"""Injects faults into two leaders and three workers under 16 streams: sudo python -m benchmarks.soak

Each process gets a network namespace of its own. Every answer must equal the undisturbed one, token for token.
The exit status is 1 if one does not, if a request fails, if streams stall with no fault to explain it, if a process
is left over, or if time runs out.
"""

import argparse
import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import jaxllm
from benchmarks.cluster import Cluster, Streams, until, workload
from benchmarks.network import Host, namespaces
from benchmarks.random_model import random_model

STREAMS = 16
SERVICE_SECONDS = 2  # between faults
WORKERS = ("a", "b", "c")
LEADERS = 2


class Faults:
    """Each fault returns its repair. A kill during loading is the second of two kills."""

    def __init__(self, cluster, hosts, heartbeat):
        self.cluster, self.hosts, self.heartbeat = cluster, dict(zip(WORKERS, hosts, strict=True)), heartbeat

    def start(self, name):
        flags = ("--threads", 1, "--memory", "6GB", "--heartbeat-interval", self.heartbeat)
        self.cluster.start_worker(name, *flags, enter=self.hosts[name].enter)

    def kill_worker(self, name):
        self.cluster.workers[name].kill()
        self.cluster.workers[name].wait()
        return lambda: self.start(name)

    def drain_worker(self, name):
        self.cluster.workers[name].terminate()
        if status := self.cluster.workers[name].wait():
            sys.exit(f"a drained worker ended with status {status}")
        return lambda: self.start(name)

    def kill_leader(self, name):
        self.cluster.leader.stop()
        self.cluster.swap_leaders()
        return self.cluster.restart_standby

    def kill_runner(self, name):
        self.cluster.runner(name).kill()

    def partition_worker(self, name):
        return _unplug(self.hosts[name])

    def partition_leader(self, name):
        self.cluster.swap_leaders()
        return _unplug(self.cluster.standby.host)

    def freeze_runner(self, name):
        self.cluster.runner(name).suspend()

    def freeze_worker(self, name):
        group = self.cluster.workers[name].pid
        os.killpg(group, signal.SIGSTOP)
        return lambda: os.killpg(group, signal.SIGCONT)

    def freeze_leader(self, name):
        (process := self.cluster.leader.process).send_signal(signal.SIGSTOP)
        self.cluster.swap_leaders()
        return lambda: process.send_signal(signal.SIGCONT)

    def kill_during_loading(self, name):
        (first := self.cluster.runner(name)).kill()
        until(lambda: self.cluster.runner(name) != first)
        self.cluster.runner(name).kill()

    def interrupt_worker(self, name):
        os.killpg(self.cluster.workers[name].pid, signal.SIGINT)
        self.cluster.workers[name].wait()
        return lambda: self.start(name)


KINDS = [name for name in vars(Faults) if not name.startswith("_") and name != "start"]


def _unplug(host):
    link = ["ip", "-n", host.name, "link", "set", "eth0"]
    subprocess.run([*link, "down"], check=True)
    return lambda: subprocess.run([*link, "up"], check=True)


def soak(arguments, hosts, home):
    flags = ["--dtype", "float32", "--max-context", 256, "--max-step-tokens", arguments.max_step_tokens]
    flags += ["--min-workers", len(WORKERS), "--replicas", arguments.replicas, *["--no-rehearse"] * arguments.cold]
    model = arguments.model or random_model("tiny")
    model = os.path.abspath(model) if os.path.isdir(model) else model
    pauses, problems = defaultdict(list), []
    with Cluster(home, model, *flags, hosts=hosts[:LEADERS]) as cluster:
        faults = Faults(cluster, hosts[LEADERS:], arguments.heartbeat_interval)
        for name in WORKERS:
            faults.start(name)
        until(lambda: _serves(cluster, len(WORKERS)), 600)
        if not arguments.cold:
            cluster.rehearsed()
        client, requests = jaxllm.Client(cluster.addresses), workload(STREAMS, arguments.tokens)
        prompts, samplings = [prompt for prompt, _ in requests], [jaxllm.Sampling(**options) for _, options in requests]
        expected = [completion.token_ids for completion in client.generate(prompts, sampling=samplings)]
        with Streams(client, requests, expected) as streams:

            def measure(kind, began):
                streams.flowing()
                pauses[kind].append(streams.pause(began, time.monotonic()))
                print(f"{number + 1:3} {kind}: {pauses[kind][-1]:.2f} s", flush=True)
                if kind == "no fault" and pauses[kind][-1] > arguments.stall:
                    problems.append(f"streams stalled with no fault, beside fault {number + 1}")

            for number, kind in enumerate(itertools.islice(itertools.cycle(arguments.kinds), arguments.faults)):
                began = time.monotonic()
                if not arguments.cold:
                    cluster.rehearsed()
                time.sleep(SERVICE_SECONDS)
                measure("no fault", began)
                if len(left := cluster.processes()) > 3 * len(WORKERS):  # each has a runner and one in reserve
                    problems.append(f"before fault {number + 1} there were these processes: {left}")
                name = WORKERS[(number + number // len(arguments.kinds)) % len(WORKERS)]
                meshes, began = cluster.meshes(), time.monotonic()
                repair = getattr(faults, kind)(name)
                until(lambda meshes=meshes: cluster.meshes() > meshes and _serves(cluster))
                measure(kind, began)
                meshes, began = cluster.meshes(), time.monotonic()
                if repair:
                    repair()
                until(lambda: _serves(cluster, len(WORKERS)))
                measure("a worker joins" if cluster.meshes() > meshes else "no fault", began)
    print("\n| Event | Times | Median wait | Longest |\n|---|---|---|---|")
    for kind, seconds in pauses.items():
        print(f"| {kind} | {len(seconds)} | {statistics.median(seconds):.2f} s | {max(seconds):.2f} s |")
    print(f"\n{streams.completed} requests, {len(streams.failures)} lost", *streams.failures, *problems, sep="\n")
    return int(bool(streams.failures or problems))


def _serves(cluster, workers=None):
    """Whether no replica lacks a mesh, and so many workers have a part in one."""
    status = cluster.status()
    holders = [worker for worker in status.workers if worker.layer_count and worker.state == "online"]
    whole = status.replicas and all(replica.state == "serving" for replica in status.replicas)
    return whole and status.state == "serving" and workers in (None, len(holders))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default a tiny random Llama")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--replicas", type=int, choices=(1, 2), default=1)
    parser.add_argument("--cold", action="store_true", help="rehearse nothing")
    parser.add_argument("--stall", type=float, default=1.0, help="seconds without a token that need a fault")
    parser.add_argument("--tokens", type=int, default=64, help="of each answer")
    parser.add_argument("--max-step-tokens", type=int, default=16)
    parser.add_argument("--heartbeat-interval", type=float, default=0.25)
    parser.add_argument("--time-limit", type=int, default=3600, help="seconds")
    parser.add_argument("--keep", help="a folder for the logs, which are otherwise deleted")
    parser.add_argument("--hosts", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.hosts:  # the clients need a host too, so start again there
        with namespaces(1 + LEADERS + len(WORKERS)) as hosts:
            names = [f"{host.name}={host.address}" for host in hosts[1:]]
            again = [sys.executable, "-m", "benchmarks.soak", *sys.argv[1:], "--hosts", *names]
            with subprocess.Popen([*hosts[0].enter, *again]) as process:
                signal.signal(signal.SIGINT, signal.SIG_IGN)  # it gets Ctrl-C too, and cleans up first
                return process.wait()
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"out of time after {arguments.time_limit} s"))
    signal.alarm(arguments.time_limit)
    with tempfile.TemporaryDirectory() as temporary:
        (home := Path(arguments.keep or temporary).absolute()).mkdir(parents=True, exist_ok=True)
        return soak(arguments, [Host(*host.split("=")) for host in arguments.hosts], home)


if __name__ == "__main__":
    sys.exit(main())
