"""Two processes against one, with a core for each: python -m benchmarks.multihost [speed] [delay] [wire] [quality]

`delay` and `wire` put each process in a network namespace, and so need root.
"""

import argparse
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

import jaxllm
from benchmarks.models import model_folder, weight_bytes
from benchmarks.network import Host, namespaces
from benchmarks.pairs import alternate, rate
from benchmarks.random_model import random_model
from jaxllm.cluster.join import ClusterOptions, join
from jaxllm.cluster.launch import divide_cpus, free_port

CASES = (("1x2", 1), ("2x1", 1), ("2x1", 16))  # mesh, streams
TOKENS = {1: 32, 16: 20}  # for each of so many streams
SYNC_DTYPES = ("float32", "bfloat16", "int8")

Ask = Callable[..., list[Any]]


class Process:
    """What runs in each process. It does as told by lines of JSON."""

    def __init__(self, coordinator: str, count: int, index: int) -> None:
        if count > 1:
            join(ClusterOptions(coordinator, count, index))
        self.address, self.index = coordinator.split(":")[0], index
        self.llms: dict[str, jaxllm.LLM] = {}

    def load(self, name: str, model: str, options: dict) -> None:
        self.llms[name] = jaxllm.LLM(model, kv_cache_tokens=512, prefix_cache=False, max_step_tokens=16, **options)

    def load_alone(self, name: str, model: str, quantize: str | None) -> None:
        import jax

        mesh = jax.sharding.Mesh([jax.local_devices()[:1]], ("stage", "tensor"))
        self.load(name, model, {"mesh": mesh, "quantize": quantize})

    def close(self, name: str) -> None:
        self.llms.pop(name).close()

    def generate(self, name: str, streams: int) -> None:
        prompts = [[3 + stream] for stream in range(streams)]
        self.llms[name].generate(prompts, max_tokens=TOKENS[streams], temperature=0, ignore_eos=True)

    def weight_bytes(self, name: str) -> int:
        return weight_bytes(self.llms[name])

    def peak(self) -> int:
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def sent(self) -> int:
        return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent

    def round_trip(self) -> float:
        """How long process 0's host takes to refuse a connection."""

        def knock() -> None:
            with socket.socket() as probe:
                probe.connect_ex((self.address, 1))

        return statistics.median(timeit.repeat(knock, number=1, repeat=50))


@contextmanager
def processes(count: int, hosts: Sequence[Host] = ()) -> Iterator[Ask]:
    """Yields a function that calls a method of Process in all of them, and returns their results."""
    coordinator, started = f"{hosts[0].address if hosts else '127.0.0.1'}:{free_port()}", []
    with ExitStack() as stack:
        for index, cpus in enumerate(divide_cpus(max(psutil.cpu_count(logical=False) or 2, 2))[:count]):
            command = [sys.executable, "-m", __spec__.name, "--process", json.dumps([coordinator, count, index])]
            process = subprocess.Popen(
                [*(hosts[index].enter if hosts else ()), *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"},  # a hit would lower one peak of memory
                preexec_fn=partial(os.sched_setaffinity, 0, cpus),
            )
            started.append(stack.enter_context(process))
        for process in started:  # all at once, as each waits for the others to leave
            stack.callback(process.stdin.close)

        def ask(*call: Any) -> list[Any]:
            for process in started:
                print(json.dumps(call, default=str), file=process.stdin, flush=True)
            return [json.loads(process.stdout.readline()) for process in started]

        yield ask


def load(ask: Ask, model: Path, quantize: str | None, mesh: str) -> int:
    """Returns the largest peak of memory over that of the same process after it ran a tiny model."""
    peaks = []
    for folder in (random_model("tiny"), model):
        ask("load", mesh, folder, {"mesh": mesh, "quantize": quantize})
        for streams in {streams for case, streams in CASES if mesh in (case, "1x1")}:
            ask("generate", mesh, streams)
        peaks.append(ask("peak"))
    return max(after - before for before, after in zip(*peaks, strict=True))


def speed(one: Ask, model: Path, quantize: str | None, pairs: int, hosts: Sequence[Host] = ()) -> None:
    (weights,) = one("weight_bytes", "1x1")
    for mesh in dict.fromkeys(mesh for mesh, _ in CASES):
        with processes(2, hosts) as two:
            peak = load(two, model, quantize, mesh)
            if hosts:
                print(f"{mesh}: a round trip takes {1000 * two('round_trip')[1]:.2f} ms")
            else:
                print(f"{mesh}: a process peaks at {peak / 1e6:.0f} MB, {peak / weights:.0%} of the weights")
            for _, streams in (case for case in CASES if case[0] == mesh):
                sides = [partial(ask, "generate", name, streams) for ask, name in ((two, mesh), (one, "1x1"))]
                ratio = alternate(*(rate(side, streams * TOKENS[streams]) for side in sides), pairs)
                print(f"{mesh}, {streams} at once: {ratio.first:.1f} against {ratio.second:.1f} tokens/s, {ratio}")
            if mesh == "1x2" and not hosts:  # the cores share their way to memory, which separate hosts do not
                two("load_alone", "1x1", model, quantize)
                two("generate", "1x1", 1)
                sides = [rate(partial(ask, "generate", "1x1", 1), n * TOKENS[1]) for ask, n in ((two, 2), (one, 1))]
                print(
                    f"Two separate copies of the model, which is the most that 1x2 can gain: {alternate(*sides, pairs)}"
                )


def wire(model: Path) -> None:
    with namespaces(2) as hosts, processes(2, hosts) as two:
        for dtype in SYNC_DTYPES:
            two("load", dtype, model, {"mesh": "1x2", "sync_dtype": dtype})
            sizes = []
            for streams, tokens in TOKENS.items():
                before = two("sent")[0]
                two("generate", dtype, streams)
                sizes.append(f"{(two('sent')[0] - before) / streams / tokens / 1000:.1f} kB with {streams} at once")
            print(f"1x2, {dtype}: a host sends for each token {', '.join(sizes)}, headers included")
            two("close", dtype)


def quality() -> None:
    """Virtual devices round as hosts do."""
    import jax

    from benchmarks.quality import PASSAGE_TOKENS, mean_kl

    jax.config.update("jax_num_cpu_devices", 2)
    for mesh in ("2x1", "1x2"):
        for dtype in SYNC_DTYPES[1:]:
            options = {"mesh": mesh, "dtype": "float32", "sync_dtype": dtype, "kv_cache_tokens": PASSAGE_TOKENS}
            with jaxllm.LLM(model_folder("135m"), **options) as llm:
                print(f"{mesh}, {dtype}: KL from float32 on SmolLM2-135M is {mean_kl('135m', llm.logits):.5f} nats")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "delay", "wire", "quality"])
    parser.add_argument("--shape", default="300m", help="of the random model")
    parser.add_argument("--quantize", choices=("int8", "int4"), help="for speed and delay")
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("--process", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if arguments.process:
        process = Process(*arguments.process)
        for method, *values in map(json.loads, sys.stdin):
            print(json.dumps(getattr(process, method)(*values)))
        return
    model, parts, start = random_model(arguments.shape), set(arguments.parts), time.monotonic()
    if os.geteuid() and parts & {"delay", "wire"}:
        print("Leaving out delay and wire, which need root.")
        parts -= {"delay", "wire"}
    if parts & {"speed", "delay"}:
        with processes(1) as one:
            print(f"1x1: the process peaks at {load(one, model, arguments.quantize, '1x1') / 1e6:.0f} MB")
            if "speed" in parts:
                speed(one, model, arguments.quantize, arguments.pairs)
            if "delay" in parts:
                print("With 1 ms of delay each way:")
                with namespaces(2, delay_ms=1) as hosts:
                    speed(one, model, arguments.quantize, arguments.pairs // 2, hosts)
    if "wire" in parts:
        wire(model)
    if "quality" in parts:
        quality()
    print(f"That took {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
