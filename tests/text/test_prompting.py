"""How a conversation with tools or reasoning becomes a prompt."""

import copy
import json
import re

import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.text import call_formats as formats
from jaxllm.text.prompting import chat_prompt
from jaxllm.text.thoughts import Thought
from jaxllm.text.tools import MAX_TOOLS, MAX_TOOLS_BYTES, ToolCall, read_tools
from tests.text import templates

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Météo", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
ASK = [{"role": "user", "content": "Rain?"}]
FAMILIES = ["QWEN", "SMOLLM3", "LLAMA3", "MISTRAL", "MISTRAL_V11", "SMOLLM2", "CHATML", "TAKES_TURNS", "DROPS_SYSTEM"]
FAMILIES += ["GRANITE", "PHI4_MINI"]


def history(**cities):
    """A call for each id and city, and then their results."""
    calls = [ToolCall.of(id, "weather", json.dumps({"city": city})) for id, city in cities.items()]
    results = [{"role": "tool", "tool_call_id": id, "content": f"wet {city}"} for id, city in cities.items()]
    return [*ASK, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


@pytest.fixture
def prompt(load):
    def prompt(template, messages=ASK, tools=TOOLS, choice=None, **options):
        tokenizer = load("bytes", config={"chat_template": getattr(templates, str(template), template)})
        return chat_prompt(tokenizer, messages, options, read_tools(tools, choice))

    return prompt


@pytest.mark.parametrize(
    ("template", "call"),
    [
        ("QWEN", '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'),
        ("SMOLLM3", '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'),
        ("CHATML", '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'),
        ("SMOLLM2", '<tool_call>[{"name": "f", "arguments": {}}]</tool_call>'),
        ("LLAMA3", '{"name": "f", "parameters": {}}'),
        ("MISTRAL", '[TOOL_CALLS][{"name": "f", "arguments": {}}]'),
        ("MISTRAL_SPACED", '[TOOL_CALLS] [{"name": "f", "arguments": {}}]'),
        ("MISTRAL_V11", "[TOOL_CALLS]f[ARGS]{}"),
        ("GRANITE", '<|tool_call|>[{"name": "f", "arguments": {}}]'),
        ("PHI4_MINI", '<|tool_call|>[{"name": "f", "arguments": {}}]<|/tool_call|>'),
    ],
)
def test_the_template_chooses_the_format(prompt, template, call):
    assert prompt(template).call_format.write([("f", "{}")]) == call
    assert prompt(template, tools=[]).call_format is None


@pytest.mark.parametrize(
    "source",
    [
        "{{ tools }} <tool_call><function=name>",
        '{{ tools }} <|start_header_id|> "parameters": <function=name>',
        "<|start_header_id|>{{ tools[0].function.parameters }} <TOOLCALL>",
        "<tool_call> alone",
    ],
)
def test_other_ways_to_call_are_not_mistaken_for_ours(source):
    assert formats.own_format(source) is None


@pytest.mark.parametrize("template", ["QWEN", "LLAMA3", "MISTRAL", "MISTRAL_V11", "QWEN_CODER"])
def test_a_tools_result_is_written_as_by_transformers(prompt, oracle, template):
    messages = history(abcdefgh1="Oslo") if template == "LLAMA3" else history(abcdefgh1="Oslo", abcdefgh2="Rome")
    ours = prompt(template, messages).text
    for call in messages[1]["tool_calls"]:
        call["function"]["arguments"] = json.loads(call.arguments)
    assert ours == oracle().apply_chat_template(messages, tools=TOOLS, tokenize=False) and "wet Oslo" in ours


@pytest.mark.parametrize("template", FAMILIES)
@pytest.mark.parametrize(("tools", "choice"), [(TOOLS, "auto"), (TOOLS, "none"), (None, None)])
def test_every_template_shows_calls_and_results(prompt, template, tools, choice):
    said = {"role": "assistant", "content": "Both are.", "tool_calls": []}
    messages = [*history(call_a="Oslo", call_b="Rome"), said, {"role": "user", "content": "Thanks"}]
    before, made = copy.deepcopy(messages), prompt(template, messages, tools, choice)
    for city in ("Oslo", "Rome"):
        assert re.search(rf'(?s)Rain\?.*weather.*{{"city": "{city}"}}.*wet {city}.*Both are\..*Thanks', made.text)
    assert made.text.count("Météo") == (choice == "auto") == bool(made.call_format)
    assert messages == before and "None" not in made.text


def test_llama_gets_each_call_just_before_its_result(prompt):
    ask, calls, oslo, rome = history(a="Oslo", b="Rome")
    text = prompt("LLAMA3", [ask, calls, rome, oslo]).text
    assert re.findall(r'"city": "\w+"|wet \w+', text) == ['"city": "Rome"', "wet Rome", '"city": "Oslo"', "wet Oslo"]


@pytest.mark.parametrize(
    ("template", "result"), [("GRANITE", "|>tool_response<|end_of_role|>wet"), ("PHI4_MINI", "<|tool_response|>wet")]
)
def test_results_have_the_role_that_the_model_knows(prompt, template, result):
    assert prompt(template, history(a="Oslo", b="Rome")).text.count(result) == 2
    with pytest.raises(InvalidArgument, match="role must be one of"):
        prompt(template, [{"role": "tool_response", "content": "wet"}])


def test_phi4_mini_gets_its_tools_in_the_system_message(prompt, oracle):
    system = {"role": "system", "content": "Be brief."}
    listed = system | {"tools": json.dumps([WEATHER["function"], CLOCK["function"]], ensure_ascii=False)}
    assert prompt("PHI4_MINI", [system, *ASK]).text == oracle().apply_chat_template([listed, *ASK], tokenize=False)


def test_system_messages_become_the_users_where_they_are_refused(prompt):
    first, later = ({"role": "system", "content": text} for text in ("Be brief.", "Be kind."))
    assert prompt("TAKES_TURNS", [first, *ASK], None).text == "<user>Be brief.\n\nRain?"
    pattern = r"<user>Be brief\.[^|]*Météo[^|]*Rain\?<assistant>[^|]*Oslo[^|]*<user>[^|]*wet Oslo[^<]*Be kind\."
    assert re.fullmatch(pattern, prompt("TAKES_TURNS", [first, *history(a="Oslo"), later]).text)


@pytest.mark.parametrize("thinking", [None, False, True])
def test_granite_has_its_own_name_for_the_switch(prompt, thinking):
    made = prompt("GRANITE", tools=None, enable_thinking=thinking)
    assert ("Write <think>" in made.text) == bool(thinking) and made.thought.wraps_answer


def test_mistrals_short_ids_still_pair_calls_with_results(prompt):
    first, second, *results = re.findall(r"#(\w+)", prompt("MISTRAL", history(call_1="Oslo", call_2="Rome")).text)
    assert results == [first, second] and first != second


@pytest.mark.parametrize("template", ["QWEN", "LLAMA3", "CHATML"])
def test_empty_arguments_are_an_empty_object(prompt, template):
    called = {"role": "assistant", "content": None, "tool_calls": [ToolCall.of("1", "clock", "")]}
    assert re.search(r'clock(", "arguments": )?\{\}', prompt(template, [*ASK, called]).text)


@pytest.mark.parametrize(
    ("template", "system", "pattern"),
    [
        ("CHATML", None, r"<\|im_start\|>system\n[^|]*Météo[^|]*<\|im_end\|>\n<\|im_start\|>user\nRain"),
        ("CHATML", "Be brief.", r"<\|im_start\|>system\nBe brief\.[^|]*Météo[^|]*<\|im_end\|>\n<\|im_start\|>user"),
        ("SMOLLM3", "/system_override", r"<\|im_start\|>system\n[^|]*Météo"),
        ("TAKES_TURNS", None, r"<user>.*Météo.*Rain\?$"),
        ("DROPS_SYSTEM", "Be brief.", r"<user>((?!<user>).)*Météo((?!<user>).)*Rain\?$"),
    ],
)
def test_tools_are_described_where_the_template_leaves_them_out(prompt, template, system, pattern):
    made = prompt(template, [{"role": "system", "content": system}] * bool(system) + ASK)
    assert re.match(pattern, made.text, re.DOTALL) and made.call_format.opener in made.text


def test_a_template_may_take_the_default_of_a_choice_for_text(prompt):
    picky = "<tool_call>{% for t in tools %}{{ 'or ' + t.function.parameters.properties.n.default }}{% endfor %}"
    tool = {"name": "f", "parameters": {"properties": {"n": {"enum": [1, 2], "default": 2}}}}
    assert prompt(picky, tools=[tool]).text == "<tool_call>or 2"


def test_a_template_for_tools_may_need_what_a_tool_leaves_out(prompt):
    picky = "<tool_call>{% for t in tools %}{{ t.function.description + t.function.parameters.type }};{% endfor %}"
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": picky}]
    assert prompt(named).text == "<tool_call>Météoobject;object;"
    assert prompt(named, choice="none").text == "plain"


@pytest.mark.parametrize(
    ("template", "thinking", "end", "thought"),
    [
        ("QWEN", True, "assistant\n", Thought("<think>", "</think>", begun=False)),
        ("QWEN", False, "assistant\n<think>\n\n</think>\n\n", None),
        ("SMOLLM3", None, "assistant\n", Thought("<think>", "</think>", begun=False)),
        ("SMOLLM3", False, "assistant\n<think>\n\n</think>\n", None),
        ("ALWAYS_THINKS", None, "assistant\n<think>\n", Thought("<think>", "</think>", begun=True)),
        ("ALWAYS_THINKS", False, "assistant\n<think>\n\n</think>\n\n", None),
        ("{# [THINK][/THINK] #}[INST]", None, "[INST]", Thought("[THINK]", "[/THINK]", begun=False)),
        ("CHATML", True, "assistant\n", None),
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["", "tools"])
def test_whether_the_answer_may_think(prompt, template, thinking, end, thought, tools):
    made = prompt(template, tools=tools, enable_thinking=thinking)
    assert made.text.endswith(end) and made.thought == thought


@pytest.mark.parametrize(("written", "thinks"), [("<think>So", True), ("<think>So</think>It", False), ("It", False)])
def test_a_continued_message_thinks_only_if_it_was_thinking(prompt, written, thinks):
    made = prompt("QWEN", [*ASK, {"role": "assistant", "content": written}], None, continue_final_message=True)
    assert made.text.endswith(written) and made.thought == (Thought("<think>", "</think>", True) if thinks else None)


def test_an_answer_that_was_all_reasoning_can_be_sent_back(prompt):
    cut = {"role": "assistant", "content": None, "reasoning_content": "So"}
    assert prompt("TAKES_TURNS", [*ASK, cut, *ASK], None).text == "<user>Rain?<assistant><user>Rain?"


@pytest.mark.parametrize(
    ("choice", "names", "mode", "parallel"),
    [
        (None, ["weather", "clock"], "auto", True),
        ("none", [], "none", True),
        ("required", ["weather", "clock"], "required", True),
        (CLOCK, ["clock"], "required", False),
        ("clock", ["clock"], "required", False),
    ],
)
def test_tool_choice(choice, names, mode, parallel):
    tools = read_tools([WEATHER, {"name": "clock", "description": None}], choice)
    assert (tools.definitions, list(tools.functions), tools.mode, tools.parallel) == (TOOLS, names, mode, parallel)


@pytest.mark.parametrize(
    ("arguments", "param", "message"),
    [
        ([WEATHER], "tools", "must be a list"),
        ([[CLOCK, "weather"]], "tools", r"tools\[1\] must be a function"),
        ([[{"type": "web_search"}]], "tools", "must be a function"),
        ([[{"name": 'a"b'}]], "tools", "name must be"),
        ([[{"name": "a" * 129}]], "tools", "1 to 128"),
        ([[{"name": "f", "description": 1}]], "tools", "description must be a string"),
        ([[{"name": "f", "parameters": "{}"}]], "tools", "must be a JSON Schema"),
        ([[{"name": "f", "parameters": {"type": "array"}}]], "tools", 'the type "object"'),
        ([[{"name": "f", "strict": "yes"}]], "tools", "true or false"),
        ([[CLOCK, WEATHER, CLOCK]], "tools", "two named 'clock'"),
        ([[print]], "tools", "only strings"),
        ([[CLOCK] * (MAX_TOOLS + 1)], "tools", "at most 1024"),
        ([[{"name": "f", "description": "a" * MAX_TOOLS_BYTES}]], "tools", "the limit is 1048576"),
        ([[], "required"], "tool_choice", "there are no tools"),
        ([TOOLS, "any"], "tool_choice", "got 'any'"),
        ([TOOLS, ["clock"]], "tool_choice", "must be"),
        ([[WEATHER], CLOCK], "tool_choice", "got 'clock'"),
        ([TOOLS, None, "no"], "parallel_tool_calls", "True or False"),
    ],
)
def test_bad_tools(arguments, param, message):
    with pytest.raises(InvalidArgument, match=message) as caught:
        read_tools(*arguments)
    assert caught.value.param == param


def test_the_most_tools_are_taken():
    assert len(read_tools([{"name": f"f{i}"} for i in range(MAX_TOOLS)]).functions) == MAX_TOOLS


def test_bad_conversations_with_tools(load, prompt):
    with pytest.raises(InvalidArgument, match=r"messages\[1\]\.tool_calls must be"):
        prompt("QWEN", [*ASK, {"role": "assistant", "tool_calls": [{"function": "clock"}]}])
    with pytest.raises(InvalidArgument, match="take turns"):
        prompt("TAKES_TURNS", ASK * 2)
    with pytest.raises(InvalidArgument, match="give them once"):
        chat_prompt(load("bytes", chat_template=templates.QWEN), ASK, {"tools": TOOLS}, read_tools(TOOLS))
