"""Servers that die, drain, restart or lose their sessions."""

import runpy
import sys
import threading
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import jaxllm
from jaxllm.api.hops import answers
from jaxllm.api.hops.trip import Trip
from tests import tiny
from tests.chain.servers import load
from tests.oracle import reference_embed, reference_greedy, reference_layers

IDS = tiny.random_ids(20)
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "frequency_penalty": 0.5}


def through(stream, *faults):
    """The tokens and the text, with a fault after every third chunk."""
    chunks = []
    for fault in faults:
        chunks += islice(stream, 3)
        fault()
    chunks += stream
    return [token for chunk in chunks for token in chunk.token_ids], "".join(chunk.text for chunk in chunks)


@pytest.mark.parametrize("fault", ["stop", "drain", "lose_sessions"])
@pytest.mark.parametrize("lost", [0, 1, 2])
def test_the_text_is_unchanged(serve, join, part, lost, fault):
    """The middle one's layers go to two others."""
    servers = [serve(layers) for layers in ("0:1", "1:3", "2:4", "0:2", "2:4")]
    route = [server.address for server in servers[:3]]
    stream = join(*servers).stream(IDS, seed=1, echo=True, route=route, **OPTIONS)
    assert through(stream, getattr(servers[lost], fault)) == through(
        part("0:4").stream(IDS, seed=1, echo=True, **OPTIONS)
    )


def test_from_a_whole_server_to_parts_and_round_them_with_no_seed(serve, join, part, monkeypatch):
    whole, first, last, spare = (serve(layers) for layers in ("0:4", "0:2", "2:4", "2:4"))
    chain, options = join(whole, first, last, spare), OPTIONS | {"max_tokens": 20}
    expected = through(part("0:4").stream(IDS, seed=77, **options))
    spare.service.engine = None  # it is loading
    stream = chain.stream(IDS, route=[whole.address], **options)

    def change_the_last():
        last.stop()
        spare.service.engine = spare.engine

    draws = iter(range(77, 999))
    monkeypatch.setattr(answers, "secrets", SimpleNamespace(randbits=lambda bits: next(draws)))
    monkeypatch.setattr(whole.engine._scheduler, "schedule", halting(whole.engine._scheduler, len(IDS) + 2))
    chunks = [next(stream)]
    whole.stop()
    monkeypatch.undo()
    tokens, text = through(stream, change_the_last)
    assert (chunks[0].token_ids + tokens, chunks[0].text + text) == expected


def halting(scheduler, length):
    """Its `schedule`, which takes no answer past so many tokens."""
    schedule = scheduler.schedule
    return lambda: None if any(len(getattr(one, "tokens", ())) >= length for one in scheduler.running) else schedule()


def test_a_grammar_and_a_session_go_on(serve, join, part):
    servers = [serve(layers) for layers in ("0:2", "2:4", "0:2", "2:4")]
    chain, route = join(*servers), [server.address for server in servers[:2]]
    options = {"regex": "([a-z]{2} is the capital, ){5}", "seed": 1, "max_tokens": 100}
    with chain.session(route=route) as session:
        states = [session.forward(IDS[:9]), session.forward(IDS[9:10])]
        found = through(chain.stream(IDS, route=route, **options), servers[1].stop, servers[0].stop)
        states.append(session.forward(IDS[10:]))
    assert found == through(part("0:4").stream(IDS, **options))
    np.testing.assert_allclose(np.concatenate(states), part("0:4").forward(IDS), atol=1e-3)


@pytest.mark.parametrize("dies_before", [None, 0, 1, 2])
def test_backward(serve, join, tiny_llama, monkeypatch, dies_before):
    """The calls are a forward at the first server, a backward at the second, and a backward at the first."""
    servers = [serve(layers) for layers in ("0:2", "2:4", "0:1", "1:3", "2:4")]
    chain, calls, call = join(*servers), [], Trip.call

    def counted(trip, hop, method, request):
        if len(calls) == dies_before:
            next(server for server in servers if server.address == hop.peer.address).stop()
        calls.append(method)
        return call(trip, hop, method, request)

    monkeypatch.setattr(Trip, "call", counted)
    x = reference_embed(tiny_llama, IDS).clone().requires_grad_()
    y = reference_layers(tiny_llama, x)[1][-1]
    grad = np.random.default_rng(0).standard_normal(y.shape, np.float32)
    y.backward(y.new_tensor(grad))
    route = [server.address for server in servers[:2]]
    found, peak = chain.backward(x.detach().numpy(), grad, route=route), float(x.grad.abs().max())
    np.testing.assert_allclose(found / peak, x.grad / peak, atol=2e-5)
    assert (len(calls) == 3) == (dies_before is None)
    servers[1].stop()
    np.testing.assert_allclose(chain.forward(IDS, route=route), y.detach(), atol=1e-3)


def test_it_waits_for_a_server_to_come_back_but_not_as_another_model(serve, join, part, tmp_path):
    first, last = serve("0:2"), serve("2:4")
    chain, hasty, back = join(first, last), join(first, last, failover_timeout=1), []
    restart = threading.Timer(0.2, lambda: back.append(serve("2:4", port=last.port)))
    found = through(chain.stream(IDS, seed=1, **OPTIONS), lambda: (last.stop(), restart.start()))
    assert found == through(part("0:4").stream(IDS, seed=1, **OPTIONS))
    restart.join()
    back[0].stop()
    with load(tiny.write_model(tmp_path, tiny.LLAMA, seed=1), "2:4") as other:
        serve(other, port=last.port, name="tuned")
        with pytest.raises(jaxllm.Unavailable, match=r"no server holds layers 2:4: .*\(tuned\) has another model"):
            hasty.forward(IDS)
        assert other._engine.load().steps == 0


def test_a_spare_that_cannot_go_on_is_passed_over(serve, join, part, tiny_llama):
    """One has too short a context, and is all there is at first."""
    first, last, spare = serve("0:2"), serve("2:4"), serve("0:2")
    with load(tiny_llama, "0:2", max_context=len(IDS)) as short:
        servers = first, last, serve(short)
        route = [first.address, last.address]
        streams = [join(*own).stream(IDS, seed=1, route=route, **OPTIONS) for own in (servers, (*servers, spare))]
        next(streams[0])
        assert through(streams[1], first.stop) == through(part("0:4").stream(IDS, seed=1, **OPTIONS))
        with pytest.raises(jaxllm.InvalidArgument, match="max_context is 20"):
            next(streams[0])


def test_the_timeout_and_closing(serve, join, monkeypatch):
    first, last = serve("0:2"), serve("2:4")
    chain, closed = join(first, last, timeout=0.3), join(first, last)
    monkeypatch.setattr(last.engine._scheduler, "schedule", lambda: None)
    for call in (chain.generate, chain.forward, chain.session().forward):
        with pytest.raises(jaxllm.Unavailable, match=r"timeout of 0\.3 s"):
            call(IDS)
    threading.Timer(0.1, closed.close).start()
    with pytest.raises(jaxllm.Unavailable, match="was closed"):
        closed.generate([IDS, IDS])


def test_the_example_matches_transformers_through_a_kill(tiny_llama, monkeypatch, capsys):
    script = Path(__file__).parents[2] / "examples/chain.py"
    monkeypatch.setattr(sys, "argv", [str(script), str(tiny_llama)])
    names = runpy.run_path(str(script), run_name="__main__")
    chunks = names["chunks"]
    tokens = [token for chunk in chunks for token in chunk.token_ids]
    assert tokens == reference_greedy(tiny_llama, chunks[0].prompt_token_ids, 24)
    assert names["victim"].returncode == -9 and names["before"] != names["after"]
    assert str(names["after"]) in capsys.readouterr().out
