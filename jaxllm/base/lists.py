"""Users' lists of numbers to NumPy, at a cost that is bounded whatever else they hold."""

import contextlib
from typing import Any

import numpy as np

from jaxllm.base.declare import refuse


def as_array(x: Any) -> np.ndarray:
    """`np.asarray`, except that a list with text or booleans among its numbers gives an array that is not of numbers.

    NumPy would widen every number to the length of the longest text, which takes gigabytes.
    """
    return np.empty(1, object) if isinstance(x, list | tuple) and not _only_numbers(x, 8) else np.asarray(x)


def _only_numbers(items: list | tuple, depth: int) -> bool:
    kinds = set(map(type, items))
    if not depth or any(issubclass(kind, str | bytes | bool) for kind in kinds):
        return False
    return kinds <= {int, float} or all(_only_numbers(x, depth - 1) for x in items if isinstance(x, list | tuple))


def as_ids(ids: Any, name: str, expected: str = "a list of integer token ids") -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):
        if (array := as_array(ids)).ndim == 1 and (not array.size or array.dtype.kind in "iu"):
            return array
    raise refuse(name, expected, ids)
