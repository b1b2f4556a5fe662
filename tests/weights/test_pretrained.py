import json
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.weights import pretrained
from jaxllm.weights.locate import open_source
from jaxllm.weights.source import Slice
from tests.weights.folders import INDEX, assert_holds, random_tensors, whole, write_folder

TENSORS = random_tensors()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1000\n"


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_slices_equal_what_was_saved(tmp_path, monkeypatch, dtype, shards):
    monkeypatch.setattr(pretrained, "BAND_BYTES", 1000)
    tensors = random_tensors(dtype)
    assert_holds(open_source(write_folder(tmp_path, tensors, shards)), tensors)


def test_home_spaces_accents_links_and_a_byte_order_mark(tmp_path, monkeypatch):
    blobs = write_folder(tmp_path / "blobs", TENSORS, shards=2)
    (blobs / INDEX).write_text((blobs / INDEX).read_text(), encoding="utf-8-sig")
    (tmp_path / "mon modèle").mkdir()
    for path in blobs.iterdir():
        (tmp_path / "mon modèle" / path.name).symlink_to(f"../blobs/{path.name}")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_holds(open_source("~/mon modèle/"), TENSORS)

    (blobs / "part 1.safetensors").unlink()
    with pytest.raises(InvalidArgument, match=r"part 1.safetensors is a link to \.\./blobs/.* missing"):
        whole(open_source("~/mon modèle"))


def test_a_host_needs_only_the_shards_that_it_reads(tmp_path):
    (write_folder(tmp_path, TENSORS, shards=2) / "part 1.safetensors").unlink()
    source = open_source(tmp_path)
    assert set(source.names()) == set(TENSORS)
    np.testing.assert_array_equal(source.read(Slice("norm", range(70))), TENSORS["norm"])
    with pytest.raises(InvalidArgument, match=r"part 1\.safetensors is missing; download"):
        source.info("layers.0.weight")


def test_a_folder_with_only_a_config_opens(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "consolidated.00.pth").touch()
    source = open_source(tmp_path)
    assert (source.file("config.json"), source.file("tokenizer.json")) == (tmp_path / "config.json", None)
    with pytest.raises(InvalidArgument, match=r"model\.safetensors.*found consolidated\.00\.pth"):
        source.names()


def test_a_column_slice_holds_neither_the_tensor_nor_the_file(tmp_path):
    source = open_source(write_folder(tmp_path, {"wide": np.ones((1024, 4096), np.float32)}))
    tracemalloc.start()
    values = source.read(Slice("wide", range(1024), range(64)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert values.sum() == 1024 * 64 and peak < 4 << 20
    if sys.platform == "linux":
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], r"truncated: it has \d+ of \d+ bytes"),
        (lambda data: data[:50], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: POINTER, "Git LFS pointer.*git lfs pull"),
        (lambda data: b"GGUF" + data, "is a GGUF file; give its own path"),
        (lambda data: b"<!DOCTYPE html><html>", "not a safetensors file"),
        (lambda data: data.replace(b"{", b"[", 1), "damaged"),
        (lambda data: data.replace(b"[200,70]", b"[200,71]", 1), r"damaged.*shape \[200, 71\]"),
        (lambda data: data.replace(b"[56000,112000]", b"[55000,111000]"), "damaged"),
        (lambda data: data.replace(b'"F32"', b'"I32"', 1), "as int32, not one of float32"),
        (lambda data: data.replace(b"layers.0.weight", b"layers0.qweight"), "GPTQ or AWQ.*--quantize"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, damage, message):
    path = write_folder(tmp_path, TENSORS) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InvalidArgument, match=rf"model\.safetensors .*{message}"):
        whole(open_source(tmp_path))


@pytest.mark.parametrize("shard", ["../outside/model.safetensors", "{outside}/model.safetensors", "", None])
def test_an_index_cannot_point_outside_the_folder(tmp_path, shard):
    outside = write_folder(tmp_path / "outside", TENSORS)
    folder = write_folder(tmp_path / "model", TENSORS, shards=2)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"norm": shard and shard.format(outside=outside)}}))
    with pytest.raises(InvalidArgument, match=r"index\.json places norm in .* not inside"):
        open_source(folder).names()


def test_an_index_that_disagrees_with_its_shard(tmp_path, caplog):
    write_folder(tmp_path, TENSORS, shards=2)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"norm": "part 1.safetensors"}}))
    with pytest.raises(InvalidArgument, match=r"part 1\.safetensors lacks norm"):
        open_source(tmp_path).info("norm")
    assert "layers.0.weight" in caplog.text


def test_what_is_not_a_model_folder(tmp_path):
    (tmp_path / "tiny.Q4_0.gguf").write_bytes(b"GGUF")
    (tmp_path / "model.safetensors").touch()
    for model, message in [
        (tmp_path, r"tiny\.Q4_0\.gguf is truncated"),
        (tmp_path / "absent.gguf", "there is no file"),
        (tmp_path / "model.safetensors", "is a file; give the folder"),
        (f"{tmp_path}/absent", "there is no folder"),
        ("./absent", "there is no folder"),
        ("ftp://127.0.0.1/model", "scheme is not one of gs, s3, http"),
        ("", "model must be"),
        (7, "model must be"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            open_source(model)
    with pytest.raises(InvalidArgument, match="revision 'v1' applies to hub ids"):
        open_source(tmp_path, "v1")


@pytest.mark.parametrize("archive", [True, False], ids=["zip", "before torch 1.6"])
@pytest.mark.parametrize("indexed", [False, True])
def test_pytorch_files(tmp_path, archive, indexed):
    torch = pytest.importorskip("torch")
    tensors = random_tensors(ml_dtypes.bfloat16)
    state = {name: torch.from_numpy(tensor.astype(np.float32)).bfloat16() for name, tensor in tensors.items()}
    state["layers.1.weight"] = state["layers.1.weight"].T.contiguous().T
    state["layers.2.weight"] = torch.nn.Parameter(state["layers.2.weight"])
    state["view"], tensors["view"] = state["layers.0.weight"][50:], tensors["layers.0.weight"][50:]
    files = {name: f"{number % 2}.bin" if indexed else "pytorch_model.bin" for number, name in enumerate(state)}
    for file in set(files.values()):
        shard = {name: tensor for name, tensor in state.items() if files[name] == file}
        torch.save(shard, tmp_path / file, _use_new_zipfile_serialization=archive)
    if indexed:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_holds(open_source(tmp_path), tensors)


def test_a_pytorch_archive_is_read_by_slice(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    torch.save({name: torch.from_numpy(tensor) for name, tensor in TENSORS.items()}, tmp_path / "pytorch_model.bin")
    monkeypatch.delattr(pretrained, "torch_bytes")
    assert_holds(open_source(tmp_path), TENSORS)


def test_bad_pytorch_files(tmp_path):
    torch = pytest.importorskip("torch")
    path, trace = tmp_path / "pytorch_model.bin", tmp_path / "code ran"

    class Code:
        def __reduce__(self):
            return open, (str(trace), "w")

    for content, message in [
        ({"norm": Code()}, "would run code"),
        ({"model": {"norm": torch.ones(2)}}, "not a flat dictionary"),
    ]:
        torch.save(content, path)
        with pytest.raises(InvalidArgument, match=rf"pytorch_model\.bin .*{message}"):
            open_source(tmp_path).names()
    assert not trace.exists()
    for data, message in [(path.read_bytes()[:-100], "truncated"), (POINTER, "Git LFS pointer")]:
        path.write_bytes(data)
        with pytest.raises(InvalidArgument, match=rf"pytorch_model\.bin .*{message}"):
            open_source(tmp_path).names()


def test_without_torch_only_pytorch_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
    with pytest.raises(InvalidArgument, match=r"pytorch_model\.bin .*pip install torch"):
        open_source(tmp_path).names()
    assert_holds(open_source(write_folder(tmp_path, TENSORS)), TENSORS)
