import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from msgspec.structs import replace

from jaxllm.base.errors import Unavailable
from jaxllm.cluster.files import identify, open_pinned, open_shared, send_bytes, share, share_adapter
from jaxllm.cluster.messages import Failed, Read
from jaxllm.mesh.net.handshake import Listener, connect
from jaxllm.weights.locate import is_local, open_source, source_in
from jaxllm.weights.source import Slice
from tests.weights.conftest import server  # noqa: F401
from tests.weights.file_server import COMMIT, REPO
from tests.weights.gguf.rewriting import rewrite
from tests.weights.packed.samples import in_early_form

CHECKPOINT = Path(__file__).parents[1] / "weights" / "version-1" / "bfloat16"
PART = Slice("model.embed_tokens.weight", range(3, 9))


@pytest.fixture
def leader(tmp_path, monkeypatch):
    """Shares a folder. Returns it as a worker that lacks it sees it, the way to the leader, and the reads so far."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))

    def start(folder):
        shared, reads = share(str(folder)), []

        def answer(channel):
            reads.append(channel.receive(Read))
            send_bytes(channel, reads[-1], {"model": shared})

        port = Listener("127.0.0.1", 0, "", answer).port
        return replace(shared, name="elsewhere"), lambda: connect(("127.0.0.1", port), ""), reads

    return start


@pytest.mark.parametrize("converted", [False, True])
def test_a_slice_is_fetched_once(leader, tiny_llama, converted):
    folder = CHECKPOINT if converted else tiny_llama
    shared, call, reads = leader(folder)
    for again in (False, True):
        reads.clear()
        values = source_in(open_shared("model", shared, call)).read(PART)
        np.testing.assert_array_equal(values, open_source(folder).read(PART))
        assert bool(reads) != again


def test_an_early_gptq_models_settings_and_oddly_named_weights_are_served(leader, tmp_path):
    folder = in_early_form("gptq-4", tmp_path, "quantize_config.json", "model-4bit.act-order.safetensors")
    shared, call, _ = leader(folder)
    part = Slice("model.layers.1.mlp.up_proj.weight", range(3, 9))
    values = source_in(open_shared("model", shared, call)).read(part)
    np.testing.assert_array_equal(values, open_source(folder).read(part))


def test_only_the_models_own_bytes_are_served(leader, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    for path in (folder / ".env", folder / "notes.json", tmp_path / "beside"):
        path.write_text("private")
    _, call, _ = leader(folder)
    asked = [Read("model", file, range(4)) for file in (".env", "notes.json", "../beside", str(tmp_path / "beside"))]
    asked += [Read("adapter", "config.json", range(4)), Read("model", "config.json", range(10**6))]
    for read in asked:
        with closing(call()) as channel:
            channel.send(read)
            assert "does not serve" in channel.receive(Failed).reason


def test_a_worker_uses_its_own_folder_only_if_it_is_the_same(leader, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    _, call, _ = leader(folder)
    shared = share(str(folder))
    assert open_shared("model", shared, call).root == folder
    (folder / "model.safetensors").touch()
    mirror = open_shared("model", shared, call)
    assert mirror.root != folder
    with pytest.raises(Unavailable, match="has changed since the leader started"):
        source_in(mirror).read(PART)


def test_only_an_adapters_own_files_are_shared_and_a_push_changes_nothing(server, tiny_llama, tmp_path):  # noqa: F811
    folder = server.folders[COMMIT] = shutil.copytree(tiny_llama, tmp_path / "adapter")
    for file in ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"):
        (folder / file).write_text("first")
    local, hub = share_adapter(str(folder)), share_adapter(REPO)
    assert list(local.files) == list(hub.files) == ["adapter_config.json", "adapter_model.safetensors"]
    assert not [file for file in share(str(folder)).files if "adapter" in file]
    server.refs["main"], server.folders["b" * 40] = "b" * 40, tiny_llama
    assert open_shared("adapter", hub, None).file("adapter_model.safetensors").read_text() == "first"


def test_a_replaced_url_is_refused_and_leaves_nothing_in_the_cache(server, tmp_path):  # noqa: F811
    folder = server.folders[COMMIT] = shutil.copytree(CHECKPOINT, tmp_path / "upload")
    source = open_source(url := f"{server.url}/files/{COMMIT}")
    cache = source.folder.root
    assert open_pinned(url, None, cache.name).root == cache
    (folder / "jaxllm.json").write_text((folder / "jaxllm.json").read_text() + " ")
    with pytest.raises(Unavailable, match="replaced since the leader started"):
        open_pinned(url, None, cache.name)
    for read in (lambda: source.read(PART), lambda: source.file("config.json")):
        with pytest.raises(Unavailable, match="replaced while it was being read"):
            read()
    assert [path.name for path in cache.iterdir()] == ["jaxllm.json"]


def test_of_a_gguf_model_only_its_own_parts_are_shared(leader, tmp_path):
    folder = rewrite(tmp_path / "models" / "tiny-Q4_K_M.gguf", split_max_tensors=10).parent
    for other in ("tiny-Q8_0.gguf", "config.json"):
        (folder / other).write_text("private")
    for model in (f"{folder}:Q4_K_M", folder / "tiny-Q4_K_M-00002-of-00002.gguf"):
        assert is_local(str(model))
        shared, call, _ = leader(model)
        assert list(shared.files) == [f"tiny-Q4_K_M-0000{part}-of-00002.gguf" for part in (1, 2)]
        for seen in (shared, share(str(model))):  # by a worker that lacks the files, and by one that has them
            values = source_in(open_shared("model", seen, call)).read(PART)
            np.testing.assert_array_equal(values, open_source(model).read(PART))


def test_other_weights_of_the_same_size_and_time_have_another_identity(tiny_llama, tmp_path):
    weights = shutil.copytree(tiny_llama, tmp_path / "model") / "model.safetensors"
    before = identify(shared := share(str(weights.parent)))
    assert identify(share(str(weights.parent))) == before
    shutil.copy2(weights, tmp_path / "other")
    (tmp_path / "other").replace(weights)
    assert share(str(weights.parent)) == shared and identify(shared) != before
