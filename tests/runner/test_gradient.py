"""LLM.differentiable() and backward() against transformers' autograd."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxllm
from jaxllm.engine.passes import Pass
from jaxllm.kernels.formats import INT8
from jaxllm.runner import dense, device
from tests import tiny
from tests.oracle import reference_embed, reference_layers

IDS = [tiny.random_ids(11, seed) for seed in (1, 2)]
WEIGHTS = np.random.default_rng(0).standard_normal((2, 11, tiny.VOCAB), np.float32) / 20
WINDOWED = {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}
NARROW = {"word_embed_proj_dim": 34, "do_layer_norm_before": False}


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(dense, "ROW_BLOCK", 140)
    monkeypatch.setattr(dense, "QUERY_BLOCK", 8)


def expected(folder):
    """The embeddings, their logits, and their gradient for a weighted sum of the logits."""
    torch = pytest.importorskip("torch")
    x = reference_embed(folder, IDS).requires_grad_()
    logits = torch.stack([reference_layers(folder, row)[0] for row in x])
    (grad,) = torch.autograd.grad(logits, x, torch.tensor(WEIGHTS))
    return x.detach().numpy(), logits.detach().numpy(), grad.numpy()


def logits_and_gradient(llm, x):
    apply, params = llm.differentiable(frozen=True)

    def loss(x, params):
        logits = apply(params, x)
        return (logits * WEIGHTS).sum(), logits

    return jax.jit(jax.grad(loss, has_aux=True))(x, params)[::-1]


@pytest.mark.parametrize(
    ("config", "mesh", "kernels"),
    [
        pytest.param(tiny.LLAMA, "1x1", "native", marks=pytest.mark.slow),
        (tiny.LLAMA, "2x2", "native"),
        (tiny.LLAMA | WINDOWED, "1x3", "xla"),
        (tiny.BLOOM, "2x4", "xla"),
        (tiny.OPT | NARROW, "3x1", "native"),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else value,
)
def test_gradients_equal_transformers(tmp_path, config, mesh, kernels):
    folder = tiny.write_model(tmp_path, config, tokenizer=False)
    x, *theirs = expected(folder)
    with jaxllm.LLM(folder, mesh=mesh, kernels=kernels, dtype="float32", kv_cache_tokens=64) as llm:
        for ours, right in zip(logits_and_gradient(llm, x), theirs, strict=True):
            np.testing.assert_allclose(ours, right, atol=1e-3)


@pytest.mark.parametrize("config", [tiny.BLOOM, tiny.OPT | NARROW], ids=["bloom", "opt"])
def test_ranges_compose_where_embeddings_change_before_layer_0(tmp_path, config):
    torch = pytest.importorskip("torch")
    folder = tiny.write_model(tmp_path, config, tokenizer=False)
    x = reference_embed(folder, IDS[0]).requires_grad_()
    outputs = reference_layers(folder, x)[1]
    grad = WEIGHTS[0, :, : config["hidden_size"]]
    with jaxllm.LLM(folder, mesh="2x2", dtype="float32", max_step_tokens=16, kv_cache_tokens=64) as llm:
        states = llm.forward(IDS[0], all_layers=True)
        for ours, right in zip(states, [x, *outputs], strict=True):
            np.testing.assert_allclose(ours, right.detach(), atol=1e-3)
        ours = llm.backward(states[0], llm.backward(states[1], grad, range(1, 3)), range(1))
    np.testing.assert_allclose(ours, torch.autograd.grad(outputs[-1], x, torch.tensor(grad))[0], atol=1e-3)


@pytest.mark.parametrize(("kernels", "tolerance"), [("xla", 1e-3), ("native", 0.1)])
def test_quantized_gradients_equal_those_of_the_rounded_weights(tmp_path, tiny_llama, kernels, tolerance):
    """The native kernels round activations to int8 too."""
    rounded, tensors = (
        tiny.write_model(tmp_path, tiny.LLAMA, tokenizer=False),
        load_file(tiny_llama / "model.safetensors"),
    )
    tensors |= {name: INT8.decode(INT8.encode(w), w.shape[1]) for name, w in tensors.items() if w.ndim == 2}
    save_file({name: np.ascontiguousarray(w) for name, w in tensors.items()}, rounded / "model.safetensors")
    x, *theirs = expected(rounded)
    with jaxllm.LLM(tiny_llama, mesh="2x2", kernels=kernels, quantize="int8", kv_cache_tokens=64) as llm:
        for ours, right in zip(logits_and_gradient(llm, x), theirs, strict=True):
            assert np.linalg.norm(ours - right) < tolerance * np.linalg.norm(right)


def test_apply_without_jit_and_its_checks(llm):
    apply, params = llm.differentiable()
    x = llm.embed(np.array(IDS))
    np.testing.assert_allclose(apply(params, x), llm.logits(np.array(IDS)), atol=1e-3)
    grad = jax.grad(lambda x: (apply(params, x) * WEIGHTS).sum())(jnp.array(x, jnp.bfloat16))
    assert grad.dtype == jnp.bfloat16 and jnp.isfinite(grad).all() and grad.any()
    for wrong, message in [(x[0], r"\[batch, tokens, 72\]"), (x[..., 0], "token ids"), (np.ones((1, 257, 72)), "256")]:
        with pytest.raises(jaxllm.InvalidArgument, match=message):
            apply(params, wrong)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_the_gradient_of_frozen_params_is_an_error_and_not_zeros(tiny_llama, wrap):
    with jaxllm.LLM(tiny_llama, dtype="float32", kernels="xla", kv_cache_tokens=64) as llm:
        apply, params = llm.differentiable(frozen=True)
        with pytest.raises(jaxllm.InvalidArgument, match="params are frozen"):
            wrap(jax.grad(lambda params: apply(params, jnp.ones((1, 3, 72))).sum()))(params)


def test_a_backward_pass_compiles_while_others_generate(tiny_llama, monkeypatch):
    started, generated, trace = threading.Event(), threading.Event(), device.trace_backward

    def held_up(*arguments):
        started.set()
        assert generated.wait(120)
        return trace(*arguments)

    monkeypatch.setattr(device, "trace_backward", held_up)
    x = np.ones((3, 72), np.float32)
    with jaxllm.LLM(tiny_llama, mesh="2x1", dtype="float32", kv_cache_tokens=64) as llm, ThreadPoolExecutor(1) as pool:
        gradient = pool.submit(llm.backward, x, x)
        assert started.wait(120) and len(llm.generate([5], max_tokens=20, ignore_eos=True).token_ids) == 20
        generated.set()
        assert gradient.result().any()


def test_passes_over_empty_ranges_of_different_widths_run_together(tmp_path):
    folder = tiny.write_model(tmp_path, tiny.OPT | NARROW, tokenizer=False)
    with jaxllm.LLM(folder, dtype="float32", kv_cache_tokens=64) as llm:
        states = llm.forward(IDS[0], all_layers=True)
        first, second = llm._run([Pass(states[0], range(3), True), Pass(states[2], range(2, 3), True)])
    for ours, alone in zip([*first, *second], [*states, *states[2:]], strict=True):
        np.testing.assert_allclose(ours, alone, atol=1e-5)
