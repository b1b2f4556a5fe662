"""No field that would change the result is accepted and ignored, through any front end."""

import json
import re
from contextlib import closing

import httpx
import pytest
from openai.types import completion_create_params as completion
from openai.types.chat import completion_create_params as chat

import jaxllm
from jaxllm.serve.batch.files import Job, Results
from jaxllm.serve.batch.native import JobBody
from jaxllm.serve.batch.run import run_jobs
from jaxllm.serve.dialects.openai_request import ChatBody, CompletionBody
from tests.serve.servers import ROOT
from tests.tiny import random_ids

# Qwen3's way: the template answers for the model with an empty thought.
THINKS = (
    "{{ messages[0].content }}{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
)
CHAT = [{"role": "user", "content": "Hello"}]


def documented(heading):
    section = (ROOT / "docs/requests.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    cells = re.findall(r"(?m)^\| (.*?) \|", section)
    return {name for cell in cells for name in re.findall(r"`(\w+)`", cell)}


def test_the_docs_say_what_becomes_of_each_field():
    kinds = CompletionBody, ChatBody, JobBody
    honoured = {name for kind in kinds[:2] for name in kind.model_fields}
    refused = {name for kind in kinds[:2] for name in kind.unsupported} - honoured
    assert documented("Fields that are honoured") == honoured
    assert documented("Fields that are refused") == refused
    ignored = documented("Fields that change nothing")
    assert not ignored & (honoured | refused)
    for params, kind in zip((completion, chat), kinds, strict=False):
        fields = params.CompletionCreateParamsStreaming.__annotations__.keys()
        assert fields - {*kind.model_fields, *kind.unsupported, *ignored} == set()
    for kind, body in zip(kinds, ({"prompt": "a"}, {"messages": CHAT}, {"prompt": "a"}), strict=True):
        assert kind.read(body | dict.fromkeys(ignored, "x")) == kind.read(body)
        for name in kind.unsupported:
            with pytest.raises(jaxllm.InvalidArgument, match=f"{name} is not supported"):
                kind.read(body | {name: "x"})


@pytest.mark.parametrize(
    "field",
    [{"format": "json"}, {"num_predict": 5}, {"stop_strings": ["a"]}, {"no_stop_trim": True}, {"sampling_seed": 1}],
    ids=str,
)
def test_another_servers_option_is_refused(field):
    with pytest.raises(jaxllm.InvalidArgument, match=f"{next(iter(field))} is not supported"):
        ChatBody.read({"messages": CHAT} | field)


def run_job(model, request, folder):
    with closing(Results(folder / "out")) as results:
        run_jobs(model, [Job(1, request)], results, {})
    return json.loads((folder / "out").read_text().splitlines()[-1])["choices"][0]


def test_a_salt_keeps_pages_to_itself(server, client, tmp_path):
    def over_http(**body):
        usage = httpx.post(f"{server.url}/v1/completions", json=body, timeout=300).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def over_grpc(**body):
        return client.generate(**body).usage.cached_tokens

    def in_a_batch(**body):
        return run_job(client, body, tmp_path)["usage"]["cached_tokens"]

    for seed, send in enumerate((over_http, over_grpc, in_a_batch), 900):
        prompt = random_ids(40, seed)
        cached = [send(prompt=prompt, max_tokens=1, cache_salt=salt) for salt in ("a", "b", None, "a", None)]
        assert cached == [0, 0, 0, 32, 32]


@pytest.mark.parametrize(
    ("fields", "off"),
    [
        ({}, False),
        ({"enable_thinking": True}, False),
        ({"enable_thinking": False}, True),
        ({"reasoning_effort": "none"}, True),
    ],
)
def test_thinking_is_switched_off(llm, monkeypatch, tmp_path, fields, off):
    intake = llm._engine.intake
    monkeypatch.setattr(intake.tokenizer.template, "_sources", {"default": THINKS})
    expected = llm.tokenize("Hello" + "<think></think>" * off)
    request = {"messages": CHAT, "max_tokens": 0, **fields}
    assert next(intake.generations(ChatBody.read(request).ask())).tokens == expected
    for job in (request, request | {"messages": None, "prompt": CHAT}):
        assert run_job(llm, job, tmp_path)["usage"]["prompt_tokens"] == len(expected)
