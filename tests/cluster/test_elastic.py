"""A leader in this process, with a worker whose runner has no device and fails on cue."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.options import Options, Serving
from jaxllm.cluster import follower, remote
from jaxllm.cluster.elastic import ElasticPolicy
from jaxllm.cluster.launch import free_port
from jaxllm.cluster.messages import Build, FreePort, Hardware, Offer, Order, Surveyed, Unreachable
from jaxllm.cluster.options import LeaderOptions
from jaxllm.cluster.remote import Loss, runner_lost
from jaxllm.engine.calls import run_all
from jaxllm.engine.sampling import Sampling
from jaxllm.engine.step import Limits, PageLayout
from jaxllm.mesh.net.handshake import connect
from jaxllm.mesh.net.survey import Link
from tests.engine.paper_runner import PaperRunner
from tests.serve.servers import until

CRASH, HANG = 100, 101  # tokens


@pytest.fixture(autouse=True)
def prompt_reports(monkeypatch):
    monkeypatch.setattr(follower, "_REPORT_DELAY", 0)
    monkeypatch.setattr(remote, "_REPORT_SECONDS", 0.5)


class Faulty(PaperRunner):
    def collect(self):
        if CRASH in self.in_flight[0].tokens:
            raise RuntimeError("the device caught fire")
        if HANG in self.in_flight[0].tokens:
            threading.Event().wait(30)
        return super().collect()


def run(address, ticket, load):
    def build(channel):
        channel.send(FreePort(1))
        if len((build := channel.receive(Build)).devices) > 1:  # these never meet, and the first is quickest to say so
            if build.index == 0:
                raise Unreachable("no route")
            channel.receive(Build)
        return load(Limits(64, 128, 8, 32))

    follower.follow(lambda: connect(address, ""), ticket, build)


def obey(channel, address, load):
    begun = set()
    with contextlib.suppress(OSError):
        while True:
            for ticket in set(channel.receive(Order).tickets) - begun:
                begun.add(ticket)
                threading.Thread(target=run, args=(address, ticket, load), daemon=True).start()


@contextlib.contextmanager
def led(model, load, mesh=None, kv_cache_tokens=None, **options):
    address, channels = ("127.0.0.1", free_port()), []
    chosen = Options(model, mesh=mesh, kv_cache_tokens=kv_cache_tokens)
    policy = ElasticPolicy(chosen, LeaderOptions(cluster_port=address[1], **{"rehearse": False} | options), Serving())

    def join():
        with contextlib.suppress(ConnectionRefusedError):
            channels.append(connect(address, "", 300))
        return channels

    with ThreadPoolExecutor() as pool:
        started = pool.submit(policy.start)
        until(join)
        with contextlib.closing(channels[0]) as channel:
            channel.send(Offer("a", "a", 600.0, Hardware("cpu", (10**9,), 1.0, 1e9)))
            pool.submit(obey, channel, address, load)
            with contextlib.closing(started.result()) as engine:
                engine.address, engine.policy = address, policy
                yield engine


def generate(engine, prompt):
    (chunks,) = run_all(engine, [engine.intake.generation(prompt, Sampling(max_tokens=60, ignore_eos=True, seed=1))])
    return [chunk.token_ids for chunk in chunks]


@pytest.mark.parametrize(("poison", "step_timeout"), [(CRASH, 300), (HANG, 0.5)])
def test_a_request_that_crashes_or_hangs_the_runner_fails_alone(tiny_llama, poison, step_timeout):
    with led(tiny_llama, Faulty, step_timeout=step_timeout) as engine, ThreadPoolExecutor() as pool:
        expected = generate(engine, [5, 6])
        guilty, innocent = (pool.submit(generate, engine, prompt) for prompt in ([5, poison], [5, 6]))
        with pytest.raises(InvalidArgument, match="this request crashed the runner"):
            guilty.result()
        assert innocent.result() == generate(engine, [5, 6]) == expected


def test_a_model_that_cannot_load_stops_the_leader(tiny_llama):
    def load(limits):
        raise InvalidArgument("a tensor is missing")

    with pytest.raises(InvalidArgument, match="worker 'a' failed: a tensor is missing"), led(tiny_llama, load):
        pass


def test_the_default_context_of_sliding_windows_is_one_that_every_later_mesh_holds(tiny_llama):
    def load(limits):
        return PaperRunner(Limits(14, 128, 8, 4, layout=PageLayout(1, 1, 5)))

    with led(tiny_llama, load, kv_cache_tokens=100) as engine:
        assert (engine.load().kv_tokens, engine.intake.max_context) == (112, 100)


def scripted(*loads):
    """Each load does the next of these first."""
    rest = iter(loads)

    def load(limits):
        next(rest, lambda: None)()
        return PaperRunner(limits)

    return load


def fail(after=0):
    time.sleep(after)
    raise RuntimeError("no disk")


def test_a_slow_load_that_fails_costs_no_request(tiny_llama):
    with led(tiny_llama, scripted(lambda: None, lambda: fail(0.5)), recovery_timeout=0.1) as engine:
        expected = generate(engine, [5, 6])
        engine.runner.lose(runner_lost(engine.runner.members[0]))
        assert generate(engine, [5, 6]) == expected


def test_a_refusal_lasts_until_a_mesh_forms(tiny_llama):
    loading, mended = threading.Event(), threading.Event()
    load = scripted(lambda: None, fail, fail, fail, lambda: (loading.set(), mended.wait(60)))
    with led(tiny_llama, load, recovery_timeout=0) as engine:
        engine.runner.lose(runner_lost(engine.runner.members[0]))
        assert loading.wait(60)
        with pytest.raises(Unavailable, match=r"did not recover.*no disk"):
            generate(engine, [5, 6])
        mended.set()
        until(lambda: not engine.refusal)
        assert generate(engine, [5, 6])


def test_a_stuck_load_is_tried_again(tiny_llama, caplog):
    with led(tiny_llama, scripted(lambda: time.sleep(60)), load_timeout=0.1) as engine:
        assert generate(engine, [5, 6])
    assert "'a' did not finish loading within --load-timeout" in caplog.text


def test_workers_that_meet_measure_their_link_once_and_get_the_mesh_that_suits_it(tiny_llama, caplog, monkeypatch):
    builds = []

    def run_near(address, ticket, load):
        def build(channel):
            channel.send(FreePort(1))
            if (build := channel.receive(Build)).survey:
                builds.append("survey")
                channel.send(Surveyed({1 - build.index: Link(0, 1e12)}))
                build = channel.receive(Build)
            builds.append(build.options["mesh"])
            return load(Limits(64, 128, 8, 32))

        follower.follow(lambda: connect(address, ""), ticket, build)

    monkeypatch.setitem(globals(), "run", run_near)
    caplog.set_level("INFO", "jaxllm")
    with led(tiny_llama, PaperRunner) as engine, contextlib.closing(connect(engine.address, "", 300)) as channel:
        channel.send(Offer("b", "b", 600.0, Hardware("cpu", (10**9,), 1.0, 1e9)))
        threading.Thread(target=obey, args=(channel, engine.address, PaperRunner), daemon=True).start()
        until(lambda: "worker 'b' joined" in caplog.text)
        for _ in range(2):
            (mesh := engine.runner).lose(Loss("a worker has joined", crash=False))
            until(lambda: engine.runner is not mesh)
        assert [len(member.layers) for member in engine.runner.members] == [4, 4]
    assert builds == ["1x1", "survey", "survey", *["1x2"] * 4]


def test_a_newcomer_that_cannot_meet_the_others_is_left_out(tiny_llama, caplog):
    caplog.set_level("INFO", "jaxllm")
    with led(tiny_llama, PaperRunner, mesh="2x1", recovery_timeout=0) as engine:
        first, expected = engine.runner, generate(engine, [5, 6])
        with contextlib.closing(connect(engine.address, "", 300)) as channel:
            channel.send(Offer("b", "b", 600.0, Hardware("cpu", (10**9,), 1.0, 1e9)))
            threading.Thread(target=obey, args=(channel, engine.address, PaperRunner), daemon=True).start()
            until(lambda: "worker 'b' joined" in caplog.text)
            first.lose(Loss("a worker has joined", crash=False))
            assert generate(engine, [5, 6]) == expected
            assert [(member.name, member.faults) for member in engine.runner.members] == [("a", 0)]
    assert caplog.text.count("forming mesh 2x1") == 1
    assert "worker 'b' is left out" in caplog.text and "--advertise-host" in caplog.text
