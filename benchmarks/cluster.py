"""A leader and its workers as real processes, and streams to keep them busy. For the soak and for tests."""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
import time
from bisect import bisect

import psutil
from huggingface_hub import constants

from benchmarks.network import HERE
from benchmarks.server import Server
from jaxllm.api.rpc.connection import Connection
from jaxllm.api.rpc.options import ClientOptions
from jaxllm.serve.proto import inference_pb2 as pb


def until(condition, timeout=300):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s in vain")
        time.sleep(0.05)
    return value


class Cluster:
    """The leaders run in `home`. Each worker has a folder in it, for its caches and its log.

    There is a leader on each of `hosts`. `leader` is the one that the methods ask, and a second is `standby`.
    """

    def __init__(self, home, *flags, hosts=(HERE,), module="jaxllm.serve"):
        self.home, self._module = home, module
        self.workers, self.leaders = {}, []
        self._groups = set()
        self._env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAXLLM_CLUSTER_TOKEN": "a token"}
        self._env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        self._env["HF_HOME"] = constants.HF_HOME  # which would follow each worker's XDG_CACHE_HOME
        self.leader, self.standby, *_ = *(self._start_leader(flags, host) for host in hosts), None
        self.addresses = [leader.address for leader in self.leaders]
        self._join = ",".join(f"{leader.host.address}:{leader.cluster_port}" for leader in self.leaders)

    def start_leader(self, *flags):
        """Again, on the same ports."""
        self.leader = self._start_leader(flags, self.leader.host, self.leader)

    def swap_leaders(self):
        self.leader, self.standby = self.standby, self.leader

    def restart_standby(self):
        self.standby = self._start_leader(self.standby.flags, self.standby.host, self.standby)

    def _start_leader(self, flags, host, like=None):
        ports = ("--cluster-port", like.cluster_port, "--port", like.address.rpartition(":")[2]) if like else ()
        words = *flags, "--host", host.address, "--cluster-host", host.address, *(ports or ("--cluster-port", 0))
        with contextlib.chdir(self.home):
            self.leaders.append(leader := Server(*words, module=self._module, env=self._env, enter=host.enter))
        leader.flags, leader.host, leader.cluster_port = (
            flags,
            host,
            int(leader.wait_for(r"workers on \S+ port (\d+)")[1]),
        )
        return leader

    def start_worker(self, name, *flags, enter=()):
        (folder := self.home / name).mkdir(exist_ok=True)
        words = [*enter, sys.executable, "-m", "jaxllm", "worker", "--join", self._join, "--name", name]
        env = self._env | dict.fromkeys(("HF_ASSETS_CACHE", "XDG_CACHE_HOME"), str(folder / "cache"))
        with (folder / "log").open("a") as log:
            process = subprocess.Popen([*words, *map(str, flags)], cwd=folder, env=env, stderr=log, process_group=0)
        self.workers[name] = process
        self._groups.add(process.pid)
        return process

    def runner(self, name):
        """The worker's child process that serves, or else the one that loads, once it has one."""

        def find():
            pids = [worker.runner_pid for worker in self.status().workers if worker.name == name]
            return _living(child for child in psutil.Process(self.workers[name].pid).children() if child.pid in pids)

        return until(find)[0]

    def status(self):
        with contextlib.closing(Connection(self.leader.address, ClientOptions(timeout=60))) as connection:
            return connection.call("Status", pb.StatusRequest())

    def states(self):
        return {worker.name: worker.state for worker in self.status().workers}

    def serves_on(self, *replicas):
        """Wait until exactly these workers hold the model. Each is a letter, and "ab" is one replica of two."""

        def done():
            status = self.status()
            holders = {worker.name: worker.state for worker in status.workers if worker.layer_count}
            meshes = sorted("".join(replica.workers) for replica in status.replicas if replica.state == "serving")
            online = holders == dict.fromkeys("".join(replicas), "online")
            return status.state == "serving" and online and meshes == sorted(replicas) and status

        return until(done)

    def rehearsed(self):
        """Wait until the loss of any worker is prepared for."""
        until(lambda: all(replica.rehearsed or replica.state == "waiting" for replica in self.status().replicas))

    def meshes(self):
        """How many have formed, under all leaders."""
        return sum("formed mesh" in line for leader in self.leaders for line in leader.log)

    def processes(self):
        """All that live of the workers ever started, and of their children."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                found += [process] * (os.getpgid(process.pid) in self._groups)
        return _living(found)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for leader in self.leaders:
            leader.stop()
        (self.home / "log").write_text("\n".join("".join(leader.log) for leader in self.leaders))
        for process in self.workers.values():
            process.kill()
            process.wait()
        until(lambda: not self.processes(), 60)  # a runner dies with its worker


def _living(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return found


def workload(count, tokens):
    """Prompts with their options: greedy and seeded by turns."""
    prompts = [[3 + (7 * stream + 13 * index) % 300 for index in range(3 + stream % 12)] for stream in range(count)]
    options = {"max_tokens": tokens, "ignore_eos": True}
    return [(prompt, options | {"temperature": seed % 2, "seed": seed}) for seed, prompt in enumerate(prompts)]


class Streams:
    """Streams each request again and again while the block runs, and notes every outcome that is not `expected`."""

    def __init__(self, client, requests, expected):
        self.completed, self.failures = 0, []
        self.arrivals = [[] for _ in requests]  # the time of each token of each stream
        self._client, self._stop, self._lock = client, threading.Event(), threading.Lock()
        jobs = zip(requests, expected, self.arrivals, strict=True)
        self._threads = [threading.Thread(target=self._run, args=job, daemon=True) for job in jobs]

    def flowing(self):
        """Wait until every stream has had more tokens."""
        counts = list(map(len, self.arrivals))
        until(
            lambda: self.failures or all(len(now) > then + 2 for now, then in zip(self.arrivals, counts, strict=True))
        )

    def pause(self, start, stop):
        """The longest that any stream waited for a token which came in this time."""
        spans = (times[max(bisect(times, start) - 1, 0) : bisect(times, stop)] for times in self.arrivals)
        return max((later - earlier for times in spans for earlier, later in itertools.pairwise(times)), default=0.0)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.flowing()
        return self

    def __exit__(self, failure, *exception):
        self._stop.set()
        for thread in () if failure else self._threads:
            thread.join()

    def _run(self, request, expected, arrivals):
        while not self._stop.is_set():
            tokens = []
            try:
                for chunk in self._client.stream(request[0], **request[1]):
                    tokens += chunk.token_ids
                    arrivals.append(time.monotonic())
            except Exception as error:
                return self.failures.append(repr(error))
            with self._lock:
                self.completed += 1
            if tokens != expected:
                self.failures.append(f"got {tokens} in place of {expected}")
