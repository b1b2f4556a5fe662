"""What a worker's child processes do: measure the host, or be one process of one mesh."""

import contextlib
import logging
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxllm.base.errors import JaxllmError
from jaxllm.base.host import host_memory
from jaxllm.base.options import Options
from jaxllm.cluster.channel import Channel
from jaxllm.cluster.files import open_pinned, open_shared
from jaxllm.cluster.handshake import connect
from jaxllm.cluster.join import ClusterOptions, join
from jaxllm.cluster.messages import Attach, Build, Failed, Hardware, Ready
from jaxllm.cluster.options import WorkerOptions
from jaxllm.cluster.relay import failure, follow
from jaxllm.engine.step import Runner
from jaxllm.kernels.interface import Layout, Matrix
from jaxllm.kernels.select import select_kernels
from jaxllm.mesh.devices import find_devices
from jaxllm.mesh.hosts import Hosts, all_hosts
from jaxllm.runner.build import build_runner
from jaxllm.runner.opening import open_model
from jaxllm.weights.locate import source_in
from jaxllm.weights.source import Source

log = logging.getLogger(__name__)

_JOIN_SECONDS = 15  # all runners are up before it starts, so only a broken network takes this long
_PEER_SECONDS = 30  # JAX's own heartbeats, which notice two workers that both reach the leader but not each other
_REPORT_DELAY = 0.5
_MEASURE_SECONDS = 0.3


def measure(worker: WorkerOptions) -> Hardware:
    """The speed is that of a few tokens through matrices too large for the caches, which is most of decoding."""
    devices = find_devices()
    platform = devices[0].platform
    if platform == "cpu":
        memories = [host_memory() // len(devices)] * len(devices)
    else:
        memories = [device.memory_stats()["bytes_limit"] for device in devices]
    if worker.memory:
        memories = [min(memory, worker.memory // len(devices)) for memory in memories]
    kernels = select_kernels("auto", platform, worker.threads, len(devices))
    layout, layers = Layout("bfloat16", 4096, 4096), 4 if platform == "cpu" else 32
    weights = Matrix(tuple(jnp.ones((layers, *part.shape), part.dtype) for part in kernels.packed(layout)), layout)

    @jax.jit
    def run(weights: Matrix, x: jax.Array) -> jax.Array:
        for layer in range(layers):
            x = kernels.linear(x, weights, jnp.int32(layer), jnp.int32(len(x))).astype(x.dtype)
        return x

    x = jnp.zeros((4, layout.columns), jnp.float32 if platform == "cpu" else jnp.bfloat16)
    run(weights, x).block_until_ready()
    began, runs = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < _MEASURE_SECONDS:
        run(weights, x).block_until_ready()
        runs += 1
    return Hardware(platform, tuple(memories), runs * sum(part.nbytes for part in weights.parts) / seconds)


def run(worker: WorkerOptions, ticket: str, timed: Callable[[float], None]) -> None:
    """Return when the mesh has ended. The process is then of no more use: JAX cannot join another."""

    def leader() -> Channel:
        return connect(worker.join, worker.cluster_token or "")

    with contextlib.suppress(OSError):  # the leader has gone, which the worker notices too
        channel = leader()
        channel.socket.settimeout(None)
        with socket.socket() as probe:
            probe.bind((channel.socket.getsockname()[0] if channel.socket.family == socket.AF_INET else "", 0))
            channel.send(Attach(ticket, probe.getsockname()[1]))
            build = channel.receive(Build)
        joined = False
        try:
            with _time_limit(build.seconds, channel):
                _join(build)
                joined = True
                runner = _build(worker, build, leader)
            channel.send(Ready(runner.limits, runner.description))
            follow(runner, channel, build.index == 0, timed)
        except Exception as error:
            time.sleep(_REPORT_DELAY)  # if another runner's death is the cause, the leader should hear of that first
            log.error("the runner failed: %s", error, exc_info=not isinstance(error, JaxllmError))
            channel.send(_blame(replace(failure(error), apart=not joined)))


def _blame(failed: Failed) -> Failed:
    if relayed := re.match(r"process (\d+) failed: (.*)", failed.reason, re.DOTALL):  # by Hosts.together
        return replace(failed, reason=relayed[2], culprit=int(relayed[1]))
    if absent := re.match(r"process(?:es)? ([\d, ]+) of (\d+) did not arrive", failed.reason):  # by the roll call
        missing = [int(process) for process in absent[1].split(",")]
        if 1 < len(missing) == int(absent[2]) - 1:
            return replace(failed, reason="no other worker reached it", culprit=0)
        return replace(failed, reason="it did not reach the mesh's first worker", culprit=missing[0])
    return failed


@contextlib.contextmanager
def _time_limit(seconds: float, channel: Channel) -> Iterator[None]:
    """Tell the leader if the block takes longer, unless it is only waiting for another process."""
    thread = threading.get_ident()

    def report() -> None:
        calls = [frame.f_code for frame, _ in traceback.walk_stack(sys._current_frames()[thread])]
        if Hosts.gather.__code__ not in calls:
            with contextlib.suppress(OSError):
                channel.send(Failed(f"it did not finish loading within --load-timeout, and was in {calls[0].co_name}"))

    timer = threading.Timer(seconds, report)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _join(build: Build) -> None:
    if len(build.devices) > 1:
        seconds = _JOIN_SECONDS * (2 if build.index else 1)  # process 0 knows who is missing, so it speaks first
        cluster = ClusterOptions(build.coordinator, len(build.devices), build.index, join_timeout=seconds)
        join(cluster, cpu_devices=build.devices[build.index], heartbeat=_PEER_SECONDS, address=build.address)


def _build(worker: WorkerOptions, build: Build, leader: Callable[[], Channel]) -> Runner:
    options = Options(**build.options)

    def locate() -> tuple[Source, str | None]:
        folders = {option: open_shared(option, shared, leader) for option, shared in build.shared.items()}
        source = source_in(folders.get("model") or open_pinned(options.model, options.revision, build.digest))
        source.file("config.json")
        if "adapter" not in folders:
            return source, options.adapter
        folders["adapter"].fetch(dict.fromkeys(build.shared["adapter"].files))
        return source, str(folders["adapter"].root)

    source, adapter = all_hosts().together(locate)
    options = replace(options, adapter=adapter, threads=worker.threads or options.threads)
    return build_runner(open_model(options, source), True, build.devices, worker.memory)
