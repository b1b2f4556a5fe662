import json
from dataclasses import replace

import httpx
import openai
import pytest

from jaxllm.engine.calls import run_all
from jaxllm.serve.dialects.dialect import read_request
from jaxllm.serve.dialects.openai_request import ChatBody
from tests.tiny import random_ids

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the openai package says of /v1/completions

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def api(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=300) as client:
        yield client


@pytest.mark.parametrize("prompt", ["The lazy dog", ["Hello", "Paris is"], [5, 6, 7], [[5, 6], [7]]])
def test_completions(api, llm, prompt):
    reply = api.completions.create(model="tiny", prompt=prompt, temperature=0)
    expected = llm.generate(prompt, max_tokens=16, temperature=0)
    expected = expected if isinstance(expected, list) else [expected]
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (index, one.text, one.finish_reason) for index, one in enumerate(expected)
    ]
    assert reply.usage.total_tokens == sum(len(one.prompt_token_ids + one.token_ids) for one in expected)


def test_n_choices_stream_with_usage(api, llm):
    expected = llm.generate(["Hello", "Hello", "Paris", "Paris"], max_tokens=5, seed=7)
    request = {"model": "tiny", "prompt": ["Hello", "Paris"], "n": 2, "max_tokens": 5, "seed": 7}
    assert [choice.text for choice in api.completions.create(**request).choices] == [one.text for one in expected]
    *chunks, last = api.completions.create(**request, stream=True, stream_options={"include_usage": True})
    texts = ["".join(c.choices[0].text for c in chunks if c.choices[0].index == index) for index in range(4)]
    assert texts == [one.text for one in expected]
    assert last.choices == []
    assert last.usage.prompt_tokens == sum(one.usage.prompt_tokens for one in expected[::2])
    assert last.usage.completion_tokens == sum(one.usage.completion_tokens for one in expected)


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(api, llm, stream):
    prompt = "The fox<|im_end|> é jumps"
    reply = api.completions.create(model="tiny", prompt=prompt, echo=True, logprobs=2, max_tokens=0, stream=stream)
    (choice,) = next(iter(reply)).choices if stream else reply.choices
    scores = choice.logprobs
    assert (choice.text, choice.finish_reason) == (prompt, "length")
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(llm.score(prompt).logprobs, abs=1e-3)
    assert [top[token] for top, token in zip(scores.top_logprobs[1:], scores.tokens[1:], strict=True)] == (
        scores.token_logprobs[1:]
    )
    assert "bytes:\\xc3" in scores.tokens
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert token.startswith("bytes:") or prompt.startswith(token, offset)


def test_chat(api, llm):
    expected = llm.chat(CHAT, max_tokens=6, temperature=0, logprobs=2)
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    request = {"model": "tiny", "messages": messages, "max_completion_tokens": 6, "temperature": 0}
    (choice,) = api.chat.completions.create(**request, logprobs=True, top_logprobs=2).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected.logprobs, abs=1e-3)
    assert [len(entry.top_logprobs) for entry in entries] == [2] * len(entries)
    with api.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        final = stream.until_done().current_completion_snapshot
    assert (final.choices[0].message.role, final.choices[0].message.content) == ("assistant", expected.text)
    assert final.usage.completion_tokens == len(expected.token_ids)


def test_every_choice_stops_at_the_templates_end_token(llm):
    intake = replace(llm._engine.intake, config=replace(llm.config, eos_token_ids=(0,)))  # which leaves it out
    body = {"messages": CHAT, "n": 3, "max_tokens": 4, "logit_bias": {2: 100}}
    results = run_all(llm._engine, read_request(json.dumps(body).encode(), ChatBody, "tiny", intake)[1])
    assert [[(c.token_ids, c.finish_reason) for c in chunks] for chunks in results] == [[([2], "stop")]] * 3


def test_drafted_tokens_are_counted_alike_everywhere(server, api, client):
    before, options = server.metrics(), {"max_tokens": 40, "temperature": 0, "logit_bias": {9: 100}}
    details = api.completions.create(model="tiny", prompt=[9] * 20, n=2, **options).usage.completion_tokens_details
    usage = client.generate([9] * 20, **options).usage
    server.wait_for(r"method=Generate .* prompt_tokens=20 .* completion_tokens=40")
    drafted, accepted = (
        server.metrics()[n] - before[n] for n in (f"jaxllm_{k}_tokens_total" for k in ("draft", "accepted"))
    )
    assert drafted == accepted == details.accepted_prediction_tokens + usage.accepted_tokens
    assert details.rejected_prediction_tokens == 0 and usage.draft_tokens == usage.accepted_tokens > 0


def test_cached_tokens_and_metrics(server, api):
    before = server.metrics()
    request = {"model": "tiny", "prompt": random_ids(40, 91), "max_tokens": 3, "extra_body": {"ignore_eos": True}}
    usages = [api.completions.create(**request).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 32]
    after = server.metrics()
    expected = {
        "requests_total": 2,
        "prompt_tokens_total": 80,
        "cached_tokens_total": 32,
        "completion_tokens_total": 6,
        "time_to_first_token_seconds_count": 2,
        "time_per_token_seconds_count": 2,
        "queue_seconds_count": 2,
    }
    assert {name: after[f"jaxllm_{name}"] - before.get(f"jaxllm_{name}", 0) for name in expected} == expected
    assert (after["jaxllm_serving"], after["jaxllm_kv_cache_tokens"]) == (1, 512)


def test_models(api):
    assert [model.id for model in api.models.list()] == ["tiny"]
    assert api.models.retrieve("tiny").max_model_len == 128
    with pytest.raises(openai.NotFoundError, match="use 'tiny'"):
        api.models.retrieve("org/other")
    with pytest.raises(openai.NotFoundError, match="'other'") as caught:
        api.completions.create(model="other", prompt="a")
    assert caught.value.code == "model_not_found"


def test_harmless_extras_change_nothing(http, llm):
    extras = {"user": "u", "store": False, "metadata": {"a": 1}, "tools": [], "tool_choice": "none", "stop": None}
    extras |= {"response_format": {"type": "text"}, "top_k": -1, "logprobs": False, "trace_id": 5, "n": 1.0}
    reply = http.post("/v1/chat/completions", json={"messages": CHAT, "max_tokens": 3, "temperature": 0, **extras})
    assert reply.json()["choices"][0]["message"]["content"] == llm.chat(CHAT, max_tokens=3, temperature=0).text


@pytest.mark.parametrize(
    ("chat", "name", "value"),
    [
        (False, "suffix", "end"),
        (False, "best_of", 3),
        (True, "template_kwargs", {"enable_thinking": False}),
        (False, "n", 129),
        (False, "prompt", None),
        (False, "prompt", CHAT),
        (False, "prompt", ["a", 5]),
        (False, "prompt", ["a"] * 1025),
        (False, "prompt", [5] * 129),
        (False, "stop", ["a"] * 65),
        (False, "logit_bias", {"331": 1}),
        (False, "temperature", "hot"),
        (False, "stream", "yes"),
        (False, "stream_options", 1),
        (True, "tools", [{"type": "function"}]),
        (True, "response_format", {"type": "json_schema"}),
        (True, "top_logprobs", 2),
        (True, "max_completion_tokens", -1),
        (True, "messages", []),
        (True, "messages", [{"role": "user", "content": ""}] * 129),
    ],
)
def test_a_400_names_the_field(http, chat, name, value):
    route, body = ("chat/completions", {"messages": CHAT}) if chat else ("completions", {"prompt": "a"})
    reply = http.post(f"/v1/{route}", json={"stream": True, **body, name: value})
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (400, "invalid_request_error", name)


@pytest.mark.parametrize("content", ["Paris, " * 100, "a" * 10**5], ids=["tokenized", "hopeless"])
def test_a_prompt_past_the_context_is_told_as_frameworks_expect(api, http, content):
    with pytest.raises(openai.BadRequestError, match="is longer than the model's context length") as caught:
        api.chat.completions.create(model="tiny", messages=[{"role": "user", "content": content}])
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    assert "context_length_exceeded" in caught.value.body["message"]
    metrics = http.get("/metrics").text
    assert 'method="/v1/chat/completions",outcome="invalid"' in metrics and "context_length" not in metrics


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("/v1/completions", b"{", 400, "not valid JSON"),
        ("/v1/completions", b"[" * 100_000, 400, "nested more than 64 deep"),
        ("/v1/completions", b'{"prompt": "a", "temprature": 0}', 400, "did you mean temperature"),
        ("/v1/completions", b'{"prompt": "a", "top_p": NaN}', 400, "top_p"),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400, "surrogate"),
        ("/v1/completions", b" " * 9 * 2**20, 413, "the limit is"),
        ("/v1/completions", iter([b" " * 2**20] * 9), 413, "the limit is"),
        ("/v1/images", b"{}", 404, "/v1/completions"),
        ("/health", b"{}", 405, "Not Allowed"),
    ],
    ids=range(9),
)
def test_bad_bodies_and_routes(http, route, body, status, message):
    reply = http.post(route, content=body)
    assert reply.status_code == status
    assert message in reply.json()["error"]["message"]
