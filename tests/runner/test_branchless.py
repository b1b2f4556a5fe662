"""A GPU's steps, which have no branch, run here with the CPU's kernels. Those too skip the rows that are not live."""

from types import SimpleNamespace

import numpy as np
import pytest

import jaxllm
from jaxllm.runner import build, device
from jaxllm.runner.network import Network
from tests import tiny
from tests.models.families import CONFIGS
from tests.weights import adapters
from tests.weights.test_mixed import write_mixed

SMALL = {"max_step_tokens": 16, "kv_cache_tokens": 512, "max_running": 8, "speculate": False, "kv_dtype": "float32"}
PROMPTS = [tiny.random_ids(n, n) for n in (37, 1, 7)]
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "min_p": 0.02, "regex": "[a-z ]{40}"},
    {"temperature": 1, "top_k": 20, "top_p": 0.8, "logprobs": 3, "repetition_penalty": 1.3, "logit_bias": {5: 2}},
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Branchless(Network):
    branchless = True


def load(model, branchless=True, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "Network", Branchless if branchless else Network)
        llm = jaxllm.LLM(model, **SMALL | options)
    llm._runner._buckets = llm._runner._buckets[-1:]  # which saves compiling
    return llm


@pytest.fixture(scope="module", params=["2x2", slow("1x1"), slow("1x2"), slow("3x1")])
def gpu_like(request, tiny_llama):
    with load(tiny_llama, mesh=request.param, dtype="float32") as loaded:
        loaded._runner.compile_all()
        programs = dict(loaded._runner._programs)
        yield loaded
        assert loaded._runner._programs == programs  # a server compiles nothing once it is ready


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=["greedy", "masked", "ranked"])
def test_answers_equal_a_cpus(gpu_like, llm, sampling):
    for prompts in (PROMPTS, PROMPTS[:1]):  # a full pipeline, and a lone micro-batch
        found, expected = (each.generate(prompts, max_tokens=6, seed=4, **sampling) for each in (gpu_like, llm))
        for one, other in zip(found, expected, strict=True):
            assert one.token_ids == other.token_ids
            np.testing.assert_allclose(one.logprobs or [], other.logprobs or [], atol=1e-4)
            assert [[*top] for top in one.top_logprobs or []] == [[*top] for top in other.top_logprobs or []]


def test_passes_equal_a_cpus(gpu_like, llm):
    for layers in (None, range(1), range(3)):
        found, expected = (each.forward(PROMPTS[0], layers=layers) for each in (gpu_like, llm))
        np.testing.assert_allclose(found, expected, atol=1e-4)
    np.testing.assert_allclose(gpu_like.logits(PROMPTS[2]), llm.logits(PROMPTS[2]), atol=1e-4)


@pytest.mark.parametrize(
    ("prompts", "sampling", "ahead"),
    [
        (1, {"temperature": 0}, True),
        (3, {"top_k": 9, "top_p": 0.9, "logprobs": 2, "logit_bias": {5: 1}, "min_tokens": 3}, True),
        (1, {"presence_penalty": 1}, False),  # the next step's penalties depend on the token
        (1, {"regex": "[a-z]{90}"}, False),  # and so does its mask
    ],
)
def test_the_next_step_is_dispatched_before_tokens_are_fetched(gpu_like, monkeypatch, prompts, sampling, ahead):
    runner, entered, later = gpu_like._runner, [], []
    advance = runner._advance

    def dispatch(ticks):
        if ticks == 1 and runner._stages[0] is not None:
            entered.append(runner._stages[0])
        advance(ticks)

    def fetch(array):
        """Steps are fetched in the order in which they entered, so this counts those on the devices behind it."""
        later.append(len(entered) - len(later) - 1)
        return np.asarray(array)

    monkeypatch.setattr(runner, "_advance", dispatch)
    monkeypatch.setattr(device, "np", SimpleNamespace(**vars(np) | {"asarray": fetch}))
    gpu_like.generate([[7, 8, 9]] * prompts, max_tokens=8, ignore_eos=True, **sampling)
    assert len(later) >= 8 and {count > 0 for count in later[:-1]} == {ahead}


@pytest.mark.parametrize(
    ("config", "mesh"), [("qwen3_moe", "2x1"), slow("qwen3_moe", "1x1"), slow("llama", "1x2"), slow("llama", "3x1")]
)
def test_layers_that_differ_in_kind_and_format(tmp_path, config, mesh):
    model, _ = write_mixed(tmp_path, tiny.LLAMA if config == "llama" else CONFIGS[config])

    def hidden(branchless):
        with load(model, branchless, mesh=mesh) as llm:
            return llm.forward(PROMPTS[0])

    np.testing.assert_allclose(hidden(True), hidden(False), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["1x1", "2x1"])
def test_a_large_step_with_layers_that_differ(tmp_path, mesh):
    model, _ = write_mixed(tmp_path, CONFIGS["qwen3_moe"])

    def hidden(branchless):
        with load(model, branchless, mesh=mesh, max_step_tokens=512) as llm:
            return [llm.forward(PROMPTS[0], layers=range(stop)) for stop in (2, 5)]

    np.testing.assert_allclose(hidden(True), hidden(False), atol=1e-4)


@pytest.mark.slow
def test_drafts_and_adapters(tmp_path, tiny_llama):
    adapters.train(tiny_llama, tmp_path, target_modules=["q_proj", "down_proj"])
    options = {"dtype": "float32", "adapters": {"a": tmp_path}, "draft_model": tiny_llama, "speculate": True}

    def answers(branchless):
        with load(tiny_llama, branchless, mesh="2x1", **options) as llm:
            sampling = {"max_tokens": 24, "ignore_eos": True, "top_p": 0.9, "seed": 1}
            return [llm.generate(PROMPTS[2], adapter=adapter, **sampling) for adapter in (None, "a")]

    found, expected = answers(True), answers(False)
    assert [one.token_ids for one in found] == [one.token_ids for one in expected]
    assert found[0].usage.accepted_tokens and found[0].token_ids != found[1].token_ids
