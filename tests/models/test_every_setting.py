"""Walks the settings that transformers knows, so that one which it gains is noticed here."""

import dataclasses
import json

import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.models.generation_defaults import NEUTRAL, warn_of_generation_defaults
from jaxllm.models.registry import ARCHITECTURES
from jaxllm.weights.locate import open_source
from tests import tiny
from tests.configs import config_of
from tests.models.families import CONFIGS

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

QWEN = tiny.LLAMA | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
FAMILIES = {"llama": tiny.LLAMA, "mistral": tiny.LLAMA, "qwen2": QWEN, "qwen3": QWEN}
FAMILIES |= {"bloom": tiny.BLOOM, "opt": tiny.OPT, "gpt2": tiny.GPT2, **CONFIGS}
# Code that all models share reads these, though no class declares them.
SHARED = {
    "is_causal": False,
    "attention_chunk_size": 4,
    "quantization_config": {"quant_method": "bitsandbytes"},
    "configuration_files": ["config.4.0.0.json"],
    "partial_rotary_factor": 0.5,
}
OTHER_VALUES = {
    **dict.fromkeys(("hidden_act", "activation_function"), "tanh"),
    "architectures": ["Another"],
    "dtype": "float16",
    "layer_types": ["sliding_attention"] * 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    "id2label": {"0": "a", "1": "b"},
    "label2id": {"a": 0, "b": 1},
    "problem_type": "regression",
    "return_dict": True,  # without it, transformers cannot run OPT
    "summary_activation": "tanh",
    "summary_type": "last",
    "transformers_version": "4.30.0",
}


def another(key, value):
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    return not value if isinstance(value, bool) else 0.5 if isinstance(value, float) else 2 * (value or 2)


def logits(settings, weights=None):
    """Of a prompt, and of a token that follows it through the cache."""
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**settings), attn_implementation="eager", experts_implementation="eager"
    ).eval()
    if weights:
        model.load_state_dict(weights)
    ids = torch.tensor([tiny.random_ids(12)])
    options = {"max_new_tokens": 2, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options).logits, model.state_dict()


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_a_setting_is_read_or_refused_or_changes_no_logit(family):
    if family not in FAMILIES:
        pytest.fail(f"add a small {family} config to FAMILIES")
    base = FAMILIES[family] | {"model_type": family}
    theirs, ours = transformers.AutoConfig.for_model(**base), config_of(base)
    changes = {field.name: another(field.name, getattr(theirs, field.name)) for field in dataclasses.fields(theirs)}
    expected, weights = logits(base)
    for key, value in (changes | SHARED).items():
        try:
            if config_of(base | {key: value}) != ours:
                continue
        except InvalidArgument as error:
            assert key.removesuffix("s") in str(error)
        else:
            torch.testing.assert_close(logits(base | {key: value}, weights)[0], expected, atol=1e-5, rtol=0, msg=key)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_with_every_default_written_out_is_the_same(family):
    base = FAMILIES[family] | {"model_type": family}
    old = {"pruned_heads": {}, "add_cross_attention": False, "is_decoder": False, "torchscript": False}
    saved = json.loads(transformers.AutoConfig.for_model(**base).to_json_string(use_diff=False))
    assert config_of(saved | old | dict.fromkeys(SHARED)) == config_of(base)


def test_every_rope_setting_is_known():
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

    compared = {"rope_theta", "rope_type", "factor", "original_max_position_embeddings", "attention_factor"}
    compared |= {"beta_fast", "beta_slow", "low_freq_factor", "high_freq_factor", "mscale", "mscale_all_dim"}
    compared |= {"truncate", "partial_rotary_factor", "short_factor", "long_factor"}  # in this folder's other tests
    assert set(RopeParameters.__annotations__) - compared <= {"mrope_section"}
    for kind in set(ROPE_INIT_FUNCTIONS) - {"linear", "llama3", "longrope", "yarn"}:
        with pytest.raises(InvalidArgument, match=f"rope_type.*{kind}"):
            config_of(tiny.LLAMA | {"rope_parameters": {"rope_type": kind, "factor": 2}})


def test_weights_that_the_config_names_are_not_passed_over(tmp_path):
    assert open_source(tiny.write_model(tmp_path, tiny.LLAMA, transformers_weights="model.safetensors")).names()
    with pytest.raises(InvalidArgument, match=r"config\.json: transformers_weights"):
        open_source(tiny.write_model(tmp_path, tiny.LLAMA, transformers_weights="tuned.safetensors")).names()


def test_every_generation_setting_is_known():
    lengths = {"max_length", "max_new_tokens", "max_time", "do_sample"}  # every request has its own
    tokens = {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"}
    beams = {"early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"}
    others = {"renormalize_logits", "remove_invalid_values", "return_dict_in_generate", "transformers_version"}
    speed = ("cache", "assistant", "compile", "lookup", "lookbehind", "matching", "mtp", "specul", "batching", "chunk")
    unknown = set(transformers.GenerationConfig().to_dict()) - {*NEUTRAL, *lengths, *tokens, *beams, *others}
    assert not [key for key in unknown if not key.startswith(("_", "output_")) and not any(w in key for w in speed)]


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_generation_settings_are_named_unless_they_are_the_defaults(tmp_path, caplog, name):
    defaults = (
        transformers.GenerationConfig().to_dict() | transformers.GenerationConfig._get_default_generation_params()
    )
    for changes in ({}, {"repetition_penalty": 1.05, "suppress_tokens": [3]}):
        (tmp_path / name).write_text(json.dumps(defaults | changes))
        warn_of_generation_defaults(open_source(tmp_path).file)
    assert len(caplog.messages) == 1
    assert f"{name} has repetition_penalty=1.05, suppress_tokens=[3], which" in caplog.text
