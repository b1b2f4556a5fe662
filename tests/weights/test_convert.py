import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from filelock import FileLock
from safetensors.numpy import load_file

import jaxllm
from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.cli.main import main
from jaxllm.kernels.formats import INT4, INT8
from jaxllm.weights import convert as converter
from jaxllm.weights.convert import convert
from jaxllm.weights.locate import open_source
from jaxllm.weights.source import Slice
from tests import tiny
from tests.weights.file_server import COMMIT, REPO
from tests.weights.folders import assert_holds, whole

DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("original"), tiny.LLAMA, dtype="bfloat16", num_hidden_layers=2)


@pytest.fixture(scope="module")
def tensors(original):
    return load_file(original / "model.safetensors")


@pytest.fixture(scope="module")
def converted(original, tmp_path_factory):
    """A checkpoint by quantization, with chunks so small that slices cross their edges."""
    folders = {format: tmp_path_factory.mktemp("converted") / "mon modèle" for format in (None, "int4")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(converter, "MIN_CHUNK_BYTES", 3000)
        patch.setattr(converter, "MAX_CHUNK_BYTES", 4000)
        for format, folder in folders.items():
            convert(open_source(original), folder, format)
    return folders


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("sample", "quantize", "version"),
    [
        ("version-1/int4", None, 1),
        ("version-2/mxfp4", "int8", 2),
        ("version-3/mixed", None, 3),
        ("packed/gptq-8", None, 3),
    ],
)
def test_the_oldest_version_that_holds_the_model_is_written(tmp_path, sample, quantize, version):
    convert(open_source(Path(__file__).parent / sample), tmp_path, quantize)
    assert json.loads((tmp_path / "jaxllm.json").read_text())["format_version"] == version


def test_tensors_and_files_are_kept_exactly(original, converted, tensors):
    source = open_source(converted[None])
    assert_holds(source, tensors)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        assert source.file(name).read_bytes() == (original / name).read_bytes()


def test_orbax_restores_it(converted, tensors):
    restored = ocp.PyTreeCheckpointer().restore(converted[None] / "weights")
    assert restored.keys() == tensors.keys()
    assert all(np.array_equal(restored[name], tensors[name]) for name in tensors)


@pytest.mark.parametrize("columns", [range(150), range(32, 70), range(96, 150)])
def test_a_quantized_slice_is_that_of_the_whole_matrix(converted, tensors, columns):
    part = open_source(converted["int4"]).read(Slice(DOWN, range(9, 70), columns))
    assert open_source(converted["int4"]).info(DOWN).format == INT4
    blocks = INT4.encode(tensors[DOWN])
    np.testing.assert_array_equal(part, blocks[9:70, columns.start // 32 : -(-columns.stop // 32)])


def test_converted_int4_equals_quantizing_at_load(original, converted):
    results = []
    for model, format in [(original, "int4"), (converted["int4"], None)]:
        with jaxllm.LLM(model, quantize=format, mesh="2x3") as llm:
            results.append(llm.generate("Hello world", max_tokens=12, temperature=0, ignore_eos=True, logprobs=0))
    assert (results[0].token_ids, results[0].logprobs) == (results[1].token_ids, results[1].logprobs)


def test_a_checkpoint_converts_again_but_not_to_another_quantization(converted, tmp_path):
    for format, folder in converted.items():
        convert(open_source(folder), tmp_path / str(format), "int4")
        again, first = (open_source(path) for path in (tmp_path / str(format), converted["int4"]))
        np.testing.assert_array_equal(*(source.read(Slice(DOWN, range(72))) for source in (again, first)))
    with pytest.raises(InvalidArgument, match="already int4"):
        convert(open_source(converted["int4"]), tmp_path / "int8", "int8")


def test_conversion_holds_less_than_the_largest_tensor(tmp_path):
    folder = tiny.write_model(tmp_path / "wide", tiny.LLAMA, vocab_size=60_000, num_hidden_layers=1, tokenizer=False)
    tracemalloc.start()
    convert(open_source(folder), tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60_000 * 72 * 4 / 2


def test_the_command(original, tensors, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    for arguments, status in [
        ([f"{original}/", "--quantize", "int8"], 0),
        (["--model", str(original), "empty"], 0),
        ([str(original)], 2),
        ([str(original), "gs://bucket/model"], 2),
        ([], 2),
    ]:
        with pytest.raises(SystemExit) as ended:
            main(["convert", *arguments])
        assert ended.value.code == status
    assert "already exists" in capsys.readouterr().err
    assert open_source(f"checkpoints/{original.name}").info(DOWN).format == INT8
    assert_holds(open_source("empty"), tensors)


def test_nothing_that_exists_is_harmed(original, converted, tmp_path):
    for folder in (converted[None], original):
        before = contents(folder)
        with pytest.raises(InvalidArgument, match="already exists"):
            convert(open_source(original), folder, "int8")
        assert contents(folder) == before
    with FileLock(tmp_path / ".converting"), pytest.raises(InvalidArgument, match="another conversion"):
        convert(open_source(original), tmp_path)


def test_a_full_disk_leaves_nothing_and_a_killed_conversion_can_be_run_again(original, tensors, tmp_path):
    script = """
import contextlib, os, pathlib, resource, sys
from jaxllm.cli.main import main

limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
with contextlib.suppress(SystemExit):
    main([*sys.argv[1:], "full"])
resource.setrlimit(resource.RLIMIT_FSIZE, limits)

pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)  # at the last moment, when all else is written
main([*sys.argv[1:], "killed", "--quantize", "int8"])
"""
    environment = os.environ | {"PYTHONPATH": str(Path(jaxllm.__file__).parents[1]), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", script, "convert", original]
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ended.returncode == -signal.SIGKILL
    assert "Error: cannot write full" in ended.stderr and "Traceback" not in ended.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["killed"]
    with pytest.raises(InvalidArgument, match="unfinished conversion"):
        open_source(tmp_path / "killed")
    convert(open_source(original), tmp_path / "killed")
    assert_holds(open_source(tmp_path / "killed"), tensors)


def test_a_wrong_shape_is_refused_before_anything_is_written(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(tiny.LLAMA | {"num_hidden_layers": 2, "intermediate_size": 151}))
    with pytest.raises(InvalidArgument, match=r"model\.safetensors.*150.*implies.*151"):
        convert(open_source(folder), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (f"weights/{DOWN}/c.0.1", None, r"c\.0\.1 is missing"),
        (f"weights/{DOWN}/c.0.1", lambda data: data[:-1], f"{DOWN} is truncated or damaged"),
        (f"weights/{DOWN}/c.0.1", lambda data: bytes([data[0] ^ 1]) + data[1:], f"{DOWN} is truncated or damaged"),
        (f"weights/{DOWN}/c.0.1", lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("tokenizer.json", None, r"tokenizer\.json is missing"),
        ("jaxllm.json", lambda data: data.replace(b'version": 1', b'version": 4'), "format version 4.*upgrade"),
        ("jaxllm.json", lambda data: data.replace(b"bfloat16", b"int3"), r"jaxllm\.json is damaged"),
        ("jaxllm.json", lambda data: data[:-1], r"jaxllm\.json is not valid JSON"),
    ],
)
def test_a_damaged_checkpoint_is_refused(converted, tmp_path, file, damage, message):
    path = shutil.copytree(converted[None], tmp_path / "copy") / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(InvalidArgument, match=message):
        source = open_source(tmp_path / "copy")
        source.file("tokenizer.json")
        source.read(Slice(DOWN, range(72)))


def test_a_url_gives_only_the_chunks_of_a_slice_and_gives_them_once(server, converted, tensors):
    server.folders[COMMIT] = converted[None]
    for _ in range(2):
        values = open_source(f"{server.url}/files/{COMMIT}").read(Slice(DOWN, range(72), range(38)))
        np.testing.assert_array_equal(values, tensors[DOWN][:, :38])
    assert server.bytes_sent() - server.bytes_sent("jaxllm.json") == 72 * 38 * 2 + 2 * 4  # two checksums

    server.folders[COMMIT] = converted["int4"]
    assert open_source(f"{server.url}/files/{COMMIT}/").read(Slice(DOWN, range(72))).shape == INT4.shape(72, 150)


def test_a_url_on_a_server_that_ignores_range_and_drops_connections(server, converted, tensors):
    server.folders[COMMIT], server.ignore_range = converted[None], True
    server.cuts, server.statuses = iter([10, None, 0, 100, 50]), iter([503])
    source = open_source(f"{server.url}/files/{COMMIT}")
    assert_holds(source, tensors)
    assert source.file("tokenizer.json") and not source.file("tokenizer.model")


def test_a_url_that_is_refused(server, original, converted):
    server.folders = {COMMIT: converted[None], "original": original}
    with pytest.raises(InvalidArgument, match=r"no http.*/jaxllm\.json.*jaxllm convert"):
        open_source(f"{server.url}/files/original")
    source = open_source(f"{server.url}/files/{COMMIT}")
    server.statuses = itertools.repeat(403)
    with pytest.raises(Unavailable, match=r"cannot download http.*/weights/.*403"):
        source.fetch(whole(source))


def test_a_checkpoint_on_the_hub(server, converted, tensors):
    server.folders[COMMIT] = converted[None]
    np.testing.assert_array_equal(open_source(REPO).read(Slice(DOWN, range(72))), tensors[DOWN])
    assert all(DOWN in file or file == "jaxllm.json" for file, _ in server.sent)
