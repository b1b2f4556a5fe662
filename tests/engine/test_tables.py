"""Sliding tables and LongRoPE on a paper runner, which checks every key that a token sees in every table."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from jaxllm import InvalidArgument, Sampling
from jaxllm.engine.intake import Ask
from jaxllm.engine.passes import Forward
from jaxllm.engine.request import Pinned
from jaxllm.engine.step import ONE_TABLE, PAGE_SIZE, Limits, Output, PageLayout
from jaxllm.engine.tables import pages_needed
from tests.engine.driving import ask, drain, forward, outcome, random_job, submit
from tests.engine.paper_runner import VOCAB, digest, paper_engine
from tests.engine.test_drafts import NoLookups, TimedEngine, TimedRunner, plain, usage

GEMMA, MISTRAL = PageLayout(1, 5, 32), PageLayout(0, 1, 32)


class CheckingRunner(TimedRunner):
    """A slot holds the number of a whole prefix, and the table that wrote it. So no stale key passes as right."""

    def __init__(self, limits, repeats=0.0, **options):
        super().__init__(limits, repeats, **options)
        self.slots = np.full((limits.pages, PAGE_SIZE, 2), -1)
        self.numbers, self.prefixes = {}, []  # a prefix has its tokens, and the numbers of all its own prefixes
        self.long = {}  # by number: which of LongRoPE's factors its key has

    def attend(self, step, sequence, token, position):
        layout, start = self.limits.layout, step.positions[step.starts[sequence]]
        seen = []
        for table in range(layout.tables):
            if table < layout.full:
                positions, first, pages = np.arange(position + 1), 0, step.page_tables[sequence, table :: layout.full]
            else:
                positions = np.arange(max(position + 1 - layout.window, 0), position + 1)
                first = max(start + 1 - layout.window, 0) // PAGE_SIZE
                pages = step.sliding_tables[sequence, table - layout.full :: layout.sliding]
            seen.append((pages[positions // PAGE_SIZE - first], positions % PAGE_SIZE))
        long = bool(self.limits.short_length and step.long[sequence])
        before = self.slots[seen[0]][-2, 0] if position else -1
        if (number := self.numbers.setdefault((before, token, long), len(self.prefixes))) == len(self.prefixes):
            self.prefixes.append(np.vstack([*self.prefixes[before : before + 1], [token, number]]))
        tokens, numbers = self.prefixes[number].T
        assert len(tokens) == position + 1
        if self.limits.short_length:
            assert self.long.setdefault(number, long) == self.long.get(before, long) == long
            sampled = step.rows["index"][step.rows["target"] < 0] - step.starts[sequence] + start
            assert long == (position >= self.limits.short_length) or (long and position not in sampled)
        for table, (pages, slots) in enumerate(seen):
            self.slots[pages[-1], slots[-1]] = number, table
            held = self.slots[pages, slots]
            assert (held[:, 0] == numbers[-len(held) :]).all() and (held[:, 1] == table).all()
        return tokens


def engine_of(limits, speculate=False, prefix_cache=True, **runner):
    intake = paper_engine(max_context=limits.max_context).intake
    return TimedEngine(CheckingRunner(limits, **runner), intake, prefix_cache, speculate=speculate)


def limits_of(layout, kv_tokens, context=400):
    return Limits(kv_tokens // PAGE_SIZE * layout.tables, context, 8, 16, layout=layout)


def ids(count, seed=0):
    return random.Random(seed).choices(range(1, VOCAB), k=count)


def random_limits(rng, context, drafting):
    """With barely the pages for one sequence."""
    layout = PageLayout(rng.randint(drafting, 2), rng.randint(1, 3), rng.choice([2, 9, 16, 17, 40]))
    limits = Limits(0, context, rng.randint(1, 6), rng.choice([3, 8, 16, 40]), rng.choice([1, 1, 2, 3]), layout=layout)
    limits = replace(limits, short_length=rng.choice([0, 32, 45, 70]))
    return replace(limits, pages=pages_needed(layout, context, limits.ahead) + rng.choice([0, 1, 7]))


@pytest.mark.parametrize("seed", [*range(9), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(9, 90))])
def test_no_page_is_read_after_it_was_given_back_and_none_leaks(seed):
    rng, context = random.Random(seed), 130
    kind = {"repeats": 0.9, "misses": 0.2 if seed % 3 == 2 else None}
    limits = random_limits(rng, context, seed % 3 == 2)
    engine = engine_of(limits, speculate=seed % 3 > 0, prefix_cache=seed % 7 > 0, **kind)
    stems, jobs, forwards, cancelled = [ids(context, seed), ids(context, -1)], {}, {}, set()
    while len(jobs) < 12:
        prompt, options = random_job(rng, stems, context)
        if rng.random() < 0.1:
            jobs[ask(engine, prompt, **options)] = prompt, options
        elif rng.random() < 0.01:
            forwards[forward(engine, prompt)] = prompt
        elif jobs and rng.random() < 0.02:
            cancelled.add(victim := rng.choice(list(jobs)))
            engine.cancel(victim)
        elif rng.random() < 0.01:
            engine.replace_runner(CheckingRunner(random_limits(rng, context, seed % 3 == 2), **kind))
        engine.turn()
    drain(engine)

    pool = engine._scheduler.pool
    assert sorted([*pool._blank, *pool._idle]) == [*range(pool.size)] and not any(pool._users)
    for request, (prompt, options) in jobs.items():
        expected = plain(prompt, context, 0.9, **options)
        if request in cancelled:
            tokens = [token for chunk in request.results for token in chunk.token_ids]
            assert tokens == expected[0][: len(tokens)]
        else:
            assert request.done and outcome(request) == expected
    for request, prompt in forwards.items():
        assert request.results[0][0][:, 0].tolist() == [digest(prompt[: n + 1]) % 1000 for n in range(len(prompt))]


def test_the_same_memory_runs_more_long_sequences():
    loads = []
    for layout in (ONE_TABLE, GEMMA):
        engine = engine_of(limits_of(layout, 384, 200))
        requests = [ask(engine, ids(20, seed), max_tokens=180) for seed in range(4)]
        while len(requests[0].results) < 170:
            engine.turn()
        loads.append(engine.load())
    before, after = loads
    assert before.kv_tokens == after.kv_tokens == 384
    assert (before.running, after.running) == (2, 4) and before.preemptions and not after.preemptions
    assert after.kv_tokens_used <= 4 * (192 + 5 * 48) // 6


@pytest.mark.parametrize("layout", [GEMMA, MISTRAL])
def test_a_sequence_is_longer_than_the_pool(layout):
    engine = engine_of(limits_of(layout, 144))
    request = ask(engine, ids(370), max_tokens=30)
    drain(engine)
    assert outcome(request) == plain(ids(370), 400, 0, max_tokens=30)


@pytest.mark.parametrize("layout", [GEMMA, MISTRAL])
def test_the_next_turn_other_choices_and_a_shared_start_hit_the_cache(layout):
    engine = engine_of(replace(limits_of(layout, 512), max_running=2))
    choices = list(engine.intake.generations(Ask([ids(100)], Sampling(max_tokens=30, ignore_eos=True), n=3)))
    for choice in choices:
        submit(engine, choice)
    drain(engine)
    assert choices[2].cached_tokens == 96
    later = [ask(engine, [*prompt, 0, 0], max_tokens=1) for prompt in (choices[0].tokens, ids(50))]
    drain(engine)
    assert [request.cached_tokens for request in later] == [128, 48]


def test_a_hit_needs_only_the_last_window():
    engine = engine_of(limits_of(GEMMA, 144))  # in which the prompt's own pages push out its first windows
    ask(engine, ids(300), max_tokens=1)
    drain(engine)
    for length, cached in [(300, 288), (100, 0)]:
        request = ask(engine, ids(length), max_tokens=3)
        drain(engine)
        assert request.cached_tokens == cached and outcome(request) == plain(ids(length), 400, 0, max_tokens=3)


def test_a_draft_model_reads_all_that_the_window_has_passed():
    engine = engine_of(limits_of(PageLayout(2, 3, 20), 256), speculate=True, misses=0)
    engine._scheduler.speculator._lookups = NoLookups()
    request = ask(engine, ids(100), max_tokens=90)
    drain(engine)
    assert usage(request).draft_tokens == usage(request).accepted_tokens > 45


def test_a_pass_starts_again_for_each_layer():
    engine = engine_of(limits_of(GEMMA, 96))
    request = submit(engine, Forward(np.array(ids(150)), range(2), Output.HIDDEN, all_layers=True))
    drain(engine)
    assert len(request.results[0]) == 3 and engine.load().kv_tokens_used == 0


def test_a_session_keeps_every_page_and_cannot_outgrow_the_pool():
    engine, pinned, calls = engine_of(limits_of(GEMMA, 144)), Pinned(), []
    for part in (ids(144)[:120], [1] * 25, ids(144)[120:]):
        calls.append(forward(engine, part, pinned))
        drain(engine)
    assert isinstance(error := calls[1].results[0], InvalidArgument) and "145 tokens" in str(error)
    assert calls[2].results[0][0][-1, 0] == digest(ids(144)) % 1000 and engine.load().kv_tokens_used == 144


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("speculate", [False, True])
def test_an_answer_that_outgrows_the_short_factors_is_computed_again_once(speculate, stages):
    limits = replace(limits_of(ONE_TABLE, 512), stages=stages, short_length=48)
    engine, options = engine_of(limits, speculate, repeats=1.0), {"max_tokens": 40, "echo": True, "logprobs": 0}
    request = ask(engine, ids(20), **options)
    drain(engine)
    assert outcome(request) == plain(ids(20), 400, 1.0, **options) and bool(usage(request).accepted_tokens) == speculate
    assert sum(len(step.tokens) for step in engine.runner.history) == 48 + 59 and not engine.load().preemptions
    later = [ask(engine, request.tokens[:length], max_tokens=1) for length in (48, 49)]
    drain(engine)
    assert [request.cached_tokens for request in later] == [32, 48]


def test_forced_tokens_may_jump_over_the_short_length():
    engine = engine_of(replace(limits_of(ONE_TABLE, 512), short_length=24))
    request, forced = ask(engine, ids(20), max_tokens=15), [*range(1, 8)]
    request._constraint = SimpleNamespace(
        forced=lambda: forced.pop() if forced else None, accept=lambda token: None, complete=False
    )
    drain(engine)
    assert request.tokens[21:28] == [*range(7, 0, -1)]
    assert request.tokens[28:] == plain(request.tokens[:28], 400, 0, max_tokens=7)[0]
