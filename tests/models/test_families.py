"""The newer families against transformers, from files as they are published."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxllm
from jaxllm.models.registry import build_model
from jaxllm.weights.convert import convert
from jaxllm.weights.declared import declared_tensors
from jaxllm.weights.formats import quantized_format
from jaxllm.weights.locate import open_source
from tests import tiny
from tests.configs import PUBLISHED, config_of
from tests.models.families import CONFIGS, published
from tests.models.parity import PROMPTS, check
from tests.oracle import reference, reference_embed, reference_greedy, reference_layers, reference_logits
from tests.weights import adapters

SLICED, WHOLE = {"expert_mlp": "tensor"}, {"experts": "tensor"}
SMALL = {"max_step_tokens": 16, "kv_cache_tokens": 96}
IDS = adapters.IDS
CASES = {  # the first mesh of each is in the quick tests
    "gemma2": ["1x3", "2x1", "1x1"],
    "gemma3_text": ["2x1", "3x2"],
    "phi3": ["1x4", "2x3"],
    "granite": ["1x1", "2x2"],
    "smollm3": ["1x1", "3x2"],
    "olmo2": ["1x5", "1x1", "2x2"],
    "gpt_neox": ["1x2", "3x1"],
    "mixtral": [("1x3", WHOLE), ("1x8", WHOLE), "2x2", "1x1"],
    "qwen3_moe": [("2x2", WHOLE), "5x1", ("1x3", SLICED)],
    "granitemoe": [("1x2", SLICED), "2x3", ("1x2", {"experts": None, "expert_mlp": None})],
    "gpt_oss": ["1x2", ("2x4", WHOLE), "1x5", "1x1"],
}


def cases():
    for family in CONFIGS:
        for index, case in enumerate(CASES[family]):
            mesh, rules = (case, None) if isinstance(case, str) else case
            for kernels in ("native", "xla"):
                marks = [pytest.mark.slow] if index or kernels == "xla" else []
                yield pytest.param(family, mesh, rules, kernels, marks=marks)


@pytest.mark.parametrize(("family", "mesh", "rules", "kernels"), list(cases()))
def test_family(tmp_path, family, mesh, rules, kernels):
    check(published(tmp_path, family), PROMPTS, 8, mesh=mesh, partition_rules=rules, kernels=kernels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}),
        ("qwen3_moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
        ("qwen3_moe", {"mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("qwen3_moe", {"decoder_sparse_step": 9}),
        ("mixtral", {"num_local_experts": 1, "num_experts_per_tok": 1, "hidden_act": "gelu"}),
    ],
)
def test_other_settings_from_stacked_files(tmp_path, family, changes):
    check(tiny.write_model(tmp_path, CONFIGS[family], tokenizer=False, **changes), PROMPTS, 8, mesh="2x2")


def each_family(*quick):
    families = [pytest.param(family, marks=[] if family in quick else [pytest.mark.slow]) for family in CONFIGS]
    return pytest.mark.parametrize("family", families)


def rounded(model, folder, mode):
    """A copy of a model as `write_model` saves it, whose weights are what `mode` makes of them."""
    config = json.loads((model / "config.json").read_text())
    tensors = load_file(tiny.write_model(folder, config, tokenizer=False) / "model.safetensors")
    for tensor in declared_tensors(build_model(config_of(config))).values():
        if tensor.role:
            format, values = quantized_format(mode, tensor.role), tensors[tensor.saved_name]
            view = values.swapaxes(-1, -2) if tensor.transposed else values
            view[...] = format.decode(format.encode(tensor.flattened(values)), view.shape[-1]).reshape(view.shape)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@each_family("qwen3_moe", "gpt_oss")
def test_a_converted_model_has_the_weights_that_quantizing_gives(tmp_path, family):
    model = published(tmp_path, family)
    convert(open_source(model), tmp_path / "converted", "int4")
    expected = reference_logits(rounded(model, tmp_path / "twin", "int4"), IDS)
    with jaxllm.LLM(tmp_path / "converted", mesh="2x2", kernels="xla", dtype="float32", **SMALL) as llm:
        np.testing.assert_allclose(llm.logits(IDS), expected, atol=1e-3)
    with jaxllm.LLM(model, quantize="int4", **SMALL) as llm:  # which rounds activations, so a close choice may flip
        assert np.median(abs(llm.logits(IDS) - expected)) < 0.05 * expected.std()


@pytest.mark.filterwarnings("ignore::UserWarning")
@each_family("granitemoe")
def test_an_adapter_on_the_dense_parts(tmp_path, family):
    model = published(tmp_path, family)
    torch, names = pytest.importorskip("torch"), reference(model).base_model.named_modules()
    if "num_experts" in CONFIGS[family]:  # peft takes the plain MLP's names to mean the experts too
        names = [(name, module) for name, module in names if ".mlp." not in name]
    dense = sorted({name.split(".", 1)[1] for name, module in names if isinstance(module, torch.nn.Linear)})
    expected = adapters.train(model, tmp_path / "adapter", target_modules=r".*\.(" + "|".join(dense) + ")")
    assert abs(expected - reference_logits(model, IDS)).max() > 0.05
    with jaxllm.LLM(model, adapter=tmp_path / "adapter", mesh="1x2", dtype="float32", **SMALL) as llm:
        np.testing.assert_allclose(llm.logits(IDS), expected, atol=1e-3)


@each_family("gpt_oss")
def test_passes_and_gradients_over_a_range_of_layers(tmp_path, family):
    torch, model = pytest.importorskip("torch"), published(tmp_path, family)
    x = reference_embed(model, IDS).requires_grad_()
    outputs = reference_layers(model, x)[1]
    grad = np.random.default_rng(0).standard_normal(x.shape, np.float32) / 10
    (expected,) = torch.autograd.grad(outputs[2], x, torch.tensor(grad))
    first, third = (outputs[layer].detach().numpy() for layer in (0, 2))
    with jaxllm.LLM(model, mesh="2x2", dtype="float32", **SMALL) as llm:
        np.testing.assert_allclose(llm.embed(IDS), x.detach(), atol=1e-5)
        np.testing.assert_allclose(llm.forward(first, layers=range(1, 3)), third, atol=1e-3)
        np.testing.assert_allclose(llm.backward(llm.embed(IDS), grad, layers=range(3)), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "text", "original_names"),
    [
        ("gemma3", CONFIGS["gemma3_text"], True),
        pytest.param("gemma3", CONFIGS["gemma3_text"], False, marks=pytest.mark.slow),
        pytest.param("mistral3", tiny.LLAMA | {"model_type": "mistral"}, True, marks=pytest.mark.slow),
    ],
    ids=["gemma3", "gemma3 with newer names", "mistral3"],
)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, kind, text, original_names):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, text_config=dict(text), vision_config=vision)
    torch.manual_seed(0)
    whole = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for parameter in whole.requires_grad_(False).parameters():
        parameter.normal_(0, 0.2)
    whole.save_pretrained(tmp_path, save_original_format=original_names)
    with jaxllm.LLM(tmp_path, dtype="float32", **SMALL) as llm:
        np.testing.assert_allclose(llm.logits(IDS), whole(torch.tensor([IDS])).logits[0], atol=1e-3)


@pytest.mark.parametrize("name", PUBLISHED)
def test_real_sizes(name):
    """Every tensor, window and frequency is that of transformers' model, which is built with no memory."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    (settings, parameters), ours = PUBLISHED[name], build_model(config_of(PUBLISHED[name][0]))
    declared = declared_tensors(ours)
    assert sum(math.prod(tensor.shape) for tensor in declared.values()) == parameters
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings))).get_text_config()
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {ours.declared_name(name): tuple(tensor.shape) for name, tensor in theirs.named_parameters()}
    assert {name: tensor.saved_shape for name, tensor in declared.items()} == shapes
    window, rotary = getattr(config, "sliding_window", None) or 0, type(theirs.base_model.rotary_emb)(config)
    for layer, kind in enumerate(getattr(config, "layer_types", None) or ["sliding_attention"]):
        assert ours.config.windows[layer] == window * (kind == "sliding_attention")
        if rope := (ours.config.layer_ropes or [ours.config.rope] * (layer + 1))[layer]:
            own = "" if hasattr(rotary, "inv_freq") else f"{kind}_"
            np.testing.assert_allclose(rope.frequencies, getattr(rotary, f"{own}inv_freq"), rtol=3e-7)
            assert rope.magnitude == pytest.approx(getattr(rotary, f"{own}attention_scaling"))


def test_phi_changes_its_factors_as_an_answer_grows(tmp_path):
    model, ids = published(tmp_path, "phi3", original_max_position_embeddings=18), list(IDS)
    for _ in range(6):
        ids.append(int(reference_logits(model, ids)[-1].argmax()))
    with jaxllm.LLM(model, dtype="float32", **SMALL) as llm:
        llm._runner._buckets = llm._runner._buckets[-1:]
        assert llm.generate(IDS, max_tokens=6, temperature=0, ignore_eos=True).token_ids == ids[len(IDS) :]
        np.testing.assert_allclose(llm.logits(ids), reference_logits(model, ids), atol=1e-3)


@pytest.mark.slow
def test_pythia():
    """Its logits are in the hundreds, so float32's rounding is larger than in other models."""
    model, prompt = "EleutherAI/pythia-160m", [510, 5347, 273, 6181, 310]  # The capital of France is
    with jaxllm.LLM(model, dtype="float32", mesh="1x5", **SMALL) as llm:
        llm._runner._buckets = llm._runner._buckets[-1:]
        np.testing.assert_allclose(llm.logits(prompt), reference_logits(model, prompt), rtol=1e-5)
        assert llm.generate(prompt, max_tokens=6, temperature=0).token_ids == reference_greedy(model, prompt, 6)
