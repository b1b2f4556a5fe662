import random

import numpy as np
import pytest

from jaxllm import Overloaded, Sampling, Unavailable
from jaxllm.base.errors import Aborted
from jaxllm.engine.calls import run_all
from jaxllm.engine.passes import Forward
from jaxllm.engine.queue import MAX_OVERTAKES
from jaxllm.engine.request import Pinned
from jaxllm.engine.step import Output
from tests.engine.driving import alone, ask, drain, forward, outcome, random_job, submit
from tests.engine.paper_runner import VOCAB, digest, paper_engine


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 60))])
def test_random_arrivals_and_cancellations_in_a_tight_cache(seed):
    rng = random.Random(seed)
    pages = rng.randint(3, 10)
    context = min(pages * 16, rng.choice([40, 64, 100]))
    engine = paper_engine(
        pages, context, rng.randint(1, 6), rng.choice([6, 16, 80]), rng.choice([1, 1, 2, 3]), prefix_cache=seed % 4 > 0
    )
    stems = [rng.choices(range(VOCAB), k=context) for _ in range(2)]
    jobs, forwards, cancelled = {}, {}, set()
    while len(jobs) < 25:
        prompt, options = random_job(rng, stems, context)
        if rng.random() < 0.3:
            jobs[ask(engine, prompt, **options)] = prompt, options
        elif rng.random() < 0.05:
            forwards[forward(engine, prompt)] = prompt
        elif jobs and rng.random() < 0.1:
            cancelled.add(victim := rng.choice(list(jobs)))
            engine.cancel(victim)
        engine.turn()
    drain(engine)

    load = engine.load()
    assert (load.running, load.waiting, load.kv_tokens_used) == (0, 0, 0)
    for request, (prompt, options) in jobs.items():
        expected = alone(prompt, context, **options)
        if request in cancelled:
            tokens = [token for chunk in request.results for token in chunk.token_ids]
            assert tokens == expected[0][: len(tokens)]
        else:
            assert outcome(request) == expected
    for request, ids in forwards.items():
        assert request.results[0][0][:, 0].tolist() == [digest(ids[: n + 1]) % 1000 for n in range(len(ids))]


def test_a_full_cache_preempts_and_recomputes():
    engine = paper_engine(pages=4, max_context=64)
    requests = [ask(engine, [n] * 10, max_tokens=50) for n in range(1, 5)]
    drain(engine)
    assert engine.load().preemptions > 0
    assert [outcome(r) for r in requests] == [alone([n] * 10, 64, max_tokens=50) for n in range(1, 5)]


def test_prefill_is_chunked_and_shares_steps_with_decode():
    engine = paper_engine(max_step_tokens=16)
    decoding = ask(engine, [1], max_tokens=40)
    engine.turn()
    long, short = ask(engine, [2] * 120, max_tokens=1), ask(engine, [3] * 3, max_tokens=1)
    turns = 0
    while not long.done:
        turns += engine.turn()
        assert short.done or turns < 4
    assert len(decoding.results) == turns + 1


def test_stages_get_different_micro_batches():
    engine = paper_engine(max_running=12, stages=3)
    for n in range(12):
        ask(engine, [n], max_tokens=20)
    drain(engine)
    assert {len(step.tokens) for step in engine.runner.history[6:-6]} == {4}


@pytest.mark.parametrize(("stages", "streams"), [(1, 12), (2, 12), (4, 12), (2, 1), (4, 1), (4, 2)])
def test_a_pipeline_has_its_next_step_before_the_last_tokens_are_in(stages, streams):
    engine = paper_engine(max_running=12, stages=stages)
    requests = [ask(engine, [n, 1], max_tokens=20) for n in range(streams)]
    lanes = min(stages, streams)
    for _ in range(10):
        engine.turn()
        assert len(engine.runner.in_flight) >= lanes  # beside the one that was just collected
    drain(engine)
    assert all((step.tokens < 0).all() for step in engine.runner.history[lanes:])
    assert [outcome(request) for request in requests] == [alone([n, 1], 128, max_tokens=20) for n in range(streams)]


@pytest.mark.parametrize(("stages", "length", "piece"), [(1, 2048, 256), (2, 2048, 64), (2, 4096, 128), (4, 200, 64)])
def test_a_lone_prompt_is_cut_so_that_all_stages_have_a_piece(stages, length, piece):
    engine = paper_engine(pages=300, max_context=4100, max_step_tokens=256, stages=stages)
    ask(engine, [5] * length, max_tokens=1)
    engine.turn()
    assert len(engine.runner.in_flight) == min(stages, -(-length // piece) - 1)
    drain(engine)
    assert {len(step.tokens) for step in engine.runner.history[:-1]} == {piece}


def test_the_next_turn_computes_only_its_new_pages():
    engine = paper_engine()
    first = ask(engine, list(range(40)), max_tokens=10)
    drain(engine)
    engine.runner.history.clear()
    second = ask(engine, [*first.tokens, 7, 8], max_tokens=1)
    drain(engine)
    assert second.results[-1].usage.cached_tokens == 48
    assert sum(len(step.tokens) for step in engine.runner.history) == 4


def test_priority_then_arrival_and_nobody_starves():
    engine, order = paper_engine(max_running=1), []
    for number, priority in enumerate([9] + [1, 0] * 20):
        ask(engine, [1], max_tokens=1, priority=priority).sink = lambda chunk, number=number: order.append(number)
    drain(engine)
    assert order[: MAX_OVERTAKES + 1] == [*range(2, 2 * MAX_OVERTAKES + 1, 2), 0]
    assert [n for n in order if n % 2] == list(range(1, 40, 2))


def test_the_queue_is_bounded_in_length_and_in_time():
    engine = paper_engine(max_running=1, max_queue=1, queue_timeout=60)
    running, queued = ask(engine, [1]), ask(engine, [2])
    with pytest.raises(Overloaded, match="max_queue is 1"):
        ask(engine, [3])
    queued.arrived -= 61
    drain(engine)
    assert isinstance(queued.results[0], Overloaded) and outcome(running)[1] == "length"


def test_a_session_keeps_its_pages_and_passes_the_request_that_waits_for_them():
    engine, pinned, ids = paper_engine(pages=4, max_context=64), Pinned(), list(range(45))
    forward(engine, ids[:40], pinned)
    drain(engine)
    blocked = ask(engine, [1] * 40, max_tokens=2)
    more = forward(engine, ids[40:], pinned)
    drain(engine)
    assert more.results[0][0][-1, 0] == digest(ids) % 1000 and not blocked.done
    engine.unpin(pinned)
    late = forward(engine, [1], pinned)
    drain(engine)
    assert blocked.done and isinstance(late.results[0], Aborted) and engine.load().kv_tokens_used == 0


def test_a_runner_that_fails_ends_every_request():
    engine = paper_engine()
    engine.runner.collect = lambda: 1 / 0
    engine.start()
    for _ in range(2):
        with pytest.raises(Unavailable, match="division by zero"):
            run_all(engine, [engine.intake.generation([1], Sampling())])


def test_empty_ranges_at_different_layers_do_not_share_a_step():
    """Python holds them equal, but the width of what they take may differ."""
    engine = paper_engine()
    for layers, width in [(range(0), 3), (range(2, 2), 5)]:
        submit(engine, Forward(np.ones((2, width), np.float32), layers, Output.HIDDEN))
    steps = []
    engine.runner.submit, engine.runner.collect = steps.append, lambda: np.zeros((2, 1), np.float32)
    drain(engine)
    assert [(step.first_layer, step.hidden.shape) for step in steps] == [(0, (2, 3)), (2, (2, 5))]
