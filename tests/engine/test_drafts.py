"""Speculation on a paper runner, whose clock moves only by what its steps are said to cost."""

import random
from dataclasses import replace

import numpy as np
import pytest

from jaxllm.engine.drafts.lookup import Lookup
from jaxllm.engine.drafts.speculator import Speculator
from jaxllm.engine.engine import Engine, MeshLost
from jaxllm.engine.step import Limits
from tests.engine.driving import ask, drain, outcome, random_job
from tests.engine.paper_runner import VOCAB, PaperRunner, digest, paper_engine


class TimedRunner(PaperRunner):
    """A step takes `1 + slope * tokens`. Its draft model is the same model, made to miss in a share of places."""

    def __init__(self, limits, repeats, slope=0.02, misses=None, draft_seconds=0.05):
        super().__init__(replace(limits, draft_context=0 if misses is None else limits.max_context), repeats)
        self.slope, self.misses, self.draft_seconds, self.now = slope, misses, draft_seconds, 0.0
        self.small = PaperRunner(replace(limits, stages=1), repeats)

    def collect(self):
        self.now += 1 + self.slope * max(len(step.tokens) for step in [*self.in_flight][: self.limits.stages])
        return super().collect()

    def draft(self, step):
        self.now += self.draft_seconds
        assert step.positions.max() < self.limits.draft_context
        self.small.submit(step)
        samples = self.small.collect()
        for row, sample in zip(step.rows, samples, strict=True):
            wrong = digest([step.positions[row["index"]]]) / 2**32 < self.misses
            sample["token"], sample["logprob"] = (sample["token"] + 1) % VOCAB if wrong else sample["token"], -0.4
        return samples


class TimedEngine(Engine):
    def _speculator(self, runner):
        return Speculator(runner, self._decide, lambda: runner.now) if self._speculate else None


ROOMY = Limits(pages=512, max_context=400, max_running=64, max_step_tokens=64)


def engine_of(limits=ROOMY, repeats=1.0, speculate=True, prefix_cache=True, **runner):
    intake = paper_engine(max_context=limits.max_context).intake
    return TimedEngine(TimedRunner(limits, repeats, **runner), intake, prefix_cache, speculate=speculate)


def run(engine, streams=1, **options):
    requests = [ask(engine, [1, 2, 3, 4, 5 + n], **{"max_tokens": 300} | options) for n in range(streams)]
    drain(engine)
    return requests


def plain(prompt, context, repeats, **options):
    engine = engine_of(replace(ROOMY, max_context=context), repeats, speculate=False, prefix_cache=False)
    request = ask(engine, prompt, **options)
    drain(engine)
    return outcome(request)


def usage(request):
    return request.results[-1].usage


def last_widths(engine, count=20):
    return [len(step.tokens) for step in engine.runner.history[-count - 2 : -2]]


@pytest.mark.parametrize("seed", [*range(16), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 200))])
def test_drafts_change_no_answer_in_a_tight_cache_that_is_sometimes_lost(seed):
    rng = random.Random(seed)
    pages = rng.randint(4, 14)
    context = min(pages * 16, rng.choice([40, 64, 100]))
    limits = Limits(pages, context, rng.randint(1, 6), rng.choice([6, 16, 80]), rng.choice([1, 1, 2, 3]))
    kind = {"repeats": 0.9, "misses": [None, 0.2][seed % 2]}
    engine, jobs, cancelled = engine_of(limits, prefix_cache=seed % 8 > 1, **kind), {}, set()
    stems = [rng.choices(range(VOCAB), k=context) for _ in range(2)]
    while len(jobs) < 20:
        prompt, options = random_job(rng, stems, context)
        options |= rng.choice([{"logprobs": 0}, {"logprobs": 0, "logit_bias": {3: 1.0}}, {"stop_token_ids": [7]}])
        if rng.random() < 0.15:
            jobs[ask(engine, prompt, **options)] = prompt, options
        elif jobs and rng.random() < 0.03:
            cancelled.add(victim := rng.choice(list(jobs)))
            engine.cancel(victim)
        elif rng.random() < 0.02:
            engine.replace_runner(TimedRunner(replace(limits, stages=rng.randint(1, 3)), **kind))
        engine.turn()
    drain(engine)

    assert engine.load().kv_tokens_used == 0
    for request, (prompt, options) in jobs.items():
        expected = plain(prompt, context, 0.9, **options)
        if request in cancelled:
            tokens = [token for chunk in request.results for token in chunk.token_ids]
            assert tokens == expected[0][: len(tokens)]
        else:
            assert outcome(request) == expected
    assert sum(usage(request).accepted_tokens for request in jobs.keys() - cancelled) > 0


@pytest.mark.parametrize("stages", [1, 2])
def test_usage_counts_what_was_checked_and_the_steps_that_it_saved(stages):
    engine = engine_of(replace(ROOMY, stages=stages), repeats=0.95)
    counts, steps = usage(run(engine)[0]), engine.runner.history
    assert counts.draft_tokens == sum(len(step.tokens) - 1 for step in steps[1:])
    assert counts.accepted_tokens + len(steps) == counts.completion_tokens == 300
    assert counts.draft_tokens > counts.accepted_tokens > 150


def test_drafts_are_as_long_as_the_measured_cost_allows():
    cheap, dear, ruinous = engines = [engine_of(repeats=0.93, slope=slope) for slope in (0.002, 0.3, 1000)]
    for engine in engines:
        for seed in range(3):
            engine.runner.history.clear()
            run(engine, seed=seed)
    widths = [np.mean([len(step.tokens) for step in engine.runner.history]) for engine in (cheap, dear, ruinous)]
    assert widths[0] > 1.5 * widths[1] and widths[1] > 1.5 * widths[2]


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("streams", [1, 16])
@pytest.mark.parametrize(("repeats", "misses", "slope"), [(0, None, 0.1), (0.6, None, 1), (0, 1.0, 0.1), (0, 0.3, 10)])
def test_where_drafts_cannot_pay_they_cost_little(stages, streams, repeats, misses, slope):
    seconds = []
    for speculate in (False, True):
        engine = engine_of(replace(ROOMY, stages=stages), repeats, speculate, misses=misses, slope=slope)
        run(engine, streams, max_tokens=40, seed=1)  # it learns what a step costs
        began = engine.runner.now
        run(engine, streams, max_tokens=300 if streams == 1 else 40)
        seconds.append(engine.runner.now - began)
    assert seconds[0] / seconds[1] > 0.97


def test_when_drafts_miss_the_engine_runs_ahead_again():
    engine = engine_of(repeats=0)
    run(engine)
    assert sum((step.tokens < 0).all() for step in engine.runner.history[-100:]) > 90


def test_a_full_step_or_a_prompt_leaves_no_room_for_drafts():
    engine = engine_of(replace(ROOMY, max_running=8, max_step_tokens=8))
    requests = run(engine, 8, max_tokens=60)
    assert all(len(step.tokens) == len(step.page_tables) for step in engine.runner.history[20:30])
    assert [outcome(request)[0] for request in requests] == [[1, 2, 3, 4, 5 + n] * 12 for n in range(8)]

    engine = engine_of()
    ask(engine, [1, 2, 3, 4, 5], max_tokens=390)
    while len(engine.runner.history) < 3 or len(engine.runner.history[-1].tokens) < 8:
        engine.turn()
    engine.runner.history.clear()
    ask(engine, [9] * 380, max_tokens=1)
    drain(engine)
    assert [step.starts.tolist() for step in engine.runner.history[:4]] == [[0, 1, 64]] * 4


def test_a_draft_model_that_is_right_has_all_its_tokens_accepted():
    """So its cache is right too: after preemption, on shared pages, and with penalties."""
    engine = engine_of(replace(ROOMY, pages=14, max_context=200), repeats=0, misses=0)
    engine._scheduler.speculator._lookups = NoLookups()
    stem = random.Random(0).choices(range(VOCAB), k=70)
    for _ in range(2):
        requests = [ask(engine, [*stem, n], max_tokens=90, frequency_penalty=n / 4) for n in range(3)]
        drain(engine)
        assert all(usage(request).draft_tokens == usage(request).accepted_tokens > 45 for request in requests)
    assert engine.load().preemptions and engine.load().cached_tokens


class NoLookups(dict):
    def __setitem__(self, request, lookup):
        lookup.follow = lambda *arguments: None
        super().__setitem__(request, lookup)


def test_the_draft_model_reads_a_shared_prefix_once():
    engine, prompt = engine_of(repeats=0, misses=0), random.Random(0).choices(range(VOCAB), k=200)
    for end, most in [(1, 300), (2, 60)]:
        engine.runner.small.history.clear()
        request = ask(engine, [*prompt, end], max_tokens=30)
        drain(engine)
        assert sum(len(step.tokens) for step in engine.runner.small.history) < most
        assert usage(request).accepted_tokens > 15


def test_a_draft_model_as_slow_as_the_large_one_is_dropped():
    engine = engine_of(repeats=0, misses=0.1, draft_seconds=1.2)
    run(engine, max_tokens=120)
    assert set(last_widths(engine)) == {1} and 0 < len(engine.runner.small.history) < 40


def test_the_draft_model_stops_at_the_end_of_its_context():
    runner = TimedRunner(ROOMY, 0, misses=0)
    runner.limits = replace(runner.limits, draft_context=40)
    request = run(TimedEngine(runner, engine_of().intake), max_tokens=80)[0]
    assert 20 < usage(request).accepted_tokens < 40 and usage(request).completion_tokens == 80


def test_a_mesh_that_is_lost_while_drafting_loses_no_token():
    engine = engine_of(repeats=0, misses=0.2)
    request = ask(engine, [1, 2, 3], max_tokens=60)
    while len(request.results) < 20:
        engine.turn()

    def lost(step):
        raise MeshLost(crashed=False)

    engine.runner.draft = lost
    drain(engine)
    assert not request.done
    engine.replace_runner(TimedRunner(ROOMY, 0, misses=0.2))
    drain(engine)
    assert outcome(request) == plain([1, 2, 3], 400, 0, max_tokens=60)


def test_a_request_that_crashes_the_draft_model_goes_on_without_it():
    engine, crashes = engine_of(repeats=0, misses=0), []
    request = ask(engine, [1, 2, 3], max_tokens=60)

    def crash(step):
        crashes.append(step)
        raise MeshLost(crashed=False)

    for _ in range(3):
        runner = TimedRunner(ROOMY, 0, misses=0)
        runner.draft = crash
        engine.replace_runner(runner)
        drain(engine)
    assert len(crashes) == 2 and outcome(request) == plain([1, 2, 3], 400, 0, max_tokens=60)


def test_a_row_after_a_wrong_draft_may_be_nan():
    engine = engine_of(repeats=0.9)
    collect = engine.runner.collect

    def spoiled():
        step, samples = engine.runner.in_flight[0], collect()
        if len(samples) > 1 and len(wrong := np.flatnonzero(samples["token"][:-1] != step.tokens[1:])):
            samples["logprob"][wrong[0] + 1 :] = np.nan
        return samples

    engine.runner.collect = spoiled
    request = run(engine)[0]
    assert outcome(request) == plain([1, 2, 3, 4, 5], 400, 0.9, max_tokens=300)
    assert usage(request).draft_tokens > usage(request).accepted_tokens


@pytest.mark.parametrize("seed", range(5))
def test_a_lookup_continues_a_longest_match(seed):
    rng, lookup = random.Random(seed), Lookup()
    tokens = rng.choices([0, 1, 0xD800, 2**21 + 5], k=20)
    for _ in range(60):
        tokens += rng.choices(tokens, k=rng.choice([1, 1, 3, 50]))
        lookup.follow(tokens, 20)
        ends = range(1, len(tokens))
        matched = {end: sum(tokens[max(end - n, 0) : end] == tokens[-n:] for n in range(1, 17)) for end in ends}
        longest = max(matched.values())
        choices = [(tokens[end:] * 4)[:4] for end in ends if matched[end] == longest]
        assert lookup.guess(tokens, 4).tokens in (choices if longest else [[]])
