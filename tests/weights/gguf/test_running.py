"""The mixed sample as a model, against transformers on the weights as the gguf package decodes them."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import jaxllm
from benchmarks.cluster import Cluster, until
from jaxllm.cli import convert, plan
from tests import tiny
from tests.oracle import reference_greedy, reference_logits
from tests.weights.adapters import IDS as ADAPTER_IDS
from tests.weights.adapters import train
from tests.weights.gguf.originals import MIXED, SAMPLES, as_floats, write_original
from tests.weights.gguf.rewriting import rewrite

IDS = tiny.random_ids(16)
SMALL = {"max_step_tokens": 16, "kv_cache_tokens": 256}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return as_floats(MIXED, tmp_path_factory.mktemp("floats"))


def assert_close(logits, expected):
    """For kernels that round activations to 8 bits."""
    assert np.linalg.norm(logits - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("mesh", ["2x3", pytest.param("1x1", marks=slow)])
def test_float32_is_exact(floats, mesh):
    with jaxllm.LLM(MIXED, dtype="float32", mesh=mesh, **SMALL) as llm:
        np.testing.assert_allclose(llm.logits(IDS), reference_logits(floats, IDS), atol=1e-3, rtol=0)


@pytest.mark.parametrize("mesh", ["1x2", pytest.param("2x3", marks=slow), pytest.param("1x1", marks=slow)])
def test_quantized_types_stay_quantized(floats, mesh, caplog):
    with jaxllm.LLM(MIXED, mesh=mesh, **SMALL) as llm:
        assert_close(llm.logits(IDS), reference_logits(floats, IDS))
    assert caplog.text.count("widened") == 1 and "in Q6_K" in caplog.text and "in Q4_K" not in caplog.text


@slow
@pytest.mark.parametrize("rule", ["experts", "expert_mlp"])
def test_experts_in_mxfp4(tmp_path, rule):
    ids, model = list(range(3, 19)), SAMPLES / "gpt_oss-mxfp4.gguf"
    with jaxllm.LLM(model, mesh="1x2", partition_rules={rule: "tensor"}, **SMALL) as llm:
        assert_close(llm.logits(ids), reference_logits(write_original(tmp_path, model.stem), ids))


def test_plan_counts_the_bytes_as_they_are_held():
    def weights(*flags):
        result = CliRunner().invoke(plan.command, [str(MIXED), "--json", "--memory=1GB", "--platform=cpu", *flags])
        return json.loads(result.output)["meshes"][0]["devices"][0]["weights"]

    assert MIXED.stat().st_size < weights() < 2 * MIXED.stat().st_size < weights("--dtype=float32") / 3


@slow
def test_a_conversion_is_named_after_the_file_and_gives_the_same(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    rewrite(tmp_path / "parts" / "tiny-Q4_K_M.gguf", split_max_tensors=10)
    assert "Wrote checkpoints/tiny-Q4_K_M " in CliRunner().invoke(convert.command, ["parts"]).output
    assert caplog.text.count("widened") == 1
    with jaxllm.LLM(MIXED, **SMALL) as file, jaxllm.LLM("checkpoints/tiny-Q4_K_M", **SMALL) as converted:
        np.testing.assert_array_equal(converted.logits(IDS), file.logits(IDS))
        chats = [
            llm.chat([{"role": "user", "content": "Hi"}], temperature=0, max_tokens=4) for llm in (file, converted)
        ]
        assert chats[0].text == chats[1].text and chats[0].prompt_token_ids == chats[1].prompt_token_ids


@slow
def test_an_adapter(floats, tmp_path):
    expected = train(floats, tmp_path / "adapter", target_modules=["q_proj", "k_proj", "down_proj"])
    with jaxllm.LLM(MIXED, adapter=tmp_path / "adapter", dtype="float32", mesh="1x2", **SMALL) as llm:
        np.testing.assert_allclose(llm.logits(ADAPTER_IDS), expected, atol=1e-3, rtol=0)


@slow
def test_a_leader_shares_its_file_and_recovers(floats, tmp_path):
    rewrite(tmp_path / "models" / "tiny.gguf", split_max_tensors=10)
    shutil.copy(MIXED, tmp_path / "draft.gguf")
    flags = "--draft-model=draft.gguf", "--dtype=float32", "--max-step-tokens=4", "--min-workers=2"
    expected = reference_greedy(floats, IDS, 8)
    with Cluster(tmp_path, "models/tiny-00002-of-00002.gguf", *flags, "--recovery-timeout=2") as cluster:
        for name in "ab":
            cluster.start_worker(name, "--heartbeat-interval=0.4", "--threads=1", "--memory=1GB")
        cluster.serves_on("ab")
        with jaxllm.Client(cluster.leader.address, timeout=500) as client:
            assert client.generate(IDS, max_tokens=8, temperature=0, ignore_eos=True).token_ids == expected
            meshes = cluster.meshes()
            cluster.runner("a").kill()
            until(lambda: cluster.meshes() > meshes)
            assert client.generate(IDS, max_tokens=8, temperature=0, ignore_eos=True).token_ids == expected
