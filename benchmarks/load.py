"""Load test: many clients on both protocols send streams, hang-ups, bad bodies, passes and sessions together.

    python -m benchmarks.load [--model MODEL] [--requests 100000] [--clients 64] [flags of jaxllm serve]

Every valid request must get the answer that it gets alone, or be refused as overload. Afterwards no page may be in
use, and the server's memory must be where it was a quarter of the way in. The default model is tiny and random.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from typing import ClassVar

import httpx
import numpy as np
import psutil

import jaxllm
from benchmarks.bad_requests import json_cases
from benchmarks.server import Server
from tests import tiny

MAX_GROWTH = 16 * 2**20
# A short queue and a small pool, so that refusals and preemptions happen. Only float32 promises identical tokens.
FLAGS = ["--dtype=float32", "--max-running=16", "--max-queue=48", "--max-context=128", "--kv-cache-tokens=512"]
WORDS = ["the", "a", "of", "sky", "sea", "cat", "dog", "runs", "sleeps", "green", "blue", "why", "one", "two"]
BAD_OPTIONS = [{"prompt": ""}, {"prompt": [10**8]}, {"prompt": [1] * 100_000}, {"stop_token_ids": [10**8]}]
BAD_BODIES = [b"", b"{", b"[]", b"\xff\xfe\xfd", b'{"prompt": "a", "temperature": -1}', b'{"prompt": "a", "n": 9999}']


@cache
def bad_fields():
    return [case.data for case in json_cases("/v1/completions", random.Random(0)) if len(case.data) < 2**17]


def make_cases(count, rng):
    """Half of the prompts share their start, for the prefix cache."""
    shared = rng.choices(range(3, 100), k=32)
    cases = []
    for index in range(count):
        ids = shared + rng.choices(range(3, 100), k=rng.randint(1, 12))
        prompt = ids if index % 2 else " ".join(rng.choices(WORDS, k=rng.randint(1, 8)))
        options = {"max_tokens": rng.randint(1, 32), "temperature": rng.choice([0, 0.8]), "seed": index}
        cases.append({"prompt": prompt, **options, "priority": rng.randint(0, 2)})
    return cases


def make_passes(client, count, rng):
    """Token ids, and what they give alone: the state before each layer and after the last, logits and a gradient."""
    passes = []
    for _ in range(count):
        states = client.forward(ids := rng.choices(range(3, 100), k=rng.randint(2, 40)), all_layers=True)
        passes.append((ids, states, client.head(states[-1]), client.backward(states[0], states[-1])))
    return passes


def close(found, expected):
    """Sums may come in another order in a step of another size."""
    return found.shape == expected.shape and np.abs(found - expected).max() <= 1e-4 * np.abs(expected).max()


class Grpc:
    kinds: ClassVar = {"whole": 4, "stream": 4, "hang-up": 2, "bad": 2, "pass": 4, "session": 3, "dropped session": 1}

    def __init__(self, server):
        self.client = jaxllm.Client(server.address, timeout=300)

    def answer(self, case, stream):
        parts = list(self.client.stream(**case)) if stream else [self.client.generate(**case)]
        return "".join(part.text for part in parts), [token for part in parts for token in part.token_ids]

    def cancel(self, case):
        with closing(self.client.stream(**case)) as chunks:
            next(chunks)

    def malformed(self, case, rng):
        if rng.random() < 0.25:
            self.client.forward(rng.choice([[10**8], [1] * 100_000, np.ones((2, 1), np.float32)]))
        else:
            self.client.generate(**case | rng.choice(BAD_OPTIONS))

    def one_pass(self, ids, states, logits, gradient, rng):
        start, stop = sorted(rng.sample(range(len(states)), 2))
        match rng.randrange(4):
            case 0:
                return close(self.client.forward(ids, all_layers=True), states)
            case 1:
                return close(self.client.forward(states[start], range(start, stop)), states[stop])
            case 2:
                return close(self.client.head(states[-1]), logits)
        return close(self.client.backward(states[0], states[-1]), gradient)

    def session(self, ids, states, rng, drop):
        """One that is dropped is left to the garbage collector, halfway."""
        session, cut = self.client.session(timeout=10), rng.randrange(1, len(ids))
        first = session.forward(ids[:cut])
        if drop:
            return close(first, states[-1][:cut])
        with session:
            return close(np.concatenate([first, session.forward(ids[cut:])]), states[-1])


class Http:
    kinds: ClassVar = {"whole": 4, "stream": 4, "hang-up": 1, "bad": 1}

    def __init__(self, server):
        self.client = httpx.Client(base_url=server.url, timeout=300, verify=False, trust_env=False)

    def answer(self, case, stream):
        reply = self._check(
            self.client.post("/v1/completions", json=case | {"stream": stream, "return_token_ids": True})
        )
        if stream:
            *events, done, _ = reply.text.split("\n\n")
            assert done == "data: [DONE]", done
        parts = [json.loads(event.removeprefix("data: ")) for event in events] if stream else [reply.json()]
        choices = [part["choices"][0] for part in parts]
        return "".join(c["text"] for c in choices), [token for c in choices for token in c["token_ids"]]

    def cancel(self, case):
        with self.client.stream("POST", "/v1/completions", json=case | {"stream": True}) as reply:
            next(self._check(reply).iter_lines())

    def malformed(self, case, rng):
        body = rng.choice([*BAD_BODIES, json.dumps(case | rng.choice(BAD_OPTIONS)), *rng.sample(bad_fields(), 4)])
        self._check(self.client.post("/v1/completions", content=body))

    def _check(self, reply):
        if error := {400: jaxllm.InvalidArgument, 404: jaxllm.InvalidArgument, 429: jaxllm.Overloaded}.get(
            reply.status_code
        ):
            raise error(json.loads(reply.read())["error"]["message"])
        return reply.raise_for_status()


def send(protocol, case, expected, one_pass, rng):
    """The outcome of one request: its kind, "overloaded", or a text that starts with "wrong"."""
    kind = rng.choices([*protocol.kinds], [*protocol.kinds.values()])[0]
    try:
        if kind == "hang-up":
            protocol.cancel(case | {"max_tokens": 64, "ignore_eos": True})
        elif kind == "bad":
            protocol.malformed(case, rng)
            return "wrong: a bad request was answered"
        elif kind == "pass":
            assert protocol.one_pass(*one_pass, rng), one_pass[0]
        elif kind.endswith("session"):
            assert protocol.session(*one_pass[:2], rng, drop=kind != "session"), one_pass[0]
        else:
            assert protocol.answer(case, stream=kind == "stream") == expected, case
    except jaxllm.Overloaded:
        time.sleep(0.2)
        return "overloaded"
    except Exception as error:
        if kind != "bad" or not isinstance(error, jaxllm.InvalidArgument):
            return f"wrong {kind}: {error!r}"
    return kind


def run(server, requests, clients, seed=0):
    cases = make_cases(min(48, requests // 8 + 1), random.Random(seed))
    protocols = [(Grpc, Http)[index % 2](server) for index in range(clients)]
    expected = [protocols[0].answer(case, stream=False) for case in cases]
    passes = make_passes(protocols[0].client, len(cases), random.Random(seed))
    bad_fields()
    numbers, memory, logged = iter(range(requests)), {}, len(server.log)

    def measure(share):
        memory[share] = psutil.Process(server.process.pid).memory_info().rss

    def work(protocol):
        outcomes = Counter()
        with closing(protocol.client):
            for number in numbers:
                if number in (requests // 4, requests // 2, requests * 3 // 4):
                    measure(round(100 * number / requests))
                rng = random.Random(f"{seed} {number}")
                index = rng.randrange(len(cases))
                outcomes[send(protocol, cases[index], expected[index], passes[index], rng)] += 1
        return outcomes

    with ThreadPoolExecutor(clients) as pool:
        outcomes = sum(pool.map(work, protocols), Counter())
    deadline = time.monotonic() + 60
    while (metrics := server.metrics())["jaxllm_kv_cache_used_tokens"] and time.monotonic() < deadline:
        time.sleep(0.1)
    measure(100)
    held = ("kv_cache_used_tokens", "requests_running", "requests_waiting")
    return {
        "outcomes": dict(outcomes),
        "tracebacks": sum("Traceback" in line for line in server.log[logged:]),
        "left_over": {name: metrics[f"jaxllm_{name}"] for name in held},
        "preemptions": metrics["jaxllm_preemptions_total"],
        "memory_by_percent_done": memory,
    }


def problems(report):
    first, *_, last = report["memory_by_percent_done"].values()
    return [
        *(outcome for outcome in report["outcomes"] if outcome.startswith("wrong")),
        *(f"{name} is {value}" for name, value in report["left_over"].items() if value),
        *(["the log has a traceback"] if report["tracebacks"] else []),
        *([f"memory grew by {last - first} bytes"] if last - first > MAX_GROWTH else []),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--clients", type=int, default=64)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or tiny.write_model(folder, tiny.LLAMA)
        with Server(model, *FLAGS, *flags) as server:
            report = run(server.ready(), arguments.requests, arguments.clients)
    print(json.dumps(report, indent=2))
    sys.exit("\n".join(problems(report)) or 0)


if __name__ == "__main__":
    main()
