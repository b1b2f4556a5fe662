"""What llama.cpp's converter wrote of each family must come back as the model that it was given."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import jaxllm
from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import FLOAT32, INT4_OFFSET, INT8, MXFP4
from jaxllm.models.hf_config import read_config
from jaxllm.models.pooling import read_pooling
from jaxllm.models.registry import ARCHITECTURES
from jaxllm.weights.locate import open_source
from jaxllm.weights.source import Slice
from jaxllm.weights.tensors import SavedTensors
from tests.oracle import reference_logits
from tests.weights.gguf.originals import CONFIGS, SAMPLES, write_original
from tests.weights.gguf.rewriting import rewrite, stored

Type = gguf.GGMLQuantizationType


def tensors_of(model):
    source = open_source(model)
    return SavedTensors(read_config(source.file), source)


def assert_same_tensors(found, expected):
    assert found.declared.keys() == expected.declared.keys()
    for name, tensor in expected.declared.items():
        rows = range(tensor.shape[0])
        for part in Slice(name, rows), Slice(name, rows[1:-2], range(3, 9) if tensor.shape[1:] else None):
            np.testing.assert_array_equal(found.read(part, FLOAT32), expected.read(part, FLOAT32), name)


def test_every_family_that_llama_cpp_has_is_sampled():
    assert ARCHITECTURES.keys() - {name.partition("-")[0] for name in CONFIGS} == {"opt"}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_config_and_every_tensor_come_back(tmp_path, name):
    found, expected = tensors_of(SAMPLES / f"{name}.gguf"), tensors_of(write_original(tmp_path, name))
    assert_same_tensors(found, expected)
    ours, theirs = found.model.config, expected.model.config
    for one, other in zip((ours.rope, *ours.layer_ropes), (theirs.rope, *theirs.layer_ropes), strict=True):
        if one or other:
            np.testing.assert_allclose((*one.frequencies, one.magnitude), (*other.frequencies, other.magnitude), 1e-6)
            if name != "llama-factors":  # whose second set is the first again
                assert (one.long_frequencies, one.short_length) == (other.long_frequencies, other.short_length)
    apart = {"rope": None, "layer_ropes": (), "dtype": None, "eos_token_ids": (), "model_type": ""}
    if name == "gpt_oss-mxfp4":
        apart["mixture"] = replace(theirs.mixture, format="mxfp4")
        assert set(found.source.quantized().values()) == {MXFP4} and ours.mixture == apart["mixture"]
    assert replace(ours, **apart) == replace(theirs, **apart)
    assert ours.model_type == ("llama" if name == "mistral" else theirs.model_type)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_are_those_of_transformers(tmp_path, name):
    ids = np.random.default_rng(0).integers(3, 40, 24).tolist()
    expected = reference_logits(write_original(tmp_path, name), ids)
    with jaxllm.LLM(SAMPLES / f"{name}.gguf", dtype="float32", mesh="2x2", kv_cache_tokens=256) as llm:
        np.testing.assert_allclose(llm.logits(ids), expected, atol=1e-3, rtol=0)


def test_mixtral_with_a_tensor_for_each_expert(tmp_path):
    sample, apart = SAMPLES / "mixtral.gguf", {}
    for name in (f"blk.{layer}.ffn_{kind}_exps.weight" for layer in (0, 1) for kind in ("gate", "up", "down")):
        apart[name] = None
        apart |= {name.replace("_exps", f".{n}"): (data, Type.F16) for n, data in enumerate(stored(name, sample).data)}
    assert_same_tensors(tensors_of(rewrite(tmp_path / "old.gguf", sample, tensors=apart)), tensors_of(sample))


@pytest.mark.parametrize(
    ("types", "format", "error"),
    [
        ((Type.Q4_0, Type.Q4_1), INT4_OFFSET, 1e-3),
        ((Type.Q4_0, Type.Q8_0), INT8, 5e-3),
        ((Type.F16, Type.MXFP4), INT8, 5e-3),
        ((Type.F16, Type.BF16), FLOAT32, 0),
    ],
)
def test_a_gate_and_its_neighbour_in_two_types(tmp_path, types, format, error):
    weights = np.random.default_rng(0).uniform(-1, 1, (2, 3, 64, 32)).astype(np.float32)
    pair = [(gguf.quantize(each, type), type) for each, type in zip(weights, types, strict=True)]
    changed = dict(zip(("blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight"), pair, strict=True))
    source = open_source(rewrite(tmp_path / "two.gguf", SAMPLES / "gpt_oss-mxfp4.gguf", tensors=changed))
    expected = np.stack([gguf.dequantize(*each) for each in pair], axis=2).reshape(-1, 32)
    part = Slice("model.layers.1.mlp.experts.gate_up_proj", range(len(expected)))
    assert source.info(part.name).format == format
    np.testing.assert_array_equal(source.decode(part), expected)
    np.testing.assert_allclose(format.decode(source.read(part)), expected, atol=error, rtol=0)


def test_a_head_with_more_padding_than_the_embedding(tmp_path):
    sample, head = SAMPLES / "gemma3_text.gguf", np.arange(48 * 24, dtype=np.float32).reshape(48, 24)
    tensors = tensors_of(rewrite(tmp_path / "untied.gguf", sample, tensors={"output.weight": (head, Type.F32)}))
    np.testing.assert_array_equal(tensors.read(Slice("lm_head.weight", range(40)), FLOAT32), head[:40])


def test_what_a_file_leaves_to_llama_cpp(tmp_path):
    def config(name, metadata):
        return read_config(open_source(rewrite(tmp_path / "model.gguf", SAMPLES / f"{name}.gguf", metadata)).file)

    assert config("gemma2", {"gemma2.block_count": 46}).score_scale == 6**-0.5  # as in the 27B model
    assert config("gemma3_text", {"gemma3.attention.sliding_window": None}).windows == (0,) * 6
    assert config("gpt_oss", {"gpt-oss.rope.scaling.yarn_truncate": None}) == config("gpt_oss", {})
    assert config("smollm3", {"smollm3.attention.rope_pattern": None}) == config("smollm3", {})
    embedder = rewrite(tmp_path / "embedder.gguf", SAMPLES / "qwen3.gguf", {"qwen3.pooling_type": 3})
    assert read_pooling(open_source(embedder).file) == "last"


@pytest.mark.parametrize(
    ("name", "metadata", "message"),
    [
        ("llama", {"general.architecture": "mamba"}, "architecture mamba is not supported; use a GGUF file of bloom"),
        ("llama", {"general.type": "adapter"}, "holds an adapter"),
        ("llama", {"llama.attention.causal": False}, "attention.causal must be true"),
        ("llama", {"llama.block_count": 2**30}, "block_count must be a whole number from 1 to 4096"),
        ("llama", {"llama.block_count": 3}, "lacks the tensor model.layers.2"),
        ("llama", {"llama.attention.head_count": None}, "attention.head_count is missing"),
        ("llama", {"llama.attention.head_count_kv": 3}, "num_key_value_heads must be a divisor"),
        ("llama", {"llama.rope.scaling.type": "other"}, "rope.scaling.type must be none, linear or yarn"),
        ("mistral-3", {"mistral3.attention.temperature_scale": 0.1}, "temperature_scale must be 0"),
        ("olmo2", {"olmo2.attention.sliding_window": 4096}, "sliding_window must be 0"),
    ],
)
def test_another_model_is_refused(tmp_path, name, metadata, message):
    with pytest.raises(InvalidArgument, match=rf"other\.gguf.*{message}"):
        tensors_of(rewrite(tmp_path / "other.gguf", SAMPLES / f"{name}.gguf", metadata))
