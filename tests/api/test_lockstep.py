"""Scripts on several real processes. Each set of processes runs many cases, since starting one is slow."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxllm
from tests import tiny
from tests.api import script
from tests.cluster.processes import JAXLLM, run_together
from tests.models.families import CONFIGS

# A process gets its virtual devices for its first mesh, so the largest comes first.
# `conversation` and `unequal` run llama on 2x1.
ON_TWO = ["bloom 2x4", "llama 1x2", "llama 2x2 xla", "experts 1x2"]
SCRIPTS = ["mistakes", "conversation", "unequal", "drafting", "choices", "own_files", "training", "alone", "example"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_llama, tiny_bloom):
    folder = tmp_path_factory.mktemp("cluster")
    for name, model in (
        ("llama", tiny_llama),
        ("bare", tiny_llama),
        ("shard0", tiny_llama),
        ("shard1", tiny_llama),
        ("later", tiny_llama),
        ("bloom", tiny_bloom),
    ):
        shutil.copytree(model, folder / name)
    tiny.write_model(folder / "experts", CONFIGS["qwen3_moe"], use_sliding_window=True, sliding_window=5)
    tiny.write_model(folder / "tuned", tiny.LLAMA, seed=1)
    for file in (folder / "bare").glob("tokenizer*"):
        file.unlink()
    tensors = load_file(tiny_llama / "model.safetensors")
    places = {name: f"{int(bool(re.search(r'layers.3|model.norm|lm_head', name)))}.safetensors" for name in tensors}
    (own := folder / "later").joinpath("model.safetensors").unlink()  # it lacks the first layer
    later = {name: "first.safetensors" if ".layers.0." in name else "rest.safetensors" for name in tensors}
    (own / "model.safetensors.index.json").write_text(json.dumps({"weight_map": later}))
    save_file({name: tensors[name] for name in tensors if ".layers.0." not in name}, own / "rest.safetensors")
    for host in range(2):
        own, file = folder / f"shard{host}", f"{host}.safetensors"
        (own / "model.safetensors").unlink()
        (own / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        save_file({name: tensor for name, tensor in tensors.items() if places[name] == file}, own / file)

        (own := folder / f"adapter{host}").mkdir()
        (own / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 1}))
        rows, columns = tensors["model.layers.1.mlp.up_proj.weight"].shape
        parts = {"A": np.ones((1, columns), np.float32), "B": np.full((rows, 1), host, np.float32)}
        lora = {f"model.layers.1.mlp.up_proj.lora_{part}.weight": values for part, values in parts.items()}
        save_file(lora, own / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    tokens = {}
    for model in ("llama", "bloom", "experts", "tuned"):
        with jaxllm.LLM(folder / model, **script.SMALL) as llm:
            tokens[model] = script.tokens(llm)
    return tokens


def run_cases(folder, count, cases):
    (run,) = run_together(
        [[*JAXLLM, "launch", "-n", count, "--", sys.executable, "-m", script.__name__, folder, *cases]]
    )
    assert run.returncode == 0, run.stderr
    assert "conversation" in cases or not run.stdout  # Gloo announces a script's own collectives
    return [json.loads((folder / f"{index}-of-{count}.json").read_text()) for index in range(count)]


@pytest.fixture(scope="module")
def two(folder):
    return run_cases(folder, 2, [*ON_TWO, *SCRIPTS])


@pytest.mark.parametrize("case", ON_TWO)
def test_two_processes_give_the_tokens_of_one(two, expected, llm, case):
    assert two[0][case] == two[1][case] == expected[case.split()[0]]
    assert re.fullmatch(script.PATTERN, llm.detokenize(two[0][case][-1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "cases"),
    [
        (3, ["llama 2x3", "bloom 3x1", "llama 1x3"]),
        (3, ["llama 3x1 xla", "bloom 1x3 xla"]),
        (4, ["llama 4x2", "bloom 1x4", "llama 2x2", "llama 4x1"]),
        (2, ["llama 2x4", "llama 2x1", "bloom 2x1", "bloom 1x2", "experts 2x2 xla"]),
    ],
)
def test_other_meshes_give_the_tokens_of_one_process(folder, expected, count, cases):
    assert run_cases(folder, count, cases) == [{case: expected[case.split()[0]] for case in cases}] * count


def test_unequal_stages_from_folders_that_hold_only_their_own_files(two, expected):
    assert two[0]["unequal"] == two[1]["unequal"] == {"layers": [3, 1], "tokens": expected["llama"]}


def test_the_first_process_drafts_for_all(two, llm):
    (tokens, accepted), other = (own["drafting"]["answer"] for own in two)
    assert other == [tokens, accepted] and accepted > 10
    assert tokens == llm.generate(script.PROMPTS[2], max_tokens=30, seed=1, ignore_eos=True).token_ids
    assert [own["drafting"]["holds it"] for own in two] == [True, False]


def test_a_slow_link_gets_stages_and_a_fast_one_a_tensor_split(two):
    assert two[0]["choices"] == two[1]["choices"] == [{"stage": 2, "tensor": 1}, {"stage": 1, "tensor": 2}]


def test_a_folder_that_lacks_files_keeps_each_stage_within_a_host(two):
    assert two[0]["own_files"] == two[1]["own_files"] == {"stage": 2, "tensor": 1}


def test_gradients_and_new_weights(two, expected, llm):
    x = llm.embed(script.PROMPTS[2])
    for own in two:
        np.testing.assert_allclose(own["training"]["gradient"], llm.backward(x, np.ones_like(x)), rtol=1e-3, atol=1e-3)
        np.testing.assert_allclose(own["training"]["logits"], llm.logits(script.PROMPTS[2]), atol=1e-4)
        assert own["training"]["tokens"] == expected["tuned"] != expected["llama"]


def test_a_local_mesh_is_a_model_of_ones_own(two, expected):
    assert [own["alone"] for own in two] == [expected["llama"][0][:1], expected["llama"][0][:2]]


def test_a_script_with_collectives_of_its_own(two, expected, llm):
    first, second = (own["conversation"] for own in two)
    assert first == second
    assert first["unseeded"][0] != first["unseeded"][1]
    assert first["streamed"] == expected["llama"][:3]
    assert first["pages in use"] == 0
    assert first["afterwards"] == expected["llama"]
    np.testing.assert_allclose(first["arrays"], llm.logits(script.PROMPTS[2]), atol=1e-4)


@pytest.mark.parametrize(
    ("group", "case", "message"),
    [
        ("conversation", "prompt", "InvalidArgument: .* prompt: process 0 has 'Hello'.* process 1 has 'Paris'"),
        ("conversation", "invalid on one", "InvalidArgument: .* temperature: .* process 1 has -1"),
        ("conversation", "extra", "InvalidArgument: .* top_k"),
        ("conversation", "method", "InvalidArgument: .*LLM.generate.*LLM.score"),
        ("conversation", "array", "InvalidArgument: .* disagree on x"),
        ("conversation", "stream", "InvalidArgument: .* disagree"),
        ("conversation", "thread", "InvalidArgument: another thread"),
        ("conversation", "no pages", "Overloaded: open sessions"),
        ("conversation", "closed session", "InvalidArgument: .* being open: process 0 has False"),
        ("conversation", "closed model", "InvalidArgument: .* being open: process 0 has True"),
        ("mistakes", "adapter", "InvalidArgument: .* disagree on adapter"),
        ("mistakes", "tokenizer", "InvalidArgument: .* having a tokenizer"),
        ("mistakes", "architecture", "InvalidArgument: .*model_type: process 0 has llama, but process 1 has bloom"),
        ("mistakes", "weights", "InvalidArgument: .* the model's weights"),
        ("mistakes", "missing", "InvalidArgument: .*there is no folder .*nowhere"),
        ("mistakes", "mesh", "InvalidArgument: .*mesh: process 0 has 2x1, but process 1 has 1x2"),
        ("mistakes", "links", "InvalidArgument: .*links: process 0 has native, but process 1 has xla"),
        ("mistakes", "quantize", "InvalidArgument: .*quantize: process 0 has None, but process 1 has int8"),
        ("mistakes", "option", "InvalidArgument: .*int3"),
        ("mistakes", "small mesh", "InvalidArgument: .* 2 processes; try 1x2 or 2x1"),
        ("mistakes", "generate", "InvalidArgument: .* max_tokens"),
    ],
    ids=lambda value: value[:16],
)
def test_every_process_is_told_the_cause(two, group, case, message):
    for own in two:
        assert re.match(message, own[group][case]), own[group][case]


def test_the_example(two):
    """Its mesh follows the links as they are measured."""
    assert two[0]["example"] == two[1]["example"]
    assert two[0]["example"].splitlines()[0] in ("{'stage': 2, 'tensor': 1}", "{'stage': 1, 'tensor': 2}")
