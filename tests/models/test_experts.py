"""What is particular to mixtures of experts: their rules, their files, and MXFP4."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxllm
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.kernels.formats import MXFP4
from jaxllm.weights.convert import convert
from jaxllm.weights.locate import open_source
from tests import tiny
from tests.models.families import CONFIGS, in_mxfp4, published
from tests.oracle import reference, reference_logits
from tests.weights import adapters

IDS = tiny.random_ids(16)
SMALL = {"max_step_tokens": 16, "kv_cache_tokens": 96}
EXPERT = "model.layers.2.block_sparse_moe.experts.3.w2.weight"


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """With a tensor for each expert and projection."""
    return published(tmp_path_factory.mktemp("mixtral"), "mixtral")


def changed(model, folder, change):
    tensors = load_file(model / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text((model / "config.json").read_text())
    return folder


@pytest.mark.parametrize("quantize", ["int8", pytest.param(None, marks=pytest.mark.slow)])
def test_a_result_is_the_same_whatever_shares_its_step(tmp_path, quantize):
    """To the bit, also beside so many copies of one token that they all choose the same experts."""
    model = tiny.write_model(tmp_path, CONFIGS["granitemoe"], tokenizer=False)
    options = {"max_tokens": 4, "temperature": 0, "logprobs": 5, "ignore_eos": True}
    with jaxllm.LLM(model, quantize=quantize, max_step_tokens=256, prefix_cache=False, speculate=False) as llm:
        llm._runner._buckets = llm._runner._buckets[::4]
        alone, crowded = llm.generate([7], **options), llm.generate([[7] * 150, [7], IDS, [7]], **options)
    assert alone.logprobs == crowded[1].logprobs == crowded[3].logprobs


def test_an_expert_that_no_token_chose_is_not_read(tmp_path):
    """It is all NaN. Once the router lets it be chosen, the request fails."""
    model = tiny.write_model(tmp_path, CONFIGS["gpt_oss"], tokenizer=False, num_hidden_layers=1)
    mlp = "model.layers.0.mlp."

    def spoil(tensors):
        tensors[mlp + "router.bias"][0] = -1000
        for name in ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"):
            tensors[f"{mlp}experts.{name}"][0] = np.nan

    expected = reference_logits(changed(model, model, spoil), IDS)
    with jaxllm.LLM(model, dtype="float32", **SMALL) as llm:
        np.testing.assert_allclose(llm.logits(IDS), expected, atol=1e-3, equal_nan=False)
        llm.load_weights({mlp + "router.bias": np.float32([1000, 0, 0, 0, 0])})
        with pytest.raises(InvalidArgument, match="not finite"):
            llm.generate(IDS, max_tokens=1)


def test_experts_are_replaced_from_stacks_or_from_their_pieces(mixtral, tmp_path):
    other = tiny.write_model(tmp_path, CONFIGS["mixtral"], seed=1, tokenizer=False)
    with jaxllm.LLM(mixtral, mesh="1x2", partition_rules={"experts": "tensor"}, dtype="float32", **SMALL) as llm:
        assert llm.partition_specs["experts.down.weight"] == jax.P(("stage", "tensor"), None, None)
        llm.load_weights(reference(other).state_dict())
        np.testing.assert_allclose(llm.logits(IDS), reference_logits(other, IDS), atol=1e-3)
        llm.load_weights(apart := load_file(mixtral / "model.safetensors"))
        with pytest.raises(InvalidArgument, match=r"replaced together.*experts\.0\.w2"):
            llm.load_weights({EXPERT: apart[EXPERT]})
        np.testing.assert_allclose(llm.logits(IDS), reference_logits(mixtral, IDS), atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(EXPERT), r"lacks the tensor model.layers.2.\w+.experts.3.w2"),
        (lambda tensors: tensors.update({EXPERT.replace("3", "5"): tensors[EXPERT]}), r"experts\.5\.w2.*no use"),
        (lambda tensors: tensors.update({EXPERT: tensors[EXPERT][1:]}), r"w2.weight has the shape \[71, 70\]"),
        (lambda tensors: tensors.update({EXPERT: np.float16(tensors[EXPERT])}), "float16, but .* is float32"),
    ],
)
def test_a_wrong_expert_is_named(mixtral, tmp_path, change, message):
    with pytest.raises(InvalidArgument, match=message):
        jaxllm.LLM(changed(mixtral, tmp_path, change))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_may_change_the_router_but_not_the_experts(mixtral, tmp_path):
    expected = adapters.train(mixtral, tmp_path / "router", target_modules=["q_proj", "gate"])
    with jaxllm.LLM(mixtral, adapter=tmp_path / "router", dtype="float32", **SMALL) as llm:
        np.testing.assert_allclose(llm.logits(IDS), expected, atol=1e-3)
    adapters.train(mixtral, tmp_path / "all", target_modules="all-linear")
    with pytest.raises(InvalidArgument, match=r"target_parameters .* experts.*merge_and_unload"):
        jaxllm.LLM(mixtral, adapter=tmp_path / "all")


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("experts", "a mapping"),
        ({"expert": "tensor"}, "axis 'expert'; did you mean experts?"),
        ({"experts": "stage"}, "experts in partition_rules must be 'tensor' or None"),
        ({"experts": "tensor", "expert_mlp": "tensor"}, "choose one"),
    ],
)
def test_wrong_rules(rules, message):
    with pytest.raises(InvalidArgument, match=message) as caught:
        Options(partition_rules=rules)
    assert caught.value.param == "partition_rules"


def test_rules_survive_the_trip_to_a_worker():
    options = Options(partition_rules={"expert_mlp": "tensor", "experts": None})
    assert {Options(**json.loads(json.dumps(vars(options))))} == {options}


def test_mxfp4_is_held_as_it_is_published_and_float32_is_exact(tmp_path):
    model, twin = in_mxfp4(tmp_path)
    expected = reference_logits(twin, IDS)
    convert(open_source(model), tmp_path / "converted")
    with jaxllm.LLM(tmp_path / "converted", mesh="1x2", dtype="float32", **SMALL) as llm:
        np.testing.assert_allclose(llm.logits(IDS), expected, atol=1e-3)
    with jaxllm.LLM(model, mesh="1x2", partition_rules={"expert_mlp": "tensor"}, **SMALL) as llm:
        assert llm._runner.params["experts.down.weight"].layout.format == MXFP4
        before = llm.logits(IDS)
        assert np.median(abs(before - expected)) < 0.02 * expected.std()
        llm.load_weights(reference(twin).state_dict())
        np.testing.assert_allclose(llm.logits(IDS), before, atol=1e-5)


def test_mxfp4_with_a_wrong_part_is_named(tmp_path):
    name = "model.layers.1.mlp.experts.down_proj_scales"
    model = changed(in_mxfp4(tmp_path)[0], tmp_path, lambda tensors: tensors.update({name: tensors[name][1:]}))
    with pytest.raises(InvalidArgument, match=r"down_proj_scales.*not the bytes of one MXFP4 tensor"):
        jaxllm.LLM(model)
