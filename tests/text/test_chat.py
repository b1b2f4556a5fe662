import json

import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.intake import Intake
from jaxllm.text.prompting import chat_prompt

TEMPLATE = """{{ bos_token }}
{% set state = namespace(turns=0) %}
{% if tools %}{{ tools | tojson(indent=1) }}{% endif %}
{% for message in messages %}
    {% if message.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}{% endif %}
    {% if message.content == 'skip' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
[{{ message.role }}] {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant {{ state.turns }} {{ dict(mood=mood | default('calm')) }}]{% endif %}
{{ strftime_now('%%') }}
"""
DUMP = "{{ messages | tojson }}"
HELLO = [{"role": "user", "content": "Hello"}]
TALK = [
    {"role": "system", "content": "{{ 1 + 1 }} 你好"},
    {"role": "user", "content": "skip"},
    {"role": "assistant", "content": "the quick "},
]


def chat_ids(tokenizer, messages, options=None):
    return Intake(None, tokenizer, 999).tokenize(messages, template_kwargs=options)


def rendered(tokenizer, messages=HELLO, **options):
    return chat_prompt(tokenizer, messages, options).text


@pytest.mark.parametrize("name", ["sentencepiece", "llama 2", "opt"])
def test_matches_transformers(load, oracle, name):
    ours, theirs = load(name, config={"chat_template": TEMPLATE}), oracle()
    for options in (
        {},
        {"add_generation_prompt": False},
        {"mood": "glad", "tools": [{"name": "<é>", "about": None}]},
        {"continue_final_message": True, "add_generation_prompt": False},
    ):
        expected = theirs.apply_chat_template(TALK, return_dict=False, **{"add_generation_prompt": True} | options)
        assert chat_ids(ours, TALK, options) == expected


def test_bos_is_not_doubled(load):
    tokenizer = load("sentencepiece", chat_template=TEMPLATE)
    assert tokenizer.encode("Hello").count(1) == chat_ids(tokenizer, HELLO).count(1) == 1


def test_continuing_keeps_a_space_that_the_template_keeps(load):
    tokenizer = load("bytes", chat_template="{{ messages[-1].content }}</s>")
    assert rendered(tokenizer, TALK, continue_final_message=True) == "the quick "
    assert TALK[-1]["content"] == "the quick "


@pytest.mark.parametrize(
    ("files", "config"),
    [
        ({}, {"chat_template": "right"}),
        ({}, {"chat_template": [{"name": "rag", "template": "wrong"}, {"name": "default", "template": "right"}]}),
        ({"chat_template.jinja": "right\r\n".encode("utf-8-sig")}, {"chat_template": "wrong"}),
        ({"chat_template.json": {"chat_template": "right"}}, {}),
    ],
)
def test_places_for_a_template(load, files, config):
    assert rendered(load("bytes", files, config)) == "right"


def test_tools_choose_their_template(load):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    assert rendered(load("bytes", config={"chat_template": named}), tools=[{}]) == "tools"


def test_a_given_template_wins(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files = {"chat_template.jinja": "wrong", "mon modèle.txt": "right", "other.json": {"chat_template": "right"}}
    for given in ("{{ 'right' }}", "~/mon modèle.txt", tmp_path / "other.json"):
        assert rendered(load("bytes", files, chat_template=given)) == "right"
    for given, message in [("chatml.jinja", "neither a file"), ("{% if %}", "line 1"), ("~/config.json", "holds no")]:
        with pytest.raises(InvalidArgument, match=message):
            load("bytes", chat_template=given)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template; give one with --chat-template"),
        ("\n{% for %}", r"tokenizer_config\.json has an error on line 2"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ dict.update(messages[0], a=1) }}", "no attribute 'update'"),
        ("{{ namespace(_private=1) }}", "private name"),
        ("{% include 'config.json' %}", "no loader"),
    ],
)
def test_a_bad_template_spoils_only_chat(load, template, message):
    tokenizer = load("bytes", config={"chat_template": template})
    assert tokenizer.decode(tokenizer.encode("Hello")) == "Hello"
    with pytest.raises(InvalidArgument, match=message):
        chat_ids(tokenizer, HELLO)


def test_openai_messages(load):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "name": None},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]},
    ]
    assert json.loads(rendered(load("bytes", chat_template=DUMP + "{# knows tool_calls #}"), messages)) == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]},
    ]


def test_a_role_of_the_templates_own(load):
    tokenizer = load("bytes", chat_template="{{ messages[0].role == 'ipython' }}")
    assert rendered(tokenizer, [{"role": "ipython", "content": ""}]) == "True"


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], None, "at least one message"),
        ("Hello", None, "must be a list"),
        ([*HELLO, "Hello"], None, r"messages\[1\] must be an object"),
        ([{"content": "Hello"}], None, r"messages\[0\]\.role"),
        ([{"role": "usr", "content": "Hello"}], None, "role must be one of.*usr"),
        ([{"role": "user"}], None, r"messages\[0\]\.content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, r"content\[0\].*only text"),
        ([{"role": "user", "content": "\udc00"}], None, "lone surrogate"),
        ([{"role": "assistant", "content": "", "function_call": {"name": "f"}}], None, "function_call is not supp"),
        (HELLO, {"enable_thinking": "false"}, "true or false"),
        (HELLO, ["tools"], "template_kwargs must map"),
        (HELLO, {"messages": []}, "cannot set messages"),
        (HELLO, {"tools": [print]}, "only strings, numbers"),
        (HELLO, {"add_generation_prompt": "false"}, "true or false"),
        (HELLO, {"add_generation_prompt": True, "continue_final_message": True}, "exclude each other"),
    ],
)
def test_bad_requests(load, messages, options, message):
    tokenizer = load("bytes", chat_template=DUMP)
    with pytest.raises(InvalidArgument, match=message):
        tokenizer.encode(chat_prompt(tokenizer, messages, options).text)


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x":"é"}'}}
CALLING = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [CALL]}]
EACH_CALL = "{% for call in m.tool_calls %}{% set a = call.function.arguments %}USE{% endfor %}"


@pytest.mark.parametrize("test", ["m.content is none", "m['content'] == None", "m.content is not string"])
@pytest.mark.parametrize(
    "use",
    [
        "{{ '(' + a + ')' }}",
        "{{ a }}",
        "{{ a if a is string else a | tojson }}",
        "{{ a.strip() }}",
        "{% if a is mapping %}{{ raise_exception('give text') }}{% endif %}{{ a }}",
    ],
)
def test_a_call_without_content_is_written_as_by_transformers(load, test, use):
    """By its renderer: `apply_chat_template` of the latest versions drops the null first, and so loses the call."""
    render = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    turn = "{% if " + test + " %}" + EACH_CALL.replace("USE", use) + "{% else %}{{ m.content }}{% endif %}"
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    ours = load("bytes", chat_template=template).template.render(CALLING)
    assert [ours] == render([CALLING], chat_template=template)[0] and '{"x":"é"}' in ours


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content", "thinking"])
def test_earlier_reasoning_reaches_the_template_under_any_name(load, name):
    template = load("bytes", chat_template="{{ messages[0].reasoning_content }}{{ messages[0].thinking }}").template
    assert template.render([{"role": "assistant", "content": "", name: "hm"}]) == "hmhm"


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("{{ m.content }}|{{ '' + m.content | trim }}|{{ m.content | tojson }}", "||null"),
        ("{{ a | tojson }}", '{"x": "é"}'),
        ("{% for key, value in a | items %}{{ key }}={{ value }}{% endfor %}", "x=é"),
        ("{% if a is string %}{{ raise_exception('parse them') }}{% endif %}{{ a.x }}", "é"),
        ("{% if m.content is none %}{{ raise_exception('parse them') if a is string else a.x }}{% endif %}", "é"),
        ("{{ a.x if m.content is string else raise_exception('give text') }}", "é"),
    ],
)
def test_templates_that_want_text_content_or_parsed_arguments(load, use, expected):
    template = "{% set m = messages[-1] %}" + EACH_CALL.replace("USE", use)
    assert load("bytes", chat_template=template).template.render(CALLING) == expected
