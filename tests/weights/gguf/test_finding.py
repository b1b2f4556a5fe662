"""From a name to one GGUF model, in a folder or on the hub, and how little of it is downloaded."""

import shutil

import numpy as np
import pytest
from huggingface_hub import constants

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.options import Options
from jaxllm.cluster.files import open_pinned
from jaxllm.models.hf_config import read_config
from jaxllm.runner.facts import model_facts
from jaxllm.runner.opening import open_model, open_tensors, open_tokenizer
from jaxllm.weights.gguf.header import FIRST_READ
from jaxllm.weights.locate import find_model, open_source
from jaxllm.weights.source import Slice
from tests.weights.file_server import COMMIT, REPO
from tests.weights.gguf.originals import MIXED, SAMPLES
from tests.weights.gguf.rewriting import rewrite

FILES = {
    "q4_k": "m-Q4_K.gguf",
    "Q4_K_M": "m.q4_k_m.gguf",
    "Q4_0": "m-Q4_0.gguf",
    "Q4_0_4_4": "m-Q4_0_4_4.gguf",
    "IQ4_XS": "m-f16-imatrix-IQ4_XS.gguf",
    "F16": "m_f16.gguf",
    "BF16": "BF16/m-BF16-00001-of-00002.gguf",
    "Q4_K_XL": "m-Q4_K_XL.gguf",
    "UD-Q4_K_XL": "m-UD-Q4_K_XL.gguf",
    "Q2_K_XL": "m-UD-Q2_K_XL.gguf",
    "small": "small/m.gguf",
    "m-Q4_0.gguf": "m-Q4_0.gguf",
    "BF16/m-BF16-00002-of-00002.gguf": "BF16/m-BF16-00001-of-00002.gguf",
}
OTHERS = "mmproj-F16.gguf", "imatrix.gguf", "config.json", "a-Q8_0.gguf", "b-Q8_0.gguf", "m-Q4_0-00001-of-00002.gguf"
ROWS = Slice("model.layers.1.self_attn.q_proj.weight", range(64, 128))


@pytest.fixture
def remote(server, tmp_path):
    (tmp_path / "remote").mkdir()
    return server.folders.setdefault(COMMIT, tmp_path / "remote")


@pytest.mark.parametrize("hub", [False, True])
def test_a_tag_means_one_model(remote, hub):
    for file in (*FILES.values(), *OTHERS, "BF16/m-BF16-00002-of-00002.gguf"):
        (remote / file).parent.mkdir(exist_ok=True)
        (remote / file).write_text("GGUF")
    place = REPO if hub else str(remote)
    assert {tag: find_model(f"{place}:{tag}").gguf for tag in FILES} == FILES
    for tag, message in [
        ("", "has 13 GGUF models; choose one of BF16, a-Q8_0.gguf, b-Q8_0.gguf, Q4_0, Q4_0_4_4, Q4_K, "),
        (":Q5_K", f"has no GGUF models that match 'Q5_K'; choose one of BF16, .*, as in {place}:BF16"),
        (":Q8_0", "has 2 GGUF models that match 'Q8_0'; choose one of a-Q8_0.gguf, b-Q8_0.gguf, as in"),
        (":absent.gguf", "has no GGUF models that match 'absent.gguf'"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            find_model(place + tag)


def test_a_folders_one_model_and_a_file_with_no_suffix(tmp_path, tiny_llama):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    with pytest.raises(InvalidArgument, match="lists no GGUF model to take 'Q4_0' from"):
        open_source(f"{folder}:Q4_0")
    shutil.copy(MIXED, folder)
    shutil.copy(MIXED, folder / "mmproj-F16.gguf")
    assert find_model(folder).gguf is None
    (folder / "model.safetensors").unlink()
    for model in folder, shutil.copy(MIXED, tmp_path / "sha256-1234"):
        assert read_config(open_source(model).file).hidden_size == 256
    with pytest.raises(InvalidArgument, match="revision 'v2' applies to hub ids"):
        open_source(MIXED, "v2")


def test_only_the_rows_that_are_read_are_downloaded_and_then_work_offline(server, remote, monkeypatch):
    rewrite(remote / "Q4_K_M" / "m-Q4_K_M.gguf", split_max_tensors=10)
    shutil.copy(SAMPLES / "llama.gguf", remote / "m-F16.gguf")
    expected, model = open_source(MIXED).read(ROWS), f"{REPO}:q4_k_m"
    for offline in False, False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        server.requests.clear()
        source = open_source(model)
        assert read_config(source.file).num_hidden_layers == 2 and source.file("tokenizer.json")
        np.testing.assert_array_equal(source.read(ROWS), expected)
        assert server.bytes_sent() == 2 * FIRST_READ + 64 * 176  # a row of Q5_0 has so many bytes
        assert not source.at_hand(ROWS.name)
    assert not server.requests
    with pytest.raises(Unavailable, match=r"m-Q4_K_M-00002-of-00002\.gguf is not all in the cache"):
        source.read(Slice(ROWS.name, range(256)))
    with pytest.raises(Unavailable, match=r"m-F16\.gguf is not all in the cache"):
        open_source(f"{REPO}:F16")


def test_a_long_header_and_a_refusal_before_any_weight(server, remote):
    rewrite(remote / "m.gguf", metadata={"general.architecture": "mamba", "general.description": "x" * FIRST_READ})
    with pytest.raises(InvalidArgument, match=r"org/model/m\.gguf: the architecture mamba"):
        read_config(open_source(REPO).file)
    assert server.bytes_sent() == 2 * FIRST_READ


def test_a_revision_pins_the_file_and_hosts_compare_it(server, remote, tmp_path):
    shutil.copy(SAMPLES / "llama.gguf", remote / "m-F16.gguf")
    shutil.copy(SAMPLES / "llama.gguf", remote / "m-F32.gguf")
    server.folders["b" * 40] = rewrite(tmp_path / "later" / "new-F16.gguf").parent
    server.refs |= {"main": "b" * 40, "v1": COMMIT}
    assert find_model(f"{REPO}:F16").gguf == "new-F16.gguf"
    assert open_pinned(f"{REPO}:F16", COMMIT, None).gguf == "m-F16.gguf"
    opened = [open_model(Options(f"{REPO}:{tag}", revision="v1")) for tag in ("F16", "F32")]
    one, other = (model_facts(each, open_tensors(each)) for each in opened)
    assert [name for name in one if one[name] != other[name]] == ["the model's file on the hub"]


def test_a_mirror_that_lists_nothing_serves_a_file_by_name(server, remote):
    server.api = False
    shutil.copy(MIXED, remote / "m.gguf")
    np.testing.assert_array_equal(open_source(f"{REPO}:m.gguf").read(ROWS), open_source(MIXED).read(ROWS))


def test_a_tokenizer_from_a_file_or_in_place_of_its_own(tmp_path, tiny_llama):
    def ids(model, **options):
        return open_tokenizer(open_model(Options(model, **options))).encode("The quick brown fox.")

    folder = shutil.copytree(tiny_llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    unknown = rewrite(folder / "unknown.gguf", metadata={"tokenizer.ggml.model": "rwkv"})
    with pytest.raises(InvalidArgument, match=r"unknown\.gguf.*rwkv"):
        ids(unknown)
    other = rewrite(tmp_path / "other.gguf", metadata={"general.architecture": "mamba"})
    assert ids(MIXED) == ids(unknown, tokenizer=folder) == ids(unknown, tokenizer=other) == ids(tiny_llama)
