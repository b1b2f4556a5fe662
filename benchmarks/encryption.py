"""What a cluster token costs, with a core for each end: python -m benchmarks.encryption

Each ratio is the figure with a token over that without. The links need root, for a network namespace to each process.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.models import checkpoint
from benchmarks.multihost import decoding
from benchmarks.network import namespaces
from benchmarks.pairs import Ratio, alternate, rate
from benchmarks.processes import processes
from jaxllm.base.host import physical_cores
from jaxllm.cluster.files import send_bytes, share
from jaxllm.cluster.launch import divide_cpus
from jaxllm.cluster.messages import Read, Result
from jaxllm.mesh.distributed import TOKEN_VARIABLE
from jaxllm.mesh.net.channel import Channel
from jaxllm.mesh.net.handshake import Listener, connect

HOST, TOKENS = "127.0.0.1", ("a token", "")
FILE, FILE_BYTES = "model.safetensors", 1 << 28
TRIPS, PROMPT_TOKENS = 2000, 256


def lead(folder: str, cpus: set[int], parent: Connection) -> None:
    """Serves the folder and echoes results, on a port for each of TOKENS."""
    os.sched_setaffinity(0, cpus)
    shared = {"model": share(folder)}

    def answer(channel: Channel) -> None:
        while True:
            message = channel.receive(Read, Result)
            send_bytes(channel, message, shared) if isinstance(message, Read) else channel.send(message)

    parent.send([Listener(HOST, 0, token, answer).port for token in TOKENS])
    with suppress(EOFError):
        parent.recv()


def fetch(channel: Channel) -> None:
    """From the leader's page cache into memory, so that no disk hides the cost."""
    channel.send(Read("model", FILE, range(left := FILE_BYTES)))
    while left:
        left -= len(channel.receive(Result).array.tobytes())


def round_trip(channel: Channel) -> float:
    message, start = Result(np.zeros(256, np.uint8)), time.perf_counter()
    for _ in range(TRIPS):
        channel.send(message)
        channel.receive(Result)
    return (time.perf_counter() - start) / TRIPS * 1e6


def channels(pairs: int) -> None:
    context, (near, far) = multiprocessing.get_context("spawn"), divide_cpus(max(len(physical_cores()), 2))[:2]
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        Path(folder, FILE).write_bytes(os.urandom(FILE_BYTES))
        ours, theirs = context.Pipe()
        context.Process(target=lead, args=(folder, far, theirs), daemon=True).start()
        stack.callback(ours.close)
        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, near)
        both = [
            stack.enter_context(closing(connect((HOST, port), token)))
            for port, token in zip(ours.recv(), TOKENS, strict=True)
        ]
        report("a file", "MB/s", alternate(*(rate(partial(fetch, one), FILE_BYTES / 1e6) for one in both), pairs))
        report("256 bytes there and back", "us", alternate(*(partial(round_trip, one) for one in both), pairs))


def links(pairs: int) -> None:
    model, meshes = checkpoint("135m", "int8"), []
    with ExitStack() as stack:
        hosts = stack.enter_context(namespaces(2))
        for token in TOKENS:
            with mock.patch.dict(os.environ, {TOKEN_VARIABLE: token}):
                meshes.append(ask := stack.enter_context(processes(2, hosts)))
            ask("load", "1x2", model, {"mesh": "1x2", "links": "native"})
            ask("generate", "1x2", 1, PROMPT_TOKENS, 1)
        report("1x2, decode", "tokens/s", alternate(*(decoding(ask, "1x2", 1) for ask in meshes), pairs))
        prompts = (rate(partial(ask, "generate", "1x2", 1, PROMPT_TOKENS, 1), PROMPT_TOKENS) for ask in meshes)
        report("1x2, prefill", "tokens/s", alternate(*prompts, pairs))


def report(what: str, unit: str, ratio: Ratio) -> None:
    print(f"{what}: {ratio.first:.1f} {unit} with a token, {ratio.second:.1f} without; {ratio}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=11)
    pairs, start = parser.parse_args().pairs, time.monotonic()
    channels(pairs)
    if os.geteuid():
        print("Leaving out the links, which need root.")
    else:
        links(pairs)
    print(f"That took {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
