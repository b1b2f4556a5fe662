"""Structured output from a random model at a high temperature, which only the masks keep valid."""

import json
import random

import jsonschema
import numpy as np
import pydantic
import pytest

import jaxllm
from jaxllm import InvalidArgument, Sampling
from tests import tiny

NAMES = ["a", "the dog", "é", 'say "hi"', "type", "enum", "", "a/b\\"]
VALUES = [None, True, 0, -7, 2.5, "", "fox", "😀\n", [1, "a"], {"a": None}]


def random_schema(rng, depth):
    """Some value fits it. `#/$defs/tree` must be defined."""
    low, count = rng.randint(-300, 300), rng.randrange(3)
    leaves = [
        {"type": rng.choice(["string", "integer", "number", "boolean", "null", ["integer", "null"]])},
        {"type": "string", "minLength": count, "maxLength": count + rng.randrange(4)},
        {"type": "string", "pattern": rng.choice([r"^[a-c]{2}\d?$", r'^["\\/\n]{1,3}$', "^(é|x-y)$", "[aeo]"])},
        {"type": "string", "format": rng.choice(["date", "ipv4", "uuid"])},
        {"type": "integer", rng.choice(["minimum", "exclusiveMinimum"]): low, "maximum": low + rng.randint(1, 150)},
        {"type": "integer", "multipleOf": rng.randint(2, 9), "minimum": low, "exclusiveMaximum": low + 30},
        {"type": "number", "exclusiveMinimum": low / 8, "maximum": (low + rng.randint(1, 40)) / 8},
        {"allOf": [{"type": "integer", "minimum": low}, {"maximum": low + count}]},
        {"enum": rng.sample(VALUES, 3)},
        {"const": rng.choice(VALUES)},
        {"$ref": "#/$defs/tree"},
    ]
    if not depth:
        return rng.choice(leaves)
    inner, names = [random_schema(rng, rng.randrange(depth)) for _ in range(3)], rng.sample(NAMES, 3)
    fields = {"type": "object", "properties": dict(zip(names, inner, strict=True)), "required": names[count:]}
    return rng.choice(
        [
            fields | {"additionalProperties": False},
            fields | {"additionalProperties": rng.choice([False, True, inner[0]])},
            {"type": "array", "items": inner[0], "minItems": count, "maxItems": count + rng.randrange(3)},
            {"type": "array", "prefixItems": inner, "items": False, "minItems": count + 1},
            {"anyOf": inner},
        ]
    )


def hot(llm, **options):
    """Tokens that close a string, a list or the answer are favoured, so that most answers end in time."""
    closers = [*(token for text in '"]},' for token in llm.tokenize(text)), tiny.ENDS["eos_token_id"]]
    return {"temperature": 4, "max_tokens": 200, "seed": 0, "logit_bias": dict.fromkeys(closers, 9)} | options


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 200))])
def test_an_answer_that_ends_by_itself_fits_a_generated_schema(llm, seed):
    rng = random.Random(seed)
    tree = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}
    parts = [random_schema(rng, depth) for depth in (0, 1, 2)]
    schema = {"type": "array", "prefixItems": parts, "items": False, "minItems": 3, "$defs": {"tree": tree}}
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    rounds = (llm.generate(["Hello"] * 12, **hot(llm, json_schema=schema, seed=12 * turn)) for turn in range(9))
    ended = next(filter(None, ([one.text for one in found if one.finish_reason == "stop"] for found in rounds)))
    for text in ended:
        validator.validate(json.loads(text))


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    age: int | None = pydantic.Field(ge=0, lt=30)


class Owner(pydantic.BaseModel, extra="forbid"):
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


def test_a_pydantic_model_in_a_chat(llm):
    found = llm.chat([[{"role": "user", "content": "Hello"}]] * 8, **hot(llm, json_schema=Owner))
    assert [Owner.model_validate_json(one.text, strict=True) for one in found if one.finish_reason == "stop"]


def test_a_greedy_token_is_the_likeliest_that_is_allowed_and_has_its_unmasked_logprob(llm):
    digits = [token for token in range(tiny.VOCAB) if llm.detokenize([token]) in list("0123456789")]
    found = llm.generate(prompt := tiny.random_ids(5), regex="[0-9]{12}", temperature=0, logprobs=0)
    logits = llm.logits(prompt + found.token_ids)[4:-1]
    assert found.token_ids == [digits[index] for index in logits[:, digits].argmax(axis=1)]
    expected = logits[range(12), found.token_ids] - np.logaddexp.reduce(logits, axis=1)
    np.testing.assert_allclose(found.logprobs, expected, atol=1e-4)


def test_min_tokens_is_exact(llm):
    options = {"logit_bias": {tiny.ENDS["eos_token_id"]: 100}}
    assert [len(llm.generate("Hello", min_tokens=count, **options).token_ids) for count in (0, 1, 7)] == [1, 2, 8]


def test_thinking_is_switched_off_though_the_template_has_no_switch(llm, monkeypatch):
    tokenizer, (letter,) = llm._engine.intake.tokenizer, llm.tokenize("a")
    monkeypatch.setitem(tokenizer.added_ids, "<think>", letter)
    monkeypatch.setitem(tokenizer.added_ids, "</think>", letter + 1)
    for thinks in (True, False):
        options = {"template_kwargs": {"enable_thinking": thinks}, "logit_bias": {letter: 100}, "max_tokens": 3}
        assert (letter in llm.chat([{"role": "user", "content": "Hello"}], **options).token_ids) == thinks


def mixed(llm):
    kinds = [{}, {"json_schema": Owner}, {"min_tokens": 20}, {"regex": "[0-9]+ fox [a-z]{4}"}, {"top_k": 5}]
    return [Sampling(**hot(llm, max_tokens=40, seed=seed, **kind)) for seed, kind in enumerate(kinds)]


def test_requests_with_and_without_masks_get_what_they_get_alone(llm):
    prompt, samplings = tiny.random_ids(40), mixed(llm)
    together = llm.generate([prompt] * 5, sampling=samplings)
    alone = [llm.generate(prompt, sampling=sampling) for sampling in samplings]
    assert [one.token_ids for one in together] == [one.token_ids for one in alone]
    assert alone[1].usage.cached_tokens == 32 and len(alone[2].token_ids) > 20


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"mesh": "3x1"}, {"mesh": "2x2", "kernels": "xla"}], ids=str)
def test_a_mesh_gives_the_same_tokens(llm, tiny_llama, options):
    with jaxllm.LLM(tiny_llama, dtype="float32", max_step_tokens=16, **options) as other:
        found, expected = (one.generate(["Hello"] * 5, sampling=mixed(llm)) for one in (other, llm))
    assert [one.token_ids for one in found] == [one.token_ids for one in expected]


def test_a_bad_schema_disturbs_no_stream(llm):
    options = hot(llm, json_schema=Owner)
    first = next(stream := llm.stream("Hello", **options))
    with pytest.raises(InvalidArgument, match="cannot use json_schema: Invalid type: text"):
        llm.generate("Hello", json_schema={"type": "text"})
    assert first.text + "".join(chunk.text for chunk in stream) == llm.generate("Hello", **options).text
