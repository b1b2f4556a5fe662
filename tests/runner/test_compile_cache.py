import warnings

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jaxllm
from jaxllm.engine.step import Output
from jaxllm.runner.device import HEADS


@pytest.fixture
def cache(llm, tmp_path):
    """An empty folder, in a process that has loaded a model."""
    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: getattr(jax.config, name) for name in settings}

    def use(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    use(settings)
    yield tmp_path
    use(before)


def start():
    """Gets a program as a new process would, and fails on a warning."""
    with warnings.catch_warnings(action="error"):
        assert jax.jit(lambda x: 3 * x + 1)(np.int32(2)) == np.int32(7)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: bytes(len(data))],
    ids=["half", "empty", "zeros"],
)
def test_a_damaged_entry_is_replaced(cache, damage):
    start()
    (entry,) = cache.glob("jit__lambda*-cache")
    entry.write_bytes(damaged := damage(entry.read_bytes()))
    start()
    assert entry.read_bytes() != damaged
    written = entry.stat().st_mtime_ns
    start()
    assert entry.stat().st_mtime_ns == written


def test_a_program_s_text_shows_the_arguments_that_it_does_not_use(tiny_llama):
    """The text is its key among the kept programs, and a kept program checks every argument."""
    texts = set()
    for rules in (None, {"mlp": "None"}):
        with jaxllm.LLM(tiny_llama, mesh="1x2", partition_rules=rules) as llm:
            texts.add(llm._runner._trace(HEADS[Output.LOGITS]).lower().as_text())
    assert len(texts) == 2
