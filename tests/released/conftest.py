import os
import socket

import pytest

from jaxllm.cli.main import main
from tests.released.record import KEY
from tests.serve.servers import counting_server


@pytest.fixture(scope="session")
def keyed_server(tiny_llama):
    """Takes its API key from the environment."""
    with counting_server(tiny_llama, "--served-model-name=tiny", JAXLLM_API_KEY=KEY) as server:
        yield server.ready()


@pytest.fixture
def run(capsys, monkeypatch):
    """Run a command in this process, and give its exit status and what it printed."""
    monkeypatch.setenv("JAXLLM_API_KEY", KEY)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", os.environ.get("XLA_CLIENT_MEM_FRACTION", "0.9"))  # main sets it

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, capsys.readouterr()

    return run


@pytest.fixture
def dead_address():
    """A port that is ours, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"
