"""Every CPU kernel set, on every instruction set that this processor has, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.kernels.interface import LowRank
from jaxllm.kernels.native import library
from jaxllm.kernels.native.kernels import NativeKernels
from jaxllm.kernels.xla import XlaKernels
from tests.kernels import cases


@pytest.fixture(params=["xla", *library.PATHS])
def kernels(request):
    if request.param == "xla":
        return XlaKernels("cpu")
    if request.param not in library.runnable_paths():
        pytest.skip(f"this processor lacks {request.param}")
    return NativeKernels(request.param, threads=3)


@pytest.mark.parametrize("format", cases.FORMATS)
def test_linear_and_take(kernels, format):
    for shape in cases.LINEAR_SHAPES:
        cases.check_linear(kernels, format, *shape)


@pytest.mark.parametrize(("format", "tokens", "k"), cases.GROUPED_SHAPES)
def test_grouped(kernels, format, tokens, k):
    cases.check_grouped(kernels, format, tokens, k)


@pytest.mark.parametrize(("dtype", "widths", "columns"), [(np.float32, (37,), 64), (jnp.bfloat16, (48, 5, 19), 75)])
def test_low_rank(kernels, dtype, widths, columns):
    rng = np.random.default_rng(0)
    chosen = rng.permutation(np.repeat([-1, 0, 1, 2, 3], [3, 1, 2, 7, 9])).astype(np.int32)
    x, y = (rng.normal(size=(len(chosen), size)).astype(np.float32) for size in (columns, sum(widths)))
    ranks = rng.integers(0, 13, (2, 5, len(widths))).astype(np.int32)
    down, up = np.zeros((*ranks.shape, 12, columns), dtype), np.zeros((2, 5, 12, sum(widths)), dtype)
    expected, edges = y.astype(np.float64), np.cumsum([0, *widths])
    for (layer, adapter, p), rank in np.ndenumerate(ranks):
        a, b = (rng.normal(size=(rank, size)).astype(dtype) for size in (columns, widths[p]))
        down[layer, adapter, p, :rank], up[layer, adapter, :rank, edges[p] : edges[p + 1]] = a, b
        if layer == 1:
            expected[chosen == adapter, edges[p] : edges[p + 1]] += (
                x[chosen == adapter] @ np.float64(a).T @ np.float64(b)
            )
    stack = LowRank(*(part if dtype == np.float32 else part.view(np.uint16) for part in (down, up)), ranks, widths)
    low_rank = jax.jit(kernels.low_rank)
    together = np.asarray(low_rank(y, x, stack, 1, chosen))
    np.testing.assert_allclose(together, expected, atol=1e-4)
    if kernels.name == "native":
        for token in range(len(x)):
            alone = low_rank(y[[token]], x[[token]], stack, 1, chosen[[token]])
            np.testing.assert_array_equal(alone[0], together[token])


@pytest.mark.parametrize(("experts", "k", "renormalize"), [(37, 18, True), (37, 3, False), (2, 2, False)])
def test_route_and_mix(kernels, experts, k, renormalize):
    rng = np.random.default_rng(0)
    logits = rng.integers(-6, 6, (300, experts)).astype(np.float32)  # with many ties
    logits[1, 0], logits[2, -1] = 200, np.nan
    chosen, weights = map(np.asarray, jax.jit(kernels.route, static_argnums=(1, 2))(logits, k, renormalize, 290))
    assert np.isnan(weights[2]).all() and np.isfinite(weights[3:]).all() and set(chosen.flat) <= set(range(experts))
    live = [0, 1, *range(3, 290)]
    best, odds = np.argsort(-logits[live], kind="stable")[:, :k], np.exp(np.float64(logits[live]))
    kept = np.take_along_axis(odds, best, axis=1)
    np.testing.assert_array_equal(chosen[live], best)
    np.testing.assert_allclose(weights[live], kept / (kept if renormalize else odds).sum(1, keepdims=True), atol=1e-6)
    x = rng.normal(size=(300, k, 37)).astype(np.float32)
    mixed = jax.jit(kernels.mix)(x, weights, 290)
    np.testing.assert_allclose(mixed[:290], np.einsum("tkw,tk->tw", x, weights)[:290], atol=1e-6)


@pytest.mark.parametrize(
    "options", cases.ATTENTION_OPTIONS + cases.KV_OPTIONS, ids=lambda options: str(options["head_dim"])
)
def test_attention(kernels, options):
    cases.check_attention(kernels, **options)


def test_a_group_with_an_outlier_keeps_its_small_values(kernels):
    cases.check_outliers(kernels)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("shape", [(4, 3, 37), (70, 1030)])
def test_normalize(kernels, centred, shape):
    x = np.random.default_rng(0).normal(3, 2, shape).astype(np.float32)
    x[1] = 0
    shifted = x.astype(np.float64) - centred * x.mean(axis=-1, keepdims=True, dtype=np.float64)
    out = np.asarray(jax.jit(kernels.normalize, static_argnums=(1, 2))(x, 0.1, centred, len(x) - 1))
    np.testing.assert_allclose(
        out[:-1], (shifted / np.sqrt((shifted**2).mean(-1, keepdims=True) + 0.1))[:-1], atol=5e-6
    )
    assert np.isfinite(out[-1]).all()


def test_swiglu(kernels):
    x = np.random.default_rng(0).normal(0, 4, (300, 2 * 37)).astype(np.float32)
    x[0, :5] = [0, 100, -100, -1e30, np.nan]
    gate, up = np.split(x[:290].astype(np.float64), 2, axis=1)
    out = np.asarray(jax.jit(kernels.swiglu)(x, 290))
    np.testing.assert_allclose(out[:290], gate * (1 + np.tanh(gate / 2)) / 2 * up, rtol=1e-6, atol=1e-6)
    assert np.isfinite(out[290:]).all()


@pytest.mark.parametrize("format", cases.KV_TOLERANCES)
def test_a_value_that_does_not_fit(kernels, format):
    cases.check_a_value_that_does_not_fit(kernels, format)


@pytest.mark.parametrize("format", ["bfloat16", "int8"])
def test_a_cache_with_the_range_of_float32(kernels, format):
    cases.check_range(kernels, format)


def test_a_key_with_an_outlier_keeps_its_small_values(kernels):
    cases.check_keys_with_an_outlier(kernels)
