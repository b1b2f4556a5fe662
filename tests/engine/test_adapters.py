"""More adapters than slots, on a paper runner whose keys and values show which adapter made them."""

import random
from dataclasses import replace

import numpy as np
import pytest

from jaxllm import Sampling
from jaxllm.engine.adapters import Adapter
from jaxllm.engine.engine import Engine
from jaxllm.engine.passes import Pass
from jaxllm.engine.request import Pinned
from tests.engine.driving import ask, drain, outcome, random_job, submit
from tests.engine.paper_runner import VOCAB, PaperRunner, paper_engine

NAMES = "abcde"


class AdaptedRunner(PaperRunner):
    def __init__(self, limits):
        super().__init__(limits)
        self.slots = {0: 0}

    def load_adapter(self, slot, factors):
        assert 0 <= slot < self.limits.adapters
        self.slots[slot + 1] = int(factors["w"][0][0, 0])  # at once, so also for the steps in flight

    def attend(self, step, sequence, token, position):
        return super().attend(step, sequence, token + VOCAB * self.slots[step.adapters[sequence]], position)


def engine_with(slots, *sizes, **options):
    plain = paper_engine(*sizes, **options)
    for number, name in enumerate(NAMES, 1):
        plain.intake.adapters.add(name, Adapter({"w": (np.full((1, 1), number, "f4"), np.ones((1, 1), "f4"))}))
    return Engine(AdaptedRunner(replace(plain.runner.limits, adapters=slots)), plain.intake, speculate=False)


def alone(prompt, context, **options):
    request = ask(engine := engine_with(1, max_context=context), prompt, **options)
    drain(engine)
    return outcome(request)


@pytest.mark.parametrize("seed", range(12))
def test_random_requests_cancellations_and_new_runners(seed):
    rng = random.Random(seed)
    engine = engine_with(rng.randint(1, 3), rng.randint(5, 16), 64, 6, rng.choice([6, 16, 80]), rng.randint(1, 3))
    stems, jobs, cancelled = [rng.choices(range(VOCAB), k=64)], {}, set()
    while len(jobs) < 25:
        prompt, options = random_job(rng, stems, 64)
        options["adapter"] = rng.choice([None, *NAMES])
        if rng.random() < 0.3:
            jobs[ask(engine, prompt, **options)] = prompt, options
        elif jobs and rng.random() < 0.1:
            cancelled.add(victim := rng.choice(list(jobs)))
            engine.cancel(victim)
        elif rng.random() < 0.03:
            engine.replace_runner(AdaptedRunner(engine.runner.limits))
        engine.turn()
    drain(engine)
    for request, (prompt, options) in jobs.items():
        assert request in cancelled or outcome(request) == alone(prompt, 64, **options)


@pytest.mark.parametrize("in_session", [False, True])
def test_a_busy_adapter_does_not_keep_another_out(in_session):
    engine, pinned = engine_with(1), Pinned() if in_session else None

    def forward():
        return submit(engine, Pass(np.array([1]), adapter="b").request(engine.intake, pinned))

    forward()
    drain(engine)
    ask(engine, [1], adapter="a", max_tokens=10)
    engine.turn()
    waiting = forward()
    for _ in range(15):
        ask(engine, [2], adapter="a", max_tokens=10)
        engine.turn()
    assert waiting.done and isinstance(waiting.results[0], list)


def test_a_forerunner_fills_the_pages_of_its_request_s_adapter():
    request = engine_with(1).intake.generation([3] * 40, Sampling(adapter="a"))
    assert request.forerunner().page_keys(2) == request.page_keys(2)
