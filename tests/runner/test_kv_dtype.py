"""Models whose KV cache has another format than the default, against transformers."""

import math

import numpy as np
import pytest
import scipy.linalg

import jaxllm
from tests import tiny
from tests.oracle import reference_logits
from tests.runner.test_not_finite import edited
from tests.runner.test_windows import MIXED, SMALL, slow

GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}


def error(found, expected):
    return (found - expected).std() / expected.std()


def in_int8(x, spread):
    """A torch array, after a round trip through the cache."""
    run = math.gcd(x.shape[-1], 1024) if spread else 1
    basis = x.new_tensor(np.kron(np.eye(x.shape[-1] // run), scipy.linalg.hadamard(run)) / run**0.5)
    steps = ((x @ basis).abs().amax(-1, keepdim=True) / 127).bfloat16().float()
    return ((x @ basis / steps).round() * steps) @ basis.T


def logits_with_an_int8_cache(folder, ids, monkeypatch):
    qwen2 = pytest.importorskip("transformers.models.qwen2.modeling_qwen2")
    attend = qwen2.eager_attention_forward

    def rounded(module, q, k, v, *others, **options):
        return attend(module, q, in_int8(k, spread=True), in_int8(v, spread=False), *others, **options)

    monkeypatch.setattr(qwen2, "eager_attention_forward", rounded)
    return reference_logits(folder, ids)


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": "2x2"},
        slow({}),
        slow({"mesh": "1x5", "links": "native"}),
        slow({"mesh": "3x2", "kernels": "xla"}),
        slow({"kernels": "pallas"}),
    ],
    ids=str,
)
def test_int8_with_windows_the_prefix_cache_and_a_session(tmp_path, monkeypatch, options):
    folder, ids = tiny.write_model(tmp_path, MIXED, tokenizer=False), tiny.random_ids(150)
    with jaxllm.LLM(folder, kv_dtype="int8", **SMALL, **options) as llm:
        llm._runner._buckets = llm._runner._buckets[-1:]
        logits = llm.logits(ids)
        first, again = llm.generate(ids, **GREEDY), llm.generate(ids, **GREEDY)
        with llm.session() as session:
            hidden = np.concatenate([session.forward(part) for part in (ids[:21], ids[21:40])])
        whole = llm.forward(ids[:40])
        assert llm._runner.description.kv_dtype == "int8"
    exact, rounded = reference_logits(folder, ids), logits_with_an_int8_cache(folder, ids, monkeypatch)
    assert error(logits, rounded) < error(logits, exact) / 10  # last bits move a code here and there
    assert again.token_ids == first.token_ids and again.usage.cached_tokens
    assert error(hidden, whole) <= (0.01 if "kernels" in options else 0)


@pytest.mark.parametrize("kv_dtype", ["bfloat16", slow("int8"), slow("float32")])
def test_values_too_large_for_float16(tmp_path, kv_dtype):
    def enlarge(tensors):
        tensors["model.layers.1.self_attn.v_proj.weight"] *= 2.0**16
        tensors["model.layers.1.self_attn.o_proj.weight"] /= 2.0**16

    folder, ids = edited(tmp_path, enlarge), tiny.random_ids(16)
    with jaxllm.LLM(folder, kv_dtype=kv_dtype, max_step_tokens=16, kv_cache_tokens=32) as llm:
        assert error(llm.logits(ids), reference_logits(folder, ids)) < (1e-4 if kv_dtype == "float32" else 0.03)


@pytest.mark.slow
def test_a_draft_model_has_the_same_format(tiny_llama):
    with jaxllm.LLM(tiny_llama, draft_model=tiny_llama, kv_dtype="int8", **SMALL) as llm:
        assert llm._runner._draft.runner.network.cache(1).dtype == np.int8
