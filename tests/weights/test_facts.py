"""What tells one host's model from another's."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from jaxllm.base.options import Options
from jaxllm.runner import facts
from jaxllm.runner.opening import open_model, open_tensors
from jaxllm.weights import declared
from jaxllm.weights.convert import convert
from jaxllm.weights.locate import open_source
from jaxllm.weights.pretrained import Pretrained
from jaxllm.weights.source import Slice
from tests import tiny
from tests.weights.file_server import COMMIT, REPO

UP = "model.layers.1.mlp.up_proj.weight"


def facts_of(model, **options):
    opened = open_model(Options(model, **options))
    return facts.model_facts(opened, open_tensors(opened))


def differences(one, other):
    assert list(one) == list(other)
    return [name for name in one if None not in (one[name], other[name]) and one[name] != other[name]]


def values_read(monkeypatch):
    sizes, read = [], Pretrained.read

    def counted(source, part):
        sizes.append((values := read(source, part)).size)
        return values

    monkeypatch.setattr(Pretrained, "read", counted)
    return sizes


def tuned(model, folder, name):
    """A copy in which the last value of one tensor has moved."""
    tensors = load_file(model / "model.safetensors")
    tensors[name].flat[-1] += 1
    save_file(tensors, shutil.copytree(model, folder) / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", [UP, "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"])
def test_one_value_tells_two_folders_apart(tiny_llama, tmp_path, monkeypatch, name):
    monkeypatch.setattr(declared, "BAND_VALUES", 1000)
    found = differences(facts_of(tiny_llama), facts_of(tuned(tiny_llama, tmp_path / "tuned", name)))
    assert found == [f"the model's weights in {name.removeprefix('model.')}"]


def test_a_folder_and_its_checkpoint_are_one_model(tmp_path):
    model = tiny.write_model(tmp_path / "model", tiny.GPT2, dtype="bfloat16", tokenizer=False)
    convert(open_source(model), tmp_path / "converted")
    assert facts_of(model) == facts_of(tmp_path / "converted")


def test_remote_models_are_told_apart_with_no_weight_downloaded(tiny_llama, tmp_path, server):
    server.folders = {COMMIT: tiny_llama, "b" * 40: tuned(tiny_llama, tmp_path / "tuned", UP)}
    for name, model in zip("xy", list(server.folders.values()), strict=True):
        convert(open_source(model), server.folders.setdefault(name, tmp_path / name))
    assert differences(facts_of(REPO), facts_of(REPO, revision="b" * 40)) == ["the model's commit on the hub"]
    assert server.bytes_sent(".safetensors") < 10_000  # the two headers
    at_urls = [facts_of(f"{server.url}/files/{name}") for name in "xy"]
    assert differences(*at_urls) == ["the checkpoint at the model's URL"]
    assert not any(file.startswith("weights/") for file, _ in server.sent)

    assert not differences(facts_of(REPO), facts_of(tmp_path / "tuned"))
    open_source(REPO).fetch([Slice(UP, range(150))])
    assert len(differences(facts_of(REPO), facts_of(tmp_path / "tuned"))) == 1


def test_a_large_model_costs_its_smallest_tensors_and_a_row_of_the_outermost(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(facts, "MAX_COMPARED", 9 * 72 + 4 * 24 * 72)  # the norms, and four of the eight K and V
    other = facts_of(tuned(tiny_llama, tmp_path / "tuned", "model.layers.3.mlp.down_proj.weight"))
    sizes = values_read(monkeypatch)
    assert differences(facts_of(tiny_llama), other) == ["the model's weights in layers.3.mlp.down_proj.weight"]
    assert sum(sizes) == facts.MAX_COMPARED + 2 * (4 * 72 + 150) + 2 * 72


@pytest.mark.parametrize("tied", [False, True])
def test_an_ordinary_model_opens_with_no_weight_read(tmp_path, monkeypatch, tied):
    sizes = values_read(monkeypatch)
    tensors = open_tensors(open_model(Options(tiny.write_model(tmp_path, tiny.LLAMA, tie_word_embeddings=tied))))
    assert ("lm_head.weight" in tensors.declared) != tied and not sizes
