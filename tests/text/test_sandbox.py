"""A template ends at a limit of time or size, and with its caller."""

import threading
import tracemalloc
from types import SimpleNamespace

import pytest

from jaxllm import InvalidArgument, Sampling, Unavailable
from jaxllm.base.abandon import run_until
from jaxllm.engine.intake import Intake
from jaxllm.text import sandbox

HELLO = [{"role": "user", "content": "Hello"}]
FOREVER = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
RECURSION = "{% macro f(n) %}{% if n %}{% set _ = f(n - 1) %}{% set _ = f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}"


@pytest.mark.parametrize("template", [FOREVER.replace("BODY", ""), RECURSION])
def test_a_loop_ends_at_the_time_limit(load, template, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1)
    with pytest.raises(InvalidArgument, match=r"did not finish in 0\.1 s"):
        load("bytes", chat_template=template).template.render(HELLO)


def test_a_loop_ends_with_its_caller(load, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 1e6)
    tokenizer, left = load("bytes", chat_template=FOREVER.replace("BODY", "")), threading.Event()
    threading.Timer(0.1, left.set).start()
    with pytest.raises(Unavailable, match="has ended"):
        run_until(left, lambda: tokenizer.template.render(HELLO))


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 10 ** 10 }}",
        "{{ 10 ** 10 * [1] }}",
        "{{ 9 ** (9 ** 99) }}",
        "{% set s = namespace(a='a') %}" + FOREVER.replace("BODY", "{% set s.a = s.a + s.a %}"),
        "{% set s = namespace(a='a') %}" + FOREVER.replace("BODY", "{% set s.a = s.a ~ s.a %}"),
        *(
            "{% set s = namespace(a='a' * 999) %}{% for _ in range(17) %}{% set s.a = " + doubled + " %}{% endfor %}"
            for doubled in ("[s.a, s.a] | join", "''.join([s.a, s.a])", "'%s%s' % (s.a, s.a)")
        ),
        FOREVER.replace("BODY", "a" * 999),
        "{% set s %}{% for a in range(99999) %}" + "a" * 9999 + "{% endfor %}{% endset %}",
    ],
    ids=range(10),
)
def test_a_huge_value_is_never_built(load, template):
    tokenizer = load("bytes", chat_template=template)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidArgument, match=r"more than 16777216 characters|number is too large"):
            tokenizer.template.render(HELLO)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def nested(depth, value):
    return value if not depth else [nested(depth - 1, value)]


@pytest.mark.parametrize(
    ("content", "kwargs", "message"),
    [
        ([{"type": "text", "content": "a", "text": "word " * 800_000}], {}, "where the limit is 2097152"),
        ("语言" * 500_000, {}, "which make more tokens|where the limit"),
        ("", {"tools": ["a" * 2**23]}, "the limit is 2097152"),
        ("", {"tools": nested(500, [])}, "nested more than 64"),
        ("", {"tools": nested(60, [0] * 500_000)}, "longer than the model's context"),
    ],
    ids=range(5),
)
def test_the_rendered_text_is_limited_before_it_is_tokenized(load, content, kwargs, message, monkeypatch):
    tokenizer = load("bytes", chat_template="{{ tools | tojson(indent=4) }}{{ messages[0].content }}")
    tokenizer.max_token_chars, lengths, encode = 256, [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, *a, **k: lengths.append(len(text)) or encode(text, *a, **k))
    intake = Intake(SimpleNamespace(vocab_size=340, num_hidden_layers=1, eos_token_ids=()), tokenizer, 2**17)
    with pytest.raises(InvalidArgument, match=message):
        intake.generation([{"role": "user", "content": content}], Sampling(), kwargs)
    assert sum(lengths) <= 2**18


def test_a_long_prompt_that_just_fits_is_taken(load, texts):
    tokenizer, text = load("sentencepiece"), "".join(texts) * 12
    ids, config = tokenizer.encode(text), SimpleNamespace(vocab_size=10**6)
    assert len(text) > 2**16 and Intake(config, tokenizer, len(ids)).prompt_ids(text) == ids
