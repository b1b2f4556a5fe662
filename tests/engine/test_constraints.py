"""Grammars on a paper runner, which draws at random among the tokens that a mask allows."""

import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from datetime import datetime
from itertools import combinations, product
from types import SimpleNamespace

import jsonschema
import pytest
import tokenizers

from jaxllm import InvalidArgument, Sampling
from jaxllm.engine.constraints import compiler
from jaxllm.engine.constraints.grammars import answer_grammar
from jaxllm.engine.intake import Ask, Intake
from jaxllm.engine.outputs import join_chunks
from jaxllm.engine.step import Limits
from jaxllm.text import call_formats
from jaxllm.text.tokenizer import load_tokenizer
from jaxllm.text.tools import read_tools
from tests import tiny
from tests.engine.driving import ask, drain, outcome, submit
from tests.engine.test_drafts import ROOMY, TimedEngine, TimedRunner
from tests.text.conftest import llama_json, train_bytes, train_sentencepiece

PERSON = {
    "type": "object",
    "properties": {
        "the name": {"type": "string", "maxLength": 6},
        "âge": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["a lazy dog", "fox 😀"]}, "maxItems": 2},
    },
    "required": ["the name", "âge", "pets"],
    "additionalProperties": False,
}
CHOICES = [" Hello", "Hello", "Hello world", "ﬁ  你好\n", "</s>", 'a"\\\x00\x7f/']
LARK = 'start: sum\nsum: term ("+" term)?\nterm: /[1-9]/ | "(" sum ")"'
GBNF = '# a sum\nroot ::= term ("+" term)?\nterm ::= [1-9] | "(" root ")"'
USER = [{"role": "user", "content": "Hello"}]
MARKERS = ["<think>", "</think>", *call_formats.CALL_MARKERS]


def is_sum(text):
    while (shorter := re.sub(r"\([1-9](\+[1-9])?\)", "1", text)) != text:
        text = shorter
    return re.fullmatch(r"[1-9](\+[1-9])?", text)


def fits(schema):
    return lambda text: jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


STRUCTURES = {
    "schema": ({"json_schema": PERSON}, fits(PERSON)),
    "object": ({"json_schema": {"type": "object"}}, fits({"type": "object"})),
    "regex": ({"regex": (PATTERN := r" ?[A-Z]\d{2}/(café|é+) [^\n]{1,4}")}, re.compile(PATTERN).fullmatch),
    "choices": ({"choices": CHOICES}, CHOICES.__contains__),
    "lark": ({"grammar": LARK}, is_sum),
    "gbnf": ({"grammar": GBNF}, is_sum),
}


def intake_of(folder, files, template=tiny.TEMPLATE):
    """Its model has more tokens than its tokenizer, as most do."""
    config = {"eos_token": "</s>", "chat_template": template}
    for name, data in (files | {"tokenizer_config.json": json.dumps(config)}).items():
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    tokenizer = load_tokenizer(lambda name: folder / name if (folder / name).exists() else None)
    model = SimpleNamespace(vocab_size=403, num_hidden_layers=2, eos_token_ids=(tokenizer.eos_token_id,))
    return Intake(model, tokenizer, 2000)


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr("jaxllm.engine.intake.MAX_GRAMMAR_SECONDS", float("inf"))


@pytest.fixture(scope="module")
def intake(tmp_path_factory):
    return intake_of(tmp_path_factory.mktemp("bytes"), {"tokenizer.json": train_bytes().to_str()})


@pytest.fixture(scope="module", params=["bytes", "sentencepiece", pytest.param("llama 2", marks=pytest.mark.slow)])
def any_intake(request, intake, tmp_path_factory):
    if request.param == "bytes":
        return intake
    model = train_sentencepiece()
    files = {"tokenizer.json": llama_json(model)} if request.param == "llama 2" else {"tokenizer.model": model}
    return intake_of(tmp_path_factory.mktemp("pieces"), files)


def engine_of(intake, limits=None, speculate=False, **runner):
    limits = limits or replace(ROOMY, pages=1024, max_context=2000)
    return TimedEngine(TimedRunner(limits, **{"repeats": 0} | runner), intake, speculate=speculate)


def closing(intake, *more):
    """Biases for the tokens that bring an answer nearer its end."""
    liked = {text.encode() for text in ('"', "}", "]", "</s>", *more)}
    return {token: 1 for token in range(403) if intake.tokenizer.token_bytes(token) in liked}


def answers(intake, prompt=(5, 6), n=8, tools=None, likes=(), template_kwargs=None, **options):
    engine = engine_of(intake)
    sampling = Sampling(**{"seed": 0, "max_tokens": 600, "logit_bias": closing(intake, *likes)} | options)
    requests = [submit(engine, one) for one in intake.generations(Ask([prompt], sampling, template_kwargs, tools, n))]
    drain(engine)
    return [join_chunks(request.results) for request in requests]


@pytest.mark.parametrize("name", STRUCTURES)
def test_each_kind_of_structure_in_each_kind_of_vocabulary(any_intake, name):
    options, is_valid = STRUCTURES[name]
    found = answers(any_intake, n=32, **options)
    assert [one.text for one in found if one.finish_reason != "stop" or not is_valid(one.text)] == []
    assert len({one.text for one in found}) >= 4


@pytest.mark.parametrize("choice", CHOICES)
def test_a_forced_text_is_written_to_the_byte(any_intake, choice):
    assert answers(any_intake, n=1, choices=[choice])[0].text == choice


def test_a_text_that_the_vocabulary_cannot_spell_is_never_taken_for_written(tmp_path):
    intake = intake_of(tmp_path, {"tokenizer.model": train_sentencepiece(byte_fallback=False)})
    assert answers(intake, n=1, choices=["a lazy dog"])[0].text == "a lazy dog"
    for regex in ("你", "a 你 dog", "(a|b) 你 dog"):
        with pytest.raises(InvalidArgument, match="cannot use regex: no token can continue it"):
            request = ask(engine := engine_of(intake), [5], regex=regex)
            drain(engine)
            raise request.results[-1]


def test_forced_tokens_are_the_tokenizers_own_and_take_no_step_unless_they_are_scored(intake):
    sentence = " the quick brown fox jumps over a lazy dog,"
    found, steps = [], []
    for logprobs in (None, 0):
        request = ask(engine := engine_of(intake), [5], regex=f"[XY]{sentence}[XY]{sentence}", logprobs=logprobs)
        drain(engine)
        found.append(done := join_chunks(request.results))
        steps.append(len(engine.runner.history))
        assert engine.load().generated_tokens == len(done.token_ids) == len(request.results)
    assert found[0].token_ids == found[1].token_ids == intake.tokenizer.encode(found[0].text)
    assert steps == [2, len(found[1].logprobs)] and steps[1] > 20


def test_an_answer_is_cut_within_a_forced_text(intake):
    text = "Hello" + " world" * 400
    (whole,) = answers(intake, n=1, choices=[text], max_tokens=1500)
    (short,) = answers(intake, n=1, choices=[text], max_tokens=7)
    (stopped,) = answers(intake, n=1, choices=[text], stop="orl")
    assert (whole.text, whole.finish_reason) == (text, "stop")
    assert (short.token_ids, short.finish_reason) == (whole.token_ids[:7], "length")
    assert (stopped.text, stopped.finish_reason) == ("Hello w", "stop")


@pytest.mark.parametrize("structure", [{}, {"regex": "[0-9]*"}], ids=["free", "regex"])
def test_min_tokens_holds_back_the_end(intake, structure):
    assert min(len(one.token_ids) for one in answers(intake, n=32, **structure)) < 12
    found = answers(intake, n=32, min_tokens=12, **structure)
    assert min(len(one.token_ids) for one in found) >= 13
    assert {one.token_ids[-1] for one in found} == {intake.tokenizer.eos_token_id}


def test_a_grammar_that_is_complete_ends_the_answer_whatever_else_is_asked(intake):
    (found,) = answers(intake, n=1, regex="[0-9]{3}", min_tokens=50, ignore_eos=True)
    assert (len(found.text), found.finish_reason) == (3, "stop")


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 120))])
def test_the_tokens_are_the_same_in_a_crowd_through_preemption_recovery_and_drafts(intake, seed):
    rng = random.Random(seed)
    limits = Limits(12, 160, rng.randint(3, 6), rng.choice([6, 16, 80]), 1 + seed % 3)
    kind, intake = {"repeats": 0.8, "misses": [None, 0.2][seed % 2]}, with_context(intake, 160)
    kinds = [{}, {}, {"min_tokens": 30}, {"regex": "([a-z ]{9} fox, )+"}, *(pair[0] for pair in STRUCTURES.values())]
    extras = [{}, {"logit_bias": closing(intake)}, {"logprobs": 0}, {"frequency_penalty": 0.5}, {"min_tokens": 9}]
    engine, jobs, stem = engine_of(intake, limits, speculate=True, **kind), {}, rng.choices(range(3, 300), k=70)
    while len(jobs) < 30:
        if rng.random() < 0.15:
            prompt = stem[: rng.randint(1, 70)]
            options = {"max_tokens": 80, "seed": len(jobs), "ignore_eos": False}
            options |= rng.choice(extras) | rng.choice(kinds)
            jobs[ask(engine, prompt, **options)] = prompt, options
        elif rng.random() < 0.02:
            engine.replace_runner(TimedRunner(replace(limits, stages=rng.randint(1, 3)), **kind))
        engine.turn()
    drain(engine)

    for request, (prompt, options) in jobs.items():
        expected = ask(lone := engine_of(intake, repeats=0.8), prompt, **options)
        drain(lone)
        assert outcome(request) == outcome(expected)
    load, shaped = (
        engine.load(),
        [request for request in jobs if request.sampling.regex or request.sampling.json_schema],
    )
    assert load.kv_tokens_used == 0 and load.preemptions and load.cached_tokens
    assert seed >= 6 or any(request.results[-1].usage.accepted_tokens for request in shaped)  # few seeds have none


def with_context(intake, max_context):
    """It keeps the compiled grammars."""
    shorter = replace(intake, max_context=max_context)
    vars(shorter)["compiler"] = intake.compiler
    return shorter


def test_a_grammar_is_compiled_once_on_a_callers_thread_until_others_push_it_out(intake, monkeypatch):
    monkeypatch.setattr(compiler, "CACHED", 2)
    intake, compiled, matcher = replace(intake), [], compiler.LLMatcher

    def counted(*arguments, **options):
        compiled.append(threading.current_thread())
        return matcher(*arguments, **options)

    monkeypatch.setattr(compiler, "LLMatcher", counted)
    assert intake.compiler
    with ThreadPoolExecutor(4) as pool:
        requests = list(pool.map(lambda _: intake.generation([5], Sampling(regex="[a-z]{9}", seed=0)), range(8)))
    engine = engine_of(intake)
    for request in requests:
        submit(engine, request)
    drain(engine)
    assert len(compiled) == 1 and compiled != [threading.current_thread()]
    assert {join_chunks(request.results).text for request in requests} == {
        answers(intake, [5], n=1, regex="[a-z]{9}", logit_bias=None)[0].text
    }
    for regex in ("a", "b", "b", "[a-z]{9}"):
        intake.generation([5], Sampling(regex=regex))
    assert len(compiled) == 4


REFERENCES = {"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(20000)} | {20000: {}}}
RULES = "start: r0\n" + "".join(f'r{n}: "a"? r{n + 1}\n' for n in range(20000)) + 'r20000: "b"'
BAD = [
    ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
    ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, r"minimum \(3\) is greater than maximum"),
    ("json_schema", {"$ref": "#/$defs/absent"}, "absent' does not exist"),
    ("json_schema", {"$ref": "#"}, "no token can continue it"),
    ("json_schema", {"enum": [1, {"id": 2**53 + 1}]}, "9007199254740993 is past 2"),
    ("json_schema", {"type": "object", "minProperties": 2}, "a key that is repeated"),
    ("json_schema", REFERENCES, "references go too deep"),
    ("grammar", RULES, "references go too deep"),
    ("grammar", "start: absent", 'unknown name: "absent"'),
    ("grammar", "root ::= (", r"Expected '\)'"),
    ("regex", "(a", "unclosed group"),
    ("regex", "a" * 5000 + "(", "unclosed group"),
    ("regex", "(?=a)", "look-ahead"),
]


@pytest.mark.parametrize(("name", "value", "reason"), BAD, ids=[f"{name} {reason}" for name, _, reason in BAD])
def test_a_bad_structure_is_refused_with_the_reason(intake, name, value, reason):
    with pytest.raises(InvalidArgument, match=f"cannot use {name}: .*{reason}") as caught:
        intake.generation([5], Sampling(**{name: value}))
    assert caught.value.param == name and len(str(caught.value)) < 600


def test_a_grammar_that_runs_out_of_time_may_be_tried_again(intake, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InvalidArgument, match="did not compile in 0 s"):
        patch.setattr(compiler, "MAX_SECONDS", 0)
        answers(intake, grammar='start: "late"')
    assert answers(intake, grammar='start: "late"')[0].text == "late"


@pytest.mark.parametrize("misses", [None, 0])
def test_a_grammar_that_meets_a_limit_under_way_fails_alone(intake, misses):
    engine = engine_of(intake, speculate=True, misses=misses)
    bad, good = (ask(engine, [5], regex=regex) for regex in ("[xy]{9}!a{999999999}", "[xy]{30}"))
    drain(engine)
    assert isinstance(error := bad.results[-1], InvalidArgument) and "cannot use regex: lexer error" in str(error)
    assert re.fullmatch("[xy]{30}", join_chunks(good.results).text) and engine.load().kv_tokens_used == 0


@pytest.mark.parametrize(
    ("grammar", "seconds", "reason"),
    [('start: "a" <[403]> "b"', 1e9, "the token 403, which the model lacks"), ("start: /a+/", -1, "one token took")],
)
def test_a_grammar_that_would_hurt_others_fails_alone(intake, monkeypatch, grammar, seconds, reason):
    good = ask(engine := engine_of(intake), [5], regex="[xy]{30}")
    monkeypatch.setattr("jaxllm.engine.intake.MAX_GRAMMAR_SECONDS", seconds)
    bad = ask(engine, [5], grammar=grammar)
    drain(engine)
    assert isinstance(error := bad.results[-1], InvalidArgument) and reason in str(error)
    assert re.fullmatch("[xy]{30}", join_chunks(good.results).text)


def test_min_tokens_holds_back_a_stop_token_that_the_grammar_allows(intake):
    options = {"regex": "[a.]+", "stop_token_ids": intake.tokenizer.encode("."), "likes": ["."]}
    assert min(len(one.text) for one in answers(intake, n=16, min_tokens=10, **options)) == 10


def test_no_range_allows_a_number_outside_it(intake):
    edges = [-1.5, -1, -0.5, 0, 0.001, 1, 1.5, 2]
    texts = [*map(str, edges), "-0", "0.0", "-0.0", "1.0", "-1.00", "0.0005", "0.25", "-0.75", "1.25"]
    for (low, high), *keys in product(
        combinations(edges, 2), ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
    ):
        schema = {"type": "number", **dict(zip(keys, (low, high), strict=True))}
        grammar = replace(answer_grammar(Sampling(json_schema=schema)), needs_trial=False)
        compiled = intake.compiler.compile(grammar)
        for text in texts:
            matcher, tokens = compiled.deep_copy(), intake.tokenizer.encode(text)
            allowed = matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
            assert fits(schema)(text) if allowed else not low < float(text) < high or float(text) % 1 == 0, (
                schema,
                text,
            )


@pytest.mark.parametrize(("format", "clock"), [("date", ""), ("date-time", "T23:59:59Z"), ("date-time", "T23:59:60Z")])
def test_dates_are_those_of_the_calendar(intake, format, clock):
    grammar = answer_grammar(Sampling(json_schema={"type": "string", "format": format}))
    compiled = intake.compiler.compile(replace(grammar, needs_trial=False))
    for year, month, day in product((0, 4, 1900, 2000, 2023, 2024, 2096), range(1, 13), (1, 19, 28, 29, 30, 31)):
        matcher, text = compiled.deep_copy(), f"{year:04}-{month:02}-{day:02}{clock}"
        tokens = intake.tokenizer.encode(json.dumps(text))
        with nullcontext() if matcher.try_consume_tokens(tokens) == len(tokens) else pytest.raises(ValueError):
            datetime.fromisoformat(text)


def test_a_property_may_have_a_keywords_name(intake):
    schema = {"properties": {"enum": {"type": "integer", "maximum": 2**63 - 1}}, "required": ["enum"], "type": "object"}
    assert all(fits(schema)(one.text) for one in answers(intake, json_schema=schema | {"additionalProperties": False}))


def test_bounds_that_a_float_cannot_hold(intake):
    ranges = [(2**53 + 1, 2**53 + 7), (-(2**60) - 900, -(2**60) - 1), (-(2**63), 2**63 - 1)]
    items = [{"type": "integer", "minimum": low, "maximum": high} for low, high in ranges]
    schema = {"type": "array", "prefixItems": items, "minItems": 3, "items": False}
    assert all(fits(schema)(one.text) for one in answers(intake, n=32, json_schema=schema))


# Each template has the words by which its format is known.
FORMATS = {
    "hermes": "{# tools <tool_call> #}",
    "llama 3": '{# tools "parameters": ipython #}',
    "mistral": "{# tools [TOOL_CALLS] #}",
    "mistral 11": "{# tools [TOOL_CALLS] [ARGS] #}",
    "smollm2": "{# SmolLM #}",
    "granite": "{# tools <|tool_call|> <|start_of_role|> #}",
}
PLACE = {"properties": {"at": {"$ref": "#/$defs/at"}}, "required": ["at"], "$defs": {"at": {"enum": [1, "here"]}}}
TOOLS = {"add": PERSON, "add_place": PLACE | {"additionalProperties": False}, "rest": {"maxProperties": 0}}


def tools_of(choice, strict=False, parallel=True):
    functions = [{"name": name, "parameters": schema, "strict": strict} for name, schema in TOOLS.items()]
    return read_tools([*functions[:2], {"name": "rest", "strict": strict}], choice, parallel)


def chatting(folder, template, markers=MARKERS, special=True):
    backend = train_bytes()
    backend.add_tokens([tokenizers.AddedToken(marker, special=special, normalized=False) for marker in markers])
    return intake_of(folder, {"tokenizer.json": backend.to_str()}, template)


def names_called(found):
    """For each answer. Every call must fit its tool."""
    assert all(fits(TOOLS[call.name])(call.arguments) for one in found for call in one.tool_calls)
    assert all(one.finish_reason == ("tool_calls" if one.tool_calls else "stop") for one in found)
    return [[call.name for call in one.tool_calls] for one in found]


@pytest.mark.parametrize("tokens", [MARKERS[2:], pytest.param([], marks=pytest.mark.slow)], ids=["special", "spelt"])
@pytest.mark.parametrize("form", FORMATS)
def test_required_and_named_calls_fit_their_schemas(tmp_path, form, tokens):
    intake = chatting(tmp_path, FORMATS[form] + tiny.TEMPLATE, tokens)
    found = answers(intake, USER, 24, tools_of("required"))
    names = names_called(found)
    assert all(names) and max(map(len, names)) > 1 and {name for own in names for name in own} == set(TOOLS)
    assert {one.text for one in found} == {""}
    assert names_called(answers(intake, USER, 4, tools_of("add_place"))) == [["add_place"]] * 4


@pytest.mark.parametrize("form", FORMATS)
def test_with_strict_tools_an_answer_is_text_or_ends_in_valid_calls(tmp_path, form):
    intake = chatting(tmp_path, FORMATS[form] + tiny.TEMPLATE, MARKERS[2:])
    tools, opener = tools_of("auto", strict=True, parallel=False), {"llama 3": "<|python_tag|>"}.get(form)
    opener = opener or ("[TOOL_CALLS]" if "mistral" in form else "<tool_call>")
    found = answers(intake, USER, 32, tools, likes=[opener, "{"])
    assert set(map(len, names_called(found))) == {0, 1}
    assert any(one.text and one.tool_calls for one in found) and not any(opener in one.text for one in found)


def test_a_call_that_a_stop_cuts_short_is_not_reported_as_made(tmp_path):
    intake = chatting(tmp_path, FORMATS["hermes"] + tiny.TEMPLATE, MARKERS[2:])
    (found,) = answers(intake, USER, 1, tools_of("add"), stop='"pets"')
    assert found.finish_reason == "stop" and found.tool_calls[0].arguments.endswith(", ")


def test_with_tools_and_a_schema_an_answer_follows_either(tmp_path):
    intake = chatting(tmp_path, FORMATS["hermes"] + tiny.TEMPLATE, MARKERS[2:])
    found = answers(intake, USER, 16, tools_of("auto", strict=True), json_schema=PERSON)
    assert {bool(names) for names in names_called(found)} == {False, True}
    assert all(one.text == "" if one.tool_calls else fits(PERSON)(one.text) for one in found)


def test_a_bad_schema_of_a_tool_is_refused_only_where_it_would_be_enforced(tmp_path):
    intake = chatting(tmp_path, FORMATS["hermes"] + tiny.TEMPLATE)
    tools = [{"name": "odd", "parameters": {"not": {}}}]
    with pytest.raises(InvalidArgument, match=r'cannot use tools: .*\["not"\]'):
        answers(intake, USER, 1, read_tools(tools, "required"))
    assert answers(intake, USER, 1, read_tools(tools), max_tokens=3)[0].token_ids


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("begun", [True, False])
def test_a_grammar_begins_after_the_reasoning(tmp_path, begun, special):
    intake = chatting(tmp_path, FORMATS["hermes"] + tiny.TEMPLATE + "<think>\n" * begun, special=special)
    options = {"likes": ["<think>", "</think>", "\n"], "n": 24}
    found = answers(intake, USER, regex="[0-9]{3}", **options)
    assert all(re.fullmatch("[0-9]{3}", one.text) for one in found)
    assert any(re.search("[^0-9]", one.reasoning or "") for one in found)
    closer = intake.tokenizer.added_ids["</think>"]
    assert {closer in one.token_ids for one in found} == {True, begun}

    found = answers(intake, USER, regex="[0-9]{3}", template_kwargs={"enable_thinking": False}, **options)
    assert all(re.fullmatch("[0-9]{3}", one.text) and closer not in one.token_ids for one in found)
    if special:
        found = answers(intake, USER, tools=tools_of("add"), **options)
        assert names_called(found) == [["add"]] * 24 and any(one.reasoning for one in found)


@pytest.mark.parametrize("choice", [" <think>a", "\n\n\na", "<this"])
def test_an_answer_that_begins_as_a_thought_does_or_ends_is_kept_whole(tmp_path, choice):
    intake = chatting(tmp_path, FORMATS["hermes"] + tiny.TEMPLATE)
    found = answers(intake, USER, 16, choices=[choice], likes=["<think>", "</think>", "\n"])
    assert {one.text for one in found} == {choice} and {bool(one.reasoning) for one in found} == {False, True}
