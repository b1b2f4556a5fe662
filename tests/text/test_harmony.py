"""gpt-oss's format, from a request in each dialect to its reply. Answers are staged, or drawn within a grammar."""

import json
import random
import re

import pytest

from jaxllm import Sampling
from jaxllm.engine.outputs import join_chunks
from jaxllm.serve.dialects.anthropic_request import MessagesBody
from jaxllm.serve.dialects.dialect import Answering, read_request
from jaxllm.serve.dialects.openai_request import ChatBody
from jaxllm.serve.dialects.responses_request import ResponsesBody
from jaxllm.text.harmony import TOKENS, Opening
from jaxllm.text.harmony_reader import MARKS, HarmonyReader
from jaxllm.text.prompting import chat_prompt
from jaxllm.text.tools import ToolCall, join_calls, read_tools
from tests.engine.test_constraints import PERSON, answers, chatting, fits, names_called, no_clock, tools_of  # noqa: F401
from tests.text import templates
from tests.text.test_prompting import ASK, CITY, TOOLS
from tests.text.test_replies import play

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL, REMARK = "<|channel|>final<|message|>", f"<|channel|>commentary<|message|>Wait.{NEXT}"
OSLO = '{"city": "Oslo"}'
HEADERS = [
    "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.weather<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.weather<|message|>",
    " to=functions.weather<|channel|>commentary json<|message|>",
    " to=functions.weather<|channel|>commentary <|constrain|>json<|message|>",
]
CALL = f"{HEADERS[0]}{OSLO}<|call|>"


@pytest.fixture(scope="module")
def intake(tmp_path_factory):
    return chatting(tmp_path_factory.mktemp("harmony"), templates.HARMONY, TOKENS)


def prompt(intake, messages=ASK, tools=None, **options):
    return chat_prompt(intake.tokenizer, messages, options, read_tools(tools)).text


def answer(intake, script, messages=ASK, tools=TOOLS, options=None, **sampling):
    ids = intake.tokenizer.encode(script, False) if isinstance(script, str) else script
    sampling = Sampling(**{"max_tokens": len(ids)} | sampling)
    found = join_chunks(play(intake.generation(messages, sampling, options, read_tools(tools)), ids))
    calls = [(call.name, call.arguments) for call in found.tool_calls]
    return found.reasoning or "", found.text, calls, found.finish_reason


@pytest.mark.parametrize("header", [*HEADERS, "<|channel|>analysis to=functions.weather code<|message|>"])
@pytest.mark.parametrize(("before", "parts"), [("", ("", "")), (THOUGHT + REMARK, ("Hm.", "Wait."))])
def test_a_call_with_each_header(intake, before, parts, header):
    assert answer(intake, f"{before}{header}{OSLO}<|call|>more") == (*parts, [("weather", OSLO)], "tool_calls")


@pytest.mark.parametrize("tools", [TOOLS, None])
@pytest.mark.parametrize(
    ("script", "reasoning", "text"),
    [
        (f"{THOUGHT}{FINAL} Yes 😀\n", "Hm.", " Yes 😀\n"),
        (f"{THOUGHT}{REMARK}{THOUGHT}{FINAL}Yes<|end|>", "Hm.\n\nHm.", "Wait.\n\nYes"),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Y<|message|>es", "Hm.", "Yes"),
        (f"<|channel|>analysis to=python<|message|>1 + 1{NEXT}{FINAL}2", "1 + 1", "2"),
        ("<|channel|>commentary to=functions.other<|message|>{}", "", "{}"),
        (f"{HEADERS[0]}{{'city'}}", "", "{'city'}"),
        ("to be short", "", "to be short"),
    ],
)
def test_channels(intake, script, reasoning, text, tools):
    assert answer(intake, f"{script}<|return|>more", tools=tools) == (reasoning, text, [], "stop")


def test_no_header_leaks_wherever_an_answer_is_cut(intake):
    ids = intake.tokenizer.encode(f"{THOUGHT}{REMARK}{HEADERS[3]}{OSLO}", False)
    for count in range(1, len(ids)):
        reasoning, text, calls, reason = answer(intake, ids[:count])
        assert "Hm.".startswith(reasoning) and f"Wait.\n\n{OSLO}".startswith(text) and (calls, reason) == ([], "length")


def test_any_pieces_read_alike():
    rng, bits = random.Random(0), [*MARKS.values(), "analysis", "final", " to=functions.clock", " ", "{}", "word"]
    called = 0
    for _ in range(500):
        head = rng.choice(["", " to=functions.clock" + MARKS["<|message|>"]])
        text, results = head + "".join(rng.choices(bits, k=rng.randint(1, 12))), []
        for pieces in ([text], text):
            reader = HarmonyReader(Opening.IN_HEADER, read_tools(TOOLS), str, shaped=False)
            parts = [*(reader.push(piece, False) for piece in pieces), reader.push("", True)]
            texts, thoughts, calls = zip(*parts, strict=True)
            results.append(("".join(texts), "".join(thoughts), join_calls(call for some in calls for call in some)))
        assert results[0] == results[1] and (results[0][0] + results[0][1]).isascii()
        called += bool(results[0][2])
    assert called


def test_a_marker_that_the_model_spells_out_is_text(intake):
    text = f"Write {THOUGHT}{CALL}"
    pieces = [FINAL, *text, "<|return|>"]
    ids = [token for piece in pieces for token in intake.tokenizer.encode(piece, False)]
    assert answer(intake, ids) == ("", text, [], "stop")


def test_stop_strings_do_not_see_into_tokens(intake):
    assert answer(intake, f"{THOUGHT}{FINAL}a | b", stop="|") == ("Hm.", "a ", [], "stop")
    assert answer(intake, f"{THOUGHT}{FINAL}a", stop="<|end|>") == ("Hm.", "", [], "stop")


@pytest.mark.parametrize("stop", ["final", "assistant", "analysis", "json", "to=", "weather", " ", "a"])
def test_stop_strings_see_bodies_and_no_header(intake, stop):
    assert answer(intake, f"{THOUGHT}{FINAL}Yes{stop}!", stop=stop) == ("Hm.", "Yes", [], "stop")
    assert answer(intake, f"Yes{stop}!", stop=stop) == ("", "Yes", [], "stop")
    for header in HEADERS:
        for before in ("", THOUGHT):
            found = answer(intake, f"{before}{header}{{}}<|call|>", stop=stop)
            assert found[1:] == ("", [("weather", "{}")], "tool_calls")


def test_a_plain_prompt_is_not_divided(intake):
    assert answer(intake, f"{FINAL}a<|call|>b", "Hello", None) == ("", "finalab", [], "length")


@pytest.mark.parametrize(
    ("options", "tools", "effort", "end"),
    [
        ({}, None, "medium", ""),
        ({"reasoning_effort": "high"}, TOOLS, "high", ""),
        ({"reasoning_effort": "minimal"}, None, "low", ""),
        ({"reasoning_effort": "none"}, None, "low", FINAL),
        ({"enable_thinking": False}, TOOLS, "low", f"<|channel|>analysis<|message|>{NEXT}"),
    ],
)
def test_effort(intake, options, tools, effort, end):
    text = prompt(intake, tools=tools, **options)
    assert f"Effort: {effort}<" in text and text.endswith(f"Rain?{NEXT}{end}")


def test_an_answer_that_starts_in_the_final_channel(intake):
    assert answer(intake, "to=x<|return|>", tools=None, options={"enable_thinking": False}) == ("", "to=x", [], "stop")
    begun, options = [*ASK, {"role": "assistant", "content": "It"}], {"continue_final_message": True}
    assert prompt(intake, begun, **options).endswith(f"{FINAL}It")
    assert answer(intake, " is<|return|>", begun, options=options) == ("", " is", [], "stop")


def test_a_history_loses_nothing(intake):
    calls = [ToolCall.of("a", "weather", OSLO), ToolCall.of("b", "clock", "")]
    messages = [
        *({"role": "system", "content": "One."}, *ASK, {"role": "developer", "content": "Two."}),
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id, "content": text} for id, text in [("b", "noon"), ("a", "wet")]),
    ]
    assert re.split(r"(?:<\|(?:end|call)\|>)?<\|start\|>", prompt(intake, messages, TOOLS))[2:] == [
        "developer<|message|>One.\n\nTwo. weather: Météo clock: ",
        "user<|message|>Rain?",
        "assistant<|channel|>analysis<|message|>Hm.\nWait.",
        "assistant to=functions.clock<|channel|>commentary json<|message|>{}",
        "functions.clock<|message|>noon",
        f"assistant{HEADERS[3]}{OSLO}",
        "functions.weather<|message|>wet",
        "assistant",
    ]


LIKES = ["<|end|>", "<|return|>", "<|channel|>", "<|message|>"]


@pytest.mark.parametrize("thinks", [True, False])
def test_a_structure_holds_for_the_final_channel(intake, thinks):
    options = {"likes": LIKES, "template_kwargs": {"enable_thinking": thinks}}
    found = answers(intake, ASK, 12, regex="[^\n]{9}", **options)
    assert all(re.fullmatch("[^\n]{9}", one.text) and one.finish_reason == "stop" for one in found)
    assert {bool(one.reasoning) for one in found} == {False, thinks}

    found = answers(intake, ASK, 12, tools_of("auto"), json_schema=PERSON, **options)
    assert all(one.text == "" if one.tool_calls else fits(PERSON)(one.text) for one in found)
    assert {one.finish_reason for one in found} == {"stop", "tool_calls"}


def test_calls_fit_their_schemas(intake):
    found = answers(intake, ASK, 16, tools_of("required"), likes=LIKES)
    assert {name for (name,) in names_called(found)} == {"add", "add_place", "rest"}
    assert {one.text for one in found} == {""} and {bool(one.reasoning) for one in found} == {False, True}
    found = answers(intake, ASK, 16, tools_of("auto", strict=True), likes=LIKES)
    assert set(map(len, names_called(found))) == {0, 1}


@pytest.mark.parametrize("header", HEADERS)
def test_the_grammar_of_a_named_call_takes_each_header_and_the_call_streams(intake, header):
    generation = intake.generation(ASK, Sampling(max_tokens=200, logprobs=0), None, read_tools(TOOLS, "weather"))
    chunks = play(generation, intake.tokenizer.encode(f"{THOUGHT}{header}{OSLO}", False))
    found = join_chunks(chunks)
    assert (found.reasoning, found.tool_calls[0].arguments, found.finish_reason) == ("Hm.", OSLO, "tool_calls")
    assert sum(bool(chunk.tool_calls) for chunk in chunks) > 3


def served(intake, kind, **values):
    """The prompt, the whole reply and the stream."""
    body, (generation,), _ = read_request(json.dumps(values).encode(), kind, "m", intake)
    text, answering = intake.detokenize(generation.tokens), Answering("", "m", [generation], intake.tokenizer)
    chunks = play(generation, intake.tokenizer.encode(THOUGHT + REMARK + CALL, False))
    reply = body.model_copy(update={"stream": True}).reply(answering)
    stream = b"".join(reply.event(0, chunk) for chunk in chunks).decode()
    assert "Effort: high<" in text and "weather" in stream and not re.search(r"<\||to=|\\ud8", stream)
    return json.loads(body.reply(answering).whole([join_chunks(chunks)]))


def test_each_dialect(intake):
    (choice,) = served(intake, ChatBody, messages=ASK, tools=TOOLS, reasoning_effort="high")["choices"]
    message = choice["message"]
    assert (message["reasoning_content"], message["content"], choice["finish_reason"]) == ("Hm.", "Wait.", "tool_calls")
    assert message["tool_calls"][0]["function"] == {"name": "weather", "arguments": OSLO}

    tools = [{"type": "function", "name": "weather", "parameters": CITY}]
    thought, text, call = served(intake, ResponsesBody, input=ASK, tools=tools, reasoning={"effort": "xhigh"})["output"]
    assert (thought["content"][0]["text"], text["content"][0]["text"], call["arguments"]) == ("Hm.", "Wait.", OSLO)

    fields = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}
    reply = served(intake, MessagesBody, messages=ASK, tools=[{"name": "weather", "input_schema": CITY}], **fields)
    thought, text, call = reply["content"]
    assert (thought["thinking"], text["text"], call["input"]) == ("Hm.", "Wait.", {"city": "Oslo"})
    assert reply["stop_reason"] == "tool_use"
