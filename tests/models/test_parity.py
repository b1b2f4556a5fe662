"""Logits and greedy tokens against transformers, for each architecture, mesh and kernel set."""

import itertools

import pytest

from tests import tiny
from tests.models.parity import PROMPTS, check

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESHES = ["1x1", "1x2", "2x1", "1x3", "3x2", "2x4"]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "llama3-tied": (
        tiny.LLAMA | {"rope_scaling": {"rope_type": "llama3"} | LLAMA3, "tie_word_embeddings": True},
        "2x1",
    ),
    "linear-biases": (
        tiny.LLAMA | {"rope_scaling": {"type": "linear", "factor": 3.0}, "attention_bias": True, "mlp_bias": True},
        "1x4",
    ),
    "bloom-residual": (tiny.BLOOM | {"apply_residual_connection_post_layernorm": True, "n_head": 12}, "1x5"),
    "mistral": (tiny.LLAMA | {"model_type": "mistral", "sliding_window": 9}, "2x2 1x1"),
    "qwen2": (
        tiny.LLAMA | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 3},
        "1x3 2x1",
    ),
    "qwen3-yarn": (tiny.LLAMA | {"model_type": "qwen3", "head_dim": 20, "rope_scaling": YARN}, "2x2 1x1"),
    "opt": (tiny.OPT, "2x2 1x1"),
    "opt-350m": (tiny.OPT | {"word_embed_proj_dim": 34, "do_layer_norm_before": False}, "1x2 3x1"),
}


def every_mesh():
    """The native kernels run on all. Meshes do not change what the XLA twins do, so they repeat most cases."""
    for model, mesh in itertools.product(["tiny_llama", "tiny_bloom"], MESHES):
        yield model, mesh, "native"
        repeats = (model, mesh) not in [("tiny_llama", "1x1"), ("tiny_bloom", "3x2")]
        yield pytest.param(model, mesh, "xla", marks=[pytest.mark.slow] if repeats else [])


def variants():
    for name, (_, meshes) in VARIANTS.items():
        first, *others = meshes.split()
        yield name, first, "native"
        yield from (pytest.param(name, mesh, "xla", marks=pytest.mark.slow) for mesh in others)


@pytest.mark.parametrize(("model", "mesh", "kernels"), list(every_mesh()))
def test_every_mesh(request, model, mesh, kernels):
    check(request.getfixturevalue(model), PROMPTS, 8, mesh=mesh, kernels=kernels)


@pytest.mark.parametrize(("variant", "mesh", "kernels"), list(variants()))
def test_variants(tmp_path, variant, mesh, kernels):
    check(tiny.write_model(tmp_path, VARIANTS[variant][0], tokenizer=False), PROMPTS, 8, mesh=mesh, kernels=kernels)


def test_a_real_model():
    """Its 9 heads and 3 KV heads do not divide over the mesh."""
    prompt = [504, 3575, 282, 4649, 314]  # The capital of France is
    check(SMOLLM, [prompt], 6, mesh="2x4")
