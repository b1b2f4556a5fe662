import time
from types import SimpleNamespace

import pytest
from huggingface_hub import close_session, constants, file_download
from huggingface_hub.utils import _http

from jaxllm.weights import mirror
from tests.weights.file_server import FileServer, use_hub


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A local hub, an empty cache, no token, and retries that only note their waits in `server.waits`."""
    server = FileServer()
    use_hub(monkeypatch, server.url)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 120)
    for setting in ("HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_TOKEN_PATH"):
        monkeypatch.setattr(constants, setting, str(tmp_path / setting))
    for variable in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.waits = []
    for module in (mirror, file_download, _http):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": server.waits.append}))
    # The library makes a new client after each refused connection. A folder of authorities is not read in advance.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    close_session()  # a client reads the environment once
    yield server
    close_session()
    server.stop()
