"""A chain against one whole model, and against transformers."""

import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import jaxllm
from jaxllm.api import chain as chain_module
from jaxllm.api.hops import relay
from jaxllm.engine import engine as engine_module
from tests import tiny
from tests.chain.servers import load
from tests.oracle import reference_embed, reference_greedy, reference_layers, reference_logits
from tests.runner.test_long_rope import SCALING, SHORT
from tests.serve.servers import until

IDS = tiny.random_ids(40)
GREEDY = {"temperature": 0, "ignore_eos": True}
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"name": "f", "parameters": {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}}


@pytest.fixture
def chain(serve, join):
    return join(serve("0:1"), serve("1:3"), serve("2:4"))


def assert_same(found, expected):
    numbers = dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"))
    assert replace(found, **numbers) == replace(expected, **numbers, usage=replace(expected.usage, cached_tokens=0))
    for name in numbers:
        for one, other in zip(getattr(found, name) or (), getattr(expected, name) or (), strict=True):
            assert one == pytest.approx(other, abs=1e-3)


def test_greedy_tokens_and_logits_are_those_of_transformers(chain, tiny_llama, monkeypatch):
    monkeypatch.setattr(relay, "_PIECE_BYTES", 13 * 72 * 4)  # the prompt takes four messages, the last of one token
    assert chain.generate(IDS, max_tokens=12, **GREEDY).token_ids == reference_greedy(tiny_llama, IDS, 12)
    logits = reference_logits(tiny_llama, IDS)
    np.testing.assert_allclose(chain.logits(IDS), logits, atol=1e-3)
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    np.testing.assert_allclose(chain.score(IDS).logprobs, logprobs[range(39), IDS[1:]], atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "min_p": 0.01},
        {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {7: 4}},
        {"stop": ["e", "a"], "max_tokens": 60},
        {"logprobs": 2, "echo": True},
        {"max_tokens": 0, "echo": True},
        {"min_tokens": 5, "logit_bias": {2: 100}, "priority": -1, "cache_salt": "s"},
        {"regex": "The capital of (France|Spain) is [a-z]{3}", "max_tokens": 60},  # with tokens that it forces
        {"json_schema": TOOL["parameters"], "max_tokens": 60},
    ],
)
def test_a_seed_gives_what_one_model_gives(chain, part, options):
    options = {"max_tokens": 10, "seed": 5, "n": 2} | options
    for found, expected in zip(*(one.generate("Hello world", **options) for one in (chain, part("0:4"))), strict=True):
        assert_same(found, expected)


def test_chat_streams_and_tools(chain, part):
    whole = part("0:4")
    assert chain.tokenize(HI) == whole.tokenize(HI) and chain.detokenize(IDS) == whole.detokenize(IDS)
    chunks = [*chain.stream(HI, seed=1, max_tokens=9)]
    assert "".join(chunk.text for chunk in chunks) == whole.chat(HI, seed=1, max_tokens=9).text and len(chunks) == 9
    timing = chunks[-1].timing
    assert 0 < timing.queued < timing.first_token < timing.total


@pytest.mark.slow
def test_tool_calls(tmp_path, serve, join):
    model = tiny.write_model(tmp_path, tiny.LLAMA, max_position_embeddings=2048)
    options = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required", "seed": 1}
    with load(model, "0:2") as first, load(model, "2:4") as last, load(model, None) as whole:
        found = join(serve(first), serve(last)).chat(HI, **options, parallel_tool_calls=False)
        assert_same(found, whole.chat(HI, **options, parallel_tool_calls=False))
        assert found.finish_reason == "tool_calls"


def test_embeddings(chain, part):
    texts = ["Hello", IDS]
    for pooling in ("mean", "last"):
        found, expected = (one.embeddings(texts, pooling=pooling) for one in (chain, part("0:4")))
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_forward_and_sessions(chain, tiny_llama):
    embeddings = reference_embed(tiny_llama, IDS)
    states = np.stack([embeddings, *reference_layers(tiny_llama, embeddings)[1]])
    np.testing.assert_allclose(chain.forward(IDS, all_layers=True), states, atol=1e-3)
    np.testing.assert_allclose(chain.embed(IDS), states[0], atol=1e-6)
    np.testing.assert_allclose(chain.forward([states[1], states[1, :3]], range(1, 4))[1], states[4, :3], atol=1e-3)
    assert chain.forward(states[0].astype(np.float16)).dtype == np.float16
    with chain.session() as session:
        found = [session.forward(IDS[:30], all_layers=True)[-1]]
        with pytest.raises(jaxllm.InvalidArgument, match="max_context is 256"):
            session.forward(IDS * 6)
        found += [session.forward(IDS[30:39]), session.forward(IDS[39:])]
        with pytest.raises(jaxllm.InvalidArgument, match="the same or apart"):
            session.forward(IDS, range(2))
    np.testing.assert_allclose(np.concatenate(found), states[4], atol=1e-3)


def test_errors_are_those_of_one_model(chain, part):
    calls = [
        lambda model: model.generate([5] * 300),
        lambda model: model.generate([5, 999]),
        lambda model: model.generate("a", regex="("),
        lambda model: model.forward(IDS, range(2, 5)),
        lambda model: model.forward(np.ones((2, 5))),
    ]
    for call in calls:
        with pytest.raises(jaxllm.InvalidArgument) as expected:
            call(part("0:4"))
        with pytest.raises(jaxllm.InvalidArgument) as found:
            call(chain)
        assert (found.value.code, found.value.param) == (expected.value.code, expected.value.param)
        assert str(found.value).replace("float32", "float64") == str(expected.value)


def test_an_answer_takes_a_few_lines_of_the_log(chain, caplog):
    with caplog.at_level("INFO", "jaxllm.serve.record"):
        chain.generate(IDS, max_tokens=30, **GREEDY)
    assert caplog.text.count("method=Session") < 10 and caplog.text.count("completion_tokens=30") == 1


def test_a_closed_stream_frees_every_hop(serve, join):
    servers = serve("0:2"), serve("2:4")
    before = servers[1].engine.load().generated_tokens
    stream = join(*servers).stream(IDS, max_tokens=100, **GREEDY)
    next(stream), next(stream)
    assert all(server.engine.load().kv_tokens_used == 48 for server in servers)
    stream.close()
    until(lambda: not any(server.engine.load().kv_tokens_used for server in servers))
    assert servers[1].engine.load().generated_tokens == before + 2


@pytest.mark.parametrize("clients", [1, 6])
def test_sessions_share_steps(serve, join, part, monkeypatch, clients):
    """Each engine waits before a step until all six have come, so a count of steps does not depend on speed."""
    servers, prompts = (serve("0:2"), serve("2:4")), [[token] for token in IDS[:6]]
    chains = [join(*servers) for _ in range(clients)]
    for engine in (server.engine for server in servers):
        scheduler, schedule = engine._scheduler, engine._scheduler.schedule
        monkeypatch.setattr(scheduler, "schedule", lambda s=scheduler, go=schedule: len(s.requests()) == 6 and go())
    before = [server.engine.load().steps for server in servers]
    with ThreadPoolExecutor(clients) as pool:
        shares = [prompts] if clients == 1 else [[prompt] for prompt in prompts]
        found = [*pool.map(lambda chain, own: chain.generate(own, max_tokens=5, **GREEDY), chains, shares)]
    assert [server.engine.load().steps - steps for server, steps in zip(servers, before, strict=True)] == [5, 5]
    expected = part("0:4").generate(prompts, max_tokens=5, **GREEDY)
    assert [one.token_ids for own in found for one in own] == [one.token_ids for one in expected]


def test_a_list_has_a_bound(serve, join, monkeypatch):
    monkeypatch.setattr(chain_module, "MAX_AT_ONCE", 3)
    first, last = serve("0:2"), serve("2:4")
    chain, generate, running, counts = join(first, last), chain_module.answers.generate, set(), []

    def counted(request, trip):
        running.add(trip)
        counts.append(len(running))
        yield from generate(request, trip)
        running.remove(trip)

    monkeypatch.setattr(chain_module.answers, "generate", counted)
    assert len(chain.generate([IDS] * 9, max_tokens=2)) == len(counts) == 9 and max(counts) <= 3


def test_a_small_server_limits_the_context_and_evicts(tiny_llama, serve, join, part, monkeypatch):
    """Its pool has room for one whole answer, and for the prompts of three."""
    prompts = [IDS[start : start + 10] for start in range(5)]
    evictions, eviction = [], engine_module.eviction
    monkeypatch.setattr(engine_module, "eviction", lambda: evictions.append(1) or eviction())
    with load(tiny_llama, "0:2", kv_cache_tokens=48, max_context=40, max_running=3) as small:
        found = join(serve(small), serve("2:4")).generate(prompts, max_tokens=None, seed=3, ignore_eos=True)
    expected = part("0:4").generate(prompts, max_tokens=30, seed=3, ignore_eos=True)
    assert [(one.token_ids, one.finish_reason) for one in found] == [(one.token_ids, "length") for one in expected]
    assert evictions


def test_a_stream_that_is_not_read_gives_up_its_pages_and_goes_on_later(tiny_llama, serve, join, part, monkeypatch):
    monkeypatch.setattr(relay, "_PATIENCE", 0.01)
    prompts, options = [IDS[:10], IDS[1:11]], {"max_tokens": 12, "seed": 3, "ignore_eos": True}
    with load(tiny_llama, "0:2", kv_cache_tokens=48, max_context=40) as small:
        chain = join(serve(small), serve("2:4"), timeout=50)
        chunks = zip(*(chain.stream(prompt, **options) for prompt in prompts), strict=True)
        found = [[token for chunk in own for token in chunk.token_ids] for own in zip(*chunks, strict=True)]
    assert found == [part("0:4").generate(prompt, **options).token_ids for prompt in prompts]


def test_a_full_queue_refuses_only_answers_that_have_not_begun(serve, join, part, monkeypatch):
    first, last, spare = serve("0:2"), serve("2:4"), serve("1:4")
    chain, options = join(first, last), {"max_tokens": 8, "seed": 3, "ignore_eos": True}
    chunks = [next(stream := chain.stream(IDS, **options))]
    monkeypatch.setattr(last.engine, "_max_queue", -1000)
    with pytest.raises(jaxllm.Overloaded):
        chain.generate(IDS)
    expected = part("0:4").generate(IDS, **options).token_ids
    assert [token for chunk in [*chunks, *stream] for token in chunk.token_ids] == expected

    chunks = [next(stream := join(first, last, spare).stream(IDS, route=[first.address, last.address], **options))]
    monkeypatch.undo()  # the server that was overloaded is good again
    spare.stop()
    assert [token for chunk in [*chunks, *stream] for token in chunk.token_ids] == expected


@pytest.mark.slow
def test_long_rope(tmp_path, serve, join, monkeypatch):
    monkeypatch.setattr(relay, "_PIECE_BYTES", 8 * 72 * 4)
    model = tiny.write_model(tmp_path, tiny.LLAMA, rope_scaling=SCALING, tokenizer=False)
    with load(model, "0:2") as first, load(model, "2:4") as last:
        chain = join(serve(first), serve(last))
        for prompt in (IDS[: SHORT - 3], IDS[: SHORT + 5]):
            answer = chain.generate(prompt, max_tokens=6, logprobs=0, **GREEDY)
            logits = np.array([reference_logits(model, prompt + answer.token_ids[:n])[-1] for n in range(6)])
            np.testing.assert_allclose(answer.logprobs, logits.max(axis=1) - np.log(np.exp(logits).sum(1)), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "options"),
    [
        (tiny.LLAMA, {"quantize": "int8", "dtype": None}),
        (tiny.OPT | {"word_embed_proj_dim": 34}, {}),
        (tiny.LLAMA | {"model_type": "mistral", "sliding_window": 8}, {}),
    ],
    ids=["int8", "opt", "window"],
)
def test_other_models_on_meshes(tmp_path, serve, join, config, options):
    model, depth = tiny.write_model(tmp_path, config), config["num_hidden_layers"]
    meshes = ("1x1", "2x1") if options else ("1x2", "2x2")
    with (
        load(model, "0:1", mesh=meshes[0], **options) as first,
        load(model, range(1, depth), mesh=meshes[1], **options) as last,
        load(model, None, **options) as whole,
    ):
        chain, asked = join(serve(first), serve(last)), {"max_tokens": 8, "seed": 2, "echo": True, "logprobs": 1}
        for found, expected in zip(*(one.generate([IDS, IDS[:3]], **asked) for one in (chain, whole)), strict=True):
            assert_same(found, expected)


def test_it_has_the_arguments_of_client_and_needs_no_jax(serve):
    for name in ("generate", "chat", "stream", "forward", "backward"):
        own, theirs = (inspect.signature(getattr(kind, name)).parameters for kind in (jaxllm.Chain, jaxllm.Client))
        assert [parameter for parameter in own.values() if parameter.name != "route"] == [*theirs.values()]
    script = (
        "import sys, jaxllm; jaxllm.Chain(sys.argv[1:]).generate('a', max_tokens=2); sys.exit('jax' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, serve("0:2").address, serve("2:4").address], check=True, timeout=120)
