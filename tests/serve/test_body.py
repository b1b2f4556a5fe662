"""Bodies as they are read, with no server."""

import json
from dataclasses import fields, replace

import pytest
from pydantic import ValidationError

from jaxllm import InvalidArgument, Sampling
from jaxllm.engine.outputs import Chunk
from jaxllm.serve.batch.native import JobBody
from jaxllm.serve.dialects.dialect import Answering, read_request
from jaxllm.serve.dialects.openai_request import ChatBody, CompletionBody

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def read(llm):
    def read(kind, values, **intake):
        values = ({"messages": CHAT} if kind is ChatBody else {"prompt": [5]}) | values
        return read_request(json.dumps(values).encode(), kind, "tiny", replace(llm._engine.intake, **intake))[:2]

    return read


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [CompletionBody, ChatBody, JobBody])
def test_the_schema_has_every_sampling_option(kind):
    assert {field.name for field in fields(Sampling)} <= kind.model_json_schema()["properties"].keys()


@pytest.mark.parametrize(
    ("kind", "values", "meaning"),
    [
        (CompletionBody, {"top_k": -1, "stop": "", "logprobs": False, "seed": None}, {"max_tokens": 16}),
        (CompletionBody, {"logprobs": True, "max_tokens": 3.0, "model": ""}, {"max_tokens": 3, "logprobs": 0}),
        (CompletionBody, {"max_tokens": -1, "max_completion_tokens": 0, "prompts": 1}, {"max_tokens": 0}),
        (ChatBody, {"logit_bias": {"7": float("-inf")}}, {"max_tokens": None, "logit_bias": {7: float("-inf")}}),
        (ChatBody, {"logprobs": True, "stream_options": {"include_usage": None}}, {"max_tokens": None, "logprobs": 0}),
    ],
)
def test_spellings_that_clients_use(read, kind, values, meaning):
    _, (generation,) = read(kind, values)
    assert generation.sampling == Sampling(**meaning)


def test_a_model_without_a_tokenizer_returns_ids_unless_told_not_to(read):
    for value, shown in (None, True), (False, False):
        body, generations = read(CompletionBody, {"return_token_ids": value}, tokenizer=None)
        event = body.reply(Answering("id", "tiny", generations)).event(0, Chunk(token_ids=[7]))
        assert (b'"token_ids":[7]' in event) == shown


@pytest.mark.parametrize(
    ("values", "param", "message"),
    [
        ({"n": "2"}, "n", "n must be an integer from 1 to 128, got '2'"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage", "must be true or false, got 1"),
        ({"messages": None}, "messages", "messages must be a list such as .*, got None"),
        ({"messages": [*CHAT, "Hi"]}, "messages[1]", r"but messages\[1\] is 'Hi'"),
        ({"messages": [{"role": "usr", "content": ""}]}, "messages[0].role", "one of system, .*, got 'usr'"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "cannot set messages"),
        ({"stop_token_ids": [-1]}, "stop_token_ids", "each of stop_token_ids must be an integer from 0 .*, got -1"),
        ({"top_logprob": 1}, "top_logprob", "did you mean top_logprobs"),
    ],
)
def test_a_refusal_has_the_field_the_value_and_the_way_out(read, values, param, message):
    with pytest.raises(InvalidArgument, match=message) as caught:
        read(ChatBody, values)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (CompletionBody, {"prompt": [0.5] * 10**5}),
        (CompletionBody, {"prompt": [[0.5] * 1000] * 1000}),
        (CompletionBody, {"prompt": [1] * 8000 + ["a" * 50_000]}),
        (ChatBody, {"messages": [1] * 10**5}),
    ],
)
def test_a_long_list_is_refused_at_its_first_wrong_item(kind, values):
    with pytest.raises(ValidationError) as caught:
        kind.model_validate(values)
    assert caught.value.error_count() < 5
