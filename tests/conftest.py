import gc
import logging
import os
from importlib.metadata import version

import pytest

from tests import tiny

pytest_plugins = ["tests.serve.fixtures"]

# JAX reads these when it starts, here and in the processes that tests launch.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "10")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
# Tiny models spend their time compiling, which these make quicker. Pass XLA_FLAGS= to test without them.
QUICK = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it does not know
    QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK)
# Test processes share the cores, so the idle threads of torch and NumPy would spin on one that another needs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(50_000)  # with JAX and transformers imported, a full collection takes most of a second


def pytest_collection_finish():
    gc.freeze()  # so that those collections skip what was imported


@pytest.fixture(autouse=True)
def plain_logging():
    """A command that runs in this process sets logging up, which must not reach the next test."""
    yield
    logger = logging.getLogger("jaxllm")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder. Grouped queries, an untied head, a tokenizer and a chat template."""
    return tiny.write_model(tmp_path_factory.mktemp("llama"), tiny.LLAMA)


@pytest.fixture(scope="session")
def tiny_bloom(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("bloom"), tiny.BLOOM)


@pytest.fixture(scope="session")
def llm(tiny_llama):
    """tiny_llama in float32 on one device. Shared, so leave it open and unchanged."""
    import jaxllm

    with jaxllm.LLM(tiny_llama, dtype="float32") as loaded:
        yield loaded
