"""The newer families against transformers, from files as they are published."""

import pytest

from tests import tiny
from tests.models.families import CONFIGS, published
from tests.models.parity import PROMPTS, check

SLICED, WHOLE = {"expert_mlp": "tensor"}, {"experts": "tensor"}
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
