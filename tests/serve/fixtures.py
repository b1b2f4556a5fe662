"""Servers that several folders of tests share. A process starts each at most once."""

import os

import pytest

import jaxllm
from benchmarks.load import FLAGS
from benchmarks.server import Server
from tests.serve.parrot_server import TEMPLATE
from tests.serve.servers import counting_server


@pytest.fixture(scope="session")
def server(tiny_llama):
    """The one server on a real model, which is slow to start."""
    flags = [*FLAGS, "--mesh=2x4", "--max-step-tokens=32", "--served-model-name=tiny"]
    with Server(tiny_llama, *flags, env=os.environ | {"JAX_LOG_COMPILES": "1"}) as started:
        yield started.ready()


@pytest.fixture(scope="session")
def client(server):
    with jaxllm.Client(server.address, timeout=300) as connected:
        yield connected


@pytest.fixture(scope="session")
def narrow_server(tiny_llama):
    """A counting server that runs one request at a time, and has room for four to wait."""
    with counting_server(tiny_llama, "--max-running=1", "--max-queue=4") as started:
        yield started.ready()
        assert "Traceback" not in "".join(started.log)


@pytest.fixture(scope="session")
def parrot(tiny_llama, tmp_path_factory):
    """A server that says what it is told to, with a template that has tools and thoughts."""
    (template := tmp_path_factory.mktemp("parrot") / "template.jinja").write_text(TEMPLATE)
    flags = [f"--chat-template={template}", "--served-model-name=tiny", "--no-speculate", "--api-key=key"]
    flags += ["--cors-origin=HTTP://LocalHost:3000/", "--cors-origin=https://chat.example:443"]
    with counting_server(tiny_llama, *flags, module="tests.serve.parrot_server") as started:
        yield started.ready()
        assert "Traceback" not in "".join(started.log)
