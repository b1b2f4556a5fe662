"""The `replicas` part of benchmarks.multihost: a leader with two replicas beside two servers, each pinned to a core."""

import itertools
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import jaxllm
from benchmarks.cluster import Cluster
from benchmarks.pairs import Ratio, alternate, in_turn, rate
from benchmarks.server import Server
from jaxllm.cluster.launch import divide_cpus

STREAMS, TOKENS = 32, 64
CONVERSATIONS, TURNS = 16, 5
FLAGS = "--max-context=1024", "--kv-cache-tokens=16384", "--no-speculate"
_seeds = itertools.count()


def stream_all(clients: list[jaxllm.Client]) -> None:
    """Each prompt is new. With two clients, each has half."""

    def one(index: int) -> None:
        prompt = random.Random(next(_seeds)).choices(range(100, 10_000), k=16)
        list(clients[index % len(clients)].stream(prompt, max_tokens=TOKENS, ignore_eos=True))

    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(one, range(STREAMS)))


def cached_tokens(client: jaxllm.Client, salt: str) -> int:
    """All begin with one system prompt, and their turns have random lengths, so that they come in no order."""

    def converse(index: int) -> int:
        draw, history, cached = random.Random(index), [*range(100, 148)], 0
        for _ in range(TURNS):
            history += draw.choices(range(100, 10_000), k=draw.randrange(8, 48))
            answer = client.generate(history, max_tokens=draw.randrange(8, 48), ignore_eos=True, cache_salt=salt)
            history, cached = history + answer.token_ids, cached + answer.usage.cached_tokens
        return cached

    with ThreadPoolExecutor(CONVERSATIONS) as pool:
        return sum(pool.map(converse, range(CONVERSATIONS)))


def replicas(model: Path, rounds: int) -> None:
    pins = [["taskset", "--cpu-list", ",".join(map(str, cpus))] for cpus in divide_cpus(2)]
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(Cluster(home, model, *FLAGS, "--replicas=2", "--min-workers=2"))
        for name, pin in zip("ab", pins, strict=True):
            cluster.start_worker(name, "--threads=1", "--memory=6GB", enter=pin)
        servers = [stack.enter_context(Server(model, *FLAGS, "--threads=1", enter=pin)) for pin in pins]
        cluster.serves_on("a", "b")
        leader, *apart = (jaxllm.Client(server.ready().address) for server in (cluster.leader, *servers))
        sides = [rate(lambda clients=clients: stream_all(clients), STREAMS * TOKENS) for clients in ([leader], apart)]
        alternate(*sides, 1)
        ratio = alternate(*sides, rounds)
        print(f"  {STREAMS} streams: {ratio} of two servers, {ratio.first:.0f} and {ratio.second:.0f} tokens/s")
        clients = {"replicas": leader, "one": apart[0]}
        found = in_turn({n: lambda c=c: cached_tokens(c, str(next(_seeds))) for n, c in clients.items()}, 3)
        ratio = Ratio.of(*found.values())
        print(f"  conversations: {ratio} of one server's cached tokens, {ratio.first:.0f} and {ratio.second:.0f}")
