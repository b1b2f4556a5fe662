"""Speculation on real runners. Each model drafts for itself, in int8, so most guesses are right at any temperature."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest

import jaxllm
from jaxllm import InvalidArgument, Sampling
from tests import tiny
from tests.cluster.processes import JAXLLM

SMALL = {"max_step_tokens": 16, "kv_cache_tokens": 160, "max_context": 112}
WINDOWED = {"model_type": "mistral", "sliding_window": 21}
WIDE = {"hidden_size": 1100, "num_hidden_layers": 2}  # XLA sums a large array in another order than a small one
slow = pytest.mark.slow
CASES = {
    "float32": (tiny.LLAMA, {"dtype": "float32"}),
    "int8-window": (tiny.LLAMA | WINDOWED | WIDE, {"quantize": "int8"}),
    "bloom-2x2": (tiny.BLOOM, {"dtype": "float32", "mesh": "2x2"}),
    "int8-cache": (tiny.LLAMA | WINDOWED, {"kv_dtype": "int8", "mesh": "2x2", "links": "native"}),
    "int4": (tiny.LLAMA, {"quantize": "int4"}),
    "opt-16-bit": (tiny.OPT, {}),
    "xla-window": (tiny.LLAMA | WINDOWED, {"dtype": "float32", "kernels": "xla"}),
    "3x1": (tiny.LLAMA, {"quantize": "int8", "mesh": "3x1", "links": "native"}),
    "1x5": (tiny.LLAMA | WIDE, {"dtype": "float32", "mesh": "1x5", "links": "native"}),
    "1x5-xla-links": (tiny.LLAMA | WIDE, {"dtype": "float32", "mesh": "1x5"}),
    "1x3": (tiny.GPT2, {"quantize": "int8", "mesh": "1x3", "sync_dtype": "int8"}),
}
SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(seed=1, temperature=1.5, top_p=0.9, top_k=40),
    Sampling(seed=2, temperature=0.7, repetition_penalty=1.3, frequency_penalty=0.4, logit_bias={7: 2.0}),
    Sampling(temperature=0, presence_penalty=0.5, echo=True),
]


def steady(llm):
    """With a clock that stands still it keeps its first estimates, by which drafts pay."""
    llm._engine._scheduler.speculator._clock = lambda: 0.0
    return llm


@contextmanager
def plainly(llm):
    """As with speculate=False, but with nothing more to compile."""
    scheduler = llm._engine._scheduler
    speculator, scheduler.speculator = scheduler.speculator, None
    yield
    scheduler.speculator = speculator


@pytest.fixture(
    scope="module", params=[name if i < 3 else pytest.param(name, marks=slow) for i, name in enumerate(CASES)]
)
def drafting(request, tmp_path_factory):
    config, options = CASES[request.param]
    folder = tiny.write_model(tmp_path_factory.mktemp("model"), config, dtype="float32" if options else "float16")
    draft = folder
    if options.get("quantize") == "int4":  # which changes random weights too much for an int8 draft to agree
        draft = tmp_path_factory.mktemp("draft") / "int4"
        subprocess.run([*JAXLLM, "convert", folder, draft, "--quantize", "int4"], check=True)
    with jaxllm.LLM(folder, draft_model=draft, **SMALL, **options) as llm:
        yield steady(llm)


def check_same(llm, prompts, **options):
    options = {"max_tokens": 50, "ignore_eos": True, "logprobs": 3} | options
    with plainly(llm):
        expected = llm.generate(prompts, **options)
    found = llm.generate(prompts, **options)
    exact = llm._runner.description.kernels == "native"
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
        assert [list(top) for top in ours.top_logprobs] == [list(top) for top in theirs.top_logprobs]
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, rtol=0, atol=0 if exact else 1e-4)
        assert theirs.usage.draft_tokens == 0 and ours.usage.accepted_tokens <= ours.usage.draft_tokens
    return found


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=["greedy", "seeded", "penalties", "echo"])
def test_the_answer_is_the_same_to_the_bit_across_page_edges_and_from_the_prefix_cache(drafting, sampling):
    for length in (15, 33):
        (found,) = check_same(drafting, [tiny.random_ids(length, length)], sampling=sampling)
        assert found.usage.accepted_tokens > 15
    assert found.usage.cached_tokens == (0 if sampling.echo else 32)


def test_pages_that_drafts_filled_serve_the_next_turn(drafting):
    first = drafting.generate(tiny.random_ids(9), max_tokens=60, seed=5, ignore_eos=True)
    prompt, options = first.prompt_token_ids + first.token_ids, {"max_tokens": 4, "temperature": 0, "logprobs": 0}
    cached, fresh = (drafting.generate(prompt, cache_salt=salt, **options) for salt in (None, "fresh"))
    assert first.usage.accepted_tokens and (cached.usage.cached_tokens, fresh.usage.cached_tokens) == (64, 0)
    np.testing.assert_allclose(cached.logprobs, fresh.logprobs, atol=1e-5)


def test_with_preemption(drafting):
    before = drafting._engine.load().preemptions
    found = check_same(drafting, [tiny.random_ids(20, seed) for seed in range(3)], sampling=SAMPLINGS[2], max_tokens=70)
    assert drafting._engine.load().preemptions >= before + 2 and sum(one.usage.accepted_tokens for one in found) > 30


@pytest.mark.parametrize("logprobs", [None, 3])
def test_a_grammar_masks_each_drafted_token(drafting, logprobs):
    pattern, prompts = r"([a-z]{5} fox [0-9]{3}, ){4}", [tiny.random_ids(40, seed) for seed in range(3)]
    options = {"regex": pattern, "seed": 1, "max_tokens": 70, "logprobs": logprobs}
    with plainly(drafting):
        expected = drafting.generate(prompts, **options)
    found = drafting.generate(prompts, **options)  # where a step with any forced tokens has no drafts
    found += [drafting.generate(prompt, **options | {"seed": seed}) for seed, prompt in enumerate(prompts, 1)]
    assert [one.token_ids for one in found] == [one.token_ids for one in expected] * 2
    assert all(re.fullmatch(pattern, one.text) for one in found)
    assert sum(one.usage.accepted_tokens for one in found) > 15


def test_an_answer_ends_within_a_draft(drafting):
    prompt, options = tiny.random_ids(5), {"seed": 4, "ignore_eos": True}
    chunks = list(drafting.stream(prompt, max_tokens=30, **options))
    assert [len(chunk.token_ids) for chunk in chunks] == [1] * 30
    for last in range(12, 18):
        check_same(drafting, [prompt], max_tokens=last, **options)
        stops = [{"stop_token_ids": chunks[last].token_ids}, {"stop": "".join(c.text for c in chunks[last:][:3])}]
        for stop in stops:
            (found,) = check_same(drafting, [prompt], **stop, **options)
            assert found.finish_reason == "stop" and found.usage.accepted_tokens <= len(found.token_ids)
    assert len(check_same(drafting, [tiny.random_ids(100)], seed=1)[0].token_ids) == 12  # the context's end


def test_lookups_are_on_by_default_and_can_be_switched_off(tiny_llama, llm):
    options = {"max_tokens": 40, "temperature": 0, "logit_bias": {9: 100}}
    found = llm.generate([9] * 3, **options)
    with jaxllm.LLM(tiny_llama, dtype="float32", speculate=False) as plain:
        expected = plain.generate([9] * 3, **options)
    assert found == expected and expected.usage.draft_tokens == 0


def test_a_draft_model_may_be_of_another_kind_with_another_padding(tiny_llama, tmp_path):
    large = tiny.write_model(tmp_path / "large", tiny.LLAMA, vocab_size=340)
    small = tiny.write_model(tmp_path / "small", tiny.GPT2, vocab_size=335, n_positions=24)
    for model, draft, last in [(large, small, 339), (tiny_llama, small, 330)]:
        with jaxllm.LLM(model, draft_model=draft, max_step_tokens=4) as llm:
            (found,) = check_same(steady(llm), [[5, last, 6]], seed=0, temperature=9, logit_bias={last: 9})
            assert found.usage.draft_tokens > 0
            (found,) = check_same(llm, [[5, last, 6]], seed=0, regex="[a-z]{30}")
            assert found.usage.draft_tokens > 0 and re.fullmatch("[a-z]{30}", found.text)


def test_a_draft_model_that_cannot_serve_is_refused_at_the_start(tiny_llama, tmp_path):
    other = shutil.copytree(tiny_llama, tmp_path / "other")
    saved = json.loads((other / "tokenizer.json").read_text())
    vocab = saved["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(saved))
    bare = tiny.write_model(tmp_path / "bare", tiny.LLAMA, tokenizer=False, vocab_size=300)
    for options, message in [
        ({"draft_model": other}, rf"tokenizer of .*other is not that of .*: its token {vocab['b']} is 'b', not 'a'"),
        ({"draft_model": bare}, "it has 300 tokens, not 331"),
        ({"draft_model": tmp_path / "absent"}, "cannot use draft_model: .*absent"),
        ({"draft_model": tiny_llama, "speculate": False}, "no use with speculate off"),
    ]:
        with pytest.raises(InvalidArgument, match=message) as caught:
            jaxllm.LLM(tiny_llama, **options)
        assert caught.value.param == "draft_model"
