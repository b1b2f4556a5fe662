from functools import partial

import jax
import numpy as np
import pytest

from jaxllm.engine.step import ADJUSTMENT, ROW, SAMPLE, mask_words
from jaxllm.kernels.native.kernels import NativeKernels
from jaxllm.kernels.native.library import runnable_paths
from jaxllm.runner.packet import ADJUSTMENT_CHUNK
from jaxllm.runner.sampler import _likeliest, needs_ranks, sample, sample_branchless, sample_xla

VOCAB, DRAWS, FEW = 600, 4096, 256
LOGITS = np.random.default_rng(0).normal(0, 2.5, VOCAB).astype(np.float32)
BRANCHLESS = jax.jit(sample_branchless, static_argnames="ranks")


def branchless(logits, table, positions, adjustments, offsets, masks, live, ranks=False):
    """As a runner calls it, on only the live rows. `ranks` stands for a neighbour that needs them."""
    tables = table[:live], positions[:live], adjustments, offsets[: live + 1], masks
    return BRANCHLESS(logits[:live], *tables, ranks=ranks or needs_ranks(table.view(ROW)))


SAMPLERS = {
    "row by row": jax.jit(partial(sample_xla, at_once=1)),
    "at once": jax.jit(partial(sample_xla, at_once=DRAWS)),
}
SAMPLERS |= {path: jax.jit(partial(sample, NativeKernels(path, 2), "cpu")) for path in runnable_paths()}
FOR_GPUS = {"branchless": branchless, "branchless with ranks": partial(branchless, ranks=True)}
every_sampler = pytest.mark.parametrize(
    "sampler", [*SAMPLERS, *(pytest.param(name, marks=pytest.mark.slow) for name in FOR_GPUS)]
)


def draw(sampler, logits=LOGITS, adjustments=(), live=DRAWS, allowed=(), **options):
    rows = np.zeros(DRAWS, ROW)
    for name, value in ({"temperature": 1, "top_p": 1, "logprobs": -1, "target": -1} | options).items():
        rows[name] = value
    rows["seed_low"] = np.arange(DRAWS) // 64
    table = np.zeros(1024 + ADJUSTMENT_CHUNK, ADJUSTMENT)
    table[: len(adjustments)] = list(adjustments)
    offsets = np.searchsorted(table["row"][: len(adjustments)], np.arange(DRAWS + 1)).astype(np.int32)
    rows, table = (array.view(np.int32).reshape(len(array), -1) for array in (rows, table))
    positions = np.arange(DRAWS, dtype=np.int32) % 64
    masks = np.zeros((2, 32 * mask_words(VOCAB)), bool)
    masks[1, list(allowed)] = True
    masks = np.packbits(masks, axis=1, bitorder="little").view(np.int32)
    samples = (SAMPLERS | FOR_GPUS)[sampler](np.tile(logits, (DRAWS, 1)), rows, positions, table, offsets, masks, live)
    return np.asarray(samples).view(SAMPLE)[:live, 0]


def expected_distribution(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    torch = pytest.importorskip("torch")
    warpers = pytest.importorskip("transformers.generation.logits_process")
    scores = torch.tensor(LOGITS[None]).double() / temperature
    for warper in (
        warpers.TopKLogitsWarper(top_k or VOCAB),
        warpers.TopPLogitsWarper(top_p),
        warpers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 3.0, "top_k": 7},
        {"top_p": 0.6},
        {"min_p": 0.1},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.5, "min_p": 0.3},
        {"top_k": 10**6},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_defines(options):
    tokens, expected = draw("row by row", **options)["token"], expected_distribution(**options) * DRAWS
    counts = np.bincount(tokens, minlength=VOCAB)
    assert not counts[expected == 0].any()
    common = expected >= 10
    assert (abs(counts - expected)[common] < 4.5 * np.sqrt(expected[common])).all()
    assert abs(counts[~common].sum() - expected[~common].sum()) <= 4.5 * np.sqrt(expected[~common].sum())
    for sampler in SAMPLERS.keys() - {"row by row"}:
        assert (draw(sampler, **options)["token"] == tokens).all(), sampler


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 1e-38}, {"top_p": 0}, {"min_p": 1}, {"top_k": 1, "temperature": 1e6}],
    ids=str,
)
@pytest.mark.parametrize("shift", [0, -100, -LOGITS[7]])
@every_sampler
def test_extreme_values_keep_the_best_token(sampler, options, shift):
    assert (draw(sampler, logits=LOGITS + np.float32(shift), live=512, **options)["token"] == LOGITS.argmax()).all()


@every_sampler
def test_broken_logits_still_give_a_token_of_the_vocabulary(sampler):
    tokens = draw(sampler, logits=np.full(VOCAB, np.nan, np.float32), live=512, top_p=0.5, top_k=3)["token"]
    assert ((tokens >= 0) & (tokens < VOCAB)).all()


@every_sampler
def test_any_logit_that_is_not_finite_is_reported(sampler):
    for value, token, options in [(np.nan, 0, {}), (np.inf, 300, {"target": 3}), (-np.inf, VOCAB - 1, {"logprobs": 2})]:
        logits = np.where(np.arange(VOCAB) == token, np.float32(value), LOGITS)
        assert np.isnan(draw(sampler, logits=logits, live=8, **options)["logprob"]).all()
    assert not np.isnan(draw(sampler, logits=LOGITS * np.float32(1e37), live=8)["logprob"]).any()


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 5}, {"top_k": 500, "top_p": 0.9}], ids=str)
@every_sampler
def test_a_mask_is_as_if_the_other_tokens_were_hopeless(sampler, options):
    allowed, rows = [3, 31, *range(64, 128), 300, VOCAB - 1], np.arange(512) % 2 == 1
    common = {"live": 512, "logprobs": 0, **options}
    samples = draw(sampler, allowed=allowed, mask=np.arange(DRAWS) % 2 * 2, **common)
    hopeless = np.where(np.isin(np.arange(VOCAB), allowed), LOGITS, np.float32(-1e9))
    expected = np.where(rows, draw(sampler, hopeless, **common)["token"], draw(sampler, **common)["token"])
    assert (samples["token"] == expected).all()
    np.testing.assert_allclose(samples["logprob"], jax.nn.log_softmax(LOGITS)[samples["token"]], atol=1e-5)


@every_sampler
def test_adjustments_move_the_choice_of_their_row_but_not_the_logprobs(sampler):
    order = np.argsort(-LOGITS)
    banned = [(3, token, 1, -1e30) for token in order[:500]]
    samples = draw(sampler, adjustments=[(1, order[0], 100, 0), *banned], live=512, temperature=0, logprobs=20)
    assert samples["token"][:5].tolist() == order[[0, 1, 0, 500, 0]].tolist()
    logprobs = np.asarray(jax.nn.log_softmax(LOGITS))
    np.testing.assert_allclose(samples["logprob"], logprobs[samples["token"]], atol=1e-5)
    assert (samples["top_ids"] == order[:20]).all()
    np.testing.assert_allclose(samples["top_logprobs"][3], logprobs[order[:20]], atol=1e-5)


def test_the_last_turn_without_a_loop_keeps_the_distribution():
    """With so small a top_p, some rows are still rejected by then."""
    logits = np.random.default_rng(1).normal(0, 0.01, VOCAB).astype(np.float32)
    looped, tokens = (draw(name, logits, live=FEW, top_p=0.004)["token"] for name in ("row by row", "branchless"))
    assert 0.7 < (looped == tokens).mean() < 1
    kept, counts = np.unique(tokens, return_counts=True)
    assert {*kept} == {*looped} == {*np.argsort(-logits)[:3]}
    assert (abs(counts - FEW / 3) < 4.5 * np.sqrt(FEW / 3)).all()


@pytest.mark.parametrize(
    ("sampler", "ranked"),
    [
        ("branchless", {"top_k": [0, 1, 30, 10**6], "top_p": [1, 0.95, 0.6], "logprobs": [20]}),
        ("branchless", {}),
        ("branchless with ranks", {}),
    ],
)
def test_rows_of_all_kinds_share_a_branchless_step(sampler, ranked):
    rng, logits = np.random.default_rng(2), LOGITS.round(1)  # with ties
    choices = {"temperature": [0, 0.7, 2], "min_p": [0, 0.05], "target": [-1, -1, 9], "mask": [0, 2], "logprobs": [0]}
    options = {name: rng.choice(values, DRAWS) for name, values in (choices | ranked).items()}
    options |= {"allowed": range(0, VOCAB, 3), "live": FEW}
    options["adjustments"] = [(row, token, 1.5, -0.5) for row in range(0, FEW, 2) for token in np.argsort(logits)[-3:]]
    expected, found = (draw(name, logits, **options) for name in ("row by row", sampler))
    assert (found["token"] == expected["token"]).all()
    np.testing.assert_allclose(found["logprob"], expected["logprob"], atol=1e-5)
    if ranked:
        assert (found["top_ids"] == expected["top_ids"]).all()
        np.testing.assert_allclose(found["top_logprobs"], expected["top_logprobs"], atol=1e-5)
    logits[5] = np.nan
    broken = draw(sampler, logits, **options)
    assert np.isnan(broken["logprob"]).all() and ((broken["token"] >= 0) & (broken["token"] < VOCAB)).all()


def test_the_likeliest_of_a_large_vocabulary_are_found_without_sorting_it():
    logits = np.random.default_rng(3).normal(0, 2, (8, 5000)).round().astype(np.float32)
    logits[0, 640:700], logits[1], logits[2, -3:] = 9, 0, 9  # all in one block, all tied, and beside the padding
    values, ids = jax.jit(_likeliest)(logits)
    assert (ids == np.argsort(-logits, kind="stable")[:, :20]).all() and (values == -np.sort(-logits)[:, :20]).all()
