import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxllm
from jaxllm.models.hf_config import read_config
from jaxllm.weights import declared
from jaxllm.weights.convert import convert
from jaxllm.weights.formats import quantized_format
from jaxllm.weights.locate import open_source
from jaxllm.weights.tensors import SavedTensors
from tests import tiny
from tests.oracle import reference_logits
from tests.weights.adapters import IDS as ADAPTER_IDS
from tests.weights.adapters import train
from tests.weights.file_server import COMMIT, REPO

IDS = tiny.random_ids(14)


def logits(model, **options):
    with jaxllm.LLM(model, **{"dtype": "float32"} | options) as llm:
        return llm.logits(IDS)


def rewrite(folder, change, **settings):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder


def without(name):
    return lambda tensors: {key: value for key, value in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("config", "mesh", "mode"),
    [pytest.param(tiny.LLAMA, "2x4", "int8", marks=pytest.mark.slow), (tiny.BLOOM, "1x3", "int4")],
)
def test_quantizing_gives_the_same_weights_on_any_mesh(tmp_path, config, mesh, mode):
    """The heads are 12 and 10 wide, so the devices' edges cut through groups."""
    model = tiny.write_model(tmp_path / "model", config)
    source = open_source(model)
    roles = {one.saved_name: one.role for one in SavedTensors(read_config(source.file), source).declared.values()}

    def rounded(name, values):
        format = roles[name] and quantized_format(mode, roles[name])
        return format.decode(format.encode(values), values.shape[1]) if format else values

    twin = rewrite(
        tiny.write_model(tmp_path / "twin", config),
        lambda tensors: {name: np.ascontiguousarray(rounded(name, values)) for name, values in tensors.items()},
    )
    expected = reference_logits(twin, IDS)
    np.testing.assert_allclose(logits(model, mesh=mesh, quantize=mode, kernels="xla"), expected, atol=1e-3)
    error = logits(model, mesh=mesh, quantize=mode, kernels="native") - expected  # it rounds activations to int8 too
    assert error.std() < 0.05 * expected.std()


@pytest.mark.parametrize("stored", ["bfloat16", "float16"])
def test_weights_stay_as_stored_and_each_device_holds_its_share(tmp_path, stored):
    model = tiny.write_model(tmp_path, tiny.LLAMA, dtype=stored, hidden_size=192, intermediate_size=512, head_dim=32)
    values = sum(tensor.size for tensor in load_file(model / "model.safetensors").values())
    with jaxllm.LLM(model, mesh="2x2") as llm:
        held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(llm._runner.params))
        assert 1 <= held / (2 * values / 4) < 1.05
        assert llm.partition_specs["down.weight"] == jax.P("stage", None, "tensor")
        np.testing.assert_allclose(llm.logits(IDS), reference_logits(model, IDS), atol=0.05)  # the cache has 16 bits


def test_a_tied_model_loads_with_either_tensor_or_both(tmp_path):
    model = tiny.write_model(tmp_path, tiny.LLAMA, tie_word_embeddings=True)
    expected, embedding = logits(model), "model.embed_tokens.weight"
    rewrite(model, lambda tensors: tensors | {"lm_head.weight": tensors[embedding].copy()})
    assert (logits(model) == expected).all()
    assert (logits(rewrite(model, without(embedding))) == expected).all()


def test_a_head_that_differs_from_the_embedding_is_used_whatever_the_config_says(tmp_path, llm):
    model = rewrite(tiny.write_model(tmp_path, tiny.LLAMA), dict, tie_word_embeddings=True)
    assert (logits(model) == llm.logits(IDS)).all()


def with_head(folder, where):
    """A tied config, and a stored head that is the embedding except `where`."""

    def change(tensors):
        head = tensors["model.embed_tokens.weight"].copy()
        head[where] += 1
        return tensors | {"lm_head.weight": head}

    return rewrite(tiny.write_model(folder, tiny.LLAMA, tie_word_embeddings=True, num_hidden_layers=1), change)


@pytest.mark.parametrize("where", [(0, 0), (99, 71), (100, 0), (-1, -1), slice(0)], ids=str)
def test_one_value_anywhere_unties_the_head(tmp_path, monkeypatch, where):
    monkeypatch.setattr(declared, "BAND_VALUES", 100 * 72)
    source = open_source(with_head(tmp_path, where))
    assert ("lm_head.weight" in SavedTensors(read_config(source.file), source).declared) == (where != slice(0))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_head_that_differs_in_its_last_rows_is_used_however_the_model_comes(tmp_path, server):
    model = with_head(tmp_path / "model", slice(-4, None))
    convert(open_source(model), tmp_path / "converted")
    server.folders = {COMMIT: model, "converted": tmp_path / "converted"}
    for name in (model, REPO, f"{server.url}/files/converted"):
        np.testing.assert_allclose(logits(name), reference_logits(model, IDS), atol=1e-3)

    expected = train(model, tmp_path / "adapter", target_modules=["q_proj"])
    with jaxllm.LLM(model, adapter=tmp_path / "adapter", dtype="float32") as llm:
        np.testing.assert_allclose(llm.logits(ADAPTER_IDS), expected, atol=1e-3)
        llm.load_weights(load_file(model / "model.safetensors"))
        np.testing.assert_allclose(llm.logits(ADAPTER_IDS), reference_logits(model, ADAPTER_IDS), atol=1e-3)


def test_a_tied_model_refuses_new_weights_whose_head_differs_in_one_value(tmp_path):
    tensors = load_file(with_head(tmp_path / "apart", (-1, -1)) / "model.safetensors")
    with jaxllm.LLM(with_head(tmp_path / "tied", slice(0))) as llm, pytest.raises(ValueError, match="a tied head"):
        llm.load_weights(tensors)


def test_bloom_loads_without_its_prefix(tmp_path, tiny_bloom):
    model = tiny.write_model(tmp_path, tiny.BLOOM)
    rewrite(model, lambda tensors: {name.removeprefix("transformer."): values for name, values in tensors.items()})
    assert (logits(model) == logits(tiny_bloom)).all()


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (without("model.layers.2.mlp.up_proj.weight"), {}, "lacks the tensor model.layers.2.mlp.up_proj.weight"),
        (without("lm_head.weight"), {}, "lacks the tensor lm_head.weight"),
        (lambda saved: saved | {"norm.weight": saved["model.norm.weight"] + 1}, {}, "both model.norm.weight and norm"),
        (lambda saved: saved | {"lm_head.bias": np.ones(tiny.VOCAB, np.float32)}, {}, "has the tensor lm_head.bias"),
        (dict, {"num_hidden_layers": 3}, "has the tensor model.layers.3"),
        (dict, {"intermediate_size": 160}, r"model.safetensors: .* \[72, 150\], but config.json implies \[72, 160\]"),
    ],
)
def test_weights_that_do_not_match_the_config_are_refused(tmp_path, change, settings, message):
    with pytest.raises(jaxllm.InvalidArgument, match=message):
        jaxllm.LLM(rewrite(tiny.write_model(tmp_path, tiny.LLAMA), change, **settings))
