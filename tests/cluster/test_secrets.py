"""A model's signed URL goes to the workers, which need it, and from there to no client and no log."""

import itertools
import logging

import pytest
from huggingface_hub import constants

from jaxllm.base.errors import JaxllmError, Unavailable
from jaxllm.cluster import follower
from jaxllm.cluster.files import open_pinned, share_adapter
from jaxllm.cluster.messages import failure
from jaxllm.cluster.remote import runner_lost
from jaxllm.weights.convert import convert
from jaxllm.weights.locate import open_source
from tests.cluster.paper_workers import generate, led
from tests.cluster.test_elastic import scripted
from tests.serve.servers import until
from tests.weights.file_server import FileServer, Handler

SECRET = "0pen5esame"


class Signed(Handler):
    def do_GET(self):
        self.path, _, query = self.path.partition("?")
        return super().do_GET() if query == f"signature={SECRET}" else self.reply(403, {})


@pytest.fixture(scope="module")
def converted(tiny_llama, tmp_path_factory):
    convert(open_source(tiny_llama), folder := tmp_path_factory.mktemp("secrets") / "converted")
    return folder


@pytest.fixture
def store(converted, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    server = FileServer()
    server.RequestHandlerClass, server.folders["model"] = Signed, converted
    server.signed = f"{server.url}/files/model?signature={SECRET}"
    yield server
    server.stop()


def test_a_store_that_starts_to_refuse(store, caplog, monkeypatch):
    monkeypatch.setattr(follower, "_REPORT_DELAY", 0)
    caplog.set_level(logging.DEBUG, "jaxllm")

    def download():
        open_pinned(store.signed, None, None)

    def library_fails():
        raise RuntimeError(f"GET {store.signed} failed") from OSError(store.signed)

    with led(store.signed, scripted(download, library_fails, download, download), recovery_timeout=0) as engine:
        store.refusals = itertools.repeat((403, {}))
        refuse, refusals = engine.refuse, []
        monkeypatch.setattr(engine, "refuse", lambda error: (refuse(error), refusals.append(error)))
        engine.runner.lose(runner_lost(engine.runner.members[0]))
        until(lambda: any(refusals) and not engine.refusal)  # which is what clients get, until a mesh forms
        assert generate(engine, [5, 6])
    for text in (str(next(filter(None, refusals))), caplog.text):
        assert f"worker 'a' failed: cannot download {store.url}/files/model" in text and SECRET not in text
    assert f"RuntimeError: GET {store.url}/files/model failed" in caplog.text and "in library_fails" in caplog.text


def test_the_clusters_own_errors(store):
    with pytest.raises(Unavailable, match="has been replaced") as replaced:
        open_pinned(store.signed, None, "another digest")
    with pytest.raises(JaxllmError, match="has no adapter_config") as no_adapter:
        share_adapter(store.signed)
    assert SECRET not in f"{failure(replaced.value).reason} {no_adapter.value}"


def test_a_report_keeps_all_but_a_urls_secrets():
    error = OSError(f"tried 'https://me:{SECRET}@a/b', s3://c/d?key={SECRET}: and http://e:80, why?")
    assert failure(error).reason == "OSError: tried 'https://a/b', s3://c/d: and http://e:80, why?"
