import datetime
import errno
import ipaddress
import itertools
import json
import os
import random
import shutil
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from huggingface_hub import close_session, constants, hf_hub_download, scan_cache_dir, try_to_load_from_cache

import jaxllm
from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.options import Options
from jaxllm.runner.opening import open_model
from jaxllm.serve.adapters import AdapterUpdates
from jaxllm.weights import mirror
from jaxllm.weights.locate import open_folder, open_source
from jaxllm.weights.source import Slice
from tests import tiny
from tests.weights.adapters import IDS, train
from tests.weights.file_server import COMMIT, REPO, FileServer, use_hub
from tests.weights.folders import assert_holds, random_tensors, whole, write_folder

TENSORS = random_tensors()
FILE = "model.safetensors"
ROWS = Slice("layers.2.weight", range(100, 150))
NEARLY_ALL = [Slice(name, range(len(tensor))) for name, tensor in TENSORS.items() if name != "norm"]


@pytest.fixture
def weights(server, tmp_path):
    """The bytes of the one file that the hub serves."""
    server.folders[COMMIT] = write_folder(tmp_path / "remote", TENSORS)
    return (tmp_path / "remote" / FILE).read_bytes()


def header_size(weights):
    return len(weights) - sum(tensor.nbytes for tensor in TENSORS.values())


def assert_reads_rows():
    np.testing.assert_array_equal(open_source(REPO).read(ROWS), TENSORS[ROWS.name][100:150])


def test_a_whole_model_lands_in_the_shared_cache_and_then_costs_one_request(server, weights):
    assert_holds(open_source(REPO), TENSORS)
    assert open_source(REPO).file("config.json") and not open_source(REPO).file("tokenizer.json")
    assert server.bytes_sent(FILE) == header_size(weights) + len(weights)
    assert not list(Path(constants.HF_HUB_CACHE).rglob("*.data"))
    assert Path(try_to_load_from_cache(REPO, FILE, constants.HF_HUB_CACHE)).read_bytes() == weights
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings

    for revision, requests in [(None, 1), (COMMIT, 0)]:
        server.requests.clear()
        source = open_source(REPO, revision)
        assert_holds(source, TENSORS)
        assert source.file("config.json") and not source.file("tokenizer.json")
        assert len(server.requests) == requests


def test_a_small_part_is_fetched_by_range_once(server, weights):
    for _ in range(2):
        assert_reads_rows()
        assert server.bytes_sent(FILE) == header_size(weights) + 50 * 70 * 4
    assert try_to_load_from_cache(REPO, FILE, constants.HF_HUB_CACHE) is None
    open_source(REPO).read(Slice("layers.0.weight", range(200)))  # now too much is held to start again
    assert_holds(open_source(REPO), TENSORS)
    assert server.bytes_sent(FILE) == len(weights)
    assert Path(try_to_load_from_cache(REPO, FILE, constants.HF_HUB_CACHE)).read_bytes() == weights
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_nearly_all_of_a_file_brings_the_whole_and_fills_one_bar(server, weights, monkeypatch, capfd):
    source, steps = open_source(REPO), []
    source.names()
    bar = Mock(return_value=nullcontext(steps.append))
    monkeypatch.setattr(mirror, "progress", bar)
    monkeypatch.setattr(mirror, "BAR_FROM", 1)
    source.fetch(NEARLY_ALL)
    assert Path(try_to_load_from_cache(REPO, FILE, constants.HF_HUB_CACHE)).is_symlink()
    assert bar.call_count == 1 and sum(steps) == len(weights)
    assert capfd.readouterr() == ("", "")


def test_a_model_s_identity_downloads_no_weights(server, tmp_path):
    """A leader takes it, and holds none. Loading would compare this head with the embedding."""
    folder = server.folders[COMMIT] = tiny.write_model(tmp_path / "tied", tiny.LLAMA, vocab_size=20_000)
    (folder / "config.json").write_text(json.dumps(tiny.LLAMA | {"vocab_size": 20_000, "tie_word_embeddings": True}))
    assert open_model(Options(REPO)).intake(None, 8).identity()["revision on the hub"] == COMMIT
    assert server.bytes_sent(FILE) < (folder / FILE).stat().st_size / 20


def test_other_shards_are_not_touched(server, tmp_path):
    server.folders[COMMIT] = write_folder(tmp_path / "remote", TENSORS, shards=5)
    assert_reads_rows()
    assert {path.rpartition("/")[2] for _, path, _ in server.requests if "part" in path} == {"part%203.safetensors"}


def test_random_ranges_are_right_and_no_byte_comes_twice(server, weights):
    generator, wanted = random.Random(0), set()
    for _ in range(15):
        starts = [generator.randrange(5000) for _ in range(3)]
        spans = [range(start, start + generator.randrange(400)) for start in starts]
        folder = open_folder(REPO, COMMIT)
        folder.fetch({FILE: spans})
        with folder.open(FILE) as stream:
            data = stream.read()
        assert all(data[span.start : span.stop] == weights[span.start : span.stop] for span in spans)
        wanted.update(*spans)
        assert server.bytes_sent(FILE) == len(wanted)


@pytest.mark.parametrize("by_range", [False, True])
def test_dropped_connections_and_server_errors_are_retried(server, weights, monkeypatch, by_range):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)  # the library resumes from its last full chunk
    source = open_source(REPO)
    source.read(Slice("layers.0.weight", range(200 if by_range else 0)))
    server.cuts = itertools.cycle([20_000, 0])
    server.statuses = iter([503, 429])
    assert_holds(source, TENSORS)
    assert server.bytes_sent(FILE) == len(weights) + (0 if by_range else header_size(weights))


def test_a_failed_slice_resumes_in_the_next_run(server, weights):
    source = open_source(REPO)
    slices = whole(source)[:3]
    server.cuts = itertools.chain([100_000], itertools.repeat(0))
    with pytest.raises(Unavailable, match=rf"cannot download org/model/{FILE}.*resume"):
        source.fetch(slices)
    assert try_to_load_from_cache(REPO, FILE, constants.HF_HUB_CACHE) is None
    server.cuts = iter(())
    assert_holds(open_source(REPO), TENSORS)
    assert server.bytes_sent(FILE) == len(weights)


@pytest.mark.parametrize(("fault", "value", "message"), [("cuts", 1000, "check the network"), ("statuses", 503, "503")])
def test_a_failed_whole_file_stays_out_of_the_cache(server, weights, fault, value, message):
    setattr(server, fault, itertools.repeat(value))
    with pytest.raises(Unavailable, match=rf"org/model/{FILE}.*{message}"):
        open_folder(REPO).file(FILE)
    assert try_to_load_from_cache(REPO, FILE, constants.HF_HUB_CACHE) is None
    setattr(server, fault, iter(()))
    assert_holds(open_source(REPO), TENSORS)


@pytest.mark.parametrize("cuts", [[], [10, 1000, 50, 70_000]])
def test_a_server_that_ignores_range(server, weights, cuts):
    server.ignore_range, server.cuts = True, iter(cuts)
    assert_reads_rows()
    assert_holds(open_source(REPO), TENSORS)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"{")])
@pytest.mark.parametrize("kind", ["data", "json"])
def test_a_damaged_partial_download_is_fetched_again(server, weights, kind, damage):
    assert_reads_rows()
    damage(next(Path(constants.HF_HUB_CACHE).rglob(f"{FILE}.{kind}")))
    assert_reads_rows()
    assert_holds(open_source(REPO), TENSORS)


def test_a_download_that_was_stopped_after_its_last_byte_is_put_in_place(server, weights, monkeypatch):
    open_folder(REPO).fetch({FILE: [range(len(weights) // 2)]})
    replace = Path.replace

    def fail_for_the_file(path, target):
        if target.name == FILE:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(Unavailable, match=r"cannot store.*HF_HOME"):
        patch.setattr(Path, "replace", fail_for_the_file)
        open_folder(REPO).file(FILE)
    assert open_folder(REPO).file(FILE).read_bytes() == weights
    assert server.bytes_sent(FILE) == len(weights)


def test_a_full_disk_under_the_library(server, weights, monkeypatch):
    monkeypatch.setattr(shutil, "move", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(Unavailable, match=r"cannot store.*No space.*HF_HOME"):
        open_source(REPO).file("config.json")


def test_readers_that_share_a_cache_download_once(server, weights):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: assert_holds(open_source(REPO), TENSORS), range(3)))
    assert server.bytes_sent(FILE) == header_size(weights) + len(weights)


def test_revisions(server, weights, tmp_path):
    newer = random_tensors(seed=1)
    server.folders["b" * 40] = write_folder(tmp_path / "newer", newer)
    server.folders["c" * 40] = shutil.copytree(tmp_path / "newer", tmp_path / "same weights")
    server.refs["refs/pr/1"] = "b" * 40
    assert_holds(open_source(REPO), TENSORS)
    assert_holds(open_source(REPO, "refs/pr/1"), newer)

    server.refs["main"] = "c" * 40
    server.sent.clear()
    assert_holds(open_source(REPO), newer)
    assert server.bytes_sent(FILE) == 0
    assert_holds(open_source(REPO, COMMIT), TENSORS)
    for revision, message in [("v9", "has no revision 'v9'"), ("../v9", "revision must be")]:
        with pytest.raises(InvalidArgument, match=message):
            open_source(REPO, revision)


def test_the_token_opens_a_gated_model_and_stays_with_the_hub(server, weights, monkeypatch):
    server.token, server.store = "hf_test", FileServer()
    server.store.folders = server.folders
    try:
        with pytest.raises(InvalidArgument, match=r"gated: ask for access .* set HF_TOKEN"):
            open_source(REPO).file("config.json")
        monkeypatch.setenv("HF_TOKEN", "hf_tést")
        with pytest.raises(InvalidArgument, match=r"token .* has special characters"):
            open_source(REPO).file("config.json")
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        assert_holds(open_source(REPO), TENSORS)
    finally:
        server.store.stop()
    assert server.store.bytes_sent(FILE) == header_size(weights) + len(weights)
    assert {token for _, _, token in server.store.requests} == {None}


@pytest.mark.parametrize("how", ["offline", "unreachable"])
def test_without_the_hub_the_cache_serves_what_it_has(server, weights, monkeypatch, how):
    assert_reads_rows()
    server.requests.clear()
    if how == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        server.stop()
    reason = "HF_HUB_OFFLINE" if how == "offline" else "cannot be reached"
    assert_reads_rows()
    assert open_source(REPO).file("chat_template.jinja") is None
    with pytest.raises(Unavailable, match=rf"{FILE} is not all in the cache.*{reason}"):
        open_source(REPO).read(Slice("norm", range(70)))
    with pytest.raises(Unavailable, match=rf"org/other .*{reason}"):
        open_source("org/other")
    assert not server.requests


@pytest.mark.parametrize("how", ["offline", "unreachable"])
def test_slices_that_the_first_release_cached_still_serve(server, weights, monkeypatch, how):
    cache = Path(constants.HF_HUB_CACHE, "models--org--model")
    for folder in ("refs", f"snapshots/{COMMIT}", f"jaxllm-parts/{COMMIT}"):
        (cache / folder).mkdir(parents=True)
    (cache / "refs/main").write_text(COMMIT)
    (cache / f"jaxllm-parts/{COMMIT}/{FILE}.data").write_bytes(weights[:200_000])
    record = {"size": len(weights), "held": [[0, 200_000]]}
    (cache / f"jaxllm-parts/{COMMIT}/{FILE}.json").write_text(json.dumps(record))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "offline")
    server.stop()
    assert_reads_rows()
    with pytest.raises(Unavailable, match=f"{FILE} is not all in the cache"):
        open_source(REPO).fetch(NEARLY_ALL)


@pytest.mark.parametrize("cached_by", ["jaxllm", "another tool"])
@pytest.mark.parametrize("request_number", range(4))
def test_one_503_does_not_make_a_file_absent(server, weights, tmp_path, cached_by, request_number):
    (tmp_path / "remote/tokenizer.json").write_text("tokens")
    if cached_by == "jaxllm":
        open_source(REPO).file("config.json")
    else:
        hf_hub_download(REPO, "config.json")
    server.refusals = iter([None] * request_number + [(503, {})])
    assert open_source(REPO).file("tokenizer.json").read_text() == "tokens"
    assert not list(server.refusals)


@pytest.mark.parametrize("request_number", range(3))
def test_a_rate_limit_is_waited_out(server, weights, request_number):
    server.refusals = iter([None] * request_number + [(429, {"Retry-After": 5})] * 2)
    assert_reads_rows()
    assert max(server.waits) >= 5


@pytest.mark.parametrize("request_number", [1, 2, 3])
def test_a_bare_404_is_not_remembered(server, weights, request_number):
    server.refusals = iter([None] * request_number + [(404, {})])
    with pytest.raises(Unavailable, match=r"config\.json.*HTTP 404.*proxy"):
        open_source(REPO).file("config.json")
    assert try_to_load_from_cache(REPO, "config.json", constants.HF_HUB_CACHE) is None
    assert open_source(REPO).file("config.json").read_text() == "{}"


def test_a_mirror_of_the_files_alone(server, weights):
    server.api = False
    for _ in ("cold", "warm"):
        assert_reads_rows()
        assert open_source(REPO).file("config.json").read_text() == "{}"
        assert open_source(REPO).file("tokenizer.json") is None


def test_a_hub_that_never_answers_costs_a_warm_start_one_time_limit(server, weights, monkeypatch, caplog):
    assert_reads_rows()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_hub(monkeypatch, f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert_reads_rows()
    assert "Using the cached copy of org/model" in caplog.text and not server.waits


def test_a_socks_proxy_that_cannot_be_used_leaves_the_cache(server, weights, monkeypatch):
    assert_reads_rows()
    close_session()
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("all_proxy", server.url.replace("http", "socks5"))
    assert_reads_rows()
    with pytest.raises(Unavailable, match=r"org/other .*socksio"):
        open_source("org/other")


@pytest.mark.skipif(sys.platform != "linux", reason="stands in for OpenSSL's store")
def test_an_authority_in_the_systems_store_is_trusted(server, weights, monkeypatch, tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=company")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, pkcs8, store = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, tmp_path / "store.pem"
    store.write_bytes(certificate.public_bytes(pem) + key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(store)
    secure = FileServer(tls)
    secure.folders = server.folders
    use_hub(monkeypatch, secure.url)
    try:
        with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            open_source(REPO)
        close_session()
        monkeypatch.delenv("SSL_CERT_DIR")
        paths = ssl.get_default_verify_paths()._replace(openssl_cafile=str(store))
        monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
        assert_reads_rows()
    finally:
        secure.stop()


def test_refusals(server, weights, tmp_path):
    with pytest.raises(InvalidArgument, match=r"org/absent is not a folder.*check the name"):
        open_source("org/absent")
    (tmp_path / "remote" / FILE).write_bytes(weights[:-10])
    with pytest.raises(InvalidArgument, match=rf"org/model/{FILE} is truncated"):
        open_source(REPO).names()
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf" / "q4.gguf").touch()
    server.folders["b" * 40] = tmp_path / "gguf"
    with pytest.raises(InvalidArgument, match=r"org/model/q4\.gguf is truncated"):
        open_source(REPO, "b" * 40)


def test_the_environment_is_heeded_and_no_framework_loads(server, weights, tmp_path):
    server.token = "hf_test"
    script = f"""
import sys
from jaxllm.weights.locate import open_source
print(open_source({REPO!r}).file("config.json"))
assert open_source({str(Path(__file__).parent / "version-1" / "int4")!r}).file("config.json")
assert not {{"jax", "orbax", "torch", "tensorstore"}} & set(sys.modules)
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": "hf_test"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == str(tmp_path / "home/hub/models--org--model/snapshots" / COMMIT / "config.json")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_from_the_hub_for_a_script_and_for_a_server_s_caller(server, tiny_llama, tmp_path):
    expected = train(tiny_llama, tmp_path / "lora", target_modules=["q_proj", "down_proj"])
    server.folders[COMMIT] = tmp_path / "lora"
    with jaxllm.LLM(tiny_llama, adapters={"own": REPO}, dtype="float32") as llm:
        AdapterUpdates(["hub"], "tiny").add(llm._engine, "remote", REPO)
        for name in ("own", "remote"):
            np.testing.assert_allclose(llm.logits(IDS, adapter=name), expected, atol=1e-4)
