import socket
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import jaxllm
from tests.serve.servers import ROOT, load
from tests.tiny import random_ids

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello 世界"}]


def assert_same(ours, theirs):
    for name in ("text", "token_ids", "prompt_token_ids", "finish_reason"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert replace(ours.usage, cached_tokens=0) == replace(theirs.usage, cached_tokens=0)
    for name in ("logprobs", "prompt_logprobs"):
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name), abs=1e-3)
    for name in ("top_logprobs", "prompt_top_logprobs"):
        tops = getattr(theirs, name)
        assert getattr(ours, name) == (tops and [pytest.approx(top, abs=1e-3) for top in tops])


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "stop": ["e", "he"], "stop_token_ids": [7], "priority": -3},
        {"seed": 0},
        {"seed": 2**64 - 1, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
        {"seed": -5, "repetition_penalty": 1.3, "presence_penalty": 0.5, "logit_bias": {9: 4.0, 10: -np.inf}},
        {"temperature": 0, "logprobs": 2, "echo": True},
        {"temperature": 0, "logprobs": 0},
        {"max_tokens": 0, "logprobs": 1, "echo": True},
    ],
)
def test_a_client_answers_as_the_library_does(client, llm, options):
    options = {"max_tokens": 6} | options
    prompts = ["The capital of France", np.array([5, 6, 7]), [9]]
    for ours, theirs in zip(client.generate(prompts, **options), llm.generate(prompts, **options), strict=True):
        assert_same(ours, theirs)
        assert 0 <= ours.timing.queued <= ours.timing.first_token <= ours.timing.total


def test_chat_and_streams(client, llm):
    messages = [*CHAT, {"role": "assistant", "name": "me", "content": [{"type": "text", "text": "Well"}]}]
    options = {"max_tokens": 12, "seed": 3, "logprobs": 1, "template_kwargs": {"continue_final_message": True}}
    expected = llm.chat(messages, **options)
    assert_same(client.chat(messages, **options), expected)
    chunks = list(client.stream(messages, **options))
    assert "".join(chunk.text for chunk in chunks) == expected.text
    assert [value for chunk in chunks for value in chunk.logprobs] == pytest.approx(expected.logprobs, abs=1e-3)
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [expected.finish_reason]


def test_no_max_tokens_runs_to_the_end(client):
    assert len(client.generate(random_ids(124), max_tokens=None, ignore_eos=True).token_ids) == 4


def test_tokens_and_scores(client, llm):
    for text in ("Hello 世界", "", CHAT):
        assert client.tokenize(text) == llm.tokenize(text)
    assert client.detokenize(llm.tokenize("Hello 世界")) == "Hello 世界"
    for ours, theirs in zip(client.score(["The lazy dog", [5]]), llm.score(["The lazy dog", [5]]), strict=True):
        assert (ours.token_ids, ours.is_greedy) == (theirs.token_ids, theirs.is_greedy)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)


def test_concurrent_requests_share_steps(server, client):
    before = load(server).steps
    client.generate([[n] for n in range(3, 19)], max_tokens=16, ignore_eos=True)
    assert load(server).steps - before < 16 * 16 / 2


def test_the_next_turn_comes_from_the_prefix_cache(client, llm):
    first = [{"role": "user", "content": "Is the quick brown fox in Paris, or 7 km away?"}]
    answer = client.chat(first, max_tokens=2, temperature=0)
    second = [*first, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Why?"}]
    again = client.chat(second, max_tokens=4, temperature=0)
    assert answer.usage.cached_tokens == 0
    assert again.usage.cached_tokens == answer.usage.prompt_tokens // 16 * 16 > 0
    assert again.token_ids == llm.chat(second, max_tokens=4, temperature=0).token_ids


@pytest.mark.parametrize(
    ("call", "message", "param"),
    [
        (lambda model: model.generate(""), "prompt is empty", "prompt"),
        (lambda model: model.generate([]), "prompt is empty", "prompt"),
        (lambda model: model.generate(["fine", [331]]), "id 331", "prompt"),
        (lambda model: model.generate([2**40]), "prompt", "prompt"),
        (lambda model: model.generate([1.5]), "integer token ids", "prompt"),
        (lambda model: model.generate(None), "integer token ids", "prompt"),
        (lambda model: model.generate([5] * 300), "300 tokens, but max_context", "prompt"),
        (lambda model: model.chat(CHAT * 20), "tokens, but max_context", "messages"),
        (lambda model: model.generate("\ud800"), "lone surrogate", "prompt"),
        (lambda model: model.chat([{"role": "user", "content": "\ud800"}]), "lone surrogate", "messages"),
        (lambda model: model.generate("a", temprature=1), "did you mean temperature", "temprature"),
        (lambda model: model.generate("a", logit_bias={999: 1}), "logit_bias", "logit_bias"),
        (lambda model: model.generate("a", logit_bias={9: "1"}), "each value of logit_bias", "logit_bias"),
        (lambda model: model.chat("a"), "messages must be", "messages"),
        (lambda model: model.chat([{"role": "user"}]), r"messages\[0\].content", "messages[0].content"),
        (lambda model: model.chat([*CHAT, 3]), r"messages\[2\]", "messages[2]"),
        (lambda model: model.chat(CHAT, template_kwargs=[1]), "template_kwargs", "template_kwargs"),
        (lambda model: list(model.stream([-1])), "id -1", "prompt"),
        (lambda model: model.tokenize(7), "text must be", "text"),
        (lambda model: model.detokenize([331]), "id 331", "token_ids"),
    ],
)
def test_a_client_raises_what_the_library_does(client, llm, call, message, param):
    for model in (llm, client):
        with pytest.raises(jaxllm.InvalidArgument, match=message) as caught:
            call(model)
        assert caught.value.param == param
        assert caught.value.code == ("context_length_exceeded" if "max_context" in message else "invalid")


def test_a_sessions_error_has_its_param_and_code(client, llm):
    for model in (llm, client):
        with model.session() as session, pytest.raises(jaxllm.InvalidArgument) as caught:
            session.forward([5] * 300)
        assert (caught.value.param, caught.value.code) == ("x", "context_length_exceeded")


def test_sizes(client):
    with pytest.raises(jaxllm.InvalidArgument, match="characters"):  # past gRPC's default of 4 MiB
        client.generate("a" * 5 * 2**20)
    with pytest.raises(jaxllm.InvalidArgument, match="the limit is 8388608"):
        client.tokenize("a" * 9 * 2**20)


def test_the_example_runs_and_never_imports_jax(server, llm):
    script = "import runpy, sys; runpy.run_path('examples/client.py'); assert 'jax' not in sys.modules"
    run = subprocess.run([sys.executable, "-c", script, server.address], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert repr(llm.generate("Water boils at", max_tokens=8, temperature=0).text) in run.stdout


def test_no_server_a_closed_client_and_a_bad_address():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        client = jaxllm.Client(f"127.0.0.1:{unused.getsockname()[1]}")
        with client, pytest.raises(jaxllm.Unavailable, match="check that a server"):
            client.generate("a")
    with pytest.raises(jaxllm.Unavailable, match="closed"):
        client.generate("a")
    with pytest.raises(jaxllm.InvalidArgument, match="HOST:PORT"):
        jaxllm.Client("http://localhost:8000")


def test_a_ca_file_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ca.pem").write_text("text")
    with pytest.raises(jaxllm.InvalidArgument, match="holds no PEM certificate"):
        jaxllm.Client(ca_file="~/ca.pem")
