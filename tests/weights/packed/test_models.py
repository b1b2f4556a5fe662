"""Quantized models on meshes, against transformers with the matrices that each tool dequantized."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxllm
from jaxllm.base.options import Options
from jaxllm.cli.main import main
from jaxllm.kernels.formats import FLOAT32
from jaxllm.runner.opening import open_model, open_tensors
from jaxllm.weights.convert import convert
from jaxllm.weights.locate import open_source
from jaxllm.weights.source import Slice
from tests.configs import LLAMA_3_70B
from tests.weights.packed.samples import FOLDER, IDS, expected

SMALL = {"max_step_tokens": 16, "kv_cache_tokens": 64}
MESHES = dict.fromkeys(["gptq-4", "gptq-reordered", "gptq-v2", "awq"], "2x2")  # these have two layers
SAMPLES = sorted(path.parent.name for path in FOLDER.glob("*/expected.json"))


def cases(*quick):
    return [pytest.param(sample, marks=() if sample in quick else pytest.mark.slow) for sample in SAMPLES]


def logits(model, mesh, **options):
    with jaxllm.LLM(model, mesh=mesh, **SMALL, **options) as llm:
        return llm.logits(IDS)


@pytest.mark.parametrize("sample", cases("gptq-reordered", "gptq-3"))
def test_float32_is_exact(sample):
    found = logits(FOLDER / sample, MESHES.get(sample, "1x3"), dtype="float32")
    np.testing.assert_allclose(found, expected(sample)["logits"], atol=1e-3)


@pytest.mark.parametrize("sample", cases("gptq-v2"))
def test_held_in_blocks_it_is_close_and_a_converted_copy_is_the_same(sample, tmp_path):
    mesh, reference = MESHES.get(sample, "1x3"), np.array(expected(sample)["logits"])
    found = logits(FOLDER / sample, mesh)
    assert np.median(abs(found - reference)) < 0.03 * reference.std()  # the kernels round activations to eight bits
    convert(open_source(FOLDER / sample), tmp_path / "converted")
    np.testing.assert_array_equal(logits(tmp_path / "converted", mesh), found)


def test_an_adapter_is_added_to_the_exact_values(tmp_path):
    name, random = "layers.1.self_attn.q_proj", np.random.default_rng(0)
    a, b = random.standard_normal((4, 64), np.float32), random.standard_normal((64, 4), np.float32)
    factors = {f"base_model.model.model.{name}.lora_{side}.weight": x for side, x in (("A", a), ("B", b))}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8}))
    plain, adapted = (
        open_tensors(open_model(Options(str(FOLDER / "awq"), adapter=adapter))).read(
            Slice(f"{name}.weight", range(64), range(64)), FLOAT32
        )
        for adapter in (None, str(tmp_path))
    )
    np.testing.assert_allclose(adapted, plain + 2 * b @ a, atol=1e-5)


def test_a_config_alone_is_planned_at_its_quantized_size(tmp_path, capsys):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_70B | {"quantization_config": settings}))
    with pytest.raises(SystemExit):
        main(["plan", "--model", str(tmp_path), "--devices", "1", "--memory", "80GB"])
    assert " 42.7 GB " in capsys.readouterr().out  # 68.45 billion weights of 4.5 bits, and 2.1 billion of 16
