"""Engines without threads or devices, turned by hand."""

import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from jaxllm.base.errors import Aborted, InvalidArgument, Overloaded, Unavailable
from jaxllm.engine.engine import MeshLost
from jaxllm.engine.passes import Pass
from jaxllm.engine.request import Pinned
from jaxllm.engine.router import MARGIN, Router
from jaxllm.engine.sampling import Sampling
from tests.engine.paper_runner import VOCAB, PaperRunner, paper_engine


class Replicas:
    def __init__(self, count=2, max_queue=None, **limits):
        self.engines = [paper_engine(**limits) for _ in range(count)]
        self.router = Router(self.engines[0].intake, max_queue)
        for engine in self.engines:
            self.router.offer(engine, True)

    def make(self, prompt, **options):
        sampling = Sampling(**{"max_tokens": 20, "ignore_eos": True, "seed": len(prompt)} | options)
        return collecting(self.router.intake.generation(prompt, sampling))

    def ask(self, prompt, **options):
        self.router.submit([request := self.make(prompt, **options)])
        return request

    def finish(self):
        while any([engine.turn() for engine in self.engines]) or any(engine.busy for engine in self.engines):  # noqa: C419
            pass

    def lose(self, index, crashed=False):
        def gone(*_):
            raise MeshLost(crashed)

        self.engines[index].runner.submit = self.engines[index].runner.collect = gone
        self.router.offer(self.engines[index], False)

    def retire(self, index):
        self.router.offer(self.engines[index], False)
        self.engines[index].retire()

    def mend(self, index):
        self.engines[index].replace_runner(PaperRunner(self.engines[index].runner.limits))
        self.router.offer(self.engines[index], True)

    def busy(self):
        return [engine.busy for engine in self.engines]


def collecting(request):
    request.got = []
    request.sink = request.got.append
    return request


def tokens(request):
    return [token for chunk in request.got for token in chunk.token_ids]


def prompt(seed, length=40):
    return random.Random(seed).choices(range(1, VOCAB), k=length)


def test_new_prompts_go_to_the_least_busy():
    replicas = Replicas(3)
    replicas.router.submit([replicas.make(prompt(seed)) for seed in range(7)])
    assert replicas.busy() == [3, 2, 2]


def test_a_conversation_goes_where_its_prefix_is_unless_that_is_much_busier():
    replicas = Replicas()
    first, second = replicas.ask(prompt(1)), replicas.ask(prompt(2))
    replicas.finish()
    later = [replicas.ask(prompt(2) + tokens(second) + [seed]) for seed in range(MARGIN + 1)]
    assert replicas.busy() == [0, MARGIN + 1]
    spilled, home = replicas.ask(prompt(2)), replicas.ask(prompt(1) + tokens(first))
    assert replicas.busy() == [2, MARGIN + 1]
    replicas.finish()
    assert [request.cached_tokens for request in (*later, spilled, home)] == [48] * (MARGIN + 1) + [0, 48]


def test_another_salt_has_no_prefix_to_follow():
    replicas = Replicas()
    replicas.ask(prompt(1), cache_salt="a")
    replicas.finish()
    replicas.ask(prompt(1), cache_salt="a"), replicas.ask(prompt(1), cache_salt="b")
    assert replicas.busy() == [1, 1]


def test_the_queue_has_one_limit_for_all():
    replicas = Replicas(max_queue=3, max_running=2)
    with pytest.raises(Overloaded, match="max_queue is 3"):
        replicas.router.submit([replicas.make([5]) for _ in range(8)])
    assert replicas.busy() == [0, 0]
    replicas.router.submit([replicas.make([5]) for _ in range(7)])


@pytest.mark.parametrize("seed", range(20))
def test_no_loss_or_move_changes_an_answer_or_leaves_a_page(seed):
    draw, limits = (
        random.Random(seed),
        {"pages": 12, "max_running": 3, "stages": 1 + seed % 2, "speculate": seed % 3 == 0},
    )
    replicas, alone, asked, down = Replicas(3, **limits), Replicas(1), [], set()
    for _ in range(400):
        index, action = draw.randrange(3), draw.random()
        if action < 0.08:
            given = prompt(draw.randrange(3), draw.randrange(1, 70))
            asked.append((replicas.ask(given, frequency_penalty=0.5), alone.ask(given, frequency_penalty=0.5)))
        elif action < 0.1 and asked:
            replicas.router.cancel(draw.choice(asked)[0])
        elif action < 0.16:
            (replicas.mend if index in down else draw.choice([replicas.lose, replicas.retire]))(index)
            down ^= {index}
        else:
            replicas.engines[index].turn()
    if len(down) == 3:
        replicas.mend(0)
    replicas.finish(), alone.finish()
    for request, oracle in asked:
        assert tokens(request) == tokens(oracle)[: len(tokens(request)) if request.cancelled else None]
    assert replicas.router.load().kv_tokens_used == 0 and sum(engine.moved for engine in replicas.engines)


@pytest.mark.parametrize("stages", [1, 2])
def test_the_streams_of_a_retiring_engine_go_on_there_until_another_has_their_tokens(stages):
    limits = {"pages": 200, "max_context": 512, "max_step_tokens": 32, "stages": stages}
    replicas, alone = Replicas(**limits), Replicas(1, **limits)
    replicas.router.offer(replicas.engines[1], False)
    asked = [[each.ask(prompt(seed, 300), max_tokens=200) for seed in range(4)] for each in (replicas, alone)]
    while not all(request.got for request in asked[0]):
        replicas.engines[0].turn()
    replicas.router.offer(replicas.engines[1], True)
    replicas.retire(0)
    arrivals = [set() for _ in asked[0]]
    for turn in range(150):  # computing one prompt takes at least 10
        counts = [len(request.got) for request in asked[0]]
        for engine in replicas.engines:
            engine.turn()
        for request, count, turns in zip(asked[0], counts, arrivals, strict=True):
            turns.update([turn] * (len(request.got) > count))
    assert replicas.busy() == [0, 4] and replicas.router.load().prompt_tokens == 1200
    assert max(later - earlier for turns in arrivals for earlier, later in pairwise(sorted(turns))) <= 6
    replicas.finish(), alone.finish()
    assert [*map(tokens, asked[0])] == [*map(tokens, asked[1])]


def test_a_request_that_is_cancelled_on_its_way_stays_cancelled():
    replicas = Replicas()
    request, take_over = replicas.ask(prompt(1)), replicas.router.take_over

    def cancel_between(requests):
        replicas.router.cancel(request)
        replicas.engines[1].turn()
        take_over(requests)

    replicas.router.take_over = cancel_between
    replicas.lose(0)
    replicas.finish()
    assert request.done and request.got == [] and replicas.engines[0].moved == 1


def test_a_request_that_crashes_one_replica_after_another_fails():
    replicas, crashes = Replicas(5), Counter()

    def crash(index):
        crashes[index] += 1
        raise MeshLost(True)

    for index, engine in enumerate(replicas.engines):
        engine.runner.collect = lambda index=index: crash(index)
    request = replicas.ask([5, 6])
    replicas.finish()
    assert isinstance(request.got[0], InvalidArgument) and crashes == dict.fromkeys(range(4), 1)


def test_a_session_stays_with_its_replica_and_ends_with_it():
    replicas, pinned = Replicas(), Pinned()

    def forward(ids):
        replicas.router.submit([request := collecting(Pass(np.array(ids)).request(replicas.router.intake, pinned))])
        return request

    first = forward([5, 6])
    replicas.retire(0)  # before the session has anything there
    replicas.finish()
    assert first.got[0][0].shape == (2, 1)
    replicas.mend(0)
    replicas.finish()
    forward([7])
    assert replicas.busy() == [0, 1]
    replicas.finish()
    replicas.lose(1)
    request = forward([8])
    replicas.finish()
    assert isinstance(request.got[0], Aborted)


def test_a_closed_session_frees_its_pages_where_they_are():
    replicas, pinned = Replicas(), Pinned()
    replicas.ask([5])
    replicas.router.submit([Pass(np.array([5, 6])).request(replicas.router.intake, pinned)])
    replicas.finish()
    assert [engine.load().kv_tokens_used for engine in replicas.engines] == [0, 16]
    replicas.router.unpin(pinned)
    replicas.finish()
    assert [engine.load().kv_tokens_used for engine in replicas.engines] == [0, 0]


def test_a_refusal_and_a_stop_reach_every_replica():
    replicas = Replicas()
    requests = [replicas.ask([5]), replicas.ask([6])]
    replicas.router.refuse(Unavailable("no workers"))
    with pytest.raises(Unavailable, match="no workers"):
        replicas.ask([5])
    replicas.finish()
    replicas.router.refuse(None)
    requests += [replicas.ask([5]), replicas.ask([6])]
    replicas.engines[1].close(Unavailable("a bug"))
    assert [str(request.got[0]) for request in requests] == ["no workers"] * 2 + ["a bug"] * 2
    assert str(replicas.router.stopped.result(0)) == "a bug"
