"""What a leader does when runners fail, load slowly, join and leave."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.cluster import elastic, follower, members, remote
from jaxllm.cluster.messages import Compiling, Unreachable
from jaxllm.cluster.remote import runner_lost
from jaxllm.engine.step import Limits, PageLayout
from tests.cluster.paper_workers import generate, led, plain, serves_on
from tests.engine.paper_runner import PaperRunner
from tests.serve.servers import until

CRASH, HANG = 100, 101  # tokens


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(follower, "_REPORT_DELAY", 0)
    monkeypatch.setattr(remote, "_REPORT_SECONDS", 0.5)
    monkeypatch.setattr(members, "SETTLE", 1e-5)
    monkeypatch.setattr(elastic, "_POLL_SECONDS", 0.02)


class Faulty(PaperRunner):
    def collect(self):
        if CRASH in self.in_flight[0].tokens:
            raise RuntimeError("the device caught fire")
        if HANG in self.in_flight[0].tokens:
            threading.Event().wait(30)
        return super().collect()


@pytest.mark.parametrize("names", ["a", "ab"])
@pytest.mark.parametrize(("poison", "step_timeout"), [(CRASH, 300), (HANG, 0.5)])
def test_a_request_that_crashes_or_hangs_the_runner_fails_alone(tiny_llama, poison, step_timeout, names):
    options = {"replicas": len(names), "step_timeout": step_timeout}
    with (
        led(tiny_llama, lambda limits, build: Faulty(limits), names, **options) as engine,
        ThreadPoolExecutor() as pool,
    ):
        expected = generate(engine, [5, 6])
        guilty, innocent = (pool.submit(generate, engine, prompt) for prompt in ([5, poison], [5, 6]))
        with pytest.raises(InvalidArgument, match="this request crashed the runner"):
            guilty.result()
        assert innocent.result() == generate(engine, [5, 6]) == expected


def test_a_model_that_cannot_load_stops_the_leader(tiny_llama):
    def load(limits, build):
        raise InvalidArgument("a tensor is missing")

    with pytest.raises(InvalidArgument, match="worker 'a' failed: a tensor is missing"), led(tiny_llama, load):
        pass


def test_the_default_context_of_sliding_windows_is_one_that_every_later_mesh_holds(tiny_llama):
    def load(limits, build):
        return PaperRunner(Limits(14, 128, 8, 4, layout=PageLayout(1, 1, 5)))

    with led(tiny_llama, load, kv_cache_tokens=100) as engine:
        assert (engine.load().kv_tokens, engine.intake.max_context) == (112, 100)


def scripted(*loads):
    """Each load does the next of these first."""
    rest = iter(loads)

    def load(limits, build):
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


def test_a_step_that_waits_for_its_program_is_not_hung(tiny_llama):
    class Slow(PaperRunner):
        def collect(self):
            if len(self.history) < 3:
                time.sleep(0.5)
            return super().collect()

    def load(limits, build):
        engine.workers["a"].steps.send(Compiling(True))
        return Slow(limits)

    loads = iter([plain, load])
    with led(tiny_llama, lambda *given: next(loads)(*given), step_timeout=0.2) as engine:
        engine.runner.lose(runner_lost(engine.runner.members[0]))
        assert generate(engine, [5, 6])
        assert [build.purpose for build in engine.workers["a"].builds] == ["serve", "hurry"]


def test_workers_that_meet_measure_their_link_once_and_get_the_mesh_that_suits_it(tiny_llama):
    with led(tiny_llama) as engine:
        for _ in range(2):
            worker = engine.join("b")
            serves_on(engine, "ab")
            until(lambda: [len(member.layers) for member in engine.runner.members] == [4, 4])
            worker.channel.close()
            serves_on(engine, "a")
        builds = ["survey" if build.survey else build.options["mesh"] for build in engine.workers["a"].builds]
    assert builds == ["1x1", "survey", "1x2", "1x1", "1x2", "1x1"]


def test_a_newcomer_that_cannot_meet_the_others_is_left_out(tiny_llama, caplog, monkeypatch):
    def load(limits, build):
        if len(build.devices) > 1:  # the first is quickest to say so
            time.sleep(30 * build.index)
            raise Unreachable("no route")
        return PaperRunner(limits)

    monkeypatch.setattr(members, "SETTLE", 1e-3)
    with led(tiny_llama, load, mesh="2x1", recovery_timeout=0) as engine:
        first, expected = engine.runner, generate(engine, [5, 6])
        engine.join("b")
        until(lambda: "worker 'b' is left out" in caplog.text)
        serves_on(engine, "a")
        assert generate(engine, [5, 6]) == expected and engine.runner is first
        assert first.members[0].faults == 0 and "--advertise-host" in caplog.text


class Gate:
    """Holds up every load after the first mesh's."""

    def __init__(self):
        self.open, self.reached = threading.Event(), threading.Event()
        self.open.set()

    def __call__(self, limits, build):
        if not self.open.is_set():
            self.reached.set()
        self.open.wait(60)
        return PaperRunner(limits)


ROOMS = {
    "memory": ({}, True),
    "an accelerator": ({"platform": "gpu"}, False),
}


@pytest.mark.parametrize(("worker", "beside"), ROOMS.values(), ids=ROOMS)
@pytest.mark.parametrize("event", ["join", "drain"])
def test_the_old_mesh_serves_while_the_next_loads_if_there_is_room(tiny_llama, event, worker, beside):
    with led(tiny_llama, gate := Gate(), "ab", worker=worker) as engine:
        old, expected = engine.runner, generate(engine, [5, 6])
        gate.open.clear()
        engine.join("c") if event == "join" else engine.workers["b"].drain()
        assert gate.reached.wait(60) and (old.loss is None) == beside
        if beside:
            assert generate(engine, [5, 6]) == expected and engine.workers["b"].tickets
        gate.open.set()
        serves_on(engine, "abc" if event == "join" else "a")
        assert generate(engine, [5, 6]) == expected and engine.policy.replicas[0].recoveries == (not beside)
        until(lambda: bool(engine.workers["b"].tickets) == (event == "join"))


@pytest.mark.parametrize("disk", [0, 10**9])
def test_slices_on_the_disk_make_room_for_a_second_mesh(tiny_llama, disk):
    class Native(PaperRunner):
        description = replace(PaperRunner.description, kernels="native")

    with led(tiny_llama, names="a") as engine:
        (seat,) = engine.policy.replicas[0].serving.assignment.seats
    tight = {"memory": seat.weights + seat.kv_per_token * 1024 + 1000, "disk": disk}
    with led(tiny_llama, lambda limits, build: Native(limits), worker=tight) as engine:
        mesh = engine.policy.replicas[0].serving
        assert mesh.leaves_room_for(mesh.assignment) == bool(disk)


def test_a_mesh_that_holds_more_than_the_planner_thought_serves_and_recovers(tiny_llama):
    with led(tiny_llama) as engine:
        (seat,) = engine.policy.replicas[0].serving.assignment.seats
    with led(tiny_llama, worker={"memory": int((seat.weights + 100 * seat.kv_per_token) / 0.9)}) as engine:
        expected = generate(engine, [5, 6])
        assert engine.policy.replicas[0].serving.assignment.kv_tokens < engine.intake.max_context == 128
        engine.runner.lose(runner_lost(engine.runner.members[0]))
        assert generate(engine, [5, 6]) == expected and engine.workers["a"].builds[1].options["max_context"] == 128


def test_a_newcomer_waits_longer_each_time_that_the_others_cannot_load_with_it(tiny_llama, monkeypatch):
    def load(limits, build):
        return fail() if len(build.devices) > 1 and build.index == 0 else PaperRunner(limits)

    with led(tiny_llama, load) as engine:
        first, _ = engine.runner, engine.join("b")
        until(lambda: engine.policy.replicas[0].failures)
        faults = []
        monkeypatch.setattr(members.Member, "stand_down", lambda member, fault: faults.append((member.name, fault)))
        until(lambda: faults)
        assert faults[0] == ("b", True) and engine.runner is first and generate(engine, [5, 6])


def test_a_drain_that_cannot_load_beside_the_old_mesh_ends_that_first(tiny_llama):
    def load(limits, build):
        return fail() if len(build.devices) == 1 and old.loss is None else PaperRunner(limits)

    with led(tiny_llama, load, "ab") as engine:
        old = engine.runner
        engine.workers["b"].drain()
        serves_on(engine, "a")


def test_a_worker_that_the_model_needs_is_let_go_at_once(tiny_llama):
    with led(tiny_llama) as engine, ThreadPoolExecutor() as pool:
        expected = generate(engine, [5, 6])
        engine.workers["a"].drain()
        until(lambda: not engine.workers["a"].tickets)
        waiting = pool.submit(generate, engine, [5, 6])
        engine.join("b")
        assert waiting.result() == expected


def test_a_loss_at_one_replica_leaves_the_other_alone_and_serving(tiny_llama):
    with led(tiny_llama, gate := Gate(), "abcd", replicas=2) as engine:
        serves_on(engine, "ac", "bd")
        expected, other = generate(engine, [5, 6]), engine.policy.replicas[1].serving
        gate.open.clear()
        engine.workers["c"].channel.close()
        assert gate.reached.wait(60) and generate(engine, [5, 6]) == expected
        assert [replica["state"] for replica in engine.policy.status()["replicas"]] == ["forming", "serving"]
        gate.open.set()
        serves_on(engine, "a", "bd")
        assert engine.policy.replicas[1].serving is other
        engine.workers["a"].channel.close()
        serves_on(engine, "b", "d")


def test_a_replica_that_holds_less_context_than_the_first_is_formed_again(tiny_llama):
    def load(limits, build):
        if build.options["max_context"] is None and next(order):
            until(lambda: policies and policies[0].replicas[0].meshes + policies[0].replicas[1].meshes)
            return PaperRunner(Limits(4, 64, 8, 32))
        return PaperRunner(limits)

    order, policies = iter([0, 1]), []
    with led(tiny_llama, load, "ab", replicas=2) as engine:
        policies.append(engine.policy)
        serves_on(engine, "a", "b")
        assert [replica.serving.runner.limits.max_context for replica in engine.policy.replicas] == [128, 128]


def test_the_meshes_that_would_follow_a_loss_are_rehearsed_once(tiny_llama):
    with led(tiny_llama, names="abc", rehearse=True) as engine:
        until(lambda: engine.policy.replicas[0].rehearsed)
        engine.runner.lose(runner_lost(engine.runner.members[0]))
        until(lambda: engine.policy.replicas[0].recoveries and engine.policy.replicas[0].rehearsed)
        engine.workers["a"].channel.close()
        serves_on(engine, "bc")
        builds = [build for build in engine.workers["b"].builds if not build.survey]
    rehearsed = [(build.options, build.index) for build in builds if build.purpose == "rehearse"]
    assert [build.purpose for build in builds[:5]] == ["serve", "rehearse", "rehearse", "hurry", "hurry"]
    assert [index for _, index in rehearsed[:2]] == [0, 1] and (builds[4].options, builds[4].index) == rehearsed[0]


def test_a_second_leader_does_not_wait_for_workers_that_the_first_had_lost(tiny_llama):
    with led(tiny_llama, names="ab", min_workers=3, worker={"fellows": 2}) as engine:
        serves_on(engine, "ab")
        assert engine.workers["a"].builds[-1].purpose == "hurry"
