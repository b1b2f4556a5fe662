"""An answer that is resumed at any token has the chunks of one that was never cut."""

import random
from dataclasses import replace

import pytest

from jaxllm import InvalidArgument, Sampling
from jaxllm.engine.outputs import join_chunks
from jaxllm.text.harmony import TOKENS
from jaxllm.text.tools import read_tools
from tests import tiny
from tests.engine.driving import drain, submit
from tests.engine.test_constraints import (  # noqa: F401
    FORMATS,
    PERSON,
    USER,
    chatting,
    closing,
    engine_of,
    no_clock,
    tools_of,
)
from tests.text import templates
from tests.text.test_harmony import CALL, REMARK, THOUGHT
from tests.text.test_prompting import TOOLS
from tests.text.test_replies import play

PROMPT = "Hello world, the quick brown fox jumps over a lazy dog 😀"
CASES = {
    "plain": {},
    "penalties": {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.25},
    "min_tokens": {"min_tokens": 12, "stop_token_ids": range(25)},
    "echo": {"echo": True, "logprobs": 2},
    "schema": {"json_schema": PERSON, "max_tokens": 80},
    "schema and logprobs": {"json_schema": PERSON, "logprobs": 0},
    "forced": {"choices": ["ﬁ  你好 world", "a lazy dog 😀"]},
    "regex": {"regex": r"[a-c]{2,20}(é|😀)+", "min_tokens": 8, "stop": "cab"},
}


@pytest.fixture(scope="module")
def intake(tmp_path_factory):
    intake = chatting(tmp_path_factory.mktemp("resume"), FORMATS["hermes"] + tiny.TEMPLATE)
    intake.config.vocab_size = 416  # a paper runner would draw the spare bits of a mask's last word
    return intake


def comparable(chunks):
    """Only the engine that ends an answer knows what its cache held."""
    return [replace(chunk, usage=chunk.usage and replace(chunk.usage, cached_tokens=0)) for chunk in chunks]


def resumed(intake, ask, ids):
    intake.resume(generation := intake.generation(*ask), ids, intake.generation(*ask).tokens)
    return generation


def check_every_cut(intake, *ask, **engine):
    whole = submit(first := engine_of(intake, **engine), intake.generation(*ask))
    drain(first)
    ids, second = join_chunks(whole.results).token_ids, engine_of(intake, **engine)
    rests = [submit(second, resumed(intake, ask, ids[:cut])) for cut in range(len(ids))]
    drain(second)
    for cut, rest in enumerate(rests):
        assert comparable(rest.results) == comparable(whole.results[cut:])
    return join_chunks(whole.results), [rest.results[-1].usage for rest in rests]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
@pytest.mark.parametrize("name", CASES)
def test_sampling_options(intake, name, seed):
    sampling = Sampling(**{"seed": seed, "max_tokens": 24, "logit_bias": closing(intake)} | CASES[name])
    check_every_cut(intake, PROMPT, sampling)


def test_thoughts_and_calls_under_a_grammar(intake):
    likes = closing(intake, "<think>", "</think>", "</tool_call>")
    samplings = [Sampling(seed=seed, max_tokens=70, logit_bias=likes) for seed in range(4)]
    found = [check_every_cut(intake, USER, sampling, None, tools_of("required"))[0] for sampling in samplings]
    assert any(one.reasoning for one in found) and any(one.tool_calls for one in found)


@pytest.mark.parametrize("draft_model", [{}, {"misses": 0.2}])
def test_speculation(intake, draft_model):
    sampling = Sampling(seed=1, max_tokens=40, ignore_eos=True)
    _, usages = check_every_cut(intake, PROMPT, sampling, speculate=True, repeats=0.9, **draft_model)
    assert any(usage.accepted_tokens for usage in usages[1:])


def test_the_prefix_cache_serves_the_answer_too_but_usage_counts_only_the_prompt(intake):
    ask, engine = ([5] * 20, Sampling(seed=0, max_tokens=60, ignore_eos=True, echo=True, logprobs=0)), engine_of(intake)
    whole = submit(engine, intake.generation(*ask))
    drain(engine)
    rest = submit(engine, resumed(intake, ask, whole.tokens[20:70]))
    drain(engine)
    assert comparable(rest.results) == comparable(whole.results[50:])
    assert (engine.load().cached_tokens, rest.results[-1].usage.cached_tokens) == (64, 20)


def check_script(intake, script, *ask):
    ids = intake.tokenizer.encode(script, False)
    whole = play(intake.generation(*ask), ids)
    assert whole[-1].finish_reason
    for cut in range(len(whole)):
        assert play(resumed(intake, ask, ids[:cut]), ids[cut:]) == whole[cut:]
    return join_chunks(whole)


def test_characters_and_stop_strings_that_span_the_cut(intake):
    rng = random.Random(0)
    for _ in range(20):
        script = "".join(rng.choices(["😀", "你好", "é", " the", "ZZ", "Z😀", "\n"], k=10)) + "Z😀Z你 more"
        found = check_script(intake, script, PROMPT, Sampling(stop=["Z😀Z你", "é\n你"]))
        assert script.startswith(found.text) and "more" not in found.text


def test_staged_thoughts_and_calls(intake, tmp_path):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call>'
    harmony = chatting(tmp_path, templates.HARMONY, TOKENS)
    for own, script in [(intake, f"<think>Hm.</think>Wait.{call}{call}</s>"), (harmony, THOUGHT + REMARK + CALL)]:
        found = check_script(own, script, USER, Sampling(seed=3), None, read_tools(TOOLS))
        assert (found.reasoning, found.text) == ("Hm.", "Wait.") and found.tool_calls and found.usage.reasoning_tokens


@pytest.mark.parametrize(
    ("options", "tokens", "message"),
    [
        ({}, [5, 416], "has the id 416"),
        ({}, [-1], "has the id -1"),
        ({"max_tokens": 3}, [5] * 3, "3 tokens, but max_tokens or max_context ends the answer at 3"),
        ({"max_tokens": None}, [5] * 2000, "max_context ends the answer"),
        ({}, "a</s>", r"\[1\] is 1, which ends the answer"),
        ({"stop": "ZZ"}, "ZZZ", r"\[1\] .* ends the answer"),
        ({"choices": ["Z"]}, "Z", "ends the answer"),
        ({"regex": "Z+"}, "ZZ!", r"\[2\] .* forbids"),
        ({"min_tokens": 3}, "Z</s>", "forbids"),
    ],
)
def test_tokens_of_no_unfinished_answer_are_refused(intake, options, tokens, message):
    ids = intake.tokenizer.encode(tokens, False) if isinstance(tokens, str) else tokens
    with pytest.raises(InvalidArgument, match=message) as caught:
        resumed(intake, (PROMPT, Sampling(**options)), ids)
    assert caught.value.param == "resume.token_ids"


def test_another_prompt_is_refused(intake):
    with pytest.raises(InvalidArgument, match="same tokenizer") as caught:
        intake.resume(intake.generation([5, 6], Sampling()), [7], [5, 7])
    assert caught.value.code == "other_prompt"
