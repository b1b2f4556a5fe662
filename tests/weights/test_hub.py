import itertools
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from huggingface_hub import constants, scan_cache_dir, try_to_load_from_cache

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.weights.hub import Hub
from jaxllm.weights.locate import open_folder, open_source
from jaxllm.weights.source import Slice
from tests.weights.file_server import COMMIT, REPO, FileServer
from tests.weights.folders import assert_holds, random_tensors, whole, write_folder

TENSORS = random_tensors()
FILE = "model.safetensors"
ROWS = Slice("layers.2.weight", range(100, 150))


@pytest.fixture
def weights(server, tmp_path):
    """The bytes of the one file that the hub serves."""
    server.folders[COMMIT] = write_folder(tmp_path / "remote", TENSORS)
    return (tmp_path / "remote" / FILE).read_bytes()


def assert_reads_rows():
    np.testing.assert_array_equal(open_source(REPO).read(ROWS), TENSORS[ROWS.name][100:150])


def test_a_whole_model_lands_in_the_shared_cache_and_then_costs_one_request(server, weights):
    assert_holds(open_source(REPO), TENSORS)
    assert open_source(REPO).file("config.json") and not open_source(REPO).file("tokenizer.json")
    assert server.bytes_sent(FILE) == len(weights)
    assert Path(try_to_load_from_cache(REPO, FILE, constants.HF_HUB_CACHE)).read_bytes() == weights
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings

    for revision, requests in [(None, 1), (COMMIT, 0)]:
        server.requests.clear()
        source = open_source(REPO, revision)
        assert_holds(source, TENSORS)
        assert source.file("config.json") and not source.file("tokenizer.json")
        assert len(server.requests) == requests


def test_a_small_part_is_fetched_by_range_once(server, weights):
    header = len(weights) - sum(tensor.nbytes for tensor in TENSORS.values())
    for _ in range(2):
        assert_reads_rows()
        assert server.bytes_sent(FILE) == header + 50 * 70 * 4
    assert try_to_load_from_cache(REPO, FILE, constants.HF_HUB_CACHE) is None
    assert_holds(open_source(REPO), TENSORS)
    assert server.bytes_sent(FILE) == len(weights)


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


def test_dropped_connections_and_server_errors_are_retried(server, weights):
    server.cuts = itertools.cycle([20_000, 0])
    server.statuses = iter([503, 429])
    assert_holds(open_source(REPO), TENSORS)
    assert server.bytes_sent(FILE) == len(weights)


def test_a_failed_download_resumes_in_the_next_run(server, weights):
    source = open_source(REPO)
    slices = whole(source)
    server.cuts = itertools.chain([100_000], itertools.repeat(0))
    with pytest.raises(Unavailable, match=rf"cannot download org/model/{FILE}.*resume"):
        source.fetch(slices)
    assert try_to_load_from_cache(REPO, FILE, constants.HF_HUB_CACHE) is None
    server.cuts = iter(())
    assert_holds(open_source(REPO), TENSORS)
    assert server.bytes_sent(FILE) == len(weights)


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
    with monkeypatch.context() as patch, pytest.raises(Unavailable, match=r"cannot store.*HF_HOME"):
        patch.setattr(Hub, "keep", Mock(side_effect=OSError("No space left on device")))
        open_source(REPO).file("config.json")
    assert open_source(REPO).file("config.json").read_text() == "{}"
    assert server.bytes_sent("config.json") == 2


def test_readers_that_share_a_cache_download_once(server, weights):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: assert_holds(open_source(REPO), TENSORS), range(3)))
    assert server.bytes_sent(FILE) == len(weights)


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
            open_source(REPO)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        assert_holds(open_source(REPO), TENSORS)
    finally:
        server.store.stop()
    assert server.store.bytes_sent(FILE) == len(weights)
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


def test_refusals(server, weights, tmp_path):
    with pytest.raises(InvalidArgument, match=r"org/absent is not a folder.*check the name"):
        open_source("org/absent")
    (tmp_path / "remote" / FILE).write_bytes(weights[:-10])
    with pytest.raises(InvalidArgument, match=rf"org/model/{FILE} is truncated"):
        open_source(REPO).names()
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf" / "q4.gguf").touch()
    server.folders["b" * 40] = tmp_path / "gguf"
    with pytest.raises(InvalidArgument, match=r"org/model/q4\.gguf is a GGUF file"):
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
