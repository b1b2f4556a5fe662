"""LongRoPE against transformers, whose whole pass over a sequence takes the factors for that sequence's length."""

import numpy as np
import pytest

import jaxllm
from tests import tiny
from tests.oracle import reference, reference_embed, reference_layers, reference_logits

SHORT = 20  # less than a backward pass is padded to, and more than a step holds
FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 12.0]}
SCALING = {"rope_type": "longrope", "original_max_position_embeddings": SHORT} | FACTORS
IDS = tiny.random_ids(40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("long"), tiny.LLAMA, rope_scaling=SCALING, tokenizer=False)


@pytest.fixture(scope="module", params=["1x1", pytest.param("2x2", marks=pytest.mark.slow)])
def model(request, folder):
    with jaxllm.LLM(folder, mesh=request.param, dtype="float32", max_step_tokens=16, kv_cache_tokens=256) as llm:
        llm._runner._buckets = llm._runner._buckets[-1:]
        yield llm


def test_each_token_comes_from_the_factors_for_its_length(model, folder):
    prompts = [IDS[:length] for length in (17, 30, SHORT, 3, SHORT + 1)]
    for _ in range(2):  # the second time from the prefix cache
        answers = model.generate(prompts, max_tokens=6, temperature=0, ignore_eos=True, logprobs=0)
        for prompt, answer in zip(prompts, answers, strict=True):
            logits = np.array([reference_logits(folder, prompt + answer.token_ids[:n])[-1] for n in range(6)])
            assert answer.token_ids == logits.argmax(axis=1).tolist()
            np.testing.assert_allclose(answer.logprobs, logits.max(axis=1) - np.log(np.exp(logits).sum(1)), atol=1e-3)
    assert answers[0].usage.cached_tokens == answers[1].usage.cached_tokens == 16


@pytest.mark.parametrize("length", [SHORT, SHORT + 1])
def test_passes_go_by_their_own_length(model, folder, length):
    torch, ids = pytest.importorskip("torch"), IDS[:length]
    x = reference_embed(folder, ids).requires_grad_()
    logits, outputs = reference_layers(folder, x)
    np.testing.assert_allclose(model.logits(ids), logits.detach(), atol=1e-3)
    scores = model.generate(ids, max_tokens=3, echo=True, logprobs=0).prompt_logprobs
    np.testing.assert_allclose(scores, logits.detach().log_softmax(1)[range(length - 1), ids[1:]], atol=1e-3)
    final = reference(folder).model.norm(outputs[-1]).detach()
    np.testing.assert_allclose(model.embeddings(ids, pooling="mean", normalize=False), final.mean(0), atol=1e-3)
    grad = np.random.default_rng(0).standard_normal(x.shape, np.float32) / 20
    (right,) = torch.autograd.grad(outputs[-1], x, torch.tensor(grad))
    np.testing.assert_allclose(model.backward(x.detach().numpy(), grad), right, atol=1e-3)
    apply, params = model.differentiable()
    np.testing.assert_allclose(apply(params, np.stack([x.detach()] * 2))[1], logits.detach(), atol=1e-3)


def test_a_session_keeps_its_short_keys(model, folder):
    torch, cache = pytest.importorskip("torch"), None
    with model.session() as session:
        for part in (IDS[:10], IDS[10:18], IDS[18:38], IDS[38:]):
            output = reference(folder)(torch.tensor([part]), None, None, cache, use_cache=True)  # its name varies
            cache = output.past_key_values
            np.testing.assert_allclose(model.head(session.forward(part)), output.logits[0], atol=1e-3)
