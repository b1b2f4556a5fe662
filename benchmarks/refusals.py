"""What a bad request costs a server, and a stream beside it. Needs Linux.

    python -m benchmarks.refusals [--model MODEL] [--seed 0] [flags of jaxllm serve]

It sends each request of `bad_requests`, to a server that may map only 1 GiB more than it has when ready. Each must be
refused within 1 s and 100 MB. Then come valid requests that are costly to check. The stream must never wait 0.5 s.
"""

import argparse
import json
import logging
import multiprocessing
import random
import re
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import grpc
import httpx
import psutil

import jaxllm
from benchmarks.bad_requests import Case, grpc_cases, grpc_status, json_cases
from benchmarks.server import Server
from jaxllm.serve.batch.files import Results, read_jobs
from jaxllm.serve.batch.run import run_jobs

CAP = 2**30
LIMITS = {"seconds": 1.0, "megabytes": 100.0, "wait": 0.5}
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


class Cost(NamedTuple):
    group: str
    case: str
    as_expected: bool
    seconds: float
    megabytes: float  # the peak of resident memory, over what it was just before
    wait: float  # the stream's longest


def other_bad_cases():
    """Those that take two fields, or that the schemas cannot tell of."""
    part = {"type": "text", "content": "a", "text": "word " * 800_000}
    tools = json.loads("[" * 500 + "]" * 500)
    for route, fault, body in [
        (TEXT, "two million prompts", {"prompt": [[5]] * 2_000_000}),
        (TEXT, "too many scores", {"prompt": [[5] * 250] * 8, "n": 128, "echo": True, "logprobs": 20}),
        (CHAT, "a long text part", {"messages": [{"role": "user", "content": [part]}]}),
        (
            CHAT,
            "deep tools",
            {"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": {"tools": tools}},
        ),
    ]:
        yield Case(route, "(several)", fault, json.dumps(body, separators=(",", ":")).encode())


def costly_cases(vocab):
    choices = {"prompt": [[5, 6]] * 8, "n": 128, "max_tokens": 1}
    biases = {"logit_bias": dict.fromkeys(range(min(vocab, 4096)), 1), "stop_token_ids": [5] * 1024, "seed": 1}
    for fault, fields in [("biases", biases), ("echo and logprobs", {"echo": True, "logprobs": 20})]:
        yield Case(TEXT, "1,024 choices", fault, json.dumps(choices | fields).encode())


def stream_forever(address, longest):
    with jaxllm.Client(address) as client:
        last = time.monotonic()
        while True:
            for _ in client.stream([5], max_tokens=100, ignore_eos=True):
                with longest.get_lock():
                    longest.value, last = max(longest.value, time.monotonic() - last), time.monotonic()


@contextmanager
def stream_beside(server):
    """Yields a function for the longest wait since its last call. The stream has a process to itself."""
    context = multiprocessing.get_context("spawn")
    longest = context.Value("d")

    def take():
        while not longest.value:
            assert process.is_alive(), "the stream failed"
            time.sleep(0.005)
        with longest.get_lock():
            value, longest.value = longest.value, 0
        return value

    process = context.Process(target=stream_forever, args=(server.address, longest), daemon=True)
    process.start()
    try:
        take()
        yield take
    finally:
        process.kill()


def peak_megabytes(pid, reset=False):
    if reset:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def run(server, seed=0):
    rng, pid = random.Random(seed), server.process.pid
    with (
        httpx.Client(base_url=server.url, timeout=300, trust_env=False) as http,
        grpc.insecure_channel(server.address) as channel,
        jaxllm.Client(server.address) as client,
        tempfile.TemporaryDirectory() as folder,
        stream_beside(server) as longest_wait,
    ):

        def measure(group, case, send, pid=pid):
            before, began = peak_megabytes(pid, reset=True), time.monotonic()
            outcome = send(case), time.monotonic() - began, peak_megabytes(pid) - before
            return Cost(group, str(case), *outcome, longest_wait())

        def status(case):
            return http.post(case.target, content=case.data).status_code

        def job_fails(case):
            with closing(Results(Path("/dev/null"))) as results:
                return run_jobs(client, read_jobs(jobs), results, {}) == {"failed": 1}

        width, vocab, jobs = client.embed([5]).shape[1], client.logits([5]).shape[1], Path(folder) / "jobs"
        process = psutil.Process(pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + CAP,) * 2)
        for cases in (json_cases(TEXT, rng), json_cases(CHAT, rng), other_bad_cases()):
            yield from (measure("HTTP", case, lambda case: 400 <= status(case) < 500) for case in cases)
        refusals = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED
        for case in grpc_cases(width, rng):
            yield measure("gRPC", case, lambda case: grpc_status(channel, case) in refusals)
        for case in json_cases("batch", rng):
            jobs.write_bytes(case.data)
            yield measure("batch", case, job_fails, pid="self")
        yield from (measure("valid", case, lambda case: status(case) == 200) for case in costly_cases(vocab))


def problems(cost):
    limits = {"wait": LIMITS["wait"]} if cost.group == "valid" else LIMITS
    over = [f"{name} is {getattr(cost, name):.2f}" for name, limit in limits.items() if getattr(cost, name) >= limit]
    return [f"{cost.case}: {problem}" for problem in over + ([] if cost.as_expected else ["the wrong status"])]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    arguments, flags = parser.parse_known_args()
    logging.disable()  # a warning for each job
    with Server(arguments.model, *flags) as server:
        costs = list(run(server.ready(), arguments.seed))
    for group, members in groupby(costs, lambda cost: cost.group):
        print(f"{group}: {len(members := list(members))} requests")
        for name in LIMITS:
            worst = max(members, key=lambda cost: getattr(cost, name))
            print(f"  most {name}: {getattr(worst, name):.2f} ({worst.case})")
    sys.exit("\n".join(problem for cost in costs for problem in problems(cost)) or 0)


if __name__ == "__main__":
    main()
