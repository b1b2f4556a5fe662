import functools
from contextlib import ExitStack

import pytest

import jaxllm
from tests.chain.servers import ThreadServer, load


@pytest.fixture(scope="session")
def part(tiny_llama):
    """tiny_llama's layers, such as "0:2". Shared, so leave them open."""
    with ExitStack() as stack:
        yield functools.cache(lambda layers: stack.enter_context(load(tiny_llama, layers)))


@pytest.fixture
def serve(part):
    with ExitStack() as stack:

        def serve(held, **options):
            server = ThreadServer(part(held) if isinstance(held, str) else held, **options)
            stack.callback(server.stop)
            return server

        yield serve


@pytest.fixture
def join(serve):
    """Hangs up before the servers stop."""
    with ExitStack() as stack:
        yield lambda *servers, **options: stack.enter_context(jaxllm.Chain([s.address for s in servers], **options))
