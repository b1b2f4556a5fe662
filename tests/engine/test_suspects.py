"""The engine across lost runners."""

import itertools
from dataclasses import replace

import pytest

from jaxllm.base.errors import JaxllmError, Unavailable
from jaxllm.engine.engine import MeshLost
from jaxllm.engine.sampling import Sampling
from jaxllm.engine.suspects import MAX_CRASHES
from tests.engine.paper_runner import PaperRunner, paper_engine

PROMPTS = [[1 + index] * (5 + 9 * index) for index in range(6)]
POISON = 777  # a seed


class Fragile(PaperRunner):
    def __init__(self, limits, crashes):
        super().__init__(limits)
        self.crashes = crashes

    def collect(self):
        if self.crashes(self.in_flight[0]):
            raise MeshLost(crashed=True)
        return super().collect()


def run(seeds, crashes, stages=(1,)):
    """Each request's tokens or error, and the number of runners that were lost."""
    engine, outputs, lost = paper_engine(), [[] for _ in seeds], -1
    limits, requests = engine.runner.limits, []
    for prompt, seed, output in zip(PROMPTS, seeds, outputs, strict=True):
        requests.append(engine.intake.generation(prompt, Sampling(max_tokens=30, ignore_eos=True, seed=seed)))
        requests[-1].sink = output.append
    engine.submit(requests)
    while not all(request.done for request in requests):
        lost += 1
        assert lost < 200
        engine.replace_runner(Fragile(replace(limits, stages=stages[lost % len(stages)]), crashes))
        while engine.turn():
            pass
    assert engine.load().kv_tokens_used == 0
    return [out[-1] if isinstance(out[-1], JaxllmError) else [c.token_ids for c in out] for out in outputs], lost


@pytest.mark.parametrize("period", [11, 13, 17, 23])
def test_frequent_faults_change_no_token_and_convict_nobody(period):
    steps = itertools.count(1)
    outputs, lost = run(range(6), lambda step: next(steps) % period == 0, stages=(1, 3, 2))
    assert lost and outputs == run(range(6), lambda step: False)[0]


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("position", [0, 55])
@pytest.mark.parametrize("index", [3, 5])
def test_a_request_that_keeps_crashing_the_runner_fails_alone(stages, position, index):
    def crashes(step):
        return any(row["seed_low"] == POISON and step.positions[row["index"]] >= position for row in step.rows)

    seeds = [POISON if seed == index else seed for seed in range(6)]
    (outputs, lost), (expected, _) = run(seeds, crashes, (stages,)), run(seeds, lambda step: False)
    assert f"crashed the runner {MAX_CRASHES} times" in str(outputs.pop(index))
    assert outputs == expected[:index] + expected[index + 1 :] and lost <= MAX_CRASHES + 1


def test_a_refusal_fails_requests_until_it_is_lifted():
    engine, got = paper_engine(), []
    waiting, later = (engine.intake.generation([1, 2], Sampling(max_tokens=1)) for _ in range(2))
    waiting.sink = later.sink = got.append
    engine.submit([waiting])
    engine.refuse(Unavailable("no workers"))
    with pytest.raises(Unavailable, match="no workers"):
        engine.submit([later])
    engine.refuse(None)
    engine.submit([later])
    while engine.turn():
        pass
    assert isinstance(got[0], Unavailable) and got[1].finish_reason
