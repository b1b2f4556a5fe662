"""A leader in this process, with workers whose runners have no device and do as a test says."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from jaxllm.base.options import Options, Serving
from jaxllm.cluster import follower
from jaxllm.cluster.elastic import ElasticPolicy
from jaxllm.cluster.launch import free_port
from jaxllm.cluster.messages import Build, FreePort, Hardware, Heartbeat, Offer, Order, Surveyed
from jaxllm.cluster.options import LeaderOptions
from jaxllm.engine.calls import run_all
from jaxllm.engine.sampling import Sampling
from jaxllm.engine.step import Limits
from jaxllm.mesh.net.handshake import connect
from jaxllm.mesh.net.survey import Link
from tests.engine.paper_runner import PaperRunner
from tests.serve.servers import until

LIMITS = Limits(64, 128, 8, 32)


class PaperWorker:
    """`load` gets the limits and the Build, and returns a runner. It sends no heartbeats unless it is told to."""

    def __init__(self, address, name, load, platform="cpu", memory=10**9, disk=0, **offer):
        self.builds, self.tickets = [], ()
        self._connect, self._load = partial(connect, address, "", 300), load
        self.channel = self._connect()
        self.channel.send(Offer(name, name, 600.0, Hardware(platform, (memory,), 1.0, 1e9, disk), **offer))
        threading.Thread(target=self._obey, daemon=True).start()

    def drain(self):
        self.channel.send(Heartbeat(draining=True))

    def _obey(self):
        begun = set()
        with contextlib.suppress(OSError):
            while True:
                self.tickets = self.channel.receive(Order).tickets
                for ticket in set(self.tickets) - begun:
                    begun.add(ticket)
                    arguments = self._connect, ticket, self._build
                    threading.Thread(target=follower.follow, args=arguments, daemon=True).start()

    def _build(self, channel):
        channel.send(FreePort(1))
        while True:
            self.builds.append(build := channel.receive(Build))
            if not build.survey:
                self.steps = channel
                return self._load(LIMITS, build)
            channel.send(
                Surveyed({other: Link(0, 1e12) for other in range(len(build.devices)) if other != build.index})
            )


def plain(limits, build):
    return PaperRunner(limits)


@contextlib.contextmanager
def led(model, load=plain, names="a", mesh=None, kv_cache_tokens=None, worker=None, **options):
    """Yields the router, with the `policy`, its `workers` by name, and a way to have another `join`."""
    address, workers = ("127.0.0.1", free_port()), {}
    loading = Options(model, mesh=mesh, kv_cache_tokens=kv_cache_tokens, replicas=options.pop("replicas", None))
    leading = LeaderOptions(cluster_port=address[1], **{"rehearse": False, "min_workers": len(names)} | options)
    policy = ElasticPolicy(loading, leading, Serving())

    def join(name, load=load):
        with contextlib.suppress(ConnectionRefusedError):
            workers[name] = PaperWorker(address, name, load, **worker or {})
            return workers[name]

    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stack.callback(lambda: [each.channel.close() for each in workers.values()])
        started = pool.submit(policy.start)
        for name in names:
            until(partial(join, name))
        router = stack.enter_context(contextlib.closing(started.result()))
        router.policy, router.workers, router.join = policy, workers, join
        yield router


def serves_on(router, *replicas):
    """Wait until the replicas that serve have these workers, each a letter, and nothing is forming."""

    def done():
        found = router.policy.replicas
        meshes = ["".join(member.name for member in each.serving.members) for each in found if each.serving]
        return sorted(meshes) == sorted(replicas) and router.policy._fleet.at_rest

    until(done)


def generate(engine, prompt):
    (chunks,) = run_all(engine, [engine.intake.generation(prompt, Sampling(max_tokens=60, ignore_eos=True, seed=1))])
    return [chunk.token_ids for chunk in chunks]
