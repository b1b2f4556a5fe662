"""What a worker's child processes do: measure the host, or be one process of one mesh."""

import contextlib
import functools
import hashlib
import importlib
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.host import cache_folder, host_memory
from jaxllm.base.options import Options
from jaxllm.cluster.files import identify, open_pinned, open_shared
from jaxllm.cluster.follower import follow
from jaxllm.cluster.join import ClusterOptions, join
from jaxllm.cluster.messages import Build, Compiling, Failed, FreePort, Hardware, Surveyed, Unreachable
from jaxllm.cluster.options import WorkerOptions
from jaxllm.engine.step import Runner
from jaxllm.kernels.native import library
from jaxllm.mesh.devices import find_devices, has_started, memory_stats
from jaxllm.mesh.hosts import Hosts, all_hosts, describe_error
from jaxllm.mesh.net.channel import Channel
from jaxllm.mesh.net.handshake import connect
from jaxllm.mesh.net.survey import survey
from jaxllm.models.config import ModelConfig
from jaxllm.models.importing import import_architectures, import_installed
from jaxllm.models.registry import build_model
from jaxllm.runner.build import Lent, build_runner
from jaxllm.runner.device import DeviceRunner
from jaxllm.runner.opening import OpenedModel, open_model
from jaxllm.runner.probe import measure_pace
from jaxllm.weights.folder import Folder
from jaxllm.weights.kept import KeptSlices, room_in
from jaxllm.weights.locate import source_in

_JOIN_SECONDS = 15  # all the processes are up before it starts, so only a broken network takes this long
_PEER_SECONDS = 30  # JAX's patience. Ours is shorter, for two workers that both reach the leader but not each other
HEAD_START = 8  # heartbeats in which a new mesh has the cores to itself, to compute the requests that waited for it
_REHEARSAL_NICENESS = 10
_SLICE_SETS = 4  # a running mesh's, those of two rehearsals, and a next one's


def probe_hardware(worker: WorkerOptions) -> Hardware:
    devices = find_devices()
    platform = devices[0].platform
    if platform == "cpu":
        memories = [host_memory() // len(devices)] * len(devices)
    else:
        memories = [stats["bytes_limit"] for stats in filter(None, map(memory_stats, devices))]
    if worker.memory:
        memories = [min(memory, worker.memory // len(devices)) for memory in memories]
    pace, folder = measure_pace(worker.threads, devices), cache_folder("slices")
    room = room_in(folder) if folder else 0
    disk = min(_SLICE_SETS * sum(memories), room // 2) if worker.slice_cache is None else min(worker.slice_cache, room)
    return Hardware(platform, tuple(memories), pace.read, pace.multiply, disk)


def preload(worker: WorkerOptions) -> None:
    """What a worker does once, for all the children that it forks. None of it starts a thread."""
    for module in ("huggingface_hub.file_download", "huggingface_hub.hf_api", "jaxllm.mesh.gloo"):
        importlib.import_module(module)
    _code()
    started = has_started()
    import_architectures(worker.import_)
    import_installed()
    if has_started() and not started:
        raise InvalidArgument(
            "an architecture's module started JAX's devices as it was imported, which a worker cannot allow; "
            "make its arrays within methods, or with NumPy"
        )


def warm_up(worker: WorkerOptions) -> None:
    """What a runner can do before it knows its mesh. JAX's devices must wait until it has joined that."""
    preload(worker)
    with contextlib.suppress(library.NotBuilt, InvalidArgument):  # loading will say so
        library.chosen_path()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def run(
    worker: WorkerOptions, hardware: Hardware, leader: tuple[str, int], ticket: str, timed: Callable[[float], None]
) -> None:
    """Return when the mesh has ended. The process is then of no more use: JAX cannot join another."""
    call_leader = partial(connect, leader, worker.cluster_token or "")
    head_start, once_serving = HEAD_START * worker.heartbeat_interval, list[threading.Timer]()

    def stepped(seconds: float) -> None:
        timed(seconds)
        if once_serving:
            once_serving.pop().start()

    def load(channel: Channel) -> Runner:
        with socket.socket() as probe:  # holds the port until it is needed
            probe.bind((channel.socket.getsockname()[0] if channel.socket.family == socket.AF_INET else "", 0))
            channel.send(FreePort(probe.getsockname()[1]))
            build = channel.receive(Build)
        if build.purpose == "rehearse":
            os.nice(_REHEARSAL_NICENESS)
        with _time_limit(build.seconds, channel):
            _join(build, worker.cluster_token or "")
            if build.survey:
                hosts = all_hosts()
                channel.send(Surveyed(survey(hosts.peers, hosts.processes)))
                build = channel.receive(Build)
            opened, lent = all_hosts().together(partial(_open, worker, hardware, build, call_leader))
            runner = build_runner(opened, True, lent)
            if build.purpose == "hurry" and hardware.platform == "cpu":
                channel.send(Compiling(True))
                threading.Timer(head_start, _compile_the_rest, (runner, channel)).start()
            else:
                all_hosts().together(runner.compile_all)
            if build.purpose == "rehearse" and lent.slices:  # it is killed once it says that it is ready
                lent.slices.wait()
            if lent.slices and hardware.platform == "cpu":
                once_serving.append(threading.Timer(head_start, runner.take_weights_in))
            return runner

    follow(call_leader, ticket, load, stepped)


def _compile_the_rest(runner: DeviceRunner, channel: Channel) -> None:
    with contextlib.suppress(Exception):  # a step that needs the program will meet the failure again, and report it
        runner.compile_all()
    with contextlib.suppress(OSError):
        channel.send(Compiling(False))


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


def _open(
    worker: WorkerOptions, hardware: Hardware, build: Build, call_leader: Callable[[], Channel]
) -> tuple[OpenedModel, Lent]:
    options = Options(**build.options)
    if build.index:  # only the first process drafts
        options = replace(options, draft_model=None)
    folders = {option: open_shared(option, shared, call_leader) for option, shared in build.shared.items()}
    source = source_in(folders.get("model") or open_pinned(options.model, options.revision, build.digest))
    draft = source_in(folders["draft_model"]) if options.draft_model and "draft_model" in folders else None
    if adapter := folders.get("adapter"):
        adapter.fetch(dict.fromkeys(build.shared["adapter"].files))
    own = replace(options, adapter=str(adapter.root) if adapter else None, threads=worker.threads or options.threads)
    opened = open_model(own, source, draft)
    _check_code(opened.config, build.code_checksum)
    folder = cache_folder("slices") if hardware.disk else None
    kept = KeptSlices(folder, hardware.disk) if folder else None

    known = {option: identify(shared) for option, shared in build.shared.items()}

    def slices(model: OpenedModel | None, option: str, *changes: object) -> KeptSlices | None:
        """The path of a model that is not shared has its commit or its digest."""
        if not (kept and model):
            return None
        files: Folder = model.source.folder  # type: ignore[attr-defined]
        code = _code(), _user_code(model.config)
        return replace(kept, identity=repr((known.get(option, files.root), files.gguf, *changes, code)))

    model_slices, draft_slices = (
        slices(opened, "model", known.get("adapter")),
        slices(opened.draft, "draft_model"),
    )
    return opened, Lent(build.devices, sum(hardware.memories), model_slices, draft_slices)


def _check_code(config: ModelConfig, leaders: str) -> None:
    if (own := config.code_checksum) != leaders:
        here, there = (f"code with the checksum {each}" if each else "the built-in code" for each in (own, leaders))
        raise InvalidArgument(
            f"this worker runs {config.model_type} models with {here}, but the leader with {there}; "
            "start both with the same --import file"
        )


def _user_code(config: ModelConfig) -> tuple:
    """With what it declares, which may depend on modules and settings that its checksum does not cover."""
    if not config.user_code:
        return ()
    model = build_model(config)
    return config.code_checksum, model.declarations(), model.axis_sizes(), model.prefix, model.renamed


@functools.cache
def _code() -> str:
    """Names this jaxllm, as another may pack weights in another way."""
    digest, root = hashlib.sha256(), Path(__file__).parents[1]
    for folder in ("kernels", "models", "weights"):
        for path in sorted(path for path in (root / folder).rglob("*") if path.suffix in (".py", ".so")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
