"""What a worker's child processes do: measure the host, or be one process of one mesh."""

import contextlib
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from jaxllm.base.host import host_memory
from jaxllm.base.options import Options
from jaxllm.cluster.files import open_pinned, open_shared
from jaxllm.cluster.follower import follow
from jaxllm.cluster.join import ClusterOptions, join
from jaxllm.cluster.messages import Build, Failed, FreePort, Hardware, Surveyed, Unreachable
from jaxllm.cluster.options import WorkerOptions
from jaxllm.engine.step import Runner
from jaxllm.mesh.devices import find_devices
from jaxllm.mesh.hosts import Hosts, all_hosts, describe_error
from jaxllm.mesh.net.channel import Channel
from jaxllm.mesh.net.handshake import connect
from jaxllm.mesh.net.survey import survey
from jaxllm.runner.build import build_runner
from jaxllm.runner.opening import OpenedModel, open_model
from jaxllm.runner.probe import measure_pace
from jaxllm.weights.locate import source_in

_JOIN_SECONDS = 15  # all the processes are up before it starts, so only a broken network takes this long
_PEER_SECONDS = 30  # JAX's patience. Ours is shorter, for two workers that both reach the leader but not each other


def probe_hardware(worker: WorkerOptions) -> Hardware:
    devices = find_devices()
    platform = devices[0].platform
    if platform == "cpu":
        memories = [host_memory() // len(devices)] * len(devices)
    else:
        memories = [device.memory_stats()["bytes_limit"] for device in devices]
    if worker.memory:
        memories = [min(memory, worker.memory // len(devices)) for memory in memories]
    pace = measure_pace(worker.threads, devices)
    return Hardware(platform, tuple(memories), pace.read, pace.multiply)


def run(worker: WorkerOptions, ticket: str, timed: Callable[[float], None]) -> None:
    """Return when the mesh has ended. The process is then of no more use: JAX cannot join another."""
    call_leader = partial(connect, worker.join, worker.cluster_token or "")

    def load(channel: Channel) -> Runner:
        with socket.socket() as probe:  # holds the port until it is needed
            probe.bind((channel.socket.getsockname()[0] if channel.socket.family == socket.AF_INET else "", 0))
            channel.send(FreePort(probe.getsockname()[1]))
            build = channel.receive(Build)
        with _time_limit(build.seconds, channel):
            _join(build, worker.cluster_token or "")
            if build.survey:
                hosts = all_hosts()
                channel.send(Surveyed(survey(hosts.peers, hosts.processes)))
                build = channel.receive(Build)
            return _build(worker, build, call_leader)

    follow(call_leader, ticket, load, timed)


@contextlib.contextmanager
def _time_limit(seconds: float, channel: Channel) -> Iterator[None]:
    """Tell the leader if the block takes longer, unless its stack shows that it only waits for another process."""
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


def _join(build: Build, token: str) -> None:
    if len(build.devices) > 1:
        seconds = _JOIN_SECONDS * (2 if build.index else 1)  # process 0 knows who is missing, so it speaks first
        cluster = ClusterOptions(build.coordinator, len(build.devices), build.index, join_timeout=seconds)
        try:
            devices = build.devices[build.index]
            join(cluster, cpu_devices=devices, heartbeat=_PEER_SECONDS, address=build.address, token=token)
        except Exception as error:
            raise Unreachable(describe_error(error)) from error


def _build(worker: WorkerOptions, build: Build, call_leader: Callable[[], Channel]) -> Runner:
    options = Options(**build.options)
    if build.index:  # only the first process drafts
        options = replace(options, draft_model=None)

    def locate() -> OpenedModel:
        folders = {option: open_shared(option, shared, call_leader) for option, shared in build.shared.items()}
        source = source_in(folders.get("model") or open_pinned(options.model, options.revision, build.digest))
        draft = source_in(folders["draft_model"]) if options.draft_model and "draft_model" in folders else None
        if adapter := folders.get("adapter"):
            adapter.fetch(dict.fromkeys(build.shared["adapter"].files))
        own = replace(
            options, adapter=str(adapter.root) if adapter else None, threads=worker.threads or options.threads
        )
        return open_model(own, source, draft)

    return build_runner(all_hosts().together(locate), True, build.devices, worker.memory)
