"""From a matrix and its inputs to the int4 blocks that keep its outputs closest to the float model's."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas, lapack

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.blocks import GROUP, check_size
from jaxllm.kernels.feedback import round_columns

# A text is a small sample of what the model will see, so three things keep the rounding from fitting it too closely.
LARGEST_TOKEN = 4  # no token's squares count for more than so many usual ones'. A first token's can be thousands
DAMPING = 0.01  # each input's squares are raised by this share, and by columns / tokens, as correlations may be chance
FLOOR = 0.2  # and by this share of the usual input's, as one that the text seldom woke may still matter


@dataclass(frozen=True)
class Inputs:
    """What a matrix gets in the model as quantized so far, as sums over tokens."""

    tokens: int
    products: np.ndarray  # [columns, columns]: of the input with itself
    drift: np.ndarray  # [columns, rows]: of the input with what its output lacks of the float model's


def measure(weight: np.ndarray, exact: np.ndarray, seen: np.ndarray) -> Inputs:
    """From [tokens, columns] in the float model, and in the quantized one."""
    scales = token_scales(seen)
    lacking, seen = exact - seen, seen * scales
    lacking *= scales
    return Inputs(len(seen), seen.T @ seen, np.linalg.multi_dot([seen.T, lacking, weight.T]))


def token_scales(x: np.ndarray) -> np.ndarray:
    """[tokens, 1]: what brings each down to LARGEST_TOKEN."""
    sizes = np.einsum("tc,tc->t", x, x)
    if not np.isfinite(sizes).all():
        raise InvalidArgument("its inputs are not finite")
    limit = LARGEST_TOKEN * usual(sizes)
    return np.sqrt(limit / np.maximum(sizes, limit))[:, None]


def usual(squares: np.ndarray) -> float:
    return float(np.median(squares[squares > 0])) if squares.any() else 1.0


def round_matrix(weight: np.ndarray, inputs: Inputs) -> np.ndarray:
    """float32 [rows, columns] -> blocks."""
    columns, squares = weight.shape[1], inputs.products.diagonal()
    squares = squares * (1 + DAMPING + columns / max(inputs.tokens, 1)) + FLOOR * usual(squares)
    squares = np.pad(squares, (0, -columns % GROUP), constant_values=1e-6 * squares.min())  # padding matters to nothing
    order = _order(squares)
    factor = _inverse_factor(inputs.products, squares, order)
    # First the least-squares change that makes up for the errors of all before: the inverse, times the drift.
    change = blas.strmm(1, factor.T, _in_order(inputs.drift, order).T, side=1, trans_a=1, overwrite_b=1)
    values = _in_order(weight.T, order)
    values += blas.strmm(1, factor.T, change, side=1, overwrite_b=1).T
    check_size(values)
    pivots = factor.diagonal().copy()
    factor /= pivots
    return round_columns(values, factor, (pivots.min() / pivots) ** 2, order)


def _order(squares: np.ndarray) -> np.ndarray:
    """Groups, and the columns within each, by falling importance: the last have none to make up for them."""
    groups = squares.reshape(-1, GROUP)
    first = np.argsort(-groups.sum(axis=1), kind="stable")
    return (first[:, None] * GROUP + np.argsort(-groups[first], kind="stable")).ravel()


def _in_order(array: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Its rows, with zeros for the padding."""
    picked = np.ascontiguousarray(array).take(order, axis=0, mode="clip")
    picked[order >= len(array)] = 0
    return picked


def _inverse_factor(products: np.ndarray, squares: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The lower triangle L for which L @ L.T is the inverse of the products, in `order` and with that diagonal.

    It is the Cholesky factor of the reversed matrix, inverted and reversed. So the whole inverse is never made.
    """
    back = order[::-1]
    matrix = _in_order(products, back).take(back, axis=1, mode="clip")
    matrix[:, back >= len(products)] = 0
    np.fill_diagonal(matrix, squares[back])
    upper, failed = lapack.spotrf(matrix.T, overwrite_a=1)
    if failed or not np.isfinite(squares).all():
        raise InvalidArgument("its inputs are too large for float32")
    return np.ascontiguousarray(lapack.strtri(upper, overwrite_c=1)[0][::-1, ::-1])
