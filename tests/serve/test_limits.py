"""Every field of every request refuses what is too large or of the wrong type. The cases come from the schemas."""

import json
import random
import tracemalloc

import grpc
import httpx
import pytest

from benchmarks.bad_requests import BODIES, grpc_cases, grpc_status, json_cases
from jaxllm import Client, InvalidArgument
from jaxllm.api.rpc.connection import INFERENCE
from jaxllm.base.request_json import MAX_DEPTH, MAX_OBJECTS, MAX_VALUES, JsonReader, parse_object
from jaxllm.serve.batch.files import Results, read_jobs
from jaxllm.serve.batch.run import run_jobs
from jaxllm.serve.dialects.dialect import read_request
from jaxllm.serve.dialects.openai_request import CompletionBody
from tests import tiny
from tests.serve.servers import counting_server

seeds = pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])


@seeds
@pytest.mark.parametrize("route", ["/v1/chat/completions", pytest.param("/v1/completions", marks=pytest.mark.slow)])
def test_http(server, route, seed):
    with httpx.Client(base_url=server.url, timeout=120) as http:
        statuses = {
            (case.field, case.fault): http.post(route, content=case.data).status_code
            for case in json_cases(route, random.Random(seed))
        }
        assert {case: status for case, status in statuses.items() if status not in (400, 404, 413)} == {}
        assert {field for field, _ in statuses} >= BODIES[route][0].model_fields.keys()
        assert http.post(route, json=BODIES[route][1]).status_code == 200


@seeds
def test_grpc(server, seed):
    with grpc.insecure_channel(server.address) as channel:
        statuses = {
            str(case): grpc_status(channel, case) for case in grpc_cases(tiny.LLAMA["hidden_size"], random.Random(seed))
        }
    others = {
        case.split()[0]: status for case, status in statuses.items() if status != grpc.StatusCode.INVALID_ARGUMENT
    }
    assert others == dict.fromkeys(("AddAdapter", "RemoveAdapter"), grpc.StatusCode.PERMISSION_DENIED)  # if they parse
    assert {case.split()[0] for case in statuses} == {method.name for method in INFERENCE.methods}


@seeds
def test_batch(llm, tmp_path, seed):
    class Kept(Results):
        def add(self, job, fields):
            results.append(fields)

    wrong = []
    for case in json_cases("batch", random.Random(seed)):
        (tmp_path / "jobs").write_bytes(case.data + b"\n" + json.dumps(BODIES["batch"][1]).encode())
        results, kept = [], Kept(tmp_path / "results")
        run_jobs(llm, read_jobs(tmp_path / "jobs"), kept, {})
        kept.close()
        errors = [result["error"] for result in results if result["error"]]
        if len(results) != 2 or len(errors) != 1 or not errors[0].startswith("line 1") or "internal" in errors[0]:
            wrong.append((str(case), errors))
    assert wrong == []


@pytest.mark.parametrize("call", ["generate", "detokenize", "logits", "forward"])
def test_a_long_text_among_ids_is_refused_without_the_memory_for_an_array_of_texts(llm, client, call):
    tracemalloc.start()
    try:
        for model in (llm, client):
            with pytest.raises(InvalidArgument):
                getattr(model, call)([1] * 200 + ["a" * 500_000])
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_a_message_past_the_servers_limit_is_not_overload_which_a_batch_would_retry_for_ever(tiny_llama):
    with (
        counting_server(tiny_llama, "--max-message-mib=1") as server,
        Client(server.ready().address, timeout=60) as client,
        pytest.raises(InvalidArgument, match="--max-message-mib") as caught,
    ):
        client.generate("a" * 2**21)
    assert caught.value.code == "too_large"


def test_json_up_to_each_limit_is_read_and_one_more_is_not():
    def nested(depth):
        return '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    def listed(item, count):
        return '{"a":[' + ",".join([item] * count) + "]}"

    for make, most in [
        (nested, MAX_DEPTH),
        (lambda n: listed("0", n), MAX_VALUES - 1),
        (lambda n: listed('""', n), MAX_OBJECTS - 3),
    ]:
        assert parse_object(make(most), "it") == json.loads(make(most))
        with pytest.raises(InvalidArgument, match=r"it .* more than"):
            parse_object(make(most + 1), "it")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_brackets_and_quotes_in_a_text_are_not_counted(encoding):
    value = {"a": '\\"[{,•' * 300_000 + "\\", "b": ["[" * 100]}
    assert parse_object(json.dumps(value, ensure_ascii=False).encode(encoding), "it") == value


def test_the_texts_of_one_request_share_the_limits():
    reader, half = JsonReader(), json.dumps([""] * (MAX_OBJECTS // 2))
    reader.value(half, "it")
    with pytest.raises(InvalidArgument, match="strings, lists and objects"):
        reader.value(half, "it")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": [[5] * 250] * 8, "n": 128, "echo": True, "logprobs": 20}, "logprobs"),
        ({"prompt": [5] * 40_000, "n": 128}, "prompt"),
    ],
)
def test_what_the_choices_add_up_to_is_limited(llm, body, param):
    intake = type(llm._engine.intake)(llm.config, None, 2**16)
    with pytest.raises(InvalidArgument, match="over 4194304") as caught:
        read_request(json.dumps(body).encode(), CompletionBody, "tiny", intake)
    assert caught.value.param == param


def test_options_are_checked_once_for_all_choices(llm, monkeypatch):
    from jaxllm.engine import sampling

    checks, check = [], sampling.check_fields
    monkeypatch.setattr(sampling, "check_fields", lambda options: checks.append(check(options)))
    body = {"prompt": ["a"] * 8, "n": 128, "seed": 5, "logit_bias": dict.fromkeys(range(300), 1)}
    generations = read_request(json.dumps(body).encode(), CompletionBody, "tiny", llm._engine.intake)[1]
    assert [one.sampling.seed for one in generations] == list(range(5, 1029)) and len(checks) == 1
