import numpy as np
import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.calibration.rounding import measure, round_matrix
from jaxllm.kernels import feedback
from jaxllm.kernels.formats import INT4
from jaxllm.kernels.native import library

ROWS, COLUMNS = 21, 300  # more than one block of columns, and a last group that is not full
WEIGHT = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)


def correlated(tokens, seed=1):
    mixing = np.random.default_rng(2).standard_normal((COLUMNS, COLUMNS)) * 0.93 ** np.arange(COLUMNS)[:, None]
    return (np.random.default_rng(seed).standard_normal((tokens, COLUMNS)) @ mixing).astype(np.float32)


def rounded(exact, seen=None, weight=WEIGHT):
    return INT4.decode(round_matrix(weight, measure(weight, exact, exact if seen is None else seen)), COLUMNS)


def error(values, exact, seen=None):
    return np.square((exact if seen is None else seen) @ values.T - exact @ WEIGHT.T).sum()


PLAIN = INT4.decode(INT4.encode(WEIGHT), COLUMNS)


def test_later_columns_make_up_for_earlier_ones_on_inputs_that_were_not_seen():
    assert error(rounded(correlated(3000)), correlated(200, 3)) < 0.25 * error(PLAIN, correlated(200, 3))


def test_the_weights_of_large_inputs_are_kept_closest():
    x = np.random.default_rng(1).standard_normal((3000, COLUMNS), np.float32)
    x[:, 7::32] *= 50
    assert np.square(rounded(x) - WEIGHT)[:, 7::32].mean() < 0.05 * np.square(PLAIN - WEIGHT)[:, 7::32].mean()


def test_an_error_of_the_layers_before_is_made_up_for():
    x, unseen = correlated(3000), correlated(200, 3)
    assert error(rounded(x, 0.7 * x), unseen, 0.7 * unseen) < 0.05 * error(WEIGHT, unseen, 0.7 * unseen)


def test_a_few_huge_tokens_do_not_drown_the_rest():
    x, unseen = correlated(3000), correlated(200, 3)
    x[:10] = 3000 * np.random.default_rng(4).standard_normal((10, COLUMNS))
    assert error(rounded(x), unseen) < 0.3 * error(PLAIN, unseen)


@pytest.mark.parametrize("x", [correlated(0), correlated(1), correlated(5), 0 * correlated(50)], ids=len)
def test_with_next_to_no_inputs_the_weights_stay_about_as_close_as_plain_ones(x):
    assert np.square(rounded(x) - WEIGHT).sum() < 1.5 * np.square(PLAIN - WEIGHT).sum()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_what_is_not_finite_is_refused():
    with pytest.raises(InvalidArgument, match="not finite"):
        rounded(correlated(50) * np.nan)
    with pytest.raises(InvalidArgument, match="cannot quantize a weight of size"):
        rounded(correlated(50), weight=np.where(WEIGHT > 3, np.inf, WEIGHT))


def test_every_native_path_gives_the_bytes_of_the_twin(monkeypatch):
    weight = WEIGHT * np.logspace(-9, 3.5, ROWS, dtype=np.float32)[:, None]
    weight[3], weight[15], weight[16] = 0, abs(weight[15]), -abs(weight[16])
    x, results = correlated(500), []
    for path in library.runnable_paths():
        monkeypatch.setenv(library.PATH_VARIABLE, path)
        results.append(round_matrix(weight, measure(weight, x, x)))
    monkeypatch.setattr(feedback, "_round_block_natively", feedback._round_block)
    expected = round_matrix(weight, measure(weight, x, x))
    assert not INT4.decode(expected)[3].any()
    for found in results:
        np.testing.assert_array_equal(found, expected)
