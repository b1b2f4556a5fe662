"""Whatever goes wrong with one request, the others get the answers that they get alone."""

import numpy as np
import pytest

from jaxllm import InvalidArgument, JaxllmError, Overloaded, Sampling
from jaxllm.engine import engine as engine_module
from jaxllm.engine.adjustments import Adjustments, bias_table
from jaxllm.engine.intake import Ask
from jaxllm.engine.passes import Backward
from jaxllm.engine.request import Pinned
from jaxllm.engine.step import Compiled, Output
from tests.engine.driving import alone, ask, drain, forward, outcome, submit
from tests.engine.paper_runner import paper_engine

PROMPTS = [[1 + index] * (5 + 19 * index) for index in range(4)]


def break_at(request, method, call):
    calls, works = iter(range(10**6)), getattr(request, method)
    setattr(request, method, lambda *args: 1 / 0 if next(calls) == call else works(*args))


def assert_unharmed(engine, requests, prompts):
    assert [outcome(request) for request in requests] == [alone(prompt, 128, max_tokens=20) for prompt in prompts]
    load = engine.load()
    assert (load.running, load.waiting, load.kv_tokens_used) == (0, 0, 0)


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("call", [0, 1, 4])
@pytest.mark.parametrize("method", ["schedulable", "page_keys", "add_to", "receive", "sink"])
def test_an_exception_ends_its_request_alone(method, call, stages, caplog):
    engine = paper_engine(stages=stages)
    bad, *others = [ask(engine, prompt, max_tokens=20) for prompt in [[9] * 100, *PROMPTS]]
    break_at(bad, method, call)
    drain(engine)
    assert type(bad.results[-1]) is JaxllmError and "ZeroDivisionError" in str(bad.results[-1])
    assert sum(isinstance(result, JaxllmError) for result in bad.results) == 1 and "division by zero" in caplog.text
    assert_unharmed(engine, others, PROMPTS)


@pytest.mark.parametrize("stages", [1, 3])
def test_a_piece_that_makes_no_step_ends_its_request_alone(stages):
    engine = paper_engine(stages=stages, prefix_cache=False)
    others = [ask(engine, prompt, max_tokens=20) for prompt in PROMPTS]
    for _ in range(8):
        engine.turn()
    bad = ask(engine, [3, 4])
    bad.tokens[1] = 2**40
    drain(engine)
    assert "OverflowError" in str(bad.results[-1])
    assert_unharmed(engine, others, PROMPTS)


def test_a_sink_that_always_raises():
    engine = paper_engine()
    bad, other = ask(engine, [9]), ask(engine, [1], max_tokens=20)
    bad.sink = lambda result: 1 / 0
    drain(engine)
    assert_unharmed(engine, [other], [[1]])


@pytest.mark.parametrize("options", [{}, {"echo": True, "logprobs": 0, "max_tokens": 0}])
def test_logits_that_are_not_finite_fail_their_request_and_leave_no_page(options):
    engine = paper_engine()
    collect = engine.runner.collect

    def spoiled():
        step, samples = engine.runner.in_flight[0], collect()
        samples["logprob"][(step.rows["seed_low"] == 13) & (step.positions[step.rows["index"]] >= 70)] = np.nan
        return samples

    engine.runner.collect = spoiled
    bad, other = ask(engine, [9] * 72, seed=13, **options), ask(engine, [1], max_tokens=20)
    drain(engine)
    (error,) = bad.results
    assert isinstance(error, InvalidArgument) and error.code == "not_finite"
    assert f"at token {70 if options else 71} " in str(error)
    assert_unharmed(engine, [other], [[1]])
    assert engine.load().kv_tokens_cached == 16


def test_only_the_same_salt_shares_pages():
    engine, cached = paper_engine(), []
    for salt in ["a", "b", None, "a", "b", None]:
        request = ask(engine, [1] * 40, max_tokens=1, cache_salt=salt)
        drain(engine)
        cached.append(request.results[-1].usage.cached_tokens)
    assert cached == [0, 0, 0, 32, 32, 32]


def test_a_caller_with_many_requests_takes_turns_with_the_others():
    engine, order = paper_engine(max_running=1), []
    for name, count in [("many", 50), ("one", 1)]:
        requests = list(engine.intake.generations(Ask([[1]], Sampling(max_tokens=1), n=count)))
        for request in requests:
            request.sink = lambda chunk, name=name: order.append(name)
        engine.submit(requests)
    drain(engine)
    assert order.index("one") == 1 and len(order) == 51


def sweep_after(engine, seconds, monkeypatch):
    now = engine_module.time.monotonic()
    monkeypatch.setattr(engine_module.time, "monotonic", lambda: now + seconds)
    drain(engine)


@pytest.mark.parametrize("timeout", [None, 5])
@pytest.mark.parametrize("length", [10, 40], ids=["while it runs", "to start"])
def test_a_request_that_needs_a_sessions_pages_times_out_and_holds_up_nobody(length, timeout, monkeypatch):
    engine = paper_engine(pages=5, queue_timeout=timeout)
    forward(engine, [2] * 40, Pinned(600))
    drain(engine)
    blocked = ask(engine, [1] * length, max_tokens=40)
    drain(engine)
    behind = ask(engine, [1], max_tokens=20)
    sweep_after(engine, (timeout or 60) - 1, monkeypatch)
    assert outcome(behind) == alone([1], 128, max_tokens=20) and not blocked.done
    sweep_after(engine, 2, monkeypatch)
    assert isinstance(blocked.results[-1], Overloaded) and "sessions hold" in str(blocked.results[-1])
    assert engine.load().kv_tokens_used == 48


def test_it_goes_on_when_the_session_closes():
    engine, pinned = paper_engine(pages=5), Pinned()
    forward(engine, [2] * 40, pinned)
    blocked = ask(engine, [1] * 20, max_tokens=20)
    drain(engine)
    assert blocked.results and not blocked.done
    engine.unpin(pinned)
    drain(engine)
    assert_unharmed(engine, [blocked], [[1] * 20])


def test_a_session_that_cannot_grow_holds_up_nobody():
    engine, first, second = paper_engine(pages=6), Pinned(), Pinned()
    forward(engine, [2] * 40, first), forward(engine, [2] * 10, second)
    drain(engine)
    growing, behind = forward(engine, [2] * 50, second), ask(engine, [1], max_tokens=20)
    drain(engine)
    assert outcome(behind) == alone([1], 128, max_tokens=20) and not growing.done
    engine.unpin(first)
    drain(engine)
    assert len(growing.results[0][0]) == 50


@pytest.mark.parametrize("end", [Compiled.READY, Compiled.FAILED])
def test_others_go_on_while_a_backward_pass_compiles(end, monkeypatch):
    engine, state = paper_engine(), [Compiled.NOT_YET]
    runner, collect = engine.runner, engine.runner.collect

    def answer():
        if runner.in_flight[0].output == Output.SAMPLES:
            return collect()
        step = runner.in_flight.popleft()
        assert step.output == Output.COMPILED or state == [Compiled.READY]
        return np.array(state) if step.output == Output.COMPILED else step.hidden[:, 3:]

    runner.collect = answer
    backward = submit(engine, Backward(np.zeros((2, 3), np.float32), np.ones((2, 3), np.float32), range(2)))
    other = ask(engine, [1], max_tokens=20)
    drain(engine)
    assert other.done and not backward.done
    state[0] = end
    sweep_after(engine, 1, monkeypatch)
    (result,) = backward.results
    assert "did not compile" in str(result) if end == Compiled.FAILED else result[0].all()
    assert_unharmed(engine, [other], [[1]])


def test_penalties_and_biases_make_one_entry_for_a_token():
    sampling = Sampling(
        logit_bias={9: 4, 2: -np.inf, 5: 1}, repetition_penalty=2, frequency_penalty=1, presence_penalty=0.5
    )
    adjustments = Adjustments(sampling, bias_table(sampling), [7, 5, 7])
    for token in (9, 3, 9):
        adjustments.generated(token)
    table = {token: (shrink, add) for row, token, shrink, add in adjustments.table(6).tolist() if row == 6}
    assert table == {2: (1, np.float32(-1e30)), 3: (2, -1.5), 5: (2, 1), 7: (2, 0), 9: (2, 1.5)}
    assert adjustments.size() == 5
