"""The GPU kernels, with their operations on tiles in plain JAX."""

from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels import select
from jaxllm.kernels.formats import INT4, MXFP4
from jaxllm.kernels.pallas import attention, check, kernels, prompt
from jaxllm.kernels.pallas.check import TOLERANCES, AttentionCase, GroupedCase, LinearCase
from jaxllm.kernels.pallas.kernels import PallasKernels
from jaxllm.kernels.select import select_kernels
from jaxllm.kernels.xla import XlaKernels
from tests import tiny
from tests.kernels import cases


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        *(("int8", (1, 7, 5, [1])), ("int8", (70, 75, 2080, [0, 13, 70]))),
        *(("int4", (4, 75, 2080, [3])), ("int4", (70, 130, 50, [70]))),
        *(("bfloat16", (4, 75, 2080, [0, 4])), ("float16", (70, 130, 50, [25, 70]))),
    ],
)
def test_linear(format, shape):
    cases.check_linear(PallasKernels("cpu"), format, *shape)


@pytest.mark.parametrize(("format", "tokens", "k"), [("mxfp4", 1, 4), ("bfloat16", 80, 3)])
def test_grouped(format, tokens, k):
    cases.check_grouped(PallasKernels("cpu"), format, tokens, k)


@pytest.mark.parametrize(
    "options", [*cases.ATTENTION_OPTIONS[:4], cases.KV_OPTIONS[0]], ids=lambda options: str(options["head_dim"])
)
def test_attention(options):
    cases.check_attention(PallasKernels("cpu"), **options)


@pytest.mark.parametrize("format", ["float16", pytest.param("int8", marks=pytest.mark.slow)])
def test_a_value_that_does_not_fit(format):
    cases.check_a_value_that_does_not_fit(PallasKernels("cpu"), format)


def test_contexts_that_are_not_split(monkeypatch):
    monkeypatch.setattr(kernels, "paged_attention", partial(attention.paged_attention, blocks=1))
    cases.check_attention(PallasKernels("cpu"), heads=4, kv_heads=2, head_dim=16, window=100)


def test_attention_in_a_large_step():
    conversation = cases.Conversation(PallasKernels("cpu"), (300, 20, 3), heads=6, kv_heads=2, head_dim=8, window=50)
    for sequence, out in enumerate(conversation.run([(259, 17, 1), (41, 3, 2)], bucket=280)):
        np.testing.assert_allclose(out, conversation.expected(sequence), atol=1e-5)


def test_a_new_prompt_is_set_apart_for_cudnn(monkeypatch):
    """Such a prompt between other sequences, then a later chunk as long; and a window that it overruns."""
    lengths, dense = [], jax.nn.dot_product_attention

    def counted(*args, **options):
        jax.debug.callback(lambda given: lengths.extend(given.tolist()), options["query_seq_lengths"])
        return dense(*args, **options)

    class Prompts(XlaKernels):
        def attend(self, *inputs):
            return prompt.prompt_attention(*inputs, interpret=True)

    monkeypatch.setattr(jax.nn, "dot_product_attention", counted)
    conversation = cases.Conversation(Prompts("cpu"), (9, 90, 4), heads=4, kv_heads=2, head_dim=8)
    for conversation.window in (0, 20):
        for sequence, out in enumerate(conversation.run([(7, 0, 0), (1, 45, 3), (1, 45, 1)], bucket=64)):
            np.testing.assert_allclose(out, conversation.expected(sequence), atol=1e-5)
    assert lengths == [1, 45, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("config", "mesh", "quantize"),
    [
        pytest.param(tiny.LLAMA | {"num_hidden_layers": 1}, "1x1", "int4", marks=pytest.mark.slow),
        (tiny.BLOOM, "2x2", None),
    ],
)
def test_a_model_agrees_with_the_twins(tmp_path, config, mesh, quantize):
    """BLOOM's three layers leave one stage an empty slot."""
    model, prompts = tiny.write_model(tmp_path, config, tokenizer=False), [tiny.random_ids(n, n) for n in (21, 1, 7)]

    def run(kernels, mesh):
        options = {"dtype": "float32", "quantize": quantize, "max_step_tokens": 16, "kv_cache_tokens": 128}
        with jaxllm.LLM(model, kernels=kernels, mesh=mesh, max_running=3, **options) as llm:
            llm._runner._buckets = llm._runner._buckets[-1:]
            completions = llm.generate(prompts, max_tokens=4, temperature=0, ignore_eos=True)
            hidden = [llm.forward(prompts[0], layers=layers) for layers in (None, range(1))]
            return [completion.token_ids for completion in completions], np.stack(hidden)

    (tokens, hidden), expected = run("pallas", mesh), run("xla", "1x1")
    assert tokens == expected[0]
    np.testing.assert_allclose(hidden, expected[1], atol=1e-4)


@pytest.mark.parametrize(
    "case",
    [
        LinearCase(INT4, "bfloat16", 16),
        GroupedCase(MXFP4, "bfloat16", 16),
        AttentionCase(4, 2, 16, "bfloat16", 64),
        pytest.param(AttentionCase(4, 2, 16, "bfloat16", 64, cudnn=True, kv_format="int8"), marks=pytest.mark.slow),
        pytest.param(AttentionCase(4, 2, 16, "bfloat16", 64, kv_format="float32"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_self_check_passes_in_bfloat16(case):
    assert case.error("cpu") <= TOLERANCES["bfloat16"]


def _refuse(*inputs, **_):
    raise RuntimeError("out of shared memory")


def _drift(*inputs, **_):
    return XlaKernels("cpu").linear(*inputs) * 1.0003  # as much as TF32 is off by


@pytest.mark.parametrize(
    ("names", "kernel", "fault"),
    [(["fused_linear"], _drift, "by 0.0003"), (["fused_linear", "paged_attention"], _refuse, "out of shared memory")],
)
def test_a_faulty_kernel_gives_way_to_its_twin(monkeypatch, caplog, request, names, kernel, fault):
    request.addfinalizer(kernels.fault.cache_clear)
    monkeypatch.setattr(kernels, "gave_way", set())
    for module in (check, kernels):
        for name in names:
            monkeypatch.setattr(module, name, kernel)
    checked = PallasKernels("cpu", checked=True)
    for tokens in (1, 12):
        cases.check_linear(checked, "int8", tokens, 7, 5, [tokens])
    if "paged_attention" in names:
        cases.check_attention(checked, heads=2, kv_heads=1, head_dim=6)
    assert caplog.text.count(fault) == len(names)


@pytest.mark.parametrize("asked", ["auto", "pallas"])
@pytest.mark.parametrize(
    ("capability", "version", "why_not"),
    [
        *(("8.0", (0, 11, 0), None), ("9.0", (0, 10, 2), None), ("12.0", (0, 10, 2), None)),
        *(("8.9", (0, 10, 2), "needs JAX 0.11"), ("7.5", (0, 12, 1), "is 7.5"), ("gfx942", (0, 12, 1), "is gfx942")),
    ],
)
def test_which_cards_get_the_fused_kernels(monkeypatch, caplog, asked, capability, version, why_not):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability=capability)])
    monkeypatch.setattr(jax, "__version_info__", version)
    select._warn_once.cache_clear()
    chosen = select_kernels(asked, "gpu", None, 1)
    assert chosen == (XlaKernels("gpu") if why_not else PallasKernels("gpu", checked=asked == "auto"))
    assert [why_not in message for message in caplog.messages] == [True] * bool(why_not)


def test_a_tpu_gets_the_twins():
    assert select_kernels("auto", "tpu", None, 1) == XlaKernels("tpu")
    with pytest.raises(InvalidArgument, match="is for GPUs, but the devices are tpu"):
        select_kernels("pallas", "tpu", None, 1)


@pytest.mark.parametrize("format", ["bfloat16", "int4"])
def test_the_twin_that_gpus_use_for_one_token(format):
    cases.check_linear(XlaKernels("gpu"), format, 1, 7, 50, [1])
