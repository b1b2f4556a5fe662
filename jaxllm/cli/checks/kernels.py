"""Compares one kernel with its twin."""

from typing import Any

from jaxllm.kernels.formats import FORMATS
from jaxllm.kernels.native import library


def verdict(error: float, tolerance: float) -> dict[str, Any]:
    """The figures of a comparison. NaN fails."""
    if error <= tolerance:
        return {"error": error, "tolerance": tolerance}
    return {"status": "failed", "detail": f"the error is {error:.2g}, and at most {tolerance:g} is allowed"}


def fused(kind: str, **fields: Any) -> dict[str, Any]:
    """`kind` is a class of case, such as LinearCase."""
    import jax

    from jaxllm.kernels.pallas import check

    case = getattr(check, kind)(**fields | ({"format": FORMATS[fields["format"]]} if "format" in fields else {}))
    return verdict(case.error(jax.default_backend()), check.TOLERANCES[case.dtype])


def native(path: str) -> dict[str, Any]:
    """An instruction set's kernels against the portable ones. The models then compare the chosen set with XLA's."""
    if wrong := library.disagreement(lambda kernel: library.exercise(path, kernel)):
        return {"status": "failed", "detail": f"its {wrong} disagrees with the portable one"}
    return {}
