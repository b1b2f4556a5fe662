"""Tools, reasoning and structures, through the official clients, against a server whose answers are staged."""

import json
import re

import anthropic
import httpx
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.responses import Response, ResponseStreamEvent

import jaxllm
from jaxllm.serve.dialects.responses_request import ResponsesBody
from jaxllm.serve.options import ServerOptions
from tests.serve.parrot_server import FAIL, say

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
FLAT_TOOLS = [{"type": "function", **FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "Today's.", "input_schema": SCHEMA}]
CITIES = ["Zürich", 'a "}" b']
ARGUMENTS = [json.dumps({"city": city}, ensure_ascii=False) for city in CITIES]
CALLS = "\n".join(f'<tool_call>\n{{"name": "weather", "arguments": {one}}}\n</tool_call>' for one in ARGUMENTS)
EVERYTHING = f"<think>\nTwo cities.\n</think>\n\nLet me look.\n{CALLS}"
THINKING = {"type": "enabled", "budget_tokens": 1024}


class Place(pydantic.BaseModel):
    city: str
    people: int


def told(text):
    return [{"role": "user", "content": say(text)}]


@pytest.fixture(scope="module")
def api(parrot):
    with openai.OpenAI(base_url=f"{parrot.url}/v1", api_key="key", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(parrot):
    with anthropic.Anthropic(base_url=parrot.url, api_key="key", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def http(parrot):
    with httpx.Client(base_url=parrot.url, headers={"authorization": "Bearer key"}, timeout=120) as client:
        yield client


@pytest.fixture(scope="module")
def rpc(parrot):
    with jaxllm.Client(parrot.address, api_key="key") as client:
        yield client


def chat(api, stream, **request):
    if not stream:
        return api.chat.completions.create(model="tiny", **request)
    state = ChatCompletionStreamState()
    for chunk in api.chat.completions.create(
        model="tiny", stream=True, stream_options={"include_usage": True}, **request
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def respond(api, stream, **request):
    if not stream:
        return api.responses.create(model="tiny", **request)
    with api.responses.stream(model="tiny", **request) as events:
        return events.get_final_response()


def message(claude, stream, **request):
    request = {"model": "tiny", "max_tokens": 500} | request
    if not stream:
        return claude.messages.create(**request)
    with claude.messages.stream(**request) as events:
        return events.get_final_message()


streamed_too = pytest.mark.parametrize("stream", [False, True])


@streamed_too
def test_chat_has_reasoning_text_and_calls(api, stream):
    reply = chat(api, stream, messages=told(EVERYTHING), tools=TOOLS)
    (choice,) = reply.choices
    answer = choice.message
    assert (answer.reasoning_content, answer.content, choice.finish_reason) == (
        "Two cities.",
        "Let me look.",
        "tool_calls",
    )
    assert [(call.function.name, call.function.arguments) for call in answer.tool_calls] == [
        ("weather", a) for a in ARGUMENTS
    ]
    assert len({call.id for call in answer.tool_calls}) == 2
    assert reply.usage.completion_tokens_details.reasoning_tokens == len("<think>\nTwo cities.")


@pytest.mark.parametrize(
    ("fields", "reasoning", "calls"),
    [
        ({"reasoning_effort": "none"}, None, 2),
        ({"reasoning_effort": "high", "parallel_tool_calls": False}, "Two cities.", 1),
        ({"extra_body": {"include_reasoning": False}}, None, 2),
        ({"tool_choice": "none"}, "Two cities.", 0),
    ],
)
def test_chat_switches(api, fields, reasoning, calls):
    answer = chat(api, False, messages=told(EVERYTHING), tools=TOOLS, **fields).choices[0].message
    assert (getattr(answer, "reasoning_content", None), len(answer.tool_calls or ())) == (reasoning, calls)
    assert ("<tool_call>" in answer.content) == (not calls)


def test_required_calls_stream_as_they_grow(api):
    request = {"messages": told(CALLS), "tools": TOOLS, "tool_choice": "required", "reasoning_effort": "none"}
    chunks = api.chat.completions.create(model="tiny", stream=True, **request)
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    for index, arguments in enumerate(ARGUMENTS):
        first, *rest = own = [part for part in parts if part.index == index]
        assert first.id and first.function.name == "weather" and not any(p.id or p.function.name for p in rest)
        assert "".join(part.function.arguments for part in own) == arguments


def test_logprobs_cover_every_token_of_an_answer_with_calls(api):
    reply = chat(api, False, messages=told(EVERYTHING), tools=TOOLS, logprobs=True, stop="never")
    assert bytes(byte for entry in reply.choices[0].logprobs.content for byte in entry.bytes).decode() == EVERYTHING


def test_a_structure_follows_the_reasoning_in_each_dialect(api, claude):
    place, asked = Place(city="Oslo", people=7), told('<think>Hm.</think>{"city": "Oslo", "people": 7} and more')
    answer = api.chat.completions.parse(model="tiny", messages=asked, response_format=Place).choices[0].message
    assert (answer.reasoning_content, answer.parsed) == ("Hm.", place)
    assert api.responses.parse(model="tiny", input=asked, text_format=Place).output_parsed == place
    assert (
        claude.messages.parse(model="tiny", max_tokens=99, messages=asked, output_format=Place).parsed_output == place
    )


@streamed_too
def test_responses_have_reasoning_text_and_calls(api, stream):
    response = respond(api, stream, input=say(EVERYTHING), tools=FLAT_TOOLS)
    thought, _, *calls = response.output
    assert (response.status, thought.content[0].text, response.output_text) == (
        "completed",
        "Two cities.",
        "Let me look.",
    )
    assert [(call.type, call.name, call.arguments) for call in calls] == [
        ("function_call", "weather", a) for a in ARGUMENTS
    ]
    assert response.usage.output_tokens == len(EVERYTHING.encode()) + 1


@pytest.mark.parametrize(("limit", "status"), [(None, "completed"), (40, "incomplete")])
def test_the_events_of_a_response_are_valid_and_in_order(http, limit, status):
    body = {"input": say(EVERYTHING), "tools": FLAT_TOOLS, "max_output_tokens": limit}
    lines = http.post("/v1/responses", json=body | {"stream": True}).text.splitlines()
    check = pydantic.TypeAdapter(ResponseStreamEvent).validate_json
    events = [check(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert [line.removeprefix("event: ") for line in lines if line.startswith("event: ")] == [e.type for e in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{status}")
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    whole = Response.model_validate(http.post("/v1/responses", json=body).json())
    assert (whole.status, whole.output_text) == (status, events[-1].response.output_text)
    assert (whole.incomplete_details and whole.incomplete_details.reason) == (limit and "max_output_tokens")


@streamed_too
def test_only_the_item_that_is_cut_short_is_incomplete(api, stream):
    request = {"input": say("<think>a</think>And so on and on"), "max_output_tokens": 20, "stream": stream}
    response = api.responses.create(model="tiny", **request)
    output = (list(response)[-1].response if stream else response).output
    assert [item.status for item in output] == ["completed", "incomplete"]


def test_a_tool_in_a_namespace(api):
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": FLAT_TOOLS}]
    asked = told(CALLS.replace("weather", "sky.weather"))
    output = respond(api, True, input=asked, tools=tools).output
    assert [(call.namespace, call.name, call.arguments) for call in output] == [
        ("sky", "weather", a) for a in ARGUMENTS
    ]
    earlier = [call.to_dict() for call in output]
    assert ResponsesBody.read({"input": earlier}).ask().prompts[0][0]["tool_calls"][0].name == "sky.weather"


def test_a_response_repeats_no_nan(http):
    reply = http.post("/v1/responses", content='{"input": "a", "metadata": {"a": NaN, "b": "c"}}')
    assert reply.json()["metadata"] == {"a": None, "b": "c"}


@streamed_too
def test_messages_have_thinking_text_and_calls(claude, stream):
    reply = message(claude, stream, messages=told(EVERYTHING), tools=ANTHROPIC_TOOLS, thinking=THINKING)
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Two cities.", "Let me look.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": city}) for city in CITIES]
    count = claude.messages.count_tokens(
        model="tiny", messages=told(EVERYTHING), tools=ANTHROPIC_TOOLS, thinking=THINKING
    )
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == count.input_tokens


@streamed_too
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("One, two", "end_turn", None)),
        ({"max_tokens": 2}, ("On", "max_tokens", None)),
        ({"stop_sequences": ["x", ", "]}, ("One", "stop_sequence", ", ")),
    ],
)
def test_how_a_message_ends(claude, stream, fields, expected):
    reply = message(claude, stream, messages=told("<think>Not asked for.</think>One, two"), **fields)
    assert (*[block.text for block in reply.content], reply.stop_reason, reply.stop_sequence) == expected


def test_a_message_continues_the_assistants_turn(claude):
    reply = message(claude, False, messages=[*told("One, two"), {"role": "assistant", "content": "One,"}])
    assert reply.content[0].text == " two"


def test_a_named_tool_is_called_once_in_each_dialect(api, claude, rpc):
    asked, named = told(CALLS), {"type": "function", "function": {"name": "weather"}}
    calls = chat(api, True, messages=asked, tools=TOOLS, tool_choice=named).choices[0].message.tool_calls
    assert [call.function.arguments for call in calls] == ARGUMENTS[:1]
    calls = respond(
        api, True, input=asked, tools=FLAT_TOOLS, tool_choice={"type": "function", "name": "weather"}
    ).output
    assert [call.arguments for call in calls] == ARGUMENTS[:1]
    calls = message(
        claude, True, messages=asked, tools=ANTHROPIC_TOOLS, tool_choice={"type": "tool", "name": "weather"}
    )
    assert [call.input for call in calls.content] == [{"city": CITIES[0]}]
    assert [call.arguments for call in rpc.chat(asked, tools=TOOLS, tool_choice=named).tool_calls] == ARGUMENTS[:1]


def test_each_dialects_next_turn_makes_the_same_prompt(api, claude, rpc, http):
    """Each client sends back what it got, as its documentation says."""
    asked, system, again = told(EVERYTHING), {"role": "system", "content": "Be brief."}, say("Sunny.")

    first = rpc.chat(asked, tools=TOOLS)
    results = [{"role": "tool", "tool_call_id": call.id, "content": again} for call in first.tool_calls]
    history = [system, *asked, first.message, *results]
    prompt = rpc.detokenize(rpc.tokenize(history, tools=TOOLS, template_kwargs={"enable_thinking": True}))
    assert "[assistant]<think>Two cities.</think>Let me look.<tool_call>" in prompt and prompt.count("[tool]") == 2
    second = rpc.chat(history, tools=TOOLS)
    assert (second.text, second.tool_calls, rpc.detokenize(second.prompt_token_ids)) == ("Sunny.", [], prompt)
    assert (
        http.post("/tokenize", json={"messages": history, "tools": TOOLS}).json()["tokens"] == second.prompt_token_ids
    )
    ids, length = [call.id for call in first.tool_calls], second.usage.prompt_tokens

    answer = chat(api, False, messages=asked, tools=TOOLS).choices[0].message
    for call, id in zip(answer.tool_calls, ids, strict=True):
        call.id = id
    assert chat(api, False, messages=[system, *asked, answer, *results], tools=TOOLS).usage.prompt_tokens == length

    output = respond(api, False, input=asked, tools=FLAT_TOOLS).output
    items = [*asked, *output, *({"type": "function_call_output", "call_id": id, "output": again} for id in ids)]
    reply = respond(api, False, input=items, instructions="Be brief.", tools=FLAT_TOOLS)
    assert (reply.output_text, reply.usage.input_tokens) == ("Sunny.", length)
    assert reply.usage.input_tokens_details.cached_tokens > length - 32

    options = {"tools": ANTHROPIC_TOOLS, "thinking": THINKING, "system": [{"type": "text", "text": "Be brief."}]}
    content = message(claude, False, messages=asked, **options).content
    blocks = [{"type": "tool_result", "tool_use_id": id, "content": [{"type": "text", "text": again}]} for id in ids]
    turns = [*asked, {"role": "assistant", "content": content}, {"role": "user", "content": blocks}]
    reply = message(claude, False, messages=turns, **options)
    assert (reply.content[0].text, reply.usage.input_tokens + reply.usage.cache_read_input_tokens) == ("Sunny.", length)


def test_a_stream_over_grpc_joins_to_the_whole(rpc):
    whole, chunks = (
        rpc.chat(told(EVERYTHING), tools=TOOLS, seed=1),
        [*rpc.stream(told(EVERYTHING), tools=TOOLS, seed=1)],
    )
    assert (whole.reasoning, whole.text) == tuple(
        "".join(getattr(c, key) or "" for c in chunks) for key in ("reasoning", "text")
    )
    assert [call for chunk in chunks for call in chunk.tool_calls] == whole.tool_calls != []


def test_an_error_in_the_middle_of_a_stream_is_raised_by_each_client(api, claude):
    asked = told(f"Fine so far, and for a good while longer.{FAIL}")
    for run, error in [
        (lambda: chat(api, True, messages=asked), openai.APIError),
        (lambda: respond(api, True, input=asked), openai.APIError),
        (lambda: message(claude, True, messages=asked), anthropic.APIStatusError),
    ]:
        with pytest.raises(error, match="not finite"):
            run()


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}
BAD_SCHEMA = {
    "type": "json_schema",
    "name": "a",
    "schema": {"type": "object", "properties": {"a": {"not": {}}, "b": {"$ref": "#/none"}}},
}


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (
            "chat/completions",
            {"response_format": {"type": "json_schema", "json_schema": BAD_SCHEMA}},
            "response_format",
        ),
        ("chat/completions", {"response_format": {"type": "xml"}}, "response_format"),
        ("chat/completions", {"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ("chat/completions", {"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        ("chat/completions", {"regex": "a", "guided_choice": ["b"]}, "guided_choice"),
        ("chat/completions", {"tools": [{"type": "web_search"}]}, "tools"),
        (
            "chat/completions",
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "b"}}},
            "tool_choice",
        ),
        ("completions", {"messages": None, "prompt": "a", "tools": TOOLS}, "tools"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"input": [IMAGE]}, "input[0].content[0].type"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ("responses", {"input": "long " * 5000}, "input"),
        ("responses", {"text": {"format": BAD_SCHEMA}}, "text.format"),
        ("responses", {"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ("responses", {"system": "Be brief."}, "system"),
        ("responses", {"max_output_token": 5}, "max_output_token"),
        ("responses", {"text": {"type": "json_object"}}, "text.type"),
        ("responses", {"tools": [{"type": "web_search"}]}, "tools"),
        ("responses", {"metadata": {"a": "b" * 2**20}}, "metadata"),
        ("responses", {"input": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "input[0].tool_calls"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_as_the_caller_wrote_it(http, route, fields, param):
    reply = http.post(
        f"/v1/{route}", json=({"input": "a"} if route == "responses" else {"messages": told("a")}) | fields
    )
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("fields", "error", "kind", "words"),
    [
        ({"model": "other"}, anthropic.NotFoundError, "not_found_error", "not served here"),
        ({"api_key": "no"}, anthropic.AuthenticationError, "authentication_error", "is wrong"),
        ({"messages": told("long " * 2000)}, anthropic.BadRequestError, "invalid_request_error", "^prompt is too long"),
        ({"extra_body": {"guided_regex": "a"}}, anthropic.BadRequestError, "invalid_request_error", "not supported"),
        ({"stop_sequences": [""]}, anthropic.BadRequestError, "invalid_request_error", "^stop_sequences must be"),
        ({"messages": [IMAGE]}, anthropic.BadRequestError, "invalid_request_error", "reads only text"),
        (
            {"tools": [{"type": "bash_1", "name": "a"}]},
            anthropic.BadRequestError,
            "invalid_request_error",
            "runs no tools",
        ),
    ],
)
def test_anthropics_errors_have_its_shape(claude, fields, error, kind, words):
    request = {"messages": told("a")} | fields
    with pytest.raises(error) as caught:
        message(claude.with_options(api_key=request.pop("api_key", "key")), True, **request)
    assert caught.value.body["type"] == "error" and caught.value.body["error"]["type"] == kind
    assert re.search(words, caught.value.body["error"]["message"])


def test_tokenize_and_detokenize(http, llm):
    reply = http.post("/tokenize", json={"prompt": "Hello, é", "return_token_strs": True}).json()
    assert (reply["tokens"], reply["count"]) == (ids := llm.tokenize("Hello, é"), len(ids))
    assert "".join(reply["token_strs"]) == r"Hello, \xc3\xa9"
    assert http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "Hello, é"}
    for route, body, param in ("/tokenize", {}, "prompt"), ("/detokenize", {"tokens": [331]}, "tokens"):
        assert http.post(route, json=body).json()["error"]["param"] == param


def test_parse_with_a_real_model_on_a_mesh(server):
    class Vote(pydantic.BaseModel):
        agreed: bool
        seats: int = pydantic.Field(ge=1, le=500)

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as api:
        reply = api.chat.completions.parse(model="tiny", messages=told(""), response_format=Vote, n=3, temperature=2)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Vote] * 3


def test_anthropics_client_lists_the_model(claude):
    assert [(model.id, model.type) for model in claude.models.list()] == [("tiny", "model")]


@pytest.mark.parametrize(
    ("origin", "host", "allowed"),
    [
        ("http://localhost:3000", None, "named"),
        ("https://chat.example", None, "named"),
        ("http://127.0.0.1:9", "127.0.0.1:9", "own"),
        ("http://localhost:9", "localhost:9", "own"),
        ("http://localhost:3001", None, None),
        ("null", None, None),
        ("http://rebound.example:9", "rebound.example:9", None),
    ],
)
def test_only_named_origins_may_call(parrot, http, origin, host, allowed):
    headers = {"origin": origin} | ({"host": host} if host else {})
    reply = http.post("/v1/chat/completions", json={"messages": told("a"), "stream": True}, headers=headers)
    assert reply.status_code == (200 if allowed else 403) and (allowed or "--cors-origin" in reply.text)
    assert reply.headers.get("access-control-allow-origin") == (origin if allowed == "named" else None)
    headers |= {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    asked_first = httpx.options(f"{parrot.url}/v1/messages", headers=headers)  # which has no key
    assert (asked_first.status_code == 200) == (allowed == "named")


@pytest.mark.parametrize("origin", ["localhost:3000", "http://a.example/chat", "http://*.example", ""])
def test_an_origin_that_no_browser_sends_is_refused(origin):
    with pytest.raises(jaxllm.InvalidArgument, match="such as http://localhost:3000"):
        ServerOptions(cors_origin=[origin])


def test_an_agent_framework_runs_a_tool_loop(parrot):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    asked = []

    def weather(city: str) -> str:
        asked.append(city)
        return say("Sunny in both.")

    model = OpenAIChatModel("tiny", provider=OpenAIProvider(base_url=f"{parrot.url}/v1", api_key="key"))
    assert Agent(model, tools=[weather]).run_sync(say(EVERYTHING)).output == "Sunny in both."
    assert sorted(asked) == sorted(CITIES)
