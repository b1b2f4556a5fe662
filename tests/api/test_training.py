"""Training beside generation: on replicas, on several processes, and in the example."""

import json
import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

import jaxllm
from tests import tiny
from tests.api import training_script
from tests.cluster.processes import JAXLLM, run_together


@pytest.fixture(scope="module")
def alone(tiny_llama):
    losses = training_script.train(tiny_llama)
    assert (np.diff(np.mean(losses, axis=1)) < -0.005).all()
    return losses


@pytest.mark.slow
def test_every_replica_gets_the_update(tiny_llama, alone):
    np.testing.assert_allclose(training_script.train(tiny_llama, mesh="1x2", replicas=2), alone, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "replicas"), [("2x2", 1), ("1x1", 2)])
def test_two_processes_train_as_one_does(tiny_llama, alone, mesh, replicas):
    script = [sys.executable, "-m", training_script.__name__, tiny_llama, mesh, replicas]
    (run,) = run_together([[*JAXLLM, "launch", "-n", 2, "--", *script]])
    assert run.returncode == 0, run.stderr
    np.testing.assert_allclose(json.loads(re.search(r"\[\[.*\]\]", run.stdout)[0]), alone, atol=1e-3)


def test_apply_on_a_mesh_with_a_data_axis(tiny_llama, llm):
    mesh, ids = jax.make_mesh((2, 1), ("data", "model")), np.array([[5, 6, 7], [8, 9, 10]])
    with jaxllm.LLM(tiny_llama, mesh=mesh, dtype="float32") as replicas:
        apply, params = replicas.differentiable(frozen=True)
        assert apply.mesh == next(iter(replicas.new_adapter().values())).sharding.mesh != replicas.mesh
        logits = apply(params, jax.device_put(ids, jax.NamedSharding(mesh, jax.P("data"))))
        with jax.set_mesh(mesh), pytest.raises(jaxllm.InvalidArgument, match=r"give it apply\.mesh"):
            apply(params, ids)
    np.testing.assert_allclose(logits, llm.logits(ids), atol=1e-4)


def test_the_examples_reward_rises(tmp_path, monkeypatch, capsys):
    """As in a real model, the digits' rows of the head are alike, and all embeddings have a part in common."""
    model = tiny.write_model(tmp_path, tiny.LLAMA)
    tensors, vocabulary = load_file(model / "model.safetensors"), Tokenizer.from_file(str(model / "tokenizer.json"))
    digits = [vocabulary.token_to_id(digit) for digit in "0123456789"]
    tensors["lm_head.weight"][digits] = tensors["lm_head.weight"][digits[0]]
    tensors["model.embed_tokens.weight"] += 1
    save_file(tensors, model / "model.safetensors")
    script = str(Path(__file__).parents[2] / "examples" / "reinforce.py")
    monkeypatch.setattr(sys, "argv", [script, str(model)])
    runpy.run_path(script, run_name="__main__")
    rewards = [float(reward) for reward in re.findall(r"(?m)^step +\d+: reward (\S+)", capsys.readouterr().out)]
    assert np.mean(rewards[-5:]) > rewards[0] + 0.5
