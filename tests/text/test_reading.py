"""How what a model writes is divided into reasoning, text and calls, however it is cut into pieces."""

import json
import random
from dataclasses import replace

import pytest

from jaxllm.text.call_formats import (
    CALL_MARKERS,
    GRANITE,
    HERMES,
    LLAMA3,
    MISTRAL,
    MISTRAL_V11,
    PHI4_MINI,
    QWEN_CODER,
    SMOLLM2,
)
from jaxllm.text.call_reader import CallReader
from jaxllm.text.reply import InlineReader, marker_ids
from jaxllm.text.stream import TextStream
from jaxllm.text.thoughts import Thought, ThoughtReader
from jaxllm.text.tools import join_calls, read_tools

FORMS = {"hermes": HERMES, "smollm2": SMOLLM2, "llama 3": LLAMA3, "mistral": MISTRAL, "mistral v11": MISTRAL_V11}
FORMS["mistral spaced"] = replace(MISTRAL, begin=" [")
FORMS |= {"granite": GRANITE, "phi-4-mini": PHI4_MINI, "qwen coder": QWEN_CODER}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
NAMES = ["f", "f.2"]
MAY_THINK, THINKING = Thought("<think>", "</think>", begun=False), Thought("<think>", "</think>", begun=True)
WRAPS = replace(MAY_THINK, wraps_answer=True)
BITS = [*CALL_MARKERS, *'{}[]"\\`,; \n', "<think>", "</think>", "```", "<tool", "</", "é😀", "word", '{"name": "f"']
CALL = ("f", '{"a": 1}')
OBJECT = '{"name": "f", "arguments": {"a": 1}}'


def reader(form=None, thought=None, parallel=True, shaped=False, only_first=False, schema=None):
    tools = read_tools([{"name": name, "parameters": schema} for name in NAMES], None, parallel)
    return InlineReader(thought and ThoughtReader(thought), form and CallReader(form, tools, str, shaped, only_first))


def read(text, *arguments, **options):
    """The reasoning, text and calls. They are the same whole, by characters and in random pieces."""
    rng, results = random.Random(text), []
    for cuts in ([], range(len(text) + 1), sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 12)))):
        one, ends = reader(*arguments, **options), [*cuts, None]
        parts = [one.push(text[start:stop], stop is None) for start, stop in zip([0, *cuts], ends, strict=True)]
        texts, thoughts, calls = zip(*parts, strict=True)
        joined = join_calls(call for some in calls for call in some)
        results.append(("".join(thoughts), "".join(texts), [(call.name, call.arguments) for call in joined]))
    assert results[1:] == results[:-1], text
    return results[0]


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def noise(rng, bits=BITS):
    return "".join(rng.choices(bits, k=rng.randint(0, 8)))


def random_calls(rng):
    def arguments():
        value = {noise(rng): rng.choice([noise(rng), 1.5, None, [{noise(rng): {}}]]) for _ in range(rng.randint(0, 2))}
        return json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))

    return [(rng.choice(NAMES), arguments()) for _ in range(rng.randint(1, 3))]


@every_form
@pytest.mark.parametrize("shaped", [False, True], ids=["free", "shaped"])
def test_written_calls_read_back(form, shaped):
    """Their arguments hold every marker."""
    rng = random.Random(0)
    for _ in range(40):
        calls, reasoning = random_calls(rng), rng.choice(["", f"Try {form.write([CALL])} first"])
        text = "" if form.bare else rng.choice(["", "I will look."])
        written = f"<think>\n{reasoning}\n</think>\n\n" * bool(reasoning) + f"{text}\n{form.write(calls)}"
        assert read(written, form, MAY_THINK, shaped=shaped) == (reasoning, text, calls)


@every_form
def test_nothing_is_lost(form):
    """A text with no call comes out whole. Beside a call, each word is in the text or in the arguments."""
    rng, called = random.Random(1), 0
    for _ in range(100):
        written = form.write(random_calls(rng))
        at = rng.randrange(len(written))
        spoiled = written[:at] + rng.choice(["", rng.choice(BITS)]) + written[at + rng.choice([0, 1, 999]) :]
        whole = rng.choice(["", noise(rng)]) + spoiled + rng.choice(["", noise(rng)])
        _, text, calls = read(whole, form)
        called += bool(calls)
        assert calls or text == whole
        assert all(name in NAMES and isinstance(json.loads(given), dict) for name, given in calls)
        assert all(given in whole for _, given in calls)
        assert whole.count("word") == (text + "".join(given for _, given in calls)).count("word")
        rest = iter(whole)
        assert all(character in rest for character in text)
    assert 5 < called < 95


@pytest.mark.parametrize(
    ("form", "written", "text", "calls"),
    [
        (HERMES, f"A\n<tool_call>{OBJECT}</tool_call>\nB\n", "A\nB", [CALL]),
        (HERMES, f"<tool_call>{OBJECT}</tool_call>\n\nB", "B", [CALL]),
        (HERMES, f"<tool_call>\n{OBJECT}\n", "", [CALL]),
        (HERMES, f"Run `ls`<tool_call>{OBJECT}</tool_call>", "Run `ls`", [CALL]),
        (HERMES, f"```\nls\n```<tool_call>{OBJECT}</tool_call>", "```\nls\n```", [CALL]),
        (HERMES, f"<tool_call>no</tool_call><tool_call>{OBJECT}</tool_call>", "<tool_call>no</tool_call>", [CALL]),
        (HERMES, r'<tool_call>{"arguments": "{\"a\": 1}", "name": "f"}</tool_call>', "", [CALL]),
        (HERMES, '<tool_call>{"name": "f"}{"name": "f", "arguments": null}</tool_call>', "", [("f", "{}")] * 2),
        (SMOLLM2, f"<tool_call>[\n{OBJECT},\n{OBJECT}\n]</tool_call>", "", [CALL] * 2),
        (LLAMA3, ' {"type": "function", "name": "f", "parameters": {"a": 1}}\n', "", [CALL]),
        (LLAMA3, f"Wait.<|python_tag|>{OBJECT}", "Wait.", [CALL]),
        (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]', "", [CALL]),
        (MISTRAL_V11, '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS] {"a": 1}', "", [CALL]),
        (GRANITE, '<tool_call>[{"arguments": {"a": 1}, "name": "f"}]', "", [CALL]),
        (GRANITE, f"A <tool_call> B\n<|tool_call|>[{OBJECT}]<tool_call>[{OBJECT}]", "A <tool_call> B", [CALL] * 2),
        (QWEN_CODER, f"A\n\n{xml(a=1)}\n{xml()}", "A", [CALL, ("f", "{}")]),
    ],
)
def test_calls_as_models_write_them(form, written, text, calls):
    assert read(written, form) == ("", text, calls)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '\n  "a" </tool_call> <b>\n', '\n  "a" </tool_call> <b>\n'),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"$ref": "#/$defs/a"}, '{"b": [1.5]}', {"b": [1.5]}),
        (True, "word", "word"),
    ],
)
def test_an_xml_argument_has_the_type_of_its_schema(schema, written, value):
    ((_, arguments),) = read(xml(a=written), QWEN_CODER, schema={"properties": {"a": schema}})[2]
    assert arguments == json.dumps({"a": value})


def test_xml_that_is_no_whole_call_stays_text():
    good = xml(a=1)
    for text in [good.replace("=f", "=g"), *(good[:stop] for stop in range(good.index("</function>") + 11))]:
        assert read(text, QWEN_CODER) == ("", text, [])


@every_form
def test_what_only_looks_like_a_call_stays_text(form):
    good = form.write([CALL])
    texts = [form.write([call]) for call in [("g", "{}"), ("f", "{'a': 1}"), ("f", '{"a": }'), ("f", "[1]")]]
    texts += [f"Write `{good}` for that", f"As in ``x = {good}``", f"```json\n{good}\n```", f"{form.opener} opens one "]
    texts += ['{"name": "f"}', f"{OBJECT} is one", form.write([("f", '{"a": ' * 2000 + "1" + "}" * 1999)])]
    texts += [form.opener + '[{"name": "f", ' + rest for rest in ('"a": 1}]', '"description": "", "parameters": {}}]')]
    texts += [good[:stop] for stop in range(good.rindex("}") + 1)]
    for text in texts:
        assert read(text, form) == ("", text, [])


@every_form
def test_one_call_is_enough_unless_parallel(form):
    written, one = form.write([CALL, ("f.2", "{}")]), reader(form, parallel=False)
    assert read(written, form, parallel=False) == ("", "", [CALL])
    one.push(written, final=form.bare or form.end == "]")
    assert one.finished and one.called


def test_text_is_held_only_while_it_may_be_a_call():
    one = reader(HERMES)
    pieces = ["a <", "b", " <tool_call>", " is"]
    assert [one.push(piece, False).text for piece in pieces] == ["a", " <b", "", " <tool_call> is"]
    assert reader(LLAMA3).push('{"age": 1', False).text == '{"age": 1'


@every_form
def test_only_a_shaped_call_streams_as_it_grows(form):
    begun = form.write([CALL]).partition("1}")[0]
    assert reader(form).push(begun, False) == ("", "", [])
    (part,) = (one := reader(form, shaped=True)).push(begun, False).calls
    (more,) = one.push("1", False).calls
    assert (part.name, part.arguments, more.id, more.arguments) == ("f", '{"a": ', part.id, "1")


def test_a_structured_answer_may_hold_what_looks_like_a_call():
    written = HERMES.write([CALL])
    assert read(f"a{written}", HERMES, only_first=True) == ("", f"a{written}", [])
    assert read(HERMES.write([CALL] * 2), HERMES, only_first=True) == ("", "", [CALL] * 2)


@pytest.mark.parametrize(
    ("thought", "written", "reasoning", "text"),
    [
        (MAY_THINK, "\n<think>\na\n\nb\n</think>\n\n  c\n", "a\n\nb", "  c\n"),
        (MAY_THINK, "<think>\n\n</think>\n\nc", "", "c"),
        (MAY_THINK, "<think>a</thi", "a</thi", ""),
        (MAY_THINK, " <thi", "", " <thi"),
        (MAY_THINK, "Write <think>a</think>", "", "Write <think>a</think>"),
        (THINKING, "a</think>b</think>", "a", "b</think>"),
        (THINKING, "<think>a</think>b", "a", "b"),
        (THINKING, "a", "a", ""),
        (WRAPS, "<think>a</think> <response>\nb</response>c\n</response>\n", "a", "b</response>c"),
        (WRAPS, "<think>a</think><response>b</resp", "a", "b</resp"),
        (WRAPS, "<think>a</think>\n <resp", "a", " <resp"),
        (WRAPS, "<response>b</response>", "", "<response>b</response>"),
        (None, "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_reasoning(thought, written, reasoning, text):
    assert read(written, None, thought) == (reasoning, text, [])


def test_any_reasoning_is_divided_at_its_first_closer():
    rng = random.Random(2)
    for _ in range(300):
        reasoning, text = noise(rng, [bit for bit in BITS if "think" not in bit]), noise(rng)
        expected = (reasoning.strip("\n"), text.lstrip("\n"), [])
        assert read(f"<think>{reasoning}</think>{text}", None, MAY_THINK) == expected
        assert read(f"{reasoning}</think>{text}", None, THINKING) == expected


def test_reasoning_streams():
    one = reader(None, MAY_THINK)
    parts = [one.push(piece, False)[:2] for piece in ["<think>", "\na", " b\n", "</think>", "\n\nc"]]
    assert parts == [("", ""), ("", "a"), ("", " b"), ("", ""), ("c", "")]


@pytest.mark.parametrize("name", ["bytes", "sentencepiece"])
def test_markers_that_are_special_tokens_reach_the_reader(load, name):
    markers = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"]
    tokenizer = load(name, config={"additional_special_tokens": markers})
    ids = tokenizer.encode('[THINK]hm[/THINK]</s>[TOOL_CALLS]f[ARGS]{"a": 1}', False)
    text = "".join(map(TextStream(tokenizer, None, (), marker_ids(tokenizer)).push, ids))
    reasoning, text, calls = read(text, MISTRAL_V11, Thought(*markers[:2], begun=False))
    assert len(marker_ids(tokenizer)) == 4 and (reasoning.strip(), text, calls) == ("hm", "", [CALL])
