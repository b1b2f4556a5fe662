"""Hosts whose names resolve to 127.0.1.1, used without privileges."""

import json
import sys

import numpy as np
import pytest

from tests.cluster import stock_host
from tests.cluster.processes import JAXLLM, as_stock_debian, cluster_flags, namespaces, run_together

SEEDED = {"max_tokens": 6, "seed": 1, "ignore_eos": True}


@pytest.fixture
def stock(tmp_path):
    with namespaces(2) as hosts:
        yield as_stock_debian(hosts, tmp_path)


@pytest.mark.parametrize("own_name", ["host0", pytest.param("127.0.0.1", marks=pytest.mark.slow)])
def test_a_script(stock, tiny_llama, llm, own_name):
    script = [sys.executable, "-m", stock_host.__name__, tiny_llama]
    for run in run_together([[*stock[0], *script, f"{own_name}:7000", 0], [*stock[1], *script, "host0:7000", 1]]):
        assert run.returncode == 0, run.stderr
        found, x = json.loads(run.stdout), llm.embed([5, 6])
        assert found["native"] == found["xla"] == llm.generate("Hello", **SEEDED).token_ids
        np.testing.assert_allclose(found["logits"], llm.logits(list(range(3, 103)))[::11], atol=1e-4)
        np.testing.assert_allclose(found["gradient"], llm.backward(x, np.ones_like(x)), rtol=1e-3, atol=1e-3)


def test_a_command(stock, tiny_llama, llm):
    command = [*JAXLLM, "generate", "Hello", "--model", tiny_llama, "--dtype=float32", "--links=xla", "--stats"]
    command += ["--max-tokens=6", "--seed=1", "--ignore-eos"]
    runs = run_together([[*enter, *command, *own] for enter, own in zip(stock, cluster_flags(2, "host0"), strict=True)])
    assert [run.returncode for run in runs] == [0, 0], [run.stderr for run in runs]
    assert runs[0].stdout == llm.generate("Hello", **SEEDED).text + "\n" and "* Estimated" in runs[0].stderr
