"""The accelerators' texts are filled-in formats from XLA's libraries. tests/runner/test_memory.py has real errors."""

import errno

import pytest

from jaxllm.base.errors import OutOfMemory
from jaxllm.base.exhaustion import lower, naming_exhaustion

FRACTION = "XLA_CLIENT_MEM_FRACTION, the share of a card that JAX takes (now 0.75)"


@pytest.fixture(autouse=True)
def no_fraction(monkeypatch):
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)


def raised(error):
    ways = lower({"max_running": 8, "max_adapters": 0})
    with pytest.raises(Exception) as caught, naming_exhaustion("in a step", "gpu", ways):
        raise error
    return caught.value


@pytest.mark.parametrize(
    "error",
    [
        ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2147483648 bytes."),
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2.00GiB."),
        RuntimeError("RESOURCE_EXHAUSTED: Failed to allocate request for 2.00GiB (2147483648B) on device ordinal 0"),
        RuntimeError("NOT_FOUND: Autotuning failed for HLO: fusion: Out of memory while trying to allocate 2.00GiB."),
    ],
)
def test_a_full_card(error):
    ways = f"lower max_running (now 8), or stop other programs on the card, or raise {FRACTION}"
    assert str(raised(error)) == f"the GPU ran out of memory in a step, when asked for 2.15 GB more; {ways}"


def test_the_driver_needs_a_lower_fraction_under_the_name_that_is_set(monkeypatch):
    error = RuntimeError(
        "RESOURCE_EXHAUSTED: Underlying backend ran out of memory trying to instantiate command buffer"
    )
    assert f"lower {FRACTION}" in str(raised(error))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.99")
    assert "lower XLA_PYTHON_CLIENT_MEM_FRACTION, the share of a card that JAX takes (now 0.99)" in str(raised(error))


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOMEM, "Cannot allocate memory")])
def test_a_full_host(error):
    assert isinstance(found := raised(error), OutOfMemory) and str(found).startswith("the host ran out of memory")


@pytest.mark.parametrize(
    "error", [RuntimeError("RESOURCE_EXHAUSTED: Shared memory size limit exceeded"), OSError(errno.ENOSPC, "full")]
)
def test_other_errors_pass(error):
    assert raised(error) is error
