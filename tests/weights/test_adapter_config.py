"""Every setting of peft's LoraConfig gives peft's logits, or is refused by name."""

import copy
import dataclasses
import json

import numpy as np
import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.kernels.formats import FLOAT32
from jaxllm.runner.opening import open_model, open_tensors
from jaxllm.weights.adapter_config import CONFIG, IDLE, REFUSED, USED
from jaxllm.weights.source import Slice
from tests import tiny
from tests.oracle import reference
from tests.weights.adapters import IDS, train

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Q = {"target_modules": ["q_proj", "v_proj"]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    config = tiny.LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "num_hidden_layers": 2}
    return tiny.write_model(tmp_path_factory.mktemp("base"), config, tokenizer=False)


def merged_logits(base, adapter):
    """Our merged tensors in transformers' model, which spares a compilation for each case."""
    tensors, model = open_tensors(open_model(Options(base, adapter=adapter))), copy.deepcopy(reference(base))
    if not tensors.model.config.tie_word_embeddings:
        model.lm_head = copy.deepcopy(model.lm_head)
    for name, tensor in tensors.declared.items():
        values = tensors.read(Slice(name, *map(range, tensor.shape)), FLOAT32)
        model.get_parameter(tensor.saved_name).copy_(torch.tensor(values))
    return model(torch.tensor([IDS])).logits[0].numpy()


def edit(folder, changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def test_every_setting_is_known():
    assert not {field.name for field in dataclasses.fields(peft.LoraConfig)} - {*USED, *REFUSED, *IDLE}


@pytest.mark.parametrize(
    "settings",
    [
        *(Q | {"init_lora_weights": start} for start in (False, "gaussian", "orthogonal", "mica", "nora")),
        Q | {"lora_bias": True, "lora_dropout": 0.5, "fan_in_fan_out": True, "task_type": "CAUSAL_LM"},
        Q | {"bias": "lora_only", "use_dora": True},
        Q | {"layers_to_transform": 0, "layers_pattern": "layers"},
        Q | {"modules_to_save": ["embed_tokens"]},
        Q | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": "all-linear", "exclude_modules": ["q_proj"]},
        {"target_modules": r".*\.1\..*_proj", "exclude_modules": ".*up_proj"},
        {"target_modules": ["q_proj", "model.layers.0.mlp.up_proj"], "layers_to_transform": [1]},
        {},
    ],
    ids=str,
)
def test_what_peft_saves_gives_its_logits(base, tmp_path, caplog, settings):
    expected = train(base, tmp_path, **settings)
    np.testing.assert_allclose(merged_logits(base, tmp_path), expected, atol=1e-3)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("trained", "changes"),
    [
        *(({}, {key: [1]}) for key in REFUSED),
        *(({}, {"init_lora_weights": start}) for start in ("pissa_niter_4", "olora", "loftq", "a new way")),
        ({}, {"r": 8}),
        ({}, {"rank_pattern": {"v_proj": 2}}),
        ({}, {"use_dora": True}),
        ({"use_dora": True}, {"use_dora": False}),
        ({"lora_bias": True}, {"lora_bias": False}),
        ({}, {"target_modules": ["q_proj"]}),
        ({}, {"target_modules": ".*q_proj"}),
        ({}, {"target_modules": "("}),
        ({}, {"exclude_modules": ["v_proj"]}),
        ({}, {"layers_to_transform": 0}),
    ],
    ids=str,
)
def test_a_setting_that_the_tensors_do_not_follow_is_refused(base, tmp_path, trained, changes):
    train(base, tmp_path, **Q, **trained)
    edit(tmp_path, changes)
    with pytest.raises(InvalidArgument, match=rf"{CONFIG}: .*\b{next(iter(changes))}\b"):
        merged_logits(base, tmp_path)


def test_the_files_of_older_and_newer_versions(base, tmp_path, caplog):
    expected = train(base, tmp_path, **Q)
    least = Q | {"peft_type": "LORA", "r": 4, "lora_alpha": 6}
    nulls = dict.fromkeys((*USED, *REFUSED, *IDLE))
    early = least | {"enable_lora": None, "merge_weights": True, "target_modules": ["proj"]}
    for settings in (early, nulls | least, least | {"a": None, "b": 16}):
        (tmp_path / CONFIG).write_text(json.dumps(settings))
        np.testing.assert_allclose(merged_logits(base, tmp_path), expected, atol=1e-3)
    assert len(caplog.messages) == 1 and f"{CONFIG} sets b, " in caplog.text
