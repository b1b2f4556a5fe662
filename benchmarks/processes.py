"""Processes of one jax.distributed cluster, each pinned to a core, that load models and generate when they are told."""

import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import psutil
from msgspec.structs import astuple

import jaxllm
from benchmarks.network import Host
from jaxllm.cluster.join import ClusterOptions, join
from jaxllm.cluster.launch import divide_cpus, free_port
from jaxllm.mesh.hosts import all_hosts
from jaxllm.mesh.net.survey import survey

Ask = Callable[..., list[Any]]


class Answers(NamedTuple):
    rate: float  # tokens a second, from the last prompt's first token on. A draft model reads its prompts in that time
    drafted: int
    accepted: int
    token_ids: list[list[int]]


def answer(llm: jaxllm.LLM, prompts: Sequence[str], options: dict) -> Answers:
    done = llm.chat([[{"role": "user", "content": prompt}] for prompt in prompts], **options)
    seconds = max(one.timing.total for one in done) - max(one.timing.first_token for one in done)
    usages = [one.usage for one in done]
    counts = sum(usage.draft_tokens for usage in usages), sum(usage.accepted_tokens for usage in usages)
    return Answers(
        sum(usage.completion_tokens - 1 for usage in usages) / seconds, *counts, [one.token_ids for one in done]
    )


class Process:
    def __init__(self, coordinator: str, count: int, index: int) -> None:
        join(ClusterOptions(coordinator, count, index))
        self.llms: dict[str, jaxllm.LLM] = {}

    def load(self, name: str, model: str, options: dict) -> str:
        """Returns the mesh. "1x1" gives each process a copy of its own."""
        import jax

        if options.get("mesh") == "1x1":
            options["mesh"] = jax.sharding.Mesh([jax.local_devices()[:1]], ("stage", "tensor"))
        plain = {"kv_cache_tokens": 2304, "prefix_cache": False, "speculate": False}
        llm = self.llms[name] = jaxllm.LLM(model, **plain | options)
        return llm._runner.description.mesh

    def close(self, name: str) -> None:
        self.llms.pop(name).close()

    def generate(self, name: str, streams: int, prompt: int, tokens: int) -> None:
        prompts = [[3 + (stream + 7 * index) % 200 for index in range(prompt)] for stream in range(streams)]
        self.llms[name].generate(prompts, max_tokens=tokens, temperature=0, ignore_eos=True)

    def compile(self, name: str) -> None:
        self.llms[name]._runner.compile_all()

    def answer(self, name: str, prompts: list[str], options: dict) -> Answers:
        return answer(self.llms[name], prompts, options)

    def link(self) -> tuple[float, float]:
        hosts = all_hosts()
        return astuple(next(iter(survey(hosts.peers, hosts.processes).values())))

    def peak(self) -> int:
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def sent(self) -> int:
        return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent


@contextmanager
def processes(count: int, hosts: Sequence[Host] = ()) -> Iterator[Ask]:
    """Yields a function that calls a method of Process in all of them, or the `first` few, and returns their results.

    They have two cores between them.
    """
    coordinator, started = f"{hosts[0].address if hosts else '127.0.0.1'}:{free_port()}", []
    cores = divide_cpus(max(psutil.cpu_count(logical=False) or 2, 2))
    with ExitStack() as stack:
        for index in range(count):
            command = [sys.executable, "-m", __name__, coordinator, str(count), str(index)]
            process = subprocess.Popen(
                [*(hosts[index].enter if hosts else ()), *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"},  # a hit would lower one peak of memory
                preexec_fn=partial(os.sched_setaffinity, 0, cores[index % 2]),
            )
            started.append(stack.enter_context(process))
        for process in started:  # all at once, as each waits for the others to leave
            stack.callback(process.stdin.close)

        def ask(*call: Any, first: int = count) -> list[Any]:
            for process in started[:first]:
                print(json.dumps(call, default=str), file=process.stdin, flush=True)
            return [json.loads(process.stdout.readline()) for process in started[:first]]

        yield ask


if __name__ == "__main__":
    own = Process(sys.argv[1], *map(int, sys.argv[2:]))
    for method, *values in map(json.loads, sys.stdin):
        print(json.dumps(getattr(own, method)(*values)), flush=True)
