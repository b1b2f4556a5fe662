"""The public Python interface, on a tiny model."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm import InvalidArgument, Sampling
from jaxllm.base.options import Options, public_name
from tests import tiny
from tests.oracle import reference_greedy, reference_logits

PROMPT = tiny.random_ids(20)
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


def python(code, *arguments, **environment):
    unset = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], env=unset | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_completion(llm):
    done = llm.generate("Hello world", **GREEDY)
    assert done.prompt_token_ids == llm.tokenize("Hello world")
    assert done.text == llm.detokenize([token for token in done.token_ids if token > 2])
    assert (done.finish_reason, done.logprobs, done.usage.completion_tokens) == ("length", None, 12)
    assert 0 <= done.timing.queued <= done.timing.first_token <= done.timing.total
    assert llm.generate("Hello world", echo=True, **GREEDY).text == "Hello world" + done.text
    chunks = list(llm.stream("Hello world", **GREEDY))
    assert "".join(chunk.text for chunk in chunks) == done.text
    assert [chunk.usage for chunk in chunks] == [None] * 11 + [done.usage]


def test_forms_of_prompts(llm):
    expected = llm.generate(PROMPT, **GREEDY).token_ids
    for form in (tuple(PROMPT), np.array(PROMPT), jax.numpy.array(PROMPT)):
        assert llm.generate(form, **GREEDY).token_ids == expected
    for form in ([PROMPT, "Hello"], np.array([PROMPT, PROMPT]), [np.array(PROMPT)]):
        assert llm.generate(form, **GREEDY)[0].token_ids == expected


def test_forms_of_options():
    assert Sampling(temperature=None, top_k=None, stop=None, echo=None) == Sampling()
    assert Sampling(max_tokens=None).max_tokens is None
    given = Sampling(temperature=jax.numpy.float32(0.5), ignore_eos=np.True_, logit_bias={5: np.array(2.0)})
    assert repr(given) == repr(Sampling(temperature=0.5, ignore_eos=True, logit_bias={5: 2.0}))
    assert Options(dtype=None, stage_layers=np.array([3, 1])) == Options(stage_layers="3,1")
    with pytest.raises(InvalidArgument, match="model must be"):  # an unset variable must not load another model
        Options(None)


def test_logprobs_and_scores_equal_transformers(llm, tiny_llama):
    done = llm.generate(
        tiny.random_ids(150), max_tokens=6, temperature=0.5, logprobs=3, echo=True, seed=1, presence_penalty=1
    )
    ids = done.prompt_token_ids + done.token_ids
    expected = np.asarray(jax.nn.log_softmax(reference_logits(tiny_llama, ids)))[:-1]
    chosen = expected[np.arange(len(expected)), ids[1:]]
    np.testing.assert_allclose(done.prompt_logprobs + done.logprobs, chosen, atol=1e-3)
    assert [list(top) for top in done.prompt_top_logprobs + done.top_logprobs] == np.argsort(-expected)[:, :3].tolist()
    score, lone = llm.score([ids, [5]])
    np.testing.assert_allclose(score.logprobs, chosen, atol=1e-3)
    assert score.is_greedy == (expected.argmax(axis=1) == ids[1:]).tolist()
    assert lone == jaxllm.Score([5], [], [])


def test_repetition_penalty_equals_transformers(llm, tiny_llama):
    tokens = llm.generate(PROMPT, **GREEDY | {"max_tokens": 40}, repetition_penalty=1.7).token_ids
    assert tokens == reference_greedy(tiny_llama, PROMPT, 40, repetition_penalty=1.7)


def test_presence_frequency_and_bias(llm):
    bias = {7: 4.0, "9": 3.0, 11: -float("inf")}
    options = GREEDY | {"max_tokens": 30, "presence_penalty": 0.4, "frequency_penalty": 0.3, "logit_bias": bias}
    tokens = llm.generate(PROMPT, **options).token_ids
    for step, logits in enumerate(llm.logits(PROMPT + tokens)[len(PROMPT) - 1 : -1]):
        counts = np.bincount(np.array(tokens[:step], int), minlength=tiny.VOCAB)
        logits[[7, 9, 11]] += list(bias.values())
        assert (logits - 0.4 * (counts > 0) - 0.3 * counts).argmax() == tokens[step]


def test_seeds(llm, tiny_llama):
    options = {"max_tokens": 16, "ignore_eos": True, "top_p": 0.95}
    together = [c.token_ids for c in llm.generate([PROMPT] * 3, seed=41, **options)]
    assert together[1] == llm.generate(PROMPT, seed=42, **options).token_ids != together[0]
    each = llm.generate(["Hello", PROMPT], sampling=[Sampling(), Sampling(seed=42, **options)])
    assert each[1].token_ids == together[1]
    assert llm.generate(PROMPT, **options).token_ids != llm.generate(PROMPT, **options).token_ids
    with jaxllm.LLM(tiny_llama, dtype="float32", mesh="3x2", kv_cache_tokens=64, max_step_tokens=16) as tight:
        assert [c.token_ids for c in tight.generate([PROMPT] * 3, seed=41, **options)] == together
        assert tight._engine.load().preemptions > 0


def test_stops(llm):
    ids = llm.tokenize("Hello world. The capital of France is Paris")
    options = {"logit_bias": dict.fromkeys(ids, 50), "seed": 3, "max_tokens": 20}
    whole = llm.generate(PROMPT, **options)
    stop = whole.text[20:29]
    chunks = list(llm.stream(PROMPT, stop=["never", stop], **options))
    assert "".join(chunk.text for chunk in chunks) == whole.text.split(stop)[0] and chunks[-1].finish_reason == "stop"
    end = whole.token_ids.index(whole.token_ids[5])
    done = llm.generate(PROMPT, stop_token_ids=[whole.token_ids[end]], **options)
    assert (done.token_ids, done.text) == (whole.token_ids[: end + 1], llm.detokenize(whole.token_ids[:end]))
    ended = llm.generate(PROMPT, logit_bias={2: 100})
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([2], "", "stop")


def test_lengths(llm):
    assert len(llm.generate(PROMPT, ignore_eos=True).token_ids) == 128
    for answer in (llm.chat(HELLO, ignore_eos=True), llm.chat([HELLO], sampling=Sampling(ignore_eos=True))[0]):
        assert answer.prompt_token_ids == llm.tokenize(HELLO)
        assert (len(answer.prompt_token_ids) + len(answer.token_ids), answer.finish_reason) == (256, "length")
    assert len(llm.chat(HELLO, ignore_eos=True, max_tokens=128).token_ids) == 128
    assert llm.generate(PROMPT, max_tokens=0).token_ids == llm.generate([5] * 256).token_ids == []


def test_the_prefix_cache_changes_nothing_but_usage(llm):
    prompt = tiny.random_ids(100, seed=9)
    first, twin = llm.generate([prompt, prompt], **GREEDY)
    again = llm.generate(prompt, **GREEDY)
    assert first.token_ids == twin.token_ids == again.token_ids
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 96)


def test_threads_get_their_own_results(llm):
    prompts = [tiny.random_ids(n, seed=n) for n in range(1, 60, 5)]
    with ThreadPoolExecutor(6) as pool:
        threaded = list(pool.map(lambda prompt: llm.generate(prompt, **GREEDY).token_ids, prompts))
    assert threaded == [llm.generate(prompt, **GREEDY).token_ids for prompt in prompts]


def test_closing_a_stream_frees_its_pages(llm):
    stream = llm.stream(PROMPT, max_tokens=None, ignore_eos=True)
    next(stream)
    stream.close()
    llm._engine.between_steps(lambda: None).result()
    assert llm._engine.load().kv_tokens_used == 0


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        (None, {}, "prompt must be"),
        ([1.5], {}, "prompt must be"),
        (["Hello", [1, 331]], {}, "prompt has the id 331"),
        ([-1], {}, "prompt has the id -1"),
        ([2**70], {}, "prompt must be"),
        ([5] * 257, {}, "257 tokens, but max_context is 256"),
        ("Hello" * 10**6, {}, "max_context is 256"),
        ("Hi", {"logit_bias": {331: 1}}, "logit_bias has the id 331"),
        ("Hi", {"stop_token_ids": [400]}, "stop_token_ids has the id 400"),
        ("Hi", {"temperature": float("nan")}, "temperature must be"),
        ("Hi", {"top_p": 1.5}, "top_p must be a number from 0 to 1, got 1.5"),
        ("Hi", {"max_tokens": True}, "max_tokens must be"),
        ("Hi", {"logprobs": 21}, "logprobs must be"),
        ("Hi", {"stop": ""}, "stop must be"),
        ("Hi", {"stop": "\ud800"}, "stop must be valid Unicode"),
        ("Hi", {"stop_token_ids": np.array(3)}, "stop_token_ids must be"),
        ("Hi", {"logit_bias": {5: -(10**400)}}, "each value of logit_bias must be"),
        ("Hi", {"temprature": 1}, "did you mean temperature"),
        (["a", "b"], {"sampling": [Sampling()]}, "1 entries for 2 prompts"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests(llm, prompt, options, message):
    with pytest.raises(InvalidArgument, match=message):
        llm.generate(prompt, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": "5x1"}, "4 layers"),
        ({"mesh": "3x4"}, "needs 12 devices, found 10 .* JAX_NUM_CPU_DEVICES=12"),
        ({"max_context": 257}, "limit is 256"),
        ({"max_context": 100, "kv_cache_tokens": 64}, "kv_cache_tokens is 64"),
        ({"kv_cache_tokens": 2**31 - 1}, "lower kv_cache_tokens"),
        ({"quantize": "int3"}, "'int8' or 'int4'"),
        ({"quantise": "int8"}, "did you mean quantize"),
    ],
    ids=str,
)
def test_bad_options(tiny_llama, options, message):
    with pytest.raises(InvalidArgument, match=message):
        jaxllm.LLM(tiny_llama, **options)


def test_a_mesh_of_the_users_own_and_a_model_with_no_tokenizer(tmp_path, llm):
    mesh = jax.make_mesh((2, 1), ("stage", "tensor"), devices=jax.devices()[5:7])
    with jax.set_mesh(jax.make_mesh((8,), ("data",))):
        own = jaxllm.LLM(tiny.write_model(tmp_path, tiny.LLAMA, tokenizer=False), mesh=mesh, dtype="float32")
        assert own.generate(PROMPT[:1], **GREEDY).token_ids == llm.generate(PROMPT[:1], **GREEDY).token_ids
    assert (own.mesh.devices == mesh.devices).all()
    with pytest.raises(InvalidArgument, match="tokenizer"):
        own.generate("Hello")
    own.close()
    with pytest.raises(jaxllm.Unavailable, match="closed"):
        own.generate(PROMPT)


def test_generate_keeps_the_last_model_until_it_is_unloaded(tiny_llama, llm):
    gc.collect()
    before = len(jax.live_arrays())
    assert jaxllm.generate([7], model=tiny_llama, dtype="float32", **GREEDY) == (
        expected := llm.generate([7], **GREEDY)
    )
    loaded = {id(array) for array in jax.live_arrays()}
    assert jaxllm.generate([[7]], model=str(tiny_llama), dtype="float32", **GREEDY) == [expected]
    assert len(loaded & {id(array) for array in jax.live_arrays()}) > before
    jaxllm.unload()
    gc.collect()
    assert len(jax.live_arrays()) <= before + 3  # `llm` may have met a new shape


def test_importing_starts_nothing():
    code = "import sys, threading, jaxllm; jaxllm.LLM, jaxllm.Client\n"
    code += "print('jax' in sys.modules, threading.active_count())"
    assert python(code) == "False 1\n"


def test_a_script_gets_virtual_devices_and_keeps_its_jax_settings(tiny_llama, tmp_path, llm):
    code = """
import sys, jax, jaxllm
stream = jaxllm.LLM(sys.argv[1], mesh="2x2", dtype="float32").stream([7], max_tokens=200, seed=1)
print([next(stream).token_ids[0] for _ in range(5)], len(jax.devices()), jax.config.jax_compilation_cache_dir)
"""  # and exits with the request still running
    strict = {"JAX_ENABLE_X64": "1", "JAX_NUMPY_RANK_PROMOTION": "raise", "JAX_NUMPY_DTYPE_PROMOTION": "strict"}
    output = python(code, tiny_llama, JAX_COMPILATION_CACHE_DIR=str(tmp_path), XLA_FLAGS="", **strict)
    assert output == f"{llm.generate([7], max_tokens=5, seed=1).token_ids} 4 {tmp_path}\n"


def test_a_urls_secrets_are_not_shown():
    assert public_name("https://me:secret@host/models/a?signature=1") == "https://host/models/a"
    assert public_name("models/why?@") == "models/why?@"
