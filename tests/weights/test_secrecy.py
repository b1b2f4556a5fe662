"""No password, signature, token or reply of a store gets into an error or a log, whatever the store does."""

import itertools
import logging
import traceback
from contextlib import contextmanager

import pytest
from huggingface_hub import get_session

import jaxllm
from jaxllm.base.options import public_name
from jaxllm.cli.main import main
from jaxllm.cluster.files import open_pinned
from jaxllm.weights import url
from jaxllm.weights.convert import convert
from jaxllm.weights.locate import open_source
from tests import tiny
from tests.weights.file_server import COMMIT, REPO, SECRET, FileServer, use_hub
from tests.weights.folders import whole

BODY = SECRET.encode()
FAULTS = {
    **{str(status): (status, {"X-Error-Message": SECRET}, BODY) for status in (403, 404, 500)},
    "redirect": (302, {"Location": f"/elsewhere?signature={SECRET}"}, BODY),
    "a page": (200, {}, BODY * 3),
    "a string": (200, {}, b'"%s"' % BODY),
    "an object": (200, {}, b'{"error": "%s"}' % BODY),
    "not HTTP": BODY + b"\r\n\r\n",
    "down": None,
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrecy")
    convert(open_source(tiny.write_model(folder / "model", tiny.LLAMA, num_hidden_layers=1)), folder / "converted")
    return folder / "converted"


@pytest.fixture
def fails_discreetly(server, caplog, capfd, recwarn, monkeypatch):
    monkeypatch.setattr(url, "RETRIES", {"max_retries": 1, "initial_delay": "0.001s"})
    for name in (None, "huggingface_hub"):
        caplog.set_level(logging.DEBUG, name)

    @contextmanager
    def check():
        with pytest.raises(jaxllm.JaxllmError) as caught:
            yield
        said, error = [caplog.text, *capfd.readouterr(), *(str(one.message) for one in recwarn)], caught.value
        while error:
            said += [repr(error), *traceback.format_exception(error)]
            error = error.__cause__ or error.__context__
        assert not [text for text in said if SECRET in text]

    return check


def signed(server):
    return f"{server.url.replace('://', f'://user:{SECRET}@')}/files/{COMMIT}?signature={SECRET}"


def spoil(server, fault):
    server.refusals = itertools.repeat(FAULTS[fault])
    if fault == "down":
        server.stop()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_signed_url(server, converted, tiny_llama, fails_discreetly, fault):
    server.folders[COMMIT] = converted
    source = open_source(signed(server))
    assert source.file("config.json") and all(path.endswith(f"?signature={SECRET}") for _, path, _ in server.requests)
    spoil(server, fault)
    with fails_discreetly():
        source.fetch(whole(source))
    for option in ("model", "tokenizer", "adapter"):
        with fails_discreetly():
            jaxllm.LLM(**{"model": tiny_llama, option: signed(server)})


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("failing", ["hub", "store"])
def test_the_hub_and_the_store_that_it_redirects_to(server, tiny_llama, fails_discreetly, monkeypatch, failing, fault):
    server.token, server.store = f"hf_{SECRET}", FileServer()
    server.folders = server.store.folders = {COMMIT: tiny_llama}
    monkeypatch.setenv("HF_TOKEN", server.token)
    try:
        source = open_source(REPO)
        slices = whole(source)
        spoil(server if failing == "hub" else server.store, fault)
        for wanted in (slices[:1], slices):  # by range, and whole
            with fails_discreetly():
                source.fetch(wanted)
    finally:
        server.store.stop()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_mirror_with_a_password(server, fails_discreetly, monkeypatch, fault):
    use_hub(monkeypatch, server.url.replace("://", f"://user:{SECRET}@"))
    spoil(server, fault)
    with fails_discreetly():
        open_source(REPO)


def test_a_url_that_is_wrong(server, converted, fails_discreetly):
    server.folders[COMMIT], good = converted, signed(server)
    typos = [good + "#x", good.replace("?", "/x.gguf?"), good.replace("http", "htp"), good.rpartition("@")[2]]
    for arguments in [*([typo] for typo in typos), [good, "a revision"]]:
        with fails_discreetly():
            open_source(*arguments)


def test_convert_names_nothing_after_a_signature(server, converted, tmp_path, monkeypatch, capfd):
    server.folders[COMMIT] = converted
    monkeypatch.chdir(tmp_path)
    for arguments, status in [([signed(server)], 0), ([str(converted), signed(server)], 2)]:
        with pytest.raises(SystemExit, match=str(status)):
            main(["convert", *arguments])
    assert SECRET not in "".join(capfd.readouterr())
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [COMMIT]
    for path in tmp_path.rglob("*"):  # the cache is here too
        assert SECRET not in str(path) and not (path.is_file() and BODY in path.read_bytes())


def test_a_plan_and_a_workers_error_name_no_signature(server, converted, fails_discreetly, capfd):
    server.folders[COMMIT] = converted
    with pytest.raises(SystemExit, match="0"):
        main(["plan", signed(server), "--platform", "cpu", "--memory", "8GB"])
    printed = "".join(capfd.readouterr())
    assert f"{server.url}/files/{COMMIT} " in printed and SECRET not in printed
    with fails_discreetly():
        open_pinned(signed(server), None, "the digest of another upload")


def test_the_programs_own_requests_are_still_logged(server, caplog):
    caplog.set_level(logging.INFO)
    get_session().get(f"{server.url}/mine?query")
    assert "/mine?query" in caplog.text


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("what?/a#b", "what?/a#b"),
        ("https://me:p@ss@host:8/a@b/c?x=1#y", "https://host:8/a@b/c"),
        ("https://host?user=me@example&signature=x", "https://host"),
        ("http://[::1]:80/model?a\nb", "http://[::1]:80/model"),
        ("https://me:pass/word@host/model", "https://..."),
        ("https://me:pass?word@host/model", "https://..."),
    ],
)
def test_public_names(given, shown):
    assert public_name(given) == shown
