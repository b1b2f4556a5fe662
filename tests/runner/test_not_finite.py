"""A NaN or an overflow fails the requests that it reaches, with the reason, and changes no other."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxllm
from tests import tiny

BAD = 300
CLEAN = [token for token in tiny.random_ids(80) if token != BAD]
SMALL = {"kv_cache_tokens": 96, "max_step_tokens": 64}


def edited(folder, edit, config=tiny.LLAMA, **options):
    tiny.write_model(folder, config, tokenizer=False, **options)
    tensors = {name: values.copy() for name, values in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def not_finite(call, *arguments, **options):
    with pytest.raises(jaxllm.InvalidArgument, match=r"not finite.*kv_dtype='bfloat16'.*dtype='float32'") as caught:
        call(*arguments, **options)
    assert caught.value.code == "not_finite"


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32"},
        {"kernels": "xla", "mesh": "2x2", "sync_dtype": "int8"},
        pytest.param({"kernels": "pallas"}, marks=pytest.mark.slow),
        pytest.param({"kv_dtype": "int8"}, marks=pytest.mark.slow),
        pytest.param({"mesh": "3x2", "sync_dtype": "bfloat16"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_nan_in_an_embedding(tmp_path, options):
    folder = edited(tmp_path, lambda tensors: tensors["model.embed_tokens.weight"][BAD].put(3, np.nan))
    poisoned = [*CLEAN[:33], BAD, *CLEAN[:20]]
    with jaxllm.LLM(folder, **SMALL, **options) as llm, ThreadPoolExecutor(2) as pool:

        def answer(salt=None):
            return llm.generate(CLEAN[:40], max_tokens=8, temperature=0, ignore_eos=True, cache_salt=salt)

        expected = answer("apart").token_ids
        not_finite(llm.generate, poisoned, max_tokens=3)
        after = answer()
        assert (after.token_ids, after.usage.cached_tokens) == (expected, 0)
        beside = [pool.submit(answer, str(salt)) for salt in range(4)]
        not_finite(llm.generate, CLEAN[:5], max_tokens=3, logit_bias={BAD: 100})
        not_finite(llm.score, poisoned)
        not_finite(llm.logits, poisoned)
        assert [future.result().token_ids for future in beside] == [expected] * 4
        with llm.session() as session:
            first = session.forward(CLEAN[:20])
            not_finite(session.forward, [5, BAD])
            states = np.concatenate([first, session.forward(CLEAN[20:22])])
        np.testing.assert_allclose(states, llm.forward(CLEAN[:22]), atol=0.1 if "sync_dtype" in options else 1e-3)


def test_an_infinite_logit_of_a_token_that_would_not_be_chosen(tmp_path):
    folder = edited(tmp_path, lambda tensors: tensors["lm_head.weight"][330].put(0, -np.inf))
    with jaxllm.LLM(folder, **SMALL) as llm:
        not_finite(llm.generate, CLEAN[:5], temperature=0, max_tokens=1)
        not_finite(llm.head, np.ones((1, 72), np.float32))


@pytest.mark.parametrize("options", [{}, {"kernels": "xla"}, {"quantize": "int8"}], ids=str)
def test_a_value_too_large_for_the_cache_names_the_way_out(tmp_path, options):
    def enlarge(tensors):
        tensors["model.layers.1.self_attn.v_proj.weight"] *= 2.0**16
        tensors["model.layers.1.self_attn.o_proj.weight"] /= 2.0**16

    folder = edited(tmp_path / "large", enlarge)
    with jaxllm.LLM(folder, **SMALL, **options) as llm:
        not_finite(llm.generate, CLEAN[:40], max_tokens=1)
    if not options:
        plain = edited(tmp_path / "plain", len)
        with jaxllm.LLM(folder, dtype="float32", **SMALL) as llm, jaxllm.LLM(plain, dtype="float32", **SMALL) as twin:
            np.testing.assert_allclose(llm.logits(CLEAN[:40]), twin.logits(CLEAN[:40]), atol=1e-4)


def test_a_result_too_large_for_the_dtype_of_its_input(llm, client):
    x = np.full((2, 72), 65504, np.float16)
    for model in (llm, client):
        with pytest.raises(jaxllm.InvalidArgument, match="float16 cannot hold"):
            model.backward(np.full((2, 72), 0.01, np.float16), x)
